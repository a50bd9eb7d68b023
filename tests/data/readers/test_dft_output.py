"""Reading the output of DFT codes: the labels in eV and Å, and the steps that are left out."""

import gzip
import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import dft_outputs as made
import numpy as np
import pytest
from inputs import dptrain_command, whole_input
from systems import write_system

from dptrain.data import find
from dptrain.data.find import find_systems
from dptrain.data.system import Needs
from dptrain.errors import UserError

NEEDS = Needs(["O", "H"])
VASP = {"OUTCAR": partial(made.outcar, ml=True), "vasprun.xml": made.vasprun}


@pytest.fixture(autouse=True)
def cache(scratch, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(scratch / ".cache"))


def read(path, needs=NEEDS, **keys):
    return [frame for system in find_systems([str(path)], needs, None, keys) for frame in system.all_frames()]


def check(systems, status=0, **keys):
    config = whole_input(systems, validation_data=None)
    config["training"]["training_data"] |= keys
    Path("input.json").write_text(json.dumps(config))
    return dptrain_command("check", "input.json", status=status)


def assert_steps(frames, steps, *, periodic=True):
    assert [frame.source[1] for frame in frames] == steps
    for frame, step in zip(frames, steps, strict=True):
        assert frame.structure.atype.tolist() == [0, 1, 1]
        np.testing.assert_allclose(frame.structure.coord, made.POSITIONS[step], atol=1e-6)
        np.testing.assert_allclose(frame.labels["energy"], made.FREE_ENERGIES[step], rtol=1e-6)
        np.testing.assert_allclose(frame.labels["force"], made.FORCES[step], atol=1e-6)
        if periodic:
            np.testing.assert_allclose(frame.structure.box, made.CELL, atol=1e-6)
            # A compressed cell has a positive virial, whichever hand its vectors have.
            virial = made.KILOBARS[step] * made.KILOBAR * made.VOLUME
            np.testing.assert_allclose(frame.labels["virial"], virial, rtol=1e-6, atol=1e-8)
        else:
            assert frame.structure.box is None and "virial" not in frame.labels


@pytest.mark.parametrize("name", VASP)
@pytest.mark.parametrize(("steps", "kept"), [("ccc", [0, 1, 2]), ("ucm", [1]), ("mmc", [2]), ("cmc", [0, 2])])
def test_vasp_steps_keep_their_numbers(name, steps, kept):
    Path(name).write_text(VASP[name](steps))
    assert_steps(read(name), kept)


@pytest.mark.parametrize("name", VASP)
def test_left_out_steps_are_counted_on_every_start(name, monkeypatch):
    monkeypatch.setattr(find, "PARSED_IN_MEMORY", 0)
    Path(name).write_text(VASP[name]("ucm"))
    for _ in ("cold", "warm"):
        output = check([name])
        assert f"1 step whose electronic loop did not converge: {name} (frame 0)" in output
        assert f"machine-learned force field (ML_LMLFF) computed: {name} (frame 2)" in output
        assert "damaged" not in output and "cut short" not in output


@pytest.mark.parametrize("name", VASP)
def test_either_vasp_energy_can_be_chosen(name):
    Path(name).write_text(made.outcar("uc") if name == "OUTCAR" else made.vasprun("uc", pstress=50.0))
    shifts = {"free_energy": 0, "free_energy,energy": 0}
    shifts |= dict.fromkeys(["energy", "energy,REF_energy", "dft, Energy"], made.ENTROPY_TERM)
    for key, shift in shifts.items():
        (frame,) = read(name, energy=key)
        assert frame.labels["energy"] == pytest.approx(made.FREE_ENERGIES[1] + shift, abs=1e-4)
    with pytest.raises(UserError, match="has sigma0, the key given for energy"):
        read(name, energy="sigma0")


def test_exclusions_and_messages_count_frames_as_the_file_does():
    Path("OUTCAR").write_text(made.outcar("ucc").replace(f"{made.FORCES[2, 0, 0]:.9f}", "NaN"))
    assert '"exclude_frames": {"OUTCAR": [2]}' in check(["OUTCAR"], status=1)
    assert "1, of 3 atoms" in check(["OUTCAR"], exclude_frames={"OUTCAR": [0, 2]})


def test_unconverged_structures_serve_commands_that_need_no_labels():
    Path("OUTCAR").write_text(made.outcar("ucu"))
    assert len(read("OUTCAR", Needs(["O", "H"], labels=False))) == 3


def test_a_file_without_a_usable_step_stops_only_a_run_that_has_no_other():
    Path("OUTCAR.a").write_text(made.outcar("uu"))
    with pytest.raises(UserError, match=r"no frame that can be used.\nLeft out 2 steps"):
        read(".")
    Path("OUTCAR.b").write_text(made.outcar("cuc"))
    assert "Left out 3 steps" in check(["."], exclude_frames={"OUTCAR.a": [0]})
    assert "2 frames" in dptrain_command("pack", ".", "-o", "all.hdf5")
    energies = [frame.labels["energy"] for frame in read("all.hdf5")]
    assert energies == made.FREE_ENERGIES[[0, 2]].tolist()


@pytest.mark.parametrize("name", VASP)
def test_a_killed_job_gives_whole_steps_only(name):
    text = VASP[name]("cc")
    counts = set()
    for length in range(len(text) - 30, len(text) // 2, -97):
        Path(name).write_text(text[:length])
        try:
            frames = read(name)
        except UserError as error:
            assert "cut short" in str(error)
        else:
            assert_steps(frames, list(range(len(frames))))
            counts.add(len(frames))
    assert 1 in counts
    Path(name).write_text(text[:-200])
    assert "only complete steps are read" in check([name])


def test_joined_and_compressed_outcars():
    killed = made.outcar("cc", finished=False)[:-150]
    Path("OUTCAR.gz").write_bytes(
        gzip.compress((killed + made.outcar("uc", potentials=("H.75", "O_s"))).encode())
    )
    frames = read("OUTCAR.gz")
    assert [(frame.source[1], frame.structure.atype.tolist()) for frame in frames] == [
        (0, [0, 1, 1]),
        (2, [1, 0, 0]),
    ]
    Path("OUTCAR.gz").write_bytes(Path("OUTCAR.gz").read_bytes()[:-40])
    with pytest.raises(UserError, match=r"OUTCAR\.gz is cut short"):
        read("OUTCAR.gz")


def test_an_overflowed_stress_costs_only_the_virial():
    Path("OUTCAR").write_text(made.outcar("c").replace(f"{made.KILOBARS[0, 0, 0]:.9f}", "*" * 12))
    assert read("OUTCAR")[0].labels.keys() == {"energy", "force"}


@pytest.mark.parametrize(
    "write",
    [
        made.write_espresso,
        partial(made.write_espresso, hybrid=True),
        made.write_cp2k,
        partial(made.write_cp2k, version=2025),
        made.write_abacus,
    ],
)
def test_single_points_of_other_codes(write):
    Path("run").mkdir()
    path = write("run")
    path.with_name("coord.xyz").write_text("1\n\nO 0 0 0\n")
    assert_steps(read(path), [0])
    assert_steps(read("."), [0])


@pytest.mark.parametrize("changed", [made.POSITIONS[0, 1, 0], made.CELL[1, 1]])
def test_an_espresso_input_that_changed_after_the_run_is_refused(changed):
    alat = 10 * made.BOHR
    structure = "     celldm(1)=  10.000000\n     crystal axes: (cart. coord. in units of alat)\n"
    structure += made.rows(made.CELL / alat, "    a(1) = (", " )", "10.6f")
    structure += "\n     site n.     atom                  positions (alat units)\n"
    structure += made.rows(made.POSITIONS[0] / alat, "    1    H1  tau(   1) = (", " )", "11.7f")
    path = made.write_espresso(".")
    path.write_text(path.read_text().replace("starts\n", f"starts\n{structure}\n"))
    assert_steps(read(path), [0])
    given = path.with_suffix(".in")
    given.write_text(given.read_text().replace(f"{changed:.9f}", f"{changed + 0.01:.9f}"))
    with pytest.raises(UserError, match=r"scf\.in has another structure than its output"):
        read(path)


def test_trajectories_of_other_codes_lose_their_unconverged_steps():
    assert_steps(read(made.write_abacus(".", "md", "cuc")), [0, 2])
    assert_steps(read(made.write_gaussian(".", "ucc")), [1, 2], periodic=False)


@pytest.mark.parametrize(
    ("write", "change", "message"),
    [
        (made.write_espresso, lambda text: text * 2, "several steps.*ase convert"),
        (made.write_espresso, lambda text: text[:35] + "convergence NOT achieved", "did not converge"),
        (
            made.write_cp2k,
            lambda text: text.replace("run converged", "run NOT converged"),
            "did not converge",
        ),
        (made.write_cp2k, lambda text: text + text.partition("\n")[2], "has 2 steps"),
        (made.write_gaussian, lambda text: text + " E2 = -0.2D+00 EUMP2 = -0.76D+02\n", "SCF energy"),
        (made.write_abacus, lambda text: " !! convergence has not been achieved @_@\n", "did not converge"),
    ],
)
def test_runs_that_would_give_wrong_labels_are_refused(write, change, message):
    path = write(".")
    path.write_text(change(path.read_text()))
    with pytest.raises(UserError, match=message):
        read(path)
    Path("OUTCAR").write_text(made.outcar("c"))
    output = check(["."])
    assert str(path) in output and "1, of 3 atoms" in output


def test_deepmd_kit_data_is_read_without_ase_and_dpdata():
    write_system("data", atype=np.array([0]), coord=np.zeros((1, 1, 3)), box=made.CELL[None], type_map=["O"])
    Path("train.log").write_text("a log")
    program = (
        "import sys; sys.modules.update(ase=None, dpdata=None); from dptrain.data.find import *; "
        "print(len(find_systems(['.'], Needs(['O']))))"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "1\n", done.stderr
