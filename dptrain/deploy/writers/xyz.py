"""Extended XYZ, under the keys that ASE, dpdata and dptrain read, with every digit of each number."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import quote

import numpy as np

from dptrain.data.frame import Frame
from dptrain.data.predictions import CREDIT_KEY
from dptrain.errors import UserError
from dptrain.files import replacing
from dptrain.graph.structure import Floats

_SYMBOLS = (
    "X H He Li Be B C N O F Ne Na Mg Al Si P S Cl Ar K Ca Sc Ti V Cr Mn Fe Co Ni Cu Zn Ga Ge As Se Br Kr "
    "Rb Sr Y Zr Nb Mo Tc Ru Rh Pd Ag Cd In Sn Sb Te I Xe Cs Ba La Ce Pr Nd Pm Sm Eu Gd Tb Dy Ho Er Tm Yb Lu "
    "Hf Ta W Re Os Ir Pt Au Hg Tl Pb Bi Po At Rn Fr Ra Ac Th Pa U Np Pu Am Cm Bk Cf Es Fm Md No Lr "
    "Rf Db Sg Bh Hs Mt Ds Rg Cn Nh Fl Mc Lv Ts Og"
)
_COLUMNS = {
    "force": "forces",
    "atom_ener": "atom_ener",
    "atom_virial": "atom_virial",
    "descriptor": "descriptor",
}


def write_xyz(path: Path, frames: Iterable[Frame], type_map: list[str], credit: str) -> None:
    with replacing(path) as scratch, scratch.open("w", encoding="utf-8") as file:
        for frame in frames:
            file.writelines(f"{line}\n" for line in _lines(frame, type_map, credit))


def _lines(frame: Frame, type_map: list[str], credit: str) -> Iterator[str]:
    structure, labels = frame.structure, frame.labels
    species = [type_map[kind] for kind in structure.atype.tolist()]
    if odd := sorted(set(species).difference(_SYMBOLS.split())):
        raise UserError(
            f'{structure.origin} has the type "{odd[0]}", and XYZ takes only symbols of elements. '
            "Give -o a folder's name, for deepmd/npy."
        )
    arrays = {"pos": structure.coord, **{key: labels.get(name) for name, key in _COLUMNS.items()}}
    arrays["aparam"] = structure.aparam
    columns = {key: array.reshape(len(species), -1) for key, array in arrays.items() if array is not None}

    keys, box = {}, structure.box
    if box is not None:
        keys["Lattice"] = _numbers(box)
    keys["Properties"] = "species:S:1" + "".join(f":{key}:R:{each.shape[1]}" for key, each in columns.items())
    keys["energy"] = _numbers(labels["energy"])
    if box is not None:
        keys["virial"] = _numbers(labels["virial"].T)  # ASE reads it column by column
        if all(structure.pbc):
            keys["stress"] = _numbers(labels["virial"].T / -abs(np.linalg.det(box)))
    for name in ("fparam", "charge_spin"):
        if (value := getattr(structure, name)) is not None:
            keys[name] = _numbers(value)
    keys["pbc"] = " ".join("T" if box is not None and each else "F" for each in structure.pbc)
    keys[CREDIT_KEY] = _text(credit)
    keys["origin"] = _text("{} frame {}".format(*frame.source))

    yield str(len(species))
    yield " ".join(f'{key}="{text}"' if " " in text else f"{key}={text}" for key, text in keys.items())
    for symbol, row in zip(species, np.hstack(list(columns.values())), strict=True):
        yield f"{symbol:<2} {_numbers(row)}"


def _numbers(values: Floats) -> str:
    return " ".join(map(repr, np.ravel(values).tolist()))


def _text(text: str) -> str:
    """Percent-encoded where it could end the value or pass for a key. Readers differ on backslashes."""
    return "".join(
        each if each.isprintable() and each not in "\"'\\=%" else quote(each, errors="surrogateescape")
        for each in text
    )
