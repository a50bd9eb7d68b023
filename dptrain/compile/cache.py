"""Keeping compiled code on disk, so that a later start needs neither tracing nor a compiler.

An entry is one zip archive that holds all that it needs. It appears by a rename, once it is whole, and its
checksums show any later damage. Jobs that share the cache therefore take no locks: at worst, two of them
compile the same entry.
"""

import ast
import hashlib
import json
import logging
import sysconfig
import zipfile
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import torch

from dptrain.compile.internals import building
from dptrain.compile.options import cpu_name
from dptrain.config.marks import Untraced
from dptrain.errors import message_of
from dptrain.files import drop_abandoned, replacing, usual_cache_root
from dptrain.model.potential import Potential

log = logging.getLogger(__name__)

Loaded = TypeVar("Loaded")

# The packages whose code can change a program.
_SOURCES = ("compile", "model", "graph", "config")
# The tables in which a section of the input describes keys that are not its fields.
_DESCRIBED_KEYS = ("folded", "foreign")


def program_path(model: Potential, options: dict[str, Any], **form: object) -> Path:
    """Return the path of a model's program. It changes with everything that the program depends on.

    The values of the weights are not among that, since no program has them in its code.

    Args:
        form: Plain data that tell the programs of one model apart, such as whether a table is used.
    """
    tensors = [*model.parameters(), *model.buffers()]
    facts = {
        "model": model.config.dump_without(Untraced),
        "tensors": [(tensor.shape, tensor.requires_grad) for tensor in tensors],
        "selects_atoms": bool(model.graph_spec.idle_types),
        "form": form,
        "options": options,
    }
    return entry_path(facts | setting_of(model.device))


def setting_of(device: torch.device) -> dict[str, object]:
    """Return what every traced program depends on: its device, the thread count and dptrain's code."""
    return {
        "device": [str(device), torch.cuda.get_device_name(device) if device.type == "cuda" else None],
        "threads": torch.get_num_threads(),
        "code": source_hash(),
    }


def entry_path(facts: object) -> Path:
    """Return the path of code that is made from `facts`, for this CPU and this build of torch and Python."""
    machine = [cpu_name(), torch.__version__, torch.__config__.show(), sysconfig.get_config_var("SOABI")]
    return building.cache_folder() / "programs" / _digest(json.dumps([facts, machine], sort_keys=True))


def variant_path(path: Path, guard: str) -> Path:
    """Return the path of a further program, for sizes that the one at `path` does not take."""
    return path.with_name(f"{path.name}-{_digest(guard)}")


def variant_paths(path: Path) -> list[Path]:
    """List the results of `variant_path` that the cache holds."""
    names = {found.name for place in _places(path) for found in place.parent.glob(f"{path.name}-*")}
    return [path.with_name(name) for name in sorted(names)]


def load_entry(path: Path, load: Callable[[dict[str, bytes]], Loaded]) -> Loaded | None:
    """Return what `load` makes of the files of an entry, or None if it is missing or of no use."""
    for place in _places(path):
        try:
            if not place.exists():
                continue
            with zipfile.ZipFile(place) as archive:
                files = {name: archive.read(name) for name in archive.namelist()}
            return load(files)
        except Exception as error:  # whatever is wrong with it, it can be made again
            log.info(f"The compiled code in {place} cannot be loaded ({type(error).__name__}).")
    return None


def save_entry(path: Path, files: Mapping[str, bytes]) -> None:
    """Store files as one entry. A failure is only logged, since the run can go on without the cache."""
    try:
        drop_abandoned(path.parent)
        with replacing(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:
            for name, content in files.items():
                archive.writestr(name, content)
    except OSError as error:
        log.warning(f"The next start will have to compile again. {message_of(error)}")


def _places(path: Path) -> Iterator[Path]:
    """Yield `path`, and then its place in the usual cache, which is still read if it cannot be written."""
    yield path
    usual = usual_cache_root()
    if usual is not None and not path.is_relative_to(usual):
        *_, machine_folder, programs_folder, name = path.parts
        yield usual / machine_folder / programs_folder / name


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


@cache
def source_hash(root: Path = Path(__file__).parents[1]) -> str:
    """Return a digest of the code that can change a program, without its layout and its prose."""
    files = sorted(path for name in _SOURCES for path in (root / name).rglob("*.py"))
    return _digest(repr([(str(path.relative_to(root)), _without_prose(path)) for path in files]))


def _without_prose(path: Path) -> str:
    """Return a module's syntax tree as text, less comments, docstrings and the descriptions of keys."""
    tree = ast.parse(path.read_bytes())
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = [statement for statement in node.body if not _is_prose(statement)]
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id == "Field":
            node.keywords = [keyword for keyword in node.keywords if keyword.arg != "description"]
    return ast.dump(tree)


def _is_prose(statement: ast.stmt) -> bool:
    """Return whether a statement is a docstring or a table of descriptions."""
    if isinstance(statement, ast.AnnAssign) and isinstance(statement.target, ast.Name):
        return statement.target.id in _DESCRIBED_KEYS
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
