"""The tables, JSON and worst frames of `test`."""

import gc
import json
import re
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from ase import units
from inputs import dptrain_command, save_model, write_labelled

import dptrain
from dptrain.deploy.predictor import AnyPredictor, Output

SIZES = {"data/big": (20, 2), "data/small": (3, 7)}


@pytest.fixture
def errors(scratch):
    """Prediction less label for each system, from the Python interface."""
    model = dptrain.load(save_model())
    result = {}
    for name, (n_atoms, n_frames) in SIZES.items():
        write_labelled(
            name, n_atoms, n_frames, periodic=True, labels=["energy", "force", "virial", "atom_ener"]
        )
        data = {path.stem: np.load(path) for path in Path(name).glob("set.000/*.npy")}
        atype = np.loadtxt(f"{name}/type.raw")
        box = data["box"].reshape(-1, 3, 3)
        out = model.predict(data["coord"].reshape(n_frames, -1, 3), atype, box)
        virial = out.virial.reshape(-1, 9) - data["virial"]
        result[name] = {
            "atype": atype,
            "energy_per_atom": (out.energy - data["energy"])[:, None] / n_atoms,
            "force": out.force - data["force"].reshape(n_frames, -1, 3),
            "virial_per_atom": virial / n_atoms,
            "stress": virial / abs(np.linalg.det(box))[:, None] / units.GPa,
            "atom_energy": out.atom_energy - data["atom_ener"],
        }
    return result


def report(*arguments):
    text = dptrain_command("test", "-s", "data", "--json", "report.json", *arguments)
    return text, json.loads(Path("report.json").read_text())


def pooled(parts):
    values = np.concatenate([np.ravel(part) for part in parts])
    return pytest.approx({"mae": np.abs(values).mean(), "rmse": np.sqrt(np.mean(values**2))}, rel=1e-6)


def test_json_has_each_system_each_element_and_totals_that_count_every_component(errors):
    found = report("-a")[1]
    assert [(system["name"], system["frames"], system["atoms"]) for system in found["systems"]] == [
        ("data/big", 2, 40),
        ("data/small", 7, 21),
    ]
    for key in ("energy_per_atom", "force", "virial_per_atom", "stress", "atom_energy"):
        assert found["total"][key] == pooled(system[key] for system in errors.values())
        for system in found["systems"]:
            assert system[key] == pooled([errors[system["name"]][key]])
    for kind, element in enumerate("OHC"):
        for key in ("force", "atom_energy"):
            own = [system[key][:, system["atype"] == kind] for system in errors.values()]
            assert found["total"]["elements"][element][key] == pooled(own)
            assert found["systems"][0]["elements"][element][key] == pooled(own[:1])
    assert (found["units"]["stress"], found["model"]) == ("GPa", "frozen_model.dp")
    assert json.loads(dptrain_command("test", "-s", "data", "-a", "--json", "-", "-v", "ERROR")) == found


def test_tables_show_the_same_figures_and_deepmds_totals_come_last(errors):
    text, found = report()
    row = re.search(r"^(.*)  all systems$", text, re.MULTILINE)[1].split()
    scales = {"energy_per_atom": 1000, "force": 1000, "virial_per_atom": 1000, "stress": 1}
    expected = [
        found["total"][key][kind] * scale for key, scale in scales.items() for kind in ("mae", "rmse")
    ]
    assert list(map(float, row)) == pytest.approx([9, *expected], rel=1e-3)
    hydrogen = found["total"]["elements"]["H"]
    assert list(map(float, re.search(r"^(.*)  H$", text, re.MULTILINE)[1].split())) == pytest.approx(
        [hydrogen["atoms"], 1000 * hydrogen["force"]["mae"], 1000 * hydrogen["force"]["rmse"]], rel=1e-3
    )
    assert dptrain_command("test", "-s", "data").splitlines()[-1].startswith("Stress RMSE")


def test_the_worst_frames_keep_their_numbers_in_a_shuffle(errors):
    text, found = report("--worst", 3, "--shuffle-test", "-r", 1)
    for key in ("energy_per_atom", "force", "virial_per_atom", "stress"):
        frames = [
            (np.sqrt(np.mean(error**2)), name, number)
            for name in errors
            for number, error in enumerate(errors[name][key])
        ]
        assert [(row["error"], row["source"], row["frame"]) for row in found["worst_frames"][key]] == [
            (pytest.approx(error, rel=1e-6), *place) for error, *place in sorted(frames, reverse=True)[:3]
        ]
    first = found["worst_frames"]["force"][0]
    lengths = np.linalg.norm(errors[first["source"]]["force"][first["frame"]], axis=1)
    assert (first["atom"], first["atom_error"]) == (lengths.argmax(), pytest.approx(lengths.max()))
    assert f"{first['source']} frame {first['frame']}; atom {first['atom']} " in text
    assert "worst" not in report("--worst", 0)[0]


def test_a_label_that_a_system_lacks_is_left_out_there(errors):
    write_labelled("data/z\nforces", 6, 2, periodic=False, labels=["force"])
    text, found = report("-d", "detail")
    assert found["systems"][2].keys() == {"name", "frames", "atoms", "force", "elements"}
    assert found["total"]["energy_per_atom"] == pooled(
        system["energy_per_atom"] for system in errors.values()
    )
    assert re.search(r"^ +2 +- +-( +[0-9.]+){2}( +-){4}  data/z\\nforces$", text, re.MULTILINE)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--json", "input.json"], "is no report of"),
        (["--json", "data"], "is a folder"),
        (["--plot", "input.json"], "must be .png, .pdf or .svg"),
        (["--plot", "input.json/test.png"], "not a folder that you can write to"),
        (["-d", "input.json/detail"], "not a folder that you can write to"),
    ],
)
def test_outputs_are_checked_before_any_work(scratch, arguments, message):
    Path("data").mkdir()
    Path("input.json").write_text('{"model": {}}')
    assert message in dptrain_command("test", *arguments, status=1)
    assert Path("input.json").read_text() == '{"model": {}}'


@pytest.mark.parametrize(
    "command",
    [
        ["test", "--json", "-d", "detail"],
        ["predict", "-o", "{}.out.xyz"],
        ["predict", "-o", "{}_labelled", "--descriptor"],
        ["eval-desc"],
        ["model-devi", "-m", "frozen_model", "--real_error", "--atomic"],
    ],
)
@pytest.mark.slow
def test_memory_does_not_grow_with_the_frames(scratch, monkeypatch, command):
    def zeros(self, structures, **wanted):
        """Stand in for the model, whose time would only allow a few frames."""
        gc.collect()  # np.savetxt leaves cycles, which Python collects when it sees fit
        for cell in structures:
            yield Output(np.float64(0), cell.coord * 0, np.eye(3), cell.atype * 0.0, None, cell.coord)

    monkeypatch.setattr(AnyPredictor, "evaluate", zeros)
    monkeypatch.setattr("dptrain.deploy.memory._CPU_CHUNK_ATOMS", 4 * 200)
    monkeypatch.setattr("dptrain.data.find.CHECKED_ON_OPENING", 0)
    # Choosing a table takes a fixed amount, which only the longer run would pay.
    monkeypatch.setattr("dptrain.deploy.workload._ATOMS_FOR_TABLE", np.inf)
    save_model()

    def peak(n_frames, name):
        write_labelled(name, 200, n_frames, periodic=True)
        tracemalloc.start()
        dptrain_command(*(word.format(name) for word in command), "-s", name)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    gc.freeze()  # so that collecting is quick
    try:
        # The least of three leaves out what happens once, such as the growth of Python's own tables.
        few, many = (min(peak(n, f"{n}{turn}") for turn in "abc") for n in (8, 72))
    finally:
        gc.unfreeze()
    assert many - few < 64 * 200 * 3 * 8 / 3  # a third of the further frames' positions
