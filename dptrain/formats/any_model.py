"""Finding a model file, working out what kind it is, and reading its models.

Every command opens a model through `identify`, or through `read_model` if it needs only the model.
A run that resumes needs its whole checkpoint, and calls `read_checkpoint`.
"""

from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from dptrain.config.input import SINGLE_TASK
from dptrain.errors import UserError
from dptrain.formats import deepmd, deepmd_checkpoint
from dptrain.formats.checkpoint import Checkpoint, DeepmdCheckpointError, is_torch_data, read_checkpoint
from dptrain.formats.dp.container import is_hdf5
from dptrain.formats.dp.model import read_dp
from dptrain.formats.pt2 import is_package, read_packaged_model
from dptrain.formats.stored import StoredModel

POINTER = "checkpoint"  # a file in a run's folder, which holds the path of the newest checkpoint


class NoHeadError(UserError):
    """The file has several branches, and none was named."""


class ModelFormat(Enum):
    """The kinds of model file. Most of the last two are read by running DeePMD-kit's `dp` command."""

    DP = auto()
    PACKAGE = auto()
    CHECKPOINT = auto()
    DEEPMD_CHECKPOINT = auto()
    DEEPMD_FROZEN = auto()


@dataclass(frozen=True)
class ModelFile:
    """A model file whose format is known.

    Attributes:
        branches: The names of a multi-task checkpoint's branches. A single model has none.
        aliases: The branch for which each of DeePMD-kit's `model_branch_alias` names stands.
        checkpoint: The whole content, if the file is a checkpoint of dptrain.
        deepmd_weights: The content of the models, if it is one of DeePMD-kit.
    """

    path: Path
    format: ModelFormat
    branches: list[str] = field(default_factory=list)
    aliases: dict[str, str] = field(default_factory=dict)
    checkpoint: Checkpoint | None = None
    deepmd_weights: dict[str, Any] | None = field(default=None, repr=False)
    _already_read: dict[str | None, StoredModel] = field(default_factory=dict, init=False, repr=False)

    def read(self, head: str | None = None) -> StoredModel:
        """Return the file's model, or the branch `head` of a multi-task checkpoint.

        A second call returns the same object, since a branch of DeePMD-kit's takes two runs of `dp`.
        """
        if head is not None and head not in self.branches:
            head = self.aliases.get(head, head)
        _check_head(self.path, head, self.branches)
        if head not in self._already_read:
            self._already_read[head] = self._read(head)
        return self._already_read[head]

    def _read(self, head: str | None) -> StoredModel:
        if self.checkpoint is not None:
            return self.checkpoint.branches[head or SINGLE_TASK]
        if self.format is ModelFormat.DP:
            return read_dp(self.path)
        if self.format is ModelFormat.PACKAGE:
            return read_packaged_model(self.path)
        if self.deepmd_weights is not None and deepmd_checkpoint.is_read_directly(self.deepmd_weights, head):
            return deepmd_checkpoint.read_branch(self.path, self.deepmd_weights, head)
        return _read_through_deepmd(self.path, head)


def read_model(path: Path, head: str | None = None) -> StoredModel:
    """Return the model in a file of any format. `head` names the branch of a multi-task checkpoint."""
    return identify(path).read(head)


def identify(path: Path, first_suffix: str = ".dp") -> ModelFile:
    """Find the file that `path` stands for, as `locate_model` does, and work out its format.

    Checkpoints of dptrain and `.dp` files are only data, and are known by their content. The other formats
    can hold programs, so they are accepted only under their own suffixes.
    """
    path = locate_model(path, first_suffix)
    if is_hdf5(path):
        return ModelFile(path, ModelFormat.DP)
    if is_package(path):
        return ModelFile(path, ModelFormat.PACKAGE)
    if path.suffix == ".pt" or is_torch_data(path):
        return _identify_checkpoint(path)
    if path.suffix in deepmd.READABLE:
        return ModelFile(path, ModelFormat.DEEPMD_FROZEN)
    raise UserError(
        f"{path} is not a model, or is cut short. dptrain reads its checkpoints, .dp files and, "
        f"under their own suffixes, its .pt2 packages and DeePMD-kit's {', '.join(deepmd.READABLE)}."
    )


def locate_model(path: Path, first_suffix: str = ".dp") -> Path:
    """Complete a path as DeePMD-kit does: add a missing suffix, or follow a folder to its checkpoint."""
    pointer = path / POINTER if path.is_dir() else path
    if pointer.name == POINTER and pointer.is_file():
        path = pointer.parent / pointer.read_text(encoding="utf-8", errors="replace").strip()
    elif path.is_dir():  # such as the folder that `save_ckpt` names, which has no pointer
        path /= "model.ckpt.pt"
    for suffix in ("", first_suffix, ".dp", ".pt", ".pth", ".pb", ".pt2"):
        candidate = Path(f"{path}{suffix}")
        if candidate.is_file():
            return candidate
    raise UserError(f"There is no model file {path}.")


def _check_head(path: Path, head: str | None, branches: list[str]) -> None:
    """Refuse a `head` that does not pick one model of the file."""
    if not branches:
        if head is not None:
            raise UserError(f'{path} holds a single model, with no branch "{head}". Name none.')
        return
    content = f"{path} is a multi-task checkpoint with the branches {', '.join(branches)}"
    advice = "Pick one with --head or --model-branch."
    if head is None:
        raise NoHeadError(f"{content}. {advice}")
    if head not in branches:
        raise UserError(f'{content}, and not "{head}". {advice}')


def _identify_checkpoint(path: Path) -> ModelFile:
    """Tell a checkpoint of dptrain from one of DeePMD-kit, which takes reading it."""
    try:
        checkpoint = read_checkpoint(path)
    except DeepmdCheckpointError as found:
        if path.suffix != ".pt":
            raise UserError(f"{path} is a checkpoint of DeePMD-kit; its name must end in .pt.") from None
        return ModelFile(
            path, ModelFormat.DEEPMD_CHECKPOINT, found.branches, found.aliases, deepmd_weights=found.weights
        )
    branches = [name for name in checkpoint.branches if name != SINGLE_TASK]
    return ModelFile(path, ModelFormat.CHECKPOINT, branches, checkpoint=checkpoint)


def _read_through_deepmd(path: Path, head: str | None) -> StoredModel:
    """Have DeePMD-kit convert one of its own files to a `.dp`, and read that."""
    with TemporaryDirectory() as folder:
        frozen = path
        if head is not None:
            frozen = Path(folder, "head.pth")
            deepmd.freeze_head(path, head, frozen)
        portable = Path(folder, "model.dp")
        deepmd.convert(frozen, portable, name=path)
        stored = read_dp(portable, name=path)
    if path.suffix == ".pb":
        deepmd.check_against_tensorflow(stored.model, path)
    return stored
