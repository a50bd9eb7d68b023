"""Reading and writing a `.pt2` package, without running any of its code.

A package is torch's archive of AOTInductor programs, with dptrain's own files in its `extra` folder.

| File | Content |
| --- | --- |
| `extra/dptrain.json` | The manifest: the format, and what the programs need of the machine and the inputs |
| `extra/model.dp` | The whole model. The programs take its weights as inputs. |
| `extra/kernels.so` | dptrain's C++ operators, in a package for a CPU |
| `data/aotinductor/NAME/` | A program |
"""

import io
import json
import lzma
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
from dptrain.formats.stored import THIS_PROGRAM, StoredModel

SUFFIX = ".pt2"
FORMAT = 1
# Programs call dptrain's operators by name. Raise this number whenever the arguments or the meaning of one
# change. The manifests of dptrain 0.2.0 have no such number.
OPERATORS = 2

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

_EXTRA = "archive/extra/"  # torch gives the name "archive" to one that it writes to memory
_MANIFEST = "dptrain.json"
_MODEL = "model.dp"
_KERNELS = "kernels.so"


def write_package(
    path: Path,
    stored: StoredModel,
    manifest: Mapping[str, Any],
    programs: Mapping[str, Mapping[str, bytes]],
    kernels: bytes | None,
) -> None:
    """Write a model and its compiled code as a package.

    Args:
        programs: For the name of each program, the content of each of its files.
    """
    from torch.export.pt2_archive import PT2ArchiveWriter  # takes a second to import

    buffer = io.BytesIO()
    numbers = {"format": FORMAT, "operators": OPERATORS}
    with TemporaryDirectory() as folder, PT2ArchiveWriter(buffer) as archive:
        write_dp(Path(folder, _MODEL), stored)
        archive.write_file(f"extra/{_MODEL}", str(Path(folder, _MODEL)))
        archive.write_string(f"extra/{_MANIFEST}", json.dumps({**numbers, **manifest}))
        if kernels is not None:
            archive.write_bytes(f"extra/{_KERNELS}", kernels)
        for program, files in programs.items():
            for name, content in files.items():
                archive.write_bytes(f"data/aotinductor/{program}/{name}", content)
    path.write_bytes(buffer.getvalue())


def is_package(path: Path) -> bool:
    """Return whether the file is a package of dptrain. Those of DeePMD-kit have the same suffix."""
    if path.suffix != SUFFIX or is_hdf5(path):
        return False
    with _open_archive(path) as archive:
        return _EXTRA + _MANIFEST in archive.namelist()


def read_manifest(path: Path) -> dict[str, Any]:
    """Return the manifest of a package, once its format and all its checksums have been checked."""
    with _open_archive(path) as archive:
        manifest = json.loads(archive.read(_EXTRA + _MANIFEST))
        if manifest["format"] > FORMAT:
            raise UserError(
                f"{path} has format {manifest['format']}, from a newer dptrain; upgrade to read it."
            )
        if (member := archive.testzip()) is not None:
            raise zipfile.BadZipFile(f"wrong checksum in {member}")
    return manifest


def is_from_this_dptrain(manifest: Mapping[str, Any]) -> bool:
    """Return whether this version of dptrain built the package. The code of any other must not be loaded."""
    return manifest.get("operators") == OPERATORS and manifest["machine"]["program"] == THIS_PROGRAM


def read_packaged_model(path: Path) -> StoredModel:
    """Return the model inside a package, whichever machine and version of dptrain built its code."""
    read_manifest(path)
    with _open_archive(path) as archive:
        content = archive.read(_EXTRA + _MODEL)
    with TemporaryDirectory() as folder:
        Path(folder, _MODEL).write_bytes(content)
        return read_dp(Path(folder, _MODEL), name=path)


def read_kernels(path: Path) -> bytes:
    """Return the library of C++ operators in a package for a CPU."""
    with _open_archive(path) as archive:
        return archive.read(_EXTRA + _KERNELS)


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
