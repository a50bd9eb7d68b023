"""The checkpoint file: tensors and plain data under a format number."""

import io
import pickle
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from dptrain.config.input import Link
from dptrain.config.load import parse_stored_model
from dptrain.data.faults import cause
from dptrain.errors import UserError
from dptrain.files import replacing
from dptrain.formats.dp.container import is_hdf5
from dptrain.formats.migrations import upgraded
from dptrain.formats.pt2 import ZIP_ERRORS
from dptrain.formats.run_state import RunState
from dptrain.formats.stored import StoredModel, WeightLimit, stored_model
from dptrain.model.lone_atoms import bias_to_store
from dptrain.model.potential import Potential
from dptrain.model.sharing import linked_models

# Raise this, and add a migration, whenever the layout or the name or shape of a weight changes.
FORMAT = 4
# The bit that marks a folder, among the attributes of an archive's member.
_FOLDER = 0x10


class DamagedCheckpointError(UserError):
    """The file is cut short or corrupt, so a run may pass over it and go on from an earlier checkpoint."""


class DeepmdCheckpointError(UserError):
    """The file is a checkpoint, but one of DeePMD-kit's.

    Attributes:
        weights: The tensors of its models, and under "_extra_state" the input that made them.
        branches: The names of its branches, if it is a multi-task model.
        aliases: The branch that each `model_branch_alias` stands for.
    """

    def __init__(self, path: Path, weights: dict[str, Any]) -> None:
        super().__init__(f"{path} is a checkpoint of DeePMD-kit. Start from its weights with --init-model.")
        self.weights = weights
        model_dict = weights["_extra_state"].get("model_params", {}).get("model_dict", {})
        self.branches = list(model_dict)
        self.aliases = {
            alias: name
            for name, branch in model_dict.items()
            for alias in branch.get("model_branch_alias", ())
        }


@dataclass(frozen=True)
class Checkpoint:
    """The model of each task, and all else that their training needs in order to go on.

    Attributes:
        branches: The models, by task. A single model is under `SINGLE_TASK`.
        run: The state of the run; None in a file that holds only weights.
        links: The parts that the branches share.
    """

    branches: dict[str, StoredModel]
    run: RunState | None = None
    links: Sequence[Link] = ()

    @property
    def state(self) -> RunState:
        """The state of the run, for a caller who knows that there is one."""
        assert self.run is not None
        return self.run

    @property
    def steps(self) -> int:
        """How many steps the models have been trained for."""
        return next(iter(self.branches.values())).steps or 0

    @property
    def models(self) -> dict[str, Potential]:
        return {name: stored.model for name, stored in self.branches.items()}


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    """Write a checkpoint so that the file is whole or absent, however the process ends."""
    with replacing(path) as scratch:
        scratch.write_bytes(checkpoint_to_bytes(checkpoint))  # torch's own writer garbles "disk full"


def checkpoint_to_bytes(checkpoint: Checkpoint) -> bytes:
    """Return the content of a checkpoint's file."""
    first = next(iter(checkpoint.branches.values()))
    content = {
        "dptrain_format": FORMAT,
        "maker": first.maker,
        "steps": first.steps,
        "branches": {
            name: {
                "model": stored.model.config.model_dump(mode="json"),
                # torch writes a shared tensor once
                "weights": dict(stored.model.state_dict(), bias=bias_to_store(stored.model)),
                "survey": asdict(stored.neighbor_stats),
            }
            for name, stored in checkpoint.branches.items()
        },
        "links": [list(link) for link in checkpoint.links],
        "run": checkpoint.run or {},
    }
    buffer = io.BytesIO()
    torch.save(content, buffer)
    return buffer.getvalue()


def checkpoint_from_bytes(stored: bytes) -> Checkpoint:
    """Undo `checkpoint_to_bytes`, for bytes that have stayed in this job's memory."""
    content = torch.load(io.BytesIO(stored), map_location="cpu", weights_only=True)
    return _parse(content, "a checkpoint", len(stored))


def is_torch_data(path: Path) -> bool:
    """Tell whether `torch.save` wrote the file. TorchScript and exported programs are archives too."""
    with _damage_named(path):
        if not zipfile.is_zipfile(path):
            return False
        with zipfile.ZipFile(path) as archive:
            names = {name.partition("/")[2] for name in archive.namelist()}
    return "data.pkl" in names and "constants.pkl" not in names


def read_checkpoint(path: Path) -> Checkpoint:
    """Read a checkpoint of this release or an earlier one. No code in the file is run."""
    if is_hdf5(path):
        raise UserError(f"{path} is a frozen model. Start from its weights with --init-model.")
    stored = path.read_bytes()  # an error in reading is the file system's, and no damage
    with _damage_named(path):
        content = _load(stored)
        if not isinstance(content, dict) or "dptrain_format" not in content:
            weights = content.get("model", content) if isinstance(content, dict) else None
            if isinstance(weights, dict) and "_extra_state" in weights:
                raise DeepmdCheckpointError(path, weights)
            raise UserError(f"{path} is not a checkpoint of dptrain or DeePMD-kit.")
        if content["dptrain_format"] > FORMAT:
            raise UserError(
                f"{path} has format {content['dptrain_format']}, from a newer dptrain; upgrade to read it."
            )
    return _parse(content, path, len(stored))


def _parse(content: dict[str, Any], name: Path | str, n_bytes: int) -> Checkpoint:
    """Build the models from what was loaded from a file of `n_bytes` bytes."""
    with _damage_named(name):
        content = upgraded(content)
        stored = content["branches"]
        links = [Link(*link) for link in content["links"]]
        if not stored:
            raise ValueError("it holds no model")
        configs = {task: parse_stored_model(branch["model"], str(name)) for task, branch in stored.items()}
        with WeightLimit(name, n_bytes * len(configs)):  # each task builds the parts that it then shares
            models = linked_models(configs, links)
        branches = {}
        for task, model in models.items():
            model.load_state_dict(stored[task]["weights"])
            branches[task] = stored_model(model, stored[task]["survey"], content["maker"], content["steps"])
        return Checkpoint(branches, content["run"] or None, links)


def _load(stored: bytes) -> Any:
    """Load an archive of `torch.save`, after looking for the kinds of damage that torch would pass over."""
    with zipfile.ZipFile(io.BytesIO(stored)) as archive:
        if all(member.header_offset for member in archive.infolist()):  # torch would read what precedes it
            raise zipfile.BadZipFile("something precedes the archive")
        for member in archive.infolist():
            # torch reads nothing from such a member, and leaves in its tensor whatever was in the memory.
            if member.external_attr & _FOLDER and member.file_size:
                raise zipfile.BadZipFile(f"wrong entry for {member.filename}")
        if (name := archive.testzip()) is not None:  # torch does not look at the checksums
            raise zipfile.BadZipFile(f"wrong checksum in {name}")
    return torch.load(io.BytesIO(stored), map_location="cpu", weights_only=True)


@contextmanager
def _damage_named(name: Path | str) -> Iterator[None]:
    """Turn the errors that a damaged file causes in the block into one that names the file."""
    try:
        yield
    except pickle.UnpicklingError as error:
        raise UserError(f"{name} holds Python objects, so it is no checkpoint and was not loaded.") from error
    except (*ZIP_ERRORS, AttributeError) as error:
        # A rerun passes over a damaged checkpoint, and must not do so for want of memory.
        if "can't allocate memory" in str(error):
            raise
        raise DamagedCheckpointError(
            f"{name} is damaged, cut short or not a checkpoint ({cause(error)})."
        ) from error
