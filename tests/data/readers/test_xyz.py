"""Extended XYZ as its specification, GPUMD and MACE write it, and the advice about its keys."""

import bz2
import gzip
import json
import lzma
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from inputs import dptrain_command, load_input

from dptrain.data import find
from dptrain.data.convention import AS_READ
from dptrain.data.digest import digests_of
from dptrain.data.find import find_systems
from dptrain.data.readers.xyz import read_xyz
from dptrain.data.system import Needs
from dptrain.errors import UserError

pytestmark = pytest.mark.usefixtures("scratch")

CELL = [[4, 0, 0], [1, 5, 0], [0.5, 2, 5]]  # its volume is 100
FORCES = [[0.1, 0.2, 0.3], [-0.1, -0.2, -0.3]]
VIRIAL = [[1, 6, 5], [6, 2, 4], [5, 4, 3]]
LATTICE = 'Lattice="4 0 0 1 5 0 0.5 2 5"'
VIRIAL_KEY = 'virial="1 6 5 6 2 4 5 4 3"'
STRESS_KEY = 'stress="-.01 -.02 -.03 -.04 -.05 -.06"'
OPPOSITE_STRESS_KEY = STRESS_KEY.replace("-", "")


def frame(keys=f"energy=-1.5 {VIRIAL_KEY}", column="forces"):
    return (
        f'2\n{LATTICE} Properties=species:S:1:pos:R:3:{column}:R:3 {keys} pbc="T T T"\n'
        "O 0 0 0 0.1 0.2 0.3\nH 1 0.5 0 -0.1 -0.2 -0.3\n"
    )


def read(text=None, name="a.xyz", labels=True, **keys):
    if text is not None:
        Path(name).write_text(text, encoding="utf-8")
    systems = find_systems([name], Needs(["O", "H"], labels=labels), None, keys)
    return [found for system in systems for found in system.all_frames()]


def assert_whole(frames, count):
    assert len(frames) == count
    for found in frames:
        np.testing.assert_array_equal(found.structure.box, CELL)
        np.testing.assert_array_equal(found.structure.coord, [[0, 0, 0], [1, 0.5, 0]])
        np.testing.assert_array_equal(found.labels["force"], FORCES)
        np.testing.assert_allclose(found.labels["virial"], VIRIAL)
        assert found.labels["energy"] == -1.5 and found.structure.atype.tolist() == [0, 1]


def advised(text, **keys):
    """The message that refuses a file, and its `label_keys`, which must be the same as its flags."""
    with pytest.raises(UserError) as refusal:
        read(text, **keys)
    message = str(refusal.value)
    table = json.loads(re.search(r'"label_keys": (\{.*?\})', message)[1])
    flags = [shlex.split(flag)[0] for flag in re.findall(r"--label-key (\S+)", message)]
    assert dict(flag.split("=") for flag in flags) == table
    return message, table


CLEAN = frame()
SPELLINGS = {
    "upper case": CLEAN.upper(),
    "lower case": CLEAN.lower(),
    "nested virial": frame("energy=-1.5 virial=[[1.0, 6, 5], [6, 2, 4], [5, 4, 3.]]"),
    "nested with spaces": frame("energy=-1.5 Virial = [ [1,6,5] , [6,2,4],[5,4,+3] ]"),
    "nested lattice": CLEAN.replace(LATTICE, f"Lattice={CELL}"),
    "nested stress": frame(f"energy=-1.5 stress={(np.array(VIRIAL) / -100).tolist()}"),
    "flat brackets": CLEAN.replace('"T T T"', "[T, T, True]").replace(VIRIAL_KEY, "virial=[1,2,3,4,5,6]"),
    "braces": re.sub('"(.*?)"', r"{\1}", CLEAN),
    "single quotes": CLEAN.replace('"', "'"),
    "padded quotes": re.sub('"(.*?)"', r'" \1 "', CLEAN),
    "quoted keys": CLEAN.replace("energy=-1.5", '"my key"=1 "energy"="-1.5"'),
    "fortran exponents": CLEAN.replace("-1.5", "-15D-1").replace("0.3", "3.0d-1").replace('"4 ', '"4d0 '),
    "json": frame(f'energy=-1.5 REF_virials="_JSON {VIRIAL}"'),
    "other arrays": frame(f'tags=[["a]", "energy=1"], [b, c]] energy=-1.5 n=[[1], [2]] {VIRIAL_KEY}'),
    "as ASE writes text": frame(f'smiles=[Na+].C=O ids=1,2 flag a= energy=-1.5 b="" {VIRIAL_KEY}'),
    "keys within text": frame(f'energy=-1.5 note="old \\" energy=7 weight=0" {VIRIAL_KEY}'),
    "apostrophes": frame(f"from=5'-AMP energy=-1.5 to=3'-AMP {VIRIAL_KEY}"),
    "byte-order marks": "\ufeff" + CLEAN,
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_frames(spelling):
    assert_whole(read(SPELLINGS[spelling] + CLEAN + SPELLINGS[spelling]), 3)


def soundness(text):
    """Whether each frame can be read, when the file is opened as `model-devi` opens it."""
    Path("a.xyz").write_text(text)
    (source,) = find.open_sources(["a.xyz"], Needs(["O", "H"], labels=False), keep_unreadable=True)
    return [bool(np.isfinite(record["coord"]).all()) for record in source.read(range(len(source.contents)))]


@pytest.mark.parametrize("sound", [CLEAN, "2\n\nO 0 0 0\nH 1 0.5 0\n"])
@pytest.mark.parametrize("junk", ["ERROR: Lost atoms\n", "ERROR: Lost atoms: 1\nLast command\n", "\0" * 99])
def test_junk_after_the_last_frame_is_no_fault_of_that_frame(sound, junk):
    assert soundness(sound + sound + junk) == [True, True, False]
    with pytest.raises(UserError, match="line 9: frame 2 should begin with its number of atoms"):
        read()


@pytest.mark.parametrize("damaged", ["ERROR: Lost atoms\n" + CLEAN, "\0\0" + CLEAN, "1" + CLEAN[1:]])
def test_frames_around_a_damaged_one_keep_their_numbers(damaged):
    assert soundness(CLEAN + damaged + CLEAN) == [True, False, True]


def test_three_numbers_are_the_diagonal_of_the_cell():
    (only,) = read(CLEAN.replace(LATTICE, "Lattice=[4, 5, 6]"))
    np.testing.assert_array_equal(only.structure.box, np.diag([4, 5, 6]))


def test_parameters_are_found_in_any_case():
    Path("a.xyz").write_text(frame("FParam=300 Charge=-1 SPIN=2", "APARAM"))
    (system,) = find_systems(["a.xyz"], Needs(["O", "H"], 1, 3, charge_spin=True))
    structure = system.frames([0])[0].structure
    assert structure.fparam.tolist() == [300] and structure.charge_spin.tolist() == [-1, 2]
    assert structure.aparam.tolist() == FORCES


def test_unnamed_columns_are_passed_over_only_if_no_labels_are_wanted():
    text = re.sub(r"Properties=\S+", "", CLEAN)
    assert read(text, labels=False)[0].structure.coord.tolist() == [[0, 0, 0], [1, 0.5, 0]]
    with pytest.raises(UserError, match="7 columns, and the frame has no Properties key"):
        read(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (frame("virial=[[1, 6, 5], [6, 2], [5, 4, 3]]"), "virial should be numbers"),
        (frame("virial=[[1, 6, 5], [6, 2, 4] energy=1"), "after virial= is not closed"),
        (frame('name="water energy=1'), "after name= is not closed"),
        (frame("energy -1.5"), "energy has 0 numbers"),
        (frame("energy=1 dft_energy=1 dft_energy=2"), "dft_energy is given more than once"),
        (frame('lattice="9 0 0 0 9 0 0 0 9"'), "lattice is given more than once"),
        (CLEAN.replace(LATTICE, "Lattice=[[4, 0], [0, 4]]"), "three vectors"),
        (CLEAN.replace("-0.2", "1_0"), 'line 4: an atom of frame 0 has "-0.1 1_0 -0.3" for forces'),
    ],
)
def test_a_malformed_frame_is_refused(text, message):
    with pytest.raises(UserError, match=message):
        read(text)


def test_other_encodings_are_read_where_that_changes_no_number():
    Path("a.xyz").write_text(CLEAN.replace("energy", "unit=Å energy"), encoding="latin-1")
    assert_whole(read(), 1)
    Path("a.xyz").write_text(CLEAN, encoding="utf-16")
    with pytest.raises(UserError, match="not UTF-8"):
        read()


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_compressed_files_are_read_up_to_any_damage(suffix, module):
    path = Path(f"a.xyz.{suffix}")
    packed = module.compress(2 * CLEAN.encode())
    path.write_bytes(packed + packed)
    assert_whole(read(name=path.name), 4)
    path.write_bytes(packed + packed[:20])
    with pytest.raises(UserError, match="cut short"):
        read(name=path.name)
    assert [isinstance(step, UserError) for step in read_xyz(path, labels=True)] == [False, False, True]


JOINED = (
    CLEAN + frame(f"Energy=-1.5 {STRESS_KEY}", "force") + frame(f"REF_energy=-1.5 REF_{VIRIAL_KEY}", "FORCES")
)


@pytest.mark.parametrize("keys", [{}, {"force": "forces"}, {"force": "Force"}])
def test_a_joined_file_keeps_every_label(keys):
    assert_whole(read(JOINED, **keys), 3)


@pytest.mark.parametrize(
    "text",
    [
        frame(f"energy=7 free_energy=-1.5 {VIRIAL_KEY}") + CLEAN,
        frame(f"REF_energy=-1.5 energy=7 {VIRIAL_KEY}") + frame(f"free_energy=-1.5 {VIRIAL_KEY}"),
        frame(f"energy=-1.5 {OPPOSITE_STRESS_KEY} {VIRIAL_KEY}"),
        frame(f'energy=-1.5 {VIRIAL_KEY} stress="1 1 1 0 0 0"') + frame(f"energy=-1.5 REF_{STRESS_KEY}"),
        frame(f"energy=7 REF_energy=-1.5 {VIRIAL_KEY} REF_{OPPOSITE_STRESS_KEY}"),
    ],
)
def test_the_advice_on_keys_that_differ_loses_and_flips_no_label(text):
    message, keys = advised(text)
    assert ("signs are opposite" in message) == (OPPOSITE_STRESS_KEY in text)
    assert_whole(read(text, **keys), text.count("Lattice"))


VASP_STRESS_KEY = 'stress="16.02 32.04 48.07 64.09 80.11 96.13"'  # in kbar, positive under compression


@pytest.mark.parametrize(
    ("stress", "reason"),
    [
        ('stress="-1.6 -3.2 -4.8 -6.4 -8.0 -9.6"', "name that unit with stress_unit"),
        ('stress="1 1 1 0 0 0"', "will count as having no virial"),
    ],
)
def test_a_stress_that_disagreed_with_the_virial_is_never_advised(stress, reason):
    message, keys = advised(frame(f"{VIRIAL_KEY} {stress}") + frame(f"energy=1 {stress}"))
    assert keys == {"virial": "virial"} and reason in message
    assert "virial,stress" not in dptrain_command("init", "a.xyz", "--label-key", "virial=virial")


def test_a_key_that_disagreed_with_the_reference_is_not_advised_and_is_read_with_a_warning():
    message, keys = advised(frame("REF_energy=-1.5 energy=7") + frame("energy=7"))
    assert keys == {"energy": "REF_energy"} and "1 frame has only energy" in message
    output = dptrain_command("init", "a.xyz", "--label-key", "energy=REF_energy,energy")
    assert "1 frame has energy read as the energy" in output


def test_a_listed_stress_of_the_opposite_sign_is_read_with_a_warning():
    Path("a.xyz").write_text(frame(f"{VIRIAL_KEY} dft_{VASP_STRESS_KEY}") + frame(f"dft_{VASP_STRESS_KEY}"))
    output = dptrain_command("pack", "a.xyz", "-o", "a.h5", "--label-key", "virial=virial,dft_stress")
    assert "dft_stress has the opposite sign" in output


@pytest.mark.parametrize("stress", [OPPOSITE_STRESS_KEY, VASP_STRESS_KEY])
def test_a_stress_of_doubtful_sign_is_never_advised(stress):
    text = frame(f"{VIRIAL_KEY} {stress}") + frame(f"energy=1 {stress}")
    message, keys = advised(text)
    assert keys == {"virial": "virial"} and "1 frame has only a stress" in message
    assert ["virial" in found.labels for found in read(text, **keys)] == [True, False]
    output = dptrain_command("init", "a.xyz", "--label-key", "virial=virial")
    assert "1 frame has stress but not virial" in output and "virial,stress" not in output


@pytest.mark.parametrize("keys", [{"virial": "dft_virial,dft_Stress"}, {"stress": "dft_stress,dft_virial"}])
def test_a_list_of_keys_may_mix_virials_and_stresses(keys):
    text = frame(f"energy=-1.5 dft_{VIRIAL_KEY}") + frame(f"energy=-1.5 dft_{STRESS_KEY}")
    assert_whole(read(text, **keys), 2)


def test_labels_under_another_spelling_change_the_digest_that_0_2_0_stored():
    def digest_of_sample(column):
        Path("a.xyz").write_text(CLEAN + frame(column=column) + CLEAN * 3)  # frame 1 is not in the sample
        (source,) = find.open_sources(["a.xyz"], Needs(["O", "H"]), None, {"force": "forces"})
        return digests_of({source: AS_READ})[0]

    assert digest_of_sample("forces") != digest_of_sample("force")


def test_a_named_key_does_not_drop_the_labels_of_frames_that_have_a_usual_one():
    text = frame(f"dft=-1.5 {VIRIAL_KEY}", "f") + frame(f"dft=-1.5 {VIRIAL_KEY}")
    _, keys = advised(text, energy="dft", force="f")
    assert keys == {"energy": "dft", "force": "f,forces"}
    assert_whole(read(text, **keys), 2)


def test_a_key_that_holds_other_values_does_not_stand_in_for_the_named_one(monkeypatch):
    monkeypatch.setattr(find, "PARSED_IN_MEMORY", 0)
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
    frames = read(frame("dft=-1.5 energy=7") + frame("energy=7"), energy="dft")
    assert [found.labels.get("energy") for found in frames] == [-1.5, None]
    assert "1 frame has energy but not dft" in dptrain_command("init", "a.xyz", "--label-key", "energy=dft")


def terms():
    return load_input(Path("input.yaml"))[0].loss.active_terms()


def test_init_stops_at_a_column_that_looks_like_forces():
    Path("a.xyz").write_text(frame("energy=1 config_type=bulk dft_virial=[1,2,3,4,5,6]", "dft_forces"))
    output = dptrain_command("init", "a.xyz", status=1)
    assert "the column dft_forces, and the key dft_virial." in output
    assert not Path("input.yaml").exists()
    output = dptrain_command("init", "a.xyz", *re.search(r"(--label-key) (force=\S+)", output).groups())
    assert terms() == ["e", "f"] and "Warning" not in output and "dft_virial" in output
    Path("input.yaml").unlink()
    dptrain_command("init", "a.xyz", "--no-forces")
    assert terms() == ["e"]


def test_init_does_not_call_a_listed_key_unread():
    Path("a.xyz").write_text(frame("free_energy=-1.5 energy=-1.4") + frame("energy=-1.5"))
    output = dptrain_command("init", "a.xyz", "--label-key", "energy=free_energy,energy")
    assert "Not read" not in output and "Warning" not in output


def test_the_flag_that_init_advises_for_a_large_stress_names_only_its_file():
    Path("a b.xyz").write_text(frame(f"energy=1 {VASP_STRESS_KEY}"))
    Path("c.xyz").write_text(frame(f"energy=1 {STRESS_KEY}"))
    output = dptrain_command("init", "a b.xyz", "c.xyz", status=1)
    dptrain_command("init", "a b.xyz", "c.xyz", *shlex.split(re.search(r"takes (.*)\.", output)[1]))
    assert load_input(Path("input.yaml"))[0].training.training_data.stress_unit == {"a b.xyz": "kbar"}


def test_init_does_not_advise_a_gradient_as_the_force():
    Path("a.xyz").write_text(frame(column="gradients"))
    output = dptrain_command("init", "a.xyz", status=1)
    assert "minus the force" in output and "force=gradients" not in output


@pytest.mark.parametrize(
    ("text", "warning"),
    [(frame(column="f"), "has no forces"), (frame(column="f") + CLEAN, "forces in only 1 of its 2 frames")],
)
def test_init_warns_of_missing_forces(text, warning):
    Path("a.xyz").write_text(text)
    output = dptrain_command("init", "a.xyz")
    assert warning in output and "Not read: the column f." in output
