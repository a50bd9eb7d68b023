"""Reading and writing a `.pt2` package, without running any of its code.

A package is torch's archive of one AOTInductor program, in the form that DeePMD-kit loads. All its members
lie in the folder `model`.

| Member | Content |
| --- | --- |
| `data/aotinductor/model/` | The program: its library, its weights and the libraries that it needs |
| `extra/metadata.json` | What DeePMD-kit has to know of the model and the program |
| `dptrain/dptrain.json` | The manifest: the format, the machine that built the code, and the table's size |
| `dptrain/model.dp` | The whole model, from which the code can be built again |
| `dptrain/extra/forward_lower_with_comm.pt2` | The archive of the program for several ranks, if any |

torch reads every member of `extra` as text, so binary files lie elsewhere. DeePMD-kit finds its members by
the ends of their paths. Format 1 had the manifest and the model in `archive/extra`.
"""

import io
import json
import lzma
import math
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from dptrain.data.faults import cause
from dptrain.errors import UserError
from dptrain.formats.dp.container import is_hdf5
from dptrain.formats.dp.model import read_dp, write_dp
from dptrain.formats.stored import StoredModel
from dptrain.graph.graph import MIN_SIZE
from dptrain.model.potential import Potential

SUFFIX = ".pt2"
FORMAT = 2
PROGRAM = "model"  # the name under which DeePMD-kit asks for a program
CONSTANTS_SUFFIX = ".blob"  # of the file in which a program has its weights
# DeePMD-kit's names for the fields of `EngineOutputs`. It passes over the last two.
OUTPUT_KEYS = (
    "energy_redu",
    "energy_derv_r",
    "energy_derv_c_redu",
    "energy",
    "energy_derv_c",
    "dptrain_descriptor",
    "dptrain_position",
)

# The exceptions that come of a damaged archive, or of one whose content is not as expected.
ZIP_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    OSError,
    RuntimeError,
    LookupError,
    TypeError,
    ValueError,
    OverflowError,
)

_OWN_FOLDER = "model/dptrain/"
_OWN_FOLDER_IN_FORMAT_1 = "archive/extra/"
_MANIFEST = "dptrain.json"
_MODEL = "model.dp"
# Atoms in an Å³. Diamond has 0.18.
_HIGHEST_DENSITY = 0.3
# The pair style loads no model without a default. A program stops at this one, whose spin is out of range.
_NO_CHARGE_SPIN = (0, -1)

# The content of each file of a program, by its name.
Program = Mapping[str, bytes]


def write_package(
    path: Path, stored: StoredModel, manifest: Mapping[str, Any], program: Program, for_ranks: Program | None
) -> None:
    """Write a model and its compiled code as a package.

    Args:
        for_ranks: The program that LAMMPS runs in place of `program` if it has several ranks.
    """
    metadata = engine_metadata(stored.model, has_program_for_ranks=for_ranks is not None)
    with TemporaryDirectory() as folder:
        write_dp(Path(folder, _MODEL), stored)
        members = {
            "model/extra/metadata.json": json.dumps(metadata, ensure_ascii=False).encode(),
            _OWN_FOLDER + _MANIFEST: json.dumps({"format": FORMAT, **manifest}).encode(),
            _OWN_FOLDER + _MODEL: Path(folder, _MODEL).read_bytes(),
        }
    if for_ranks is not None:
        members[_OWN_FOLDER + "extra/forward_lower_with_comm.pt2"] = program_archive(for_ranks, {})
    path.write_bytes(program_archive(program, members))


def program_archive(program: Program, other_members: Mapping[str, bytes]) -> bytes:
    """Return an archive from which torch can load `program`.

    The other members are not compressed, since DeePMD-kit reads them with a ZIP reader that cannot inflate.
    """
    from torch.export.pt2_archive import PT2ArchiveWriter  # takes a second to import

    # torch's writer supplies the members that mark its format. It cannot name the folder or compress.
    empty = io.BytesIO()
    with PT2ArchiveWriter(empty):
        pass
    buffer = io.BytesIO()
    with zipfile.ZipFile(empty) as marks, zipfile.ZipFile(buffer, "w") as archive:
        for name in marks.namelist():
            archive.writestr(f"model/{name.partition('/')[2]}", marks.read(name))
        for name, content in other_members.items():
            archive.writestr(name, content)
        for name, content in program.items():
            if not content:  # the constants of a program that has none, which torch's loader fails to map
                continue
            # Weights hardly shrink.
            method = zipfile.ZIP_STORED if name.endswith(CONSTANTS_SUFFIX) else zipfile.ZIP_DEFLATED
            archive.writestr(f"model/data/aotinductor/{PROGRAM}/{name}", content, method, compresslevel=1)
    return buffer.getvalue()


def engine_metadata(model: Potential, *, has_program_for_ranks: bool) -> dict[str, Any]:
    """Return `metadata.json`, from which DeePMD-kit learns how to call a package's programs."""
    spec = model.graph_spec
    widths = {name: extra.width for name, extra in spec.extras.items()}
    defaults = {name: extra.default for name, extra in spec.extras.items() if extra.default is not None}
    # DeePMD-kit's Python cuts its lists at `sel`, and the program is to see every neighbour.
    most_neighbors = math.ceil(_HIGHEST_DENSITY * 4 / 3 * math.pi * spec.rcut**3)
    energy = {"reducible": True, "r_differentiable": True, "c_differentiable": True}
    metadata = {
        "rcut": spec.rcut,
        "type_map": list(model.config.type_map),
        "sel": [max(most_neighbors, 2 * spec.expected_neighbors)],
        "mixed_types": True,
        "nnei": MIN_SIZE,  # the least width of LAMMPS's list
        "dim_fparam": widths.get("fparam", 0),
        "dim_aparam": widths.get("aparam", 0),
        "dim_chg_spin": widths.get("charge_spin", 0),
        "has_default_fparam": "fparam" in defaults,
        "output_keys": OUTPUT_KEYS,
        "fitting_output_defs": [{"name": "energy", "shape": [1], **energy}],
        "do_atomic_virial": True,
        "has_message_passing": model.descriptor.exchanges > 0,
        "has_comm_artifact": has_program_for_ranks,
    }
    if "fparam" in defaults:
        metadata["default_fparam"] = defaults["fparam"]
    if "charge_spin" in widths:
        metadata["default_chg_spin"] = defaults.get("charge_spin", _NO_CHARGE_SPIN)
    return metadata


def is_package(path: Path) -> bool:
    """Return whether the file is a package of dptrain. Those of DeePMD-kit have the same suffix."""
    if path.suffix != SUFFIX or is_hdf5(path):
        return False
    with _open_archive(path) as archive:
        return _own_folder(archive) + _MANIFEST in archive.namelist()


def read_manifest(path: Path) -> dict[str, Any]:
    """Return the manifest of a package, once its format and all its checksums have been checked."""
    with _open_archive(path) as archive:
        manifest = json.loads(archive.read(_own_folder(archive) + _MANIFEST))
        if manifest["format"] > FORMAT:
            raise UserError(
                f"{path} has format {manifest['format']}, from a newer dptrain; upgrade to read it."
            )
        if (member := archive.testzip()) is not None:
            raise zipfile.BadZipFile(f"wrong checksum in {member}")
    return manifest


def read_packaged_model(path: Path) -> StoredModel:
    """Return the model inside a package, whichever machine and version of dptrain built its code."""
    read_manifest(path)
    with _open_archive(path) as archive:
        content = archive.read(_own_folder(archive) + _MODEL)
    with TemporaryDirectory() as folder:
        Path(folder, _MODEL).write_bytes(content)
        return read_dp(Path(folder, _MODEL), name=path)


def _own_folder(archive: zipfile.ZipFile) -> str:
    """Return the folder that holds the manifest and the model."""
    has_format_1 = _OWN_FOLDER_IN_FORMAT_1 + _MANIFEST in archive.namelist()
    return _OWN_FOLDER_IN_FORMAT_1 if has_format_1 else _OWN_FOLDER


@contextmanager
def _open_archive(path: Path) -> Iterator[zipfile.ZipFile]:
    """Open a package, and report whatever goes wrong in reading it as damage."""
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except ZIP_ERRORS as error:
        raise UserError(
            f"{path} is damaged, cut short or not a package ({cause(error)}). Copy or freeze it again."
        ) from error
