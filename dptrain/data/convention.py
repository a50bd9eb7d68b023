"""Correcting virials for the unit, sign and order of shear terms that an input states for its data."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from dptrain.config.data import DataConfig
from dptrain.config.virials import OPPOSITE_SIGN, OWN_ORDER, OWN_UNIT, STRESS_UNITS
from dptrain.data.faults import OnFault
from dptrain.data.source import BIT, Source
from dptrain.errors import UserError
from dptrain.graph.structure import Floats

# The row and column of each shear term.
_SHEAR_INDEX = {"yz": (1, 2), "xz": (0, 2), "xy": (0, 1)}


class Convention(NamedTuple):
    """How one file or folder has written its virials. A key of the input that does not cover it is None."""

    stress_unit: str | None = None
    virial_sign: str | None = None
    shear_order: str | None = None

    @property
    def unit_in_ev(self) -> float:
        """The size of the unit of stress, in eV/Å³."""
        return STRESS_UNITS[self.stress_unit or OWN_UNIT]

    @property
    def sign(self) -> int:
        return -1 if self.virial_sign == OPPOSITE_SIGN else 1

    @property
    def order(self) -> list[str]:
        """The shear terms that stand in the places of yz, xz and xy."""
        return (self.shear_order or OWN_ORDER).split()

    def corrected(self, virial: Floats, *, from_stress: bool) -> Floats:
        """Return a (3, 3) virial as dptrain defines it. The unit applies only if it was given as a stress."""
        if self == AS_READ:
            return virial
        result = virial.copy()
        for place, term in zip(OWN_ORDER.split(), self.order, strict=True):
            result[_SHEAR_INDEX[term]] = virial[_SHEAR_INDEX[place]]
            result.T[_SHEAR_INDEX[term]] = virial.T[_SHEAR_INDEX[place]]
        return result * self.sign * (self.unit_in_ev if from_stress else 1)


AS_READ = Convention()


def conventions_of(
    sources: Sequence[Source], data: DataConfig, root: Path, report: OnFault
) -> dict[Source, Convention]:
    """Return the convention of each source, and report any part of the keys that applies to no frame.

    Args:
        root: The folder from which the paths in `data` start.
    """
    stated: dict[Source, dict[str, str]] = {source: {} for source in sources}
    for key in Convention._fields:
        setting = getattr(data, key)
        if setting is None or not sources:
            continue
        covered = _covered(sources, setting, root)
        for path, members in covered.items():
            value = setting if path is None else setting[path]
            if fault := _lack_of_effect(key, value, path, members):
                report(UserError(fault))
            for source in members:
                stated[source][key] = value
    return {source: Convention(**keys) for source, keys in stated.items()}


def _covered(
    sources: Sequence[Source], setting: str | Mapping[str, str], root: Path
) -> dict[str | None, list[Source]]:
    """Return the sources at or below each path of a table, with the innermost paths last.

    A single value covers all sources, under None.
    """
    if isinstance(setting, str):
        return {None: list(sources)}
    below: dict[Path, list[Source]] = {}
    for source in sources:
        for place in _enclosing(source.name):
            below.setdefault(place, []).append(source)
    places = {path: (root / path).resolve() for path in setting}
    outermost_first = sorted(setting, key=lambda path: (len(places[path].parts), len(path)))
    return {path: below.get(places[path], []) for path in outermost_first}


def _enclosing(name: str) -> set[Path]:
    """Return a source's own place, its HDF5 file if it is a group of one, and the folders above it."""
    path = Path(name)
    return {place.resolve() for place in (path, Path(name.partition("#/")[0]), *path.parents)}


def _lack_of_effect(key: str, value: str, path: str | None, sources: Sequence[Source]) -> str | None:
    """Say why a value cannot be honoured, if it cannot."""
    if not sources:
        return f"{key} names {path}, which holds none of the systems."
    where = "" if path is None else f" of {path}"
    if not any((source.contents & BIT["virial"]).any() for source in sources):
        return f"{key} is given, but no frame{where} has a stress or a virial."
    converts = key == "stress_unit" and value != OWN_UNIT
    if converts and not any((source.contents & BIT["from_stress"]).any() for source in sources):
        return (
            f"stress_unit is {value}, but no frame{where} has a stress from an XYZ or .traj file. "
            "Virials must be given in eV."
        )
    return None
