"""What stored files and reports rely on in the tables that derive from the targets."""

from dptrain.data.source import BIT, WEIGHTED_LABELS
from dptrain.metrics import BY_LETTER, QUANTITIES

FIELDS_OF_RELEASED_FILES = [
    "coord",
    "box",
    "pbc",
    "fparam",
    "aparam",
    "charge_spin",
    "energy",
    "force",
    "virial",
    "atom_ener",
    "atom_pref",
    "atom_ener_coeff",
    "label_weights",
    "from_stress",
]


def test_fields_keep_the_bits_and_the_order_that_packed_files_store():
    assert list(BIT.items())[:14] == [(name, 1 << n) for n, name in enumerate(FIELDS_OF_RELEASED_FILES)]
    assert WEIGHTED_LABELS == ("energy", "force", "virial", "atom_ener")


def test_each_field_has_its_own_bit_in_a_mask_of_32():
    assert len(set(BIT.values())) == len(BIT)
    assert max(BIT.values()) < 1 << 32


def test_units_and_columns_follow_from_the_targets():
    units = {letter: quantity.milli_unit.name for letter, quantity in BY_LETTER.items()}
    assert units == {"E": "meV/atom", "F": "meV/Å", "V": "meV/atom", "S": "meV/Å³"}
    assert QUANTITIES["e_peratom"].components == ["e"]
    assert QUANTITIES["s"].components[:4] == ["sxx", "sxy", "sxz", "syx"]
