"""`test --plot` and `plot`: what is drawn, read back from the figure."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from inputs import dptrain_command, save_model, train, whole_input, write_labelled
from matplotlib.figure import Figure

from dptrain.evaluation.samples import RANDOM_POINTS, WORST_POINTS, Points

HEADER = "# step    rmse_f_val  rmse_f_trn   lr\n# If there is no available reference data, nan\n"


@pytest.fixture
def figures(scratch, monkeypatch):
    """Collect the figures that get saved."""
    saved = []
    save = Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda self, *a, **k: (saved.append(self), save(self, *a, **k)))
    return saved


def panels(figure):
    return {axes.get_title(): axes for axes in figure.axes}


def lines(figure, title="Force RMSE, eV/Å"):
    return [line.get_xydata().tolist() for line in panels(figure)[title].lines]


def legend(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def test_parity_plots_hold_the_labels_and_predictions(figures):
    name = r"$\frac$.dp"  # no valid formula
    write_labelled("data", 8, 3, periodic=True)
    dptrain_command("test", "-m", save_model(name), "-s", "data", "-d", "out", "--plot")
    assert Path("test.png").read_bytes().startswith(b"\x89PNG")
    (figure,) = figures
    assert figure.get_suptitle() == f"{name} on 3 frames"
    shown = {
        "Energy": ("e_peratom", 1),
        "Force": ("f", 1),
        "Virial": ("v_peratom", 1),
        "Stress": ("s", 160.2177),
    }
    for below, (title, (file, scale)) in zip(figure.axes[4:], shown.items(), strict=True):
        label, prediction = (half.ravel() * scale for half in np.hsplit(np.loadtxt(f"out.{file}.out"), 2))
        drawn = panels(figure)[title].collections[0].get_offsets().tolist()
        np.testing.assert_allclose(sorted(drawn), sorted(zip(label, prediction, strict=True)), rtol=1e-6)
        counts, edges, _ = below.patches[0].get_data()
        errors = (prediction - label) * (1 if title == "Stress" else 1000)
        np.testing.assert_array_equal(counts, np.histogram(errors, edges)[0])


def test_energies_of_several_compositions_are_drawn_less_a_fit(figures):
    for n_atoms in (4, 9):
        write_labelled(f"data/{n_atoms}", n_atoms, 4, periodic=False, labels=["energy"])
    dptrain_command("test", "-m", save_model(), "-s", "data", "-d", "out", "--plot", "test.svg")
    label, prediction = np.loadtxt("out.e_peratom.out").reshape(2, 4, 2).transpose(2, 0, 1)
    mean = label.mean(1, keepdims=True)  # two compositions are fitted exactly
    drawn = panels(figures[0])["Energy, less a fit to the composition"].collections[0].get_offsets()
    expected = zip((label - mean).ravel(), (prediction - mean).ravel(), strict=True)
    np.testing.assert_allclose(sorted(drawn.tolist()), sorted(expected), atol=1e-10)


def test_a_sample_is_bounded_and_even_and_keeps_the_worst_while_the_histogram_counts_all():
    label = np.arange(200_000.0)
    error = np.random.default_rng(0).normal(size=len(label)) * np.linspace(0.01, 1, len(label))
    error[3] = -40
    points = Points(1)
    for part in np.split(np.arange(len(label)), [1, 45_000, *range(50_000, 200_000, 1500)]):
        points.add(label[part], label[part] + error[part], part)
    kept, _, tags = points.sample()
    assert RANDOM_POINTS < len(kept) <= RANDOM_POINTS + WORST_POINTS
    assert set(np.argsort(np.abs(error))[-WORST_POINTS:]) <= set(kept)
    assert np.array_equal(kept, tags[:, 0])
    assert np.histogram(kept[:RANDOM_POINTS], 4)[0] == pytest.approx(RANDOM_POINTS / 4, rel=0.1)
    counts, edges = points.histogram().bars(60)
    assert 30 < len(counts) <= 60 and counts.sum() == len(label)
    np.testing.assert_array_equal(counts, np.histogram(error, edges)[0])


def test_the_curve_of_a_real_run_is_drawn(figures, systems):
    train(whole_input(systems, numb_steps=4))
    dptrain_command("plot")
    table = np.loadtxt("lcurve.out")
    assert lines(figures[0]) == [table[:, [0, 5]].tolist(), table[:, [0, 6]].tolist()]
    assert lines(figures[0], "Learning rate") == [table[:, [0, -1]].tolist()]
    assert Path("lcurve.png").read_bytes().startswith(b"\x89PNG")


def test_several_runs_and_tasks_each_get_a_line(figures):
    Path("_a $x^$").mkdir()
    Path("_a $x^$/lcurve.out").write_bytes(
        f"\ufeff{HEADER}1 4 3 1e-3\n\n9 2 1 1.0e-04".replace("\n", "\r\n").encode()
    )
    Path("multi.out").write_text(
        "# step rmse_f_trn_ice_Ih rmse_f_trn_val lr\n1 5 nan 0\n2 nan 6 0\n3 7 nan 0\n"
    )
    Path("empty.out").write_text(HEADER)
    assert "empty.out has no rows yet" in dptrain_command("plot", "_a $x^$", "multi.out", "empty.out")
    assert lines(figures[0]) == [[[1, 4], [9, 2]], [[1, 3], [9, 1]], [[1, 5], [3, 7]], [[2, 6]]]
    assert legend(figures[0]) == ["_a $x^$", "multi.out: ice_Ih", "multi.out: val", "validation", "training"]
    assert len({line.get_color() for line in figures[0].axes[0].lines}) == 3
    dptrain_command("plot", "multi.out", "--label", "both", "--log-steps", "-o", "curves.pdf")
    assert (legend(figures[1])[0], figures[1].axes[0].get_xscale()) == ("both: ice_Ih", "log")


@pytest.mark.parametrize("cut", ["4", "40 1.00e-01 2.", "40 1.00e-01 2.00e-01 1.0e-0"])
def test_a_restart_replaces_rows_and_a_half_written_row_waits(figures, cut):
    Path("lcurve.out").write_text(
        f"{HEADER}10 9 8 1\n20 7 6 1\n30 5 4 1\n# step rmse_f_trn lr\n20 3 1\n{HEADER}{cut}"
    )
    dptrain_command("plot", "-o", "curve.svg")
    assert lines(figures[0]) == [[[10, 9]], [[10, 8], [20, 3]]]


def test_a_long_curve_is_averaged_and_its_spikes_stay_in_sight(figures):
    rows = "".join(f"{step} {1001 if step == 777 else 1}\n" for step in range(1, 5001))
    Path("lcurve.out").write_text(f"# step rmse_f_trn\n{rows}")
    dptrain_command("plot")
    (line,) = lines(figures[0])
    assert (len(line), line[0], line[77]) == (500, [5.5, 1], [775.5, 101])
    assert figures[0].axes[0].collections[0].get_paths()[0].vertices[:, 1].max() == 1001
    dptrain_command("plot", "--average", 2500)
    assert lines(figures[1]) == [[[1250.5, 1.4], [3750.5, 1]]]


def test_watching_follows_a_run_from_before_its_first_row(figures, monkeypatch):
    Path("lcurve.out").write_text(HEADER)
    rows = ["2 2 2 1\n", "1 1 1 1\n"]

    def wait(seconds):
        if not rows:
            raise KeyboardInterrupt
        Path("lcurve.out").write_text(Path("lcurve.out").read_text() + rows.pop())

    monkeypatch.setattr("dptrain.cli.test.time.sleep", wait)
    dptrain_command("plot", "--watch", 60, "-o", "curve.svg")
    assert [lines(figure)[0] for figure in figures] == [[[1, 1]], [[1, 1], [2, 2]]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "There is no lcurve.out"),
        (HEADER, "nothing to draw"),
        ("1 2 3\n", "line 1 comes before any header"),
        (f"{HEADER}1 2 3\n2 1 1 1\n", "line 3 has 3 columns, and its header has 4"),
        (f"{HEADER}1 2 3 x\n", "line 3 should hold numbers"),
    ],
)
def test_a_bad_curve_is_named(scratch, text, message):
    if text is not None:
        Path("lcurve.out").write_text(text)
    assert message in dptrain_command("plot", status=1)
    assert not Path("lcurve.png").exists()


def test_without_matplotlib_the_extra_is_named_before_torch_is_imported(scratch):
    Path("lcurve.out").touch()
    program = "import sys; sys.modules.update(matplotlib=None, torch=None); import dptrain.__main__"
    for arguments in (["plot"], ["test", "--plot"]):
        done = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True)
        assert (done.returncode, done.stderr.endswith("pip install matplotlib\n")) == (1, True)
