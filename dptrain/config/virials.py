"""The keys that say how data has written its stresses and virials."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator

from dptrain.config.values import Expect

# The "own" unit, sign and order are those in which dptrain computes.
GPA_PER_OWN_UNIT = 160.21766208
OWN_UNIT = "eV/Å^3"
# The size of each unit in eV/Å³.
STRESS_UNITS = {
    OWN_UNIT: 1.0,
    "GPa": 1 / GPA_PER_OWN_UNIT,
    "kbar": 0.1 / GPA_PER_OWN_UNIT,
    "MPa": 1e-3 / GPA_PER_OWN_UNIT,
    "bar": 1e-4 / GPA_PER_OWN_UNIT,
}
OWN_SIGN = "as_given"
OPPOSITE_SIGN = "opposite"
OWN_ORDER = "yz xz xy"

_OWN_UNIT_SPELLING = re.compile(r"ev ?/ ?(a|å|ang|angstrom)(\^?3|³|\*\*3)", re.IGNORECASE)


def parse_unit(text: str) -> str:
    """Return the main spelling of a unit of stress."""
    if _OWN_UNIT_SPELLING.fullmatch(text):
        return OWN_UNIT
    for unit in STRESS_UNITS:
        if unit.lower() == text.lower():
            return unit
    raise ValueError(f"must be one of {', '.join(STRESS_UNITS)}")


def parse_order(text: str) -> str:
    """Return the main spelling of an order of the shear terms, in which zx is xz."""
    terms = ["".join(sorted(term)) for term in text.lower().replace(",", " ").split()]
    if sorted(terms) != sorted(OWN_ORDER.split()):
        raise ValueError('must name each shear term once, as in "xy yz xz"')
    return " ".join(terms)


def _one_or_by_path(words: str) -> Expect:
    """Return the words for a key that takes one value for all the data, or a value for each path."""
    return Expect(f"{words}; or a table with one of those for each file or folder")


_Unit = Annotated[str, AfterValidator(parse_unit)]
_Sign = Literal["as_given", "opposite"]
_Order = Annotated[str, AfterValidator(parse_order)]

StressUnit = Annotated[_Unit | dict[str, _Unit], _one_or_by_path(f"one of {', '.join(STRESS_UNITS)}")]
VirialSign = Annotated[_Sign | dict[str, _Sign], _one_or_by_path(f'"{OWN_SIGN}" or "{OPPOSITE_SIGN}"')]
ShearOrder = Annotated[
    _Order | dict[str, _Order], _one_or_by_path('the three shear terms in some order, such as "xy yz xz"')
]
