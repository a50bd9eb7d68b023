"""How a job starts: the flags of its command, and the one value that `find_start` makes of them.

Checkpoints record the files that a run has started from, so that a command which still carries such a flag is
known for the same run.
"""

import hashlib
from collections.abc import Sequence, Set
from dataclasses import dataclass, replace
from pathlib import Path

from dptrain.config.input import Plan
from dptrain.config.model import ModelConfig
from dptrain.config.multi_task import NEW_FITTING
from dptrain.data.datasets import with_type_map
from dptrain.errors import UserError
from dptrain.formats.any_model import locate_model
from dptrain.formats.checkpoint import Checkpoint
from dptrain.train.setup.inherit import with_stored_nets

# What `--finetune --use-pretrain-script` leaves to the input, beside a fitting net that is new.
_BESIDE_THE_NETS = ModelConfig.model_fields.keys() - {
    "type_map",
    "descriptor",
    "fitting_net",
    "truncate_neighbors",
}
# Marks a fine-tuning in a stored origin.
_FINETUNE = "--finetune"


@dataclass(frozen=True)
class TrainFlags:
    """The flags of `dptrain train`, as they were typed. At most one of the first three is given.

    Attributes:
        for_deepmd: Whether `--pt` came first, so that the model is meant to be frozen as a `.pth`.
    """

    restart: Path | None = None
    init_model: Path | None = None
    finetune: Path | None = None
    branch: str | None = None
    pretrain_script: bool = False
    skip_neighbor_stat: bool = False
    output: Path = Path("out.json")
    for_deepmd: bool = False

    def completed(
        self, wanted: ModelConfig, stored: ModelConfig, *, new_fitting: bool = False
    ) -> ModelConfig:
        """Fill in what the input leaves to a stored model that has its types already."""
        if not self.pretrain_script:
            return with_type_map(wanted, stored.type_map)
        if self.finetune is None:
            return with_stored_nets(wanted, stored, set())
        from_input = (_BESIDE_THE_NETS | {"fitting_net"}) if new_fitting else _BESIDE_THE_NETS
        return with_stored_nets(wanted.with_terms_of(stored), stored, from_input)


@dataclass(frozen=True)
class OriginMode:
    """How a run has taken its weights from a file.

    Attributes:
        branches: For a fine-tuning, the branch that each task asked for, in the order of the tasks' names,
            with "" for none. Otherwise the branch that the command named, if it did.
    """

    is_finetune: bool = False
    branches: tuple[str, ...] = ()

    @classmethod
    def asked_by(cls, flags: TrainFlags, plan: Plan) -> "OriginMode":
        if flags.finetune is None:
            return cls(branches=(flags.branch,) if flags.branch else ())
        branches = (flags.branch or plan.models[task].finetune_head or "" for task in sorted(plan.tasks))
        return cls(is_finetune=True, branches=tuple(branches))


@dataclass(frozen=True)
class Origin:
    """A file that a run has started or restarted from.

    Attributes:
        name: The path, as the command gave it.
    """

    name: str
    sha256: str
    mode: OriginMode

    @classmethod
    def of_file(cls, named: Path, mode: OriginMode) -> "Origin":
        with locate_model(named, first_suffix=".pt").open("rb") as file:
            return cls(str(named), hashlib.file_digest(file, "sha256").hexdigest(), mode)

    @classmethod
    def from_stored(cls, stored: Sequence[str]) -> "Origin":
        name, sha256, *branches = stored
        is_finetune = branches[:1] == [_FINETUNE]
        return cls(name, sha256, OriginMode(is_finetune, tuple(branches[1:] if is_finetune else branches)))

    def to_stored(self) -> list[str]:
        mark = [_FINETUNE] if self.mode.is_finetune else []
        return [self.name, self.sha256, *mark, *self.mode.branches]


@dataclass(frozen=True)
class Fresh:
    """A start at step 0, from random weights."""


@dataclass(frozen=True)
class InitModel:
    """A start at step 0, from the weights of a model that the input describes."""

    path: Path
    branch: str | None
    origin: Origin


@dataclass(frozen=True)
class Finetune:
    """A start at step 0, from a pretrained model that is adapted to the input's elements and data."""

    path: Path
    branch: str | None
    origin: Origin


@dataclass(frozen=True)
class Resume:
    """A start from the step and the whole state of a checkpoint.

    Attributes:
        origins: Those of the run, with the checkpoint itself if the command has named it.
        is_own: Whether it is the newest checkpoint of this folder, and not one from elsewhere.
        is_restart: Whether `--restart` has asked for it. Only then may the input and the data be others.
    """

    path: Path
    checkpoint: Checkpoint
    origins: list[Origin]
    is_own: bool
    is_restart: bool


NewRun = Fresh | InitModel | Finetune
Start = NewRun | Resume


def origins_of(checkpoint: Checkpoint) -> list[Origin]:
    return [Origin.from_stored(stored) for stored in checkpoint.state["origins"]]


def is_origin(named: Path, mode: OriginMode, origins: Sequence[Origin]) -> bool:
    """Tell whether a run took this file in this mode. It is known by content or, if it is gone, by name."""
    try:
        sha256 = Origin.of_file(named, mode).sha256
    except UserError:
        return any(origin.mode == mode and origin.name == str(named) for origin in origins)
    return any(origin.mode == mode and origin.sha256 == sha256 for origin in origins)


def finetune_origins(origin: Origin, plan: Plan, new_fitting: Set[str]) -> list[Origin]:
    """Return the origin of a fine-tuning, and one that asks outright for these tasks' new fitting nets.

    A task may get a new net for want of a branch. Only the file shows that, and a later job may not have it.
    """
    asked = zip(sorted(plan.tasks), origin.mode.branches, strict=True)
    branches = tuple(NEW_FITTING if task in new_fitting else branch for task, branch in asked)
    outright = replace(origin, mode=OriginMode(is_finetune=True, branches=branches))
    return [origin] if outright == origin else [origin, outright]


def tasks_with_new_fitting(origins: Sequence[Origin], plan: Plan) -> set[str]:
    """Return the tasks that took only a descriptor from a pretrained model."""
    return {
        task
        for origin in origins
        if origin.mode.is_finetune
        for task, branch in zip(sorted(plan.tasks), origin.mode.branches, strict=True)
        if branch == NEW_FITTING
    }
