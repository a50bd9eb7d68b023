"""`model-devi`, against its definitions written out with NumPy."""

from pathlib import Path

import numpy as np
import pytest
from inputs import dptrain_command, save_model, write_labelled
from models import TYPE_MAP, random_structure
from systems import write_system
from tables import deviation_blocks

import dptrain

NAMES = ["se_e2_a", "se_e2_a_one_side", "dpa1_plain", "dpa1_concat"]


@pytest.fixture
def models(scratch):
    return [dptrain.load(save_model(f"graph.{number:03}.dp", name)) for number, name in enumerate(NAMES)]


@pytest.fixture
def cell(models):
    """Labels, and predictions as (models, frames, ...). Energy and virial are per atom."""
    write_labelled("data/cell", 6, 3, periodic=True)
    data = {path.stem: np.load(path) for path in Path("data/cell").glob("set.000/*.npy")}
    given = data["coord"].reshape(3, 6, 3), np.loadtxt("data/cell/type.raw"), data["box"].reshape(3, 3, 3)
    outputs = [model.predict(*given) for model in models]
    shapes = {"energy": ((3,), 6), "force": ((3, 6, 3), 1), "virial": ((3, 9), 6)}
    return {
        name: (
            data[name].reshape(shape) / per,
            np.array([getattr(x, name).reshape(shape) for x in outputs]) / per,
        )
        for name, (shape, per) in shapes.items()
    }


def columns(energy, force, virial):
    of_virial = [virial.max(1), virial.min(1), np.linalg.norm(virial, axis=1) / 3]
    return np.column_stack([*of_virial, force.max(1), force.min(1), force.mean(1), energy, force])


def test_deviations_are_the_spread_over_the_default_models(cell):
    energy, force, virial = (values.std(0) for _, values in cell.values())
    expected = columns(energy, np.linalg.norm(force, axis=2), virial)
    text = dptrain_command("model-devi", "-s", "data", "-f", 20)
    table = deviation_blocks()["data/cell"]
    assert table[:, 0].tolist() == [0, 20, 40]
    np.testing.assert_allclose(table[:, 1:], expected[:, :7], rtol=1e-6)
    assert f"in data/cell frame {expected[:, 3].argmax()}." in text
    header, row = Path("model_devi.out").read_text().splitlines()[1:3]
    assert header.split()[1:] == [
        *("step", "max_devi_v", "min_devi_v", "avg_devi_v"),
        *("max_devi_f", "min_devi_f", "avg_devi_f", "devi_e"),
    ]
    assert len(row) == 12 + 7 * 19


@pytest.mark.parametrize("real", [False, True])
def test_relative_and_atomic_deviations_and_real_errors(cell, real):
    centre = {name: label if real else values[:2].mean(0) for name, (label, values) in cell.items()}
    energy, force, virial = (np.sqrt(((cell[name][1][:2] - centre[name]) ** 2).mean(0)) for name in cell)
    force = np.linalg.norm(force, axis=2) / (np.linalg.norm(centre["force"], axis=2) + 0.5)
    virial /= np.linalg.norm(centre["virial"], axis=1, keepdims=True) + 0.1
    options = ["--atomic", "--relative", 0.5, "--relative_v", 0.1, *["--real_error"] * real]
    dptrain_command("model-devi", "-m", "graph.000", "graph.001.dp", "-s", "data", *options)
    np.testing.assert_allclose(
        deviation_blocks()["data/cell"][:, 1:], columns(energy, force, virial), rtol=1e-6
    )


def test_padding_is_no_atom_and_a_missing_label_is_no_zero(models):
    coord = random_structure(3, periodic=False).coord[None]
    labelled = {"type_map": TYPE_MAP, "energy": [-3.0]}
    write_system("data/padded", atype=[0, 0, 0], real_atom_types=[[2, -1, 1]], coord=coord, **labelled)
    write_system("data/plain", atype=[2, 1], coord=coord[:, ::2], **labelled)
    dptrain_command("model-devi", "-s", "data", "--atomic")
    padded, plain = deviation_blocks().values()
    np.testing.assert_array_equal(padded, [[*plain[0], np.nan]])
    assert "2 of 2 frames have no force" in dptrain_command("model-devi", "-s", "data", "--real_error")
    assert np.isnan(deviation_blocks()["data/plain"][0]).tolist() == [False, *[True] * 6, False]


def test_steps_count_through_a_file_of_mixed_sizes_and_an_old_table_is_kept(models):
    pair = "2\n\nO 0 0 0\nH 1 0 0\n"
    lone = "1\n\nO 0 0 0\n"
    Path("md.xyz").write_text(pair + lone + pair)
    Path("model_devi.out").write_text("from LAMMPS")
    dptrain_command("model-devi", "-s", "md.xyz", "-f", 10)
    assert [table[:, 0].tolist() for table in deviation_blocks().values()] == [[0, 20], [10]]
    assert Path("model_devi.out.1").read_text() == "from LAMMPS"


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["-m", "graph.000"], 2, "two or more"),
        (["graph.000", "graph.001"], 2, "Name the models after -m"),
        (["--relative", "nan"], 2, "finite number"),
        (["-m", "graph.000", "missing"], 1, "There is no model file missing"),
        (["-m", "graph.000", "swapped"], 1, "swapped.dp has the type_map H O C"),
        (["-m", "graph.000", "fparam"], 1, "differ in their fparam"),
        (["-o", "graph.002.dp"], 1, "one of the models"),
        (["--real_error"], 1, "needs labels"),
    ],
)
def test_what_cannot_be_compared_is_refused(models, arguments, status, message):
    save_model("swapped.dp", type_map=["H", "O", "C"])
    save_model("fparam.dp", fitting={"numb_fparam": 1})
    write_labelled("data", 3, 1, periodic=False, labels=[])
    assert message in dptrain_command("model-devi", "-s", "data", *arguments, status=status)
    assert not list(Path().glob("*model_devi*"))


def xyz_frame(seed, *, scale=1.0, first=None):
    """Return a cell of 8 atoms. `first` replaces the coordinates of its first atom."""
    cell = random_structure(8, periodic=True, seed=seed)
    rows = [" ".join(map(str, row)) for row in (scale * cell.coord).tolist()]
    if first is not None:
        rows[0] = first.format(second=rows[1])
    lattice = " ".join(map(str, (scale * cell.box).ravel().tolist()))
    return "".join([f'8\nLattice="{lattice}"\n', *(f"O {row}\n" for row in rows)])


BLOW_UPS = {
    "nan": xyz_frame(9, first="nan -nan 0"),
    "flown": xyz_frame(9, first="3e9 0 0"),
    "exploded cell": xyz_frame(9, scale=1e6),
    "expanded cell": xyz_frame(9, scale=50),
    "overlap": xyz_frame(9, first="{second}"),
    "collapsed": xyz_frame(9, scale=0.3),
    "vanished": xyz_frame(9, scale=1e-3),
    "nan cell": xyz_frame(9, scale=np.nan),
    "stars": xyz_frame(9, first="******** 0 0"),
    "cut off": xyz_frame(9)[:-150],
}


@pytest.mark.parametrize("tail", BLOW_UPS)
def test_frames_that_blew_up_are_failed_and_the_others_keep_their_rows(models, tail):
    sound = "".join(xyz_frame(seed) for seed in range(3))
    Path("sound.xyz").write_text(sound)
    dptrain_command("model-devi", "-s", "sound.xyz", "-f", 10, "--atomic", "-o", "sound.out")
    Path("md.xyz").write_text(sound + BLOW_UPS["flown"] + xyz_frame(0) + BLOW_UPS[tail])
    output = dptrain_command("model-devi", "-s", "md.xyz", "-f", 10, "--atomic")
    assert output.count("Warning") == 1 and "2 of the 6 frames" in output and "md.xyz frame 3" in output
    table = np.loadtxt("model_devi.out")
    assert table[:, 0].tolist() == [0, 10, 20, 30, 40, 50]
    np.testing.assert_allclose(table[[0, 1, 2, 4], 1:], np.loadtxt("sound.out")[[0, 1, 2, 0], 1:], rtol=1e-6)
    assert np.isposinf(table[[3, 5], 1:]).all()


@pytest.mark.parametrize(
    ("n_atoms", "spacings", "failed"),
    [
        (5, [1.5, 1e3, 1.6], [False, True, False]),  # a cluster that is scattered
        (5, [50, 60], [False, False]),  # atoms that were never bonded
        (2, [1.5, 3, 50], [False, False, False]),  # scans beyond the cutoff
        (3, [1.5, 3, 50], [False, False, False]),
    ],
)
def test_a_scattered_cluster_is_failed_but_scans_and_lone_atoms_are_not(models, n_atoms, spacings, failed):
    with Path("chain.xyz").open("w") as file:
        for spacing in spacings:
            file.write(f"{n_atoms}\n\n")
            file.writelines(f"O {spacing * atom} 0 0\n" for atom in range(n_atoms))
    dptrain_command("model-devi", "-s", "chain.xyz")
    assert np.isposinf(np.loadtxt("model_devi.out")[:, 4]).tolist() == failed


def test_data_without_a_sound_frame_is_refused(models):
    Path("nm.xyz").write_text(xyz_frame(0, scale=0.01))
    assert "Check that lengths are in Å" in dptrain_command("model-devi", "-s", "nm.xyz", status=1)
    assert not Path("model_devi.out").exists()
