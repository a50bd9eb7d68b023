"""How a run starts: the flags of the command, and the files that they have named.

Checkpoints record them, so that a command that still carries the flag is known for the same run. Each is a
list of the file's name, its SHA-256, and the *manner* in which it was taken.
"""

import hashlib
from collections.abc import Set
from dataclasses import dataclass
from pathlib import Path

from dptrain.config.input import Plan
from dptrain.config.model import ModelConfig
from dptrain.config.multi_task import NEW_FITTING
from dptrain.data.datasets import with_type_map
from dptrain.errors import UserError
from dptrain.formats.any_model import locate_model
from dptrain.train.setup.inherit import with_stored_nets

# What `--finetune --use-pretrain-script` leaves to the input, beside a fitting net that is new.
_BESIDE_THE_NETS = ModelConfig.model_fields.keys() - {
    "type_map",
    "descriptor",
    "fitting_net",
    "truncate_neighbors",
}


@dataclass(frozen=True)
class TrainFlags:
    """The flags of `dptrain train`.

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

    @property
    def source(self) -> Path | None:
        """The model from which step 0 starts."""
        return self.init_model or self.finetune

    def completed(
        self, wanted: ModelConfig, stored: ModelConfig, *, new_fitting: bool = False
    ) -> ModelConfig:
        """Fill in what the input leaves to a model that has its types already."""
        if not self.pretrain_script:
            return with_type_map(wanted, stored.type_map)
        own = _BESIDE_THE_NETS | ({"fitting_net"} if new_fitting else set())
        return with_stored_nets(wanted, stored, set() if self.finetune is None else own)


Origins = list[list[str]]

_FINETUNE = "--finetune"


def origin(named: Path) -> list[str]:
    """Without a manner."""
    with locate_model(named, first_suffix=".pt").open("rb") as file:
        return [str(named), hashlib.file_digest(file, "sha256").hexdigest()]


def manner(start: TrainFlags, plan: Plan) -> list[str]:
    """What, beside the file, decides the weights of step 0."""
    if start.finetune is None:
        return [start.branch] if start.branch else []
    return [
        _FINETUNE,
        *(start.branch or plan.models[task].finetune_head or "" for task in sorted(plan.tasks)),
    ]


def is_origin(named: Path, taken: list[str], origins: Origins | None) -> bool:
    """Whether the file was `taken` in this manner. It is known by content or, if it is gone, by name."""
    alike = [each for each in origins or () if each[2:] == taken]
    try:
        digest = origin(named)[1]
    except UserError:
        return any(each[0] == str(named) for each in alike)
    return any(each[1] == digest for each in alike)


def with_new_fittings(origins: Origins, plan: Plan, tasks: Set[str]) -> Origins:
    """Add to the origin of a fine-tuning the manner that asks outright for these tasks' new fitting nets.

    A task may get one for want of a branch, which only the file shows, and a later job may not have that.
    """
    (first,) = origins
    heads = zip(sorted(plan.tasks), first[3:], strict=True)
    outright = [*first[:3], *(NEW_FITTING if task in tasks else head for task, head in heads)]
    return origins if outright == first else [first, outright]


def new_fittings(origins: Origins | None, plan: Plan) -> set[str]:
    """The tasks that took only a descriptor from a pretrained model."""
    manners = (each[3:] for each in origins or () if each[2:3] == [_FINETUNE])
    pairs = (pair for heads in manners for pair in zip(sorted(plan.tasks), heads, strict=True))
    return {task for task, head in pairs if head == NEW_FITTING}
