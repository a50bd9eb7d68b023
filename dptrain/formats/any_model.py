"""Opening a model file of any kind."""

from pathlib import Path
from tempfile import TemporaryDirectory

from dptrain.errors import UserError
from dptrain.formats import deepmd
from dptrain.formats.checkpoint import DeepmdCheckpointError, is_torch_data, read_checkpoint
from dptrain.formats.deepmd import check_against_tensorflow
from dptrain.formats.dp.container import is_hdf5
from dptrain.formats.dp.model import read_dp
from dptrain.formats.pt2 import is_package, read_packaged_model
from dptrain.formats.stored import StoredModel

POINTER = "checkpoint"  # in a run's folder; it holds the path of the newest checkpoint


class NoHeadError(UserError):
    """The file has several branches, and none was named."""


def locate_model(path: Path, first_suffix: str = ".dp") -> Path:
    """Complete a path as DeePMD-kit does: add a missing suffix, or follow a folder to its checkpoint."""
    pointer = path / POINTER if path.is_dir() else path
    if pointer.name == POINTER and pointer.is_file():
        path = pointer.parent / pointer.read_text(encoding="utf-8", errors="replace").strip()
    elif path.is_dir():  # one that `save_ckpt` names
        path /= "model.ckpt.pt"
    for suffix in ("", first_suffix, ".dp", ".pt", ".pth", ".pb", ".pt2"):
        if (candidate := Path(f"{path}{suffix}")).is_file():
            return candidate
    raise UserError(f"There is no model file {path}.")


def read_model(path: Path, head: str | None = None) -> StoredModel:
    """Open our checkpoints and `.dp` files by content, and DeePMD-kit's other formats by suffix.

    Those can hold programs, so a file under another name is never passed on to it.

    Args:
        head: The branch of a multi-task checkpoint.
    """
    path = locate_model(path)
    if is_hdf5(path):
        stored = read_dp(path)
    elif is_package(path):
        stored = read_packaged_model(path)
    elif path.suffix == ".pt" or is_torch_data(path):
        try:
            branches = read_checkpoint(path).branches
        except DeepmdCheckpointError as found:
            if path.suffix != ".pt":
                raise UserError(f"{path} is a checkpoint of DeePMD-kit; its name must end in .pt.") from None
            head = head if head in (None, *found.branches) else found.aliases.get(head, head)
            check_head(path, head, found.branches)
            return _through_deepmd(path, head)
        check_head(path, head, list(branches))
        return branches[head or ""]
    elif path.suffix in deepmd.READABLE:
        stored = _through_deepmd(path, None)
        if path.suffix == ".pb":
            check_against_tensorflow(stored.model, path)
    else:
        raise UserError(
            f"{path} is not a model, or is cut short. dptrain reads its checkpoints, .dp files and, "
            f"under their own suffixes, its .pt2 packages and DeePMD-kit's {', '.join(deepmd.READABLE)}."
        )
    check_head(path, head, [])
    return stored


def check_head(path: Path, head: str | None, branches: list[str]) -> None:
    """Refuse a `head` that does not pick one model of the file."""
    if not any(branches):
        if head is not None:
            raise UserError(f'{path} holds a single model, with no branch "{head}". Name none.')
    elif head not in branches:
        wrong = "" if head is None else f', and not "{head}"'
        raise (NoHeadError if head is None else UserError)(
            f"{path} is a multi-task checkpoint with the branches {', '.join(branches)}{wrong}. "
            "Pick one with --head or --model-branch."
        )


def _through_deepmd(path: Path, head: str | None) -> StoredModel:
    with TemporaryDirectory() as folder:
        source, portable = path, Path(folder, "model.dp")
        if head is not None:
            source = Path(folder, "head.pth")
            deepmd.freeze_head(path, head, source)
        deepmd.convert(source, portable, name=path)
        return read_dp(portable, name=path)
