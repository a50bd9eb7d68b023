"""The `.pt2` package: torch's archive of AOTInductor programs, with our own files in its `extra` folder.

| File | Content |
| --- | --- |
| `extra/dptrain.json` | The format number, and what the programs need of the machine and of their inputs |
| `extra/model.dp` | The whole model. The programs take its weights as inputs. |
| `extra/kernels.so` | Our C++ kernels, in a package for a CPU |
| `data/aotinductor/NAME/` | A program |

Nothing here runs any of its code.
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

from dptrain.data.source import cause
from dptrain.errors import UserError
from dptrain.formats.dp.container import is_hdf5
from dptrain.formats.dp.model import read_dp, write_dp
from dptrain.formats.stored import StoredModel

SUFFIX = ".pt2"
FORMAT = 1
# What comes of a damaged archive, or of one whose content is not as expected.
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

_EXTRA = "archive/extra/"  # torch gives that name to an archive that it writes to memory
_MANIFEST, _MODEL, _KERNELS = "dptrain.json", "model.dp", "kernels.so"


def write_package(
    path: Path,
    stored: StoredModel,
    manifest: Mapping[str, Any],
    programs: Mapping[str, Mapping[str, bytes]],
    kernels: bytes | None,
) -> None:
    """`programs` has the content of each file of each program."""
    from torch.export.pt2_archive import PT2ArchiveWriter  # takes a second to import

    with TemporaryDirectory() as folder, PT2ArchiveWriter(buffer := io.BytesIO()) as archive:
        write_dp(Path(folder, _MODEL), stored)
        archive.write_file(f"extra/{_MODEL}", str(Path(folder, _MODEL)))
        archive.write_string(f"extra/{_MANIFEST}", json.dumps({"format": FORMAT, **manifest}))
        if kernels is not None:
            archive.write_bytes(f"extra/{_KERNELS}", kernels)
        for program, files in programs.items():
            for name, content in files.items():
                archive.write_bytes(f"data/aotinductor/{program}/{name}", content)
    path.write_bytes(buffer.getvalue())


def is_package(path: Path) -> bool:
    """Whether it is one of ours. DeePMD-kit's have the same suffix."""
    if path.suffix != SUFFIX or is_hdf5(path):
        return False
    with _opened(path) as archive:
        return _EXTRA + _MANIFEST in archive.namelist()


def read_manifest(path: Path) -> dict[str, Any]:
    with _opened(path) as archive:
        manifest = json.loads(archive.read(_EXTRA + _MANIFEST))
        if manifest["format"] > FORMAT:
            raise UserError(
                f"{path} has format {manifest['format']}, from a newer dptrain; upgrade to read it."
            )
        if (member := archive.testzip()) is not None:
            raise zipfile.BadZipFile(f"wrong checksum in {member}")
    return manifest


def read_packaged_model(path: Path) -> StoredModel:
    read_manifest(path)
    with _opened(path) as archive:
        content = archive.read(_EXTRA + _MODEL)
    with TemporaryDirectory() as folder:
        Path(folder, _MODEL).write_bytes(content)
        return read_dp(Path(folder, _MODEL), name=path)


def read_kernels(path: Path) -> bytes:
    with _opened(path) as archive:
        return archive.read(_EXTRA + _KERNELS)


@contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except ZIP_ERRORS as error:
        raise UserError(
            f"{path} is damaged, cut short or not a package ({cause(error)}). Copy or freeze it again."
        ) from error
