"""Making the models of a run from pretrained ones, for other elements and other data.

`Pretrained` picks the branch from which each task starts. `tuned_config` and `with_new_slots` settle the
task's options, `take_weights` copies the weights, and `adapt_bias` fits the bias to the new labels.
`take_frozen_parts` does the like for the parts of a linear model.
"""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from dptrain.config.input import SINGLE_TASK, task_prefix
from dptrain.config.marks import FreeOnFinetune
from dptrain.config.model import ModelConfig
from dptrain.config.multi_task import NEW_FITTING
from dptrain.config.retype import retyped, with_types_of
from dptrain.config.sel import replaced, resolve_sel
from dptrain.data.sampling import Sampler
from dptrain.errors import UserError
from dptrain.formats.any_model import identify
from dptrain.model.potential import Potential
from dptrain.model.retype import transfer_weights
from dptrain.model.statistics import refit_bias
from dptrain.targets import Observable
from dptrain.train.setup.inherit import inherited_config

log = logging.getLogger(__name__)

_DEFAULT_BRANCH = "Default"  # DeePMD-kit's name for the only branch of a model
_MAX_LISTED_TYPES = 10


class PretrainedBranch(NamedTuple):
    """The pretrained model from which one task starts.

    Attributes:
        name: Names the model in messages.
        with_fitting: Whether the task takes the fitting net and the bias, and not only the descriptor.
        continues_branch: Whether the task continues the branch of its own name, with data like that branch's.
    """

    model: Potential
    name: str
    with_fitting: bool
    continues_branch: bool = False

    def check_kind(self, wanted: ModelConfig, *, is_whole: bool) -> None:
        """Refuse an input for which no choice of options would do. `is_whole` stands for `--init-model`."""
        stored_net = self.model.config.fitting_net
        wanted_net = wanted.fitting_net
        if wanted_net.type == "linear" and stored_net.type != "linear":
            raise UserError(
                f"The input describes a linear model, and {self.name} is none. To add parts to it, name it "
                'in model.models as {"type": "frozen", "model_file": ...}, and start a new run.'
            )
        if is_whole and wanted_net.loss_type != stored_net.loss_type:
            raise UserError(
                f"The input's fitting_net is of type {wanted_net.type}, and that of {self.name} of type "
                f"{stored_net.type}. --finetune would take its descriptor alone."
            )

    def suited_to(self, wanted: ModelConfig, task: str) -> "PretrainedBranch":
        """Leave the fitting net behind if the task predicts another quantity."""
        stored_kind = self.model.config.fitting_net
        if not self.with_fitting or _quantity(stored_kind.observable) == _quantity(
            wanted.fitting_net.observable
        ):
            return self
        log.info(
            f"{task_prefix(task)}The fitting net of {self.name} gives another quantity, and is not taken."
        )
        return self._replace(with_fitting=False, continues_branch=False)


def _quantity(observable: Observable | None) -> tuple[str, tuple[int, ...]] | None:
    return None if observable is None else (observable.of_frame.key, observable.of_frame.shape)


class Pretrained:
    """The file that `--init-model` or `--finetune` names, from which each task picks a branch."""

    def __init__(self, path: Path) -> None:
        self._file = identify(path, first_suffix=".pt")

    def for_init_model(self, task: str, branch: str | None) -> PretrainedBranch:
        """Return the branch that has the task's name. The single task takes `branch`."""
        if task == SINGLE_TASK:
            return self._read(branch, with_fitting=True)
        if task not in self._file.branches:
            raise UserError(
                f'{self._file.path} has no branch "{task}". --finetune can start a new task from it.'
            )
        return self._read(task, with_fitting=True)

    def for_finetune(self, task: str, branch: str | None) -> PretrainedBranch:
        """Return the branch from which a task is fine-tuned.

        If no `branch` is named, the task continues the branch of its own name, or else gets a new fitting
        net.
        """
        branches = self._file.branches
        if branch is None:
            if task in branches:
                return self._read(task, with_fitting=True)._replace(continues_branch=True)
            if task == SINGLE_TASK and not branches:
                return self._read(None, with_fitting=True)
            key = "--model-branch" if task == SINGLE_TASK else f"model.model_dict.{task}.finetune_head"
            choices = ", ".join(branches or [_DEFAULT_BRANCH])
            log.info(f"No branch is named for the fitting net; {key} may be one of {choices}.")
        if branch in (None, NEW_FITTING):
            return self._read(branches[0] if branches else None, with_fitting=False)
        if branch == _DEFAULT_BRANCH and not branches:
            return self._read(None, with_fitting=True)
        return self._read(branch, with_fitting=True)

    def _read(self, branch: str | None, *, with_fitting: bool) -> PretrainedBranch:
        path = self._file.path
        name = str(path) if branch is None else f"the branch {branch} of {path}"
        return PretrainedBranch(self._file.read(branch).model, name, with_fitting)


def with_pretrained_options(pretrained: PretrainedBranch, wanted: ModelConfig) -> ModelConfig:
    """Return the input's section with the pretrained options of each inherited part, but for `trainable`."""
    stored = retyped(pretrained.model.config, wanted.type_map)
    inherited_parts = ["descriptor", "fitting_net"] if pretrained.with_fitting else ["descriptor"]
    for part in inherited_parts:
        options = replaced(getattr(stored, part), "trainable", getattr(wanted, part).trainable)
        wanted = replaced(wanted, part, options)
    return wanted.with_terms_of(stored)


def tuned_config(wanted: ModelConfig, pretrained: PretrainedBranch) -> ModelConfig:
    """Return the options of the fine-tuned model, or refuse an input with another architecture.

    New types may still lack their slots; see `with_new_slots`.
    """
    _check_common_types(wanted, pretrained)
    old_types = pretrained.model.config.type_map
    extended = with_types_of(wanted, pretrained.model.config)
    if kept := extended.type_map[len(wanted.type_map) :]:
        log.info(f"model.type_map also keeps {', '.join(kept)}, whose slots are a part of this descriptor.")

    # The input is compared with the pretrained section, so that section first takes all that may be new.
    stored = retyped(pretrained.model.config, extended.type_map)
    wanted_lists = extended.descriptor.neighbor_lists()
    for key, request in stored.descriptor.neighbor_lists().items():
        wanted_sel = wanted_lists[key].sel if key in wanted_lists else None
        if isinstance(request.sel, list) and isinstance(wanted_sel, list):
            sel = [
                stored_slots if name in old_types else wanted_slots
                for name, stored_slots, wanted_slots in zip(
                    stored.type_map, request.sel, wanted_sel, strict=True
                )
            ]
            stored = replaced(stored, f"descriptor.{key}", sel)
    if not pretrained.with_fitting:
        stored = replaced(stored, "fitting_net", extended.fitting_net)
    remedy = "--use-pretrain-script takes its options."
    return inherited_config(extended, stored, pretrained.name, remedy, free=FreeOnFinetune)


def _check_common_types(wanted: ModelConfig, pretrained: PretrainedBranch) -> None:
    """Refuse an input that has none of the pretrained types."""
    old_types = pretrained.model.config.type_map
    if set(wanted.type_map) & set(old_types):
        return
    wanted_names = ", ".join(wanted.type_map[:_MAX_LISTED_TYPES])
    old_names = ", ".join(old_types[:_MAX_LISTED_TYPES])
    if len(old_types) > _MAX_LISTED_TYPES:
        old_names += ", ..."
    raise UserError(
        f"model.type_map has {wanted_names}, and {pretrained.name} knows none of them: it has {old_names}. "
        "Types are matched by name."
    )


def with_new_slots(
    config: ModelConfig, pretrained: PretrainedBranch, largest: dict[str, list[int]] | None
) -> ModelConfig:
    """Give new types enough slots, in each neighbour list that has a capacity for each type.

    Args:
        largest: The neighbour counts of the training data, as `resolve_sel` takes them.
    """
    old_types = pretrained.model.config.type_map
    new_types = [index for index, name in enumerate(config.type_map) if name not in old_types]
    if not new_types:
        return config
    for key, request in config.descriptor.neighbor_lists().items():
        if not isinstance(request.sel, list):
            continue
        sel = list(request.sel)
        all_have_slots = all(sel[index] for index in new_types)
        to_resolve = config if all_have_slots else replaced(config, f"descriptor.{key}", "auto")
        resolved, _ = resolve_sel(to_resolve, largest)
        fitted = resolved.descriptor.neighbor_lists()[key].sel
        assert isinstance(fitted, list)
        for index in new_types:
            sel[index] = max(sel[index], fitted[index])
        config = replaced(config, f"descriptor.{key}", sel)
        log.info(f"model.descriptor.{key} is {sel}, with the slots of the new types.")
    return config


def fill_pair_tables(task: str, model: Potential, pretrained: PretrainedBranch | None) -> None:
    """Read a model's pair tables from their files.

    Args:
        pretrained: The model whose options it has. A table that it has under the same name is taken from it,
            since the columns of that file go by its own types.
    """
    type_map = model.config.type_map
    stored = {} if pretrained is None else {table.file: table for table in pretrained.model.pair_tables}
    for table in model.pair_tables:
        if pretrained is None or table.file not in stored:
            table.read(type_map)
            continue
        old_types = pretrained.model.config.type_map
        if new_types := [name for name in type_map if name not in old_types]:
            raise UserError(
                f"The pair table of {pretrained.name} lacks {', '.join(new_types)}. Write one for all types, "
                f"and name it in the input. With --use-pretrain-script, "
                f"it needs another name than {table.file}."
            )
        table.view_types(stored[table.file], torch.tensor([old_types.index(name) for name in type_map]))
        log.info(
            f"{task_prefix(task)}The pair table comes from {pretrained.name}, and not from {table.file}."
        )


def take_weights(models: Mapping[str, Potential], branches: Mapping[str, PretrainedBranch]) -> None:
    """Copy each task's pretrained weights and statistics over the fresh ones of its model.

    A shared part comes from the first task that inherits it. Tasks that take a fitting net come first.
    """
    filled: set[nn.Module] = set()
    for task in sorted(models, key=lambda task: not branches[task].with_fitting):
        model = models[task]
        pretrained = branches[task]
        transfer_weights(model, pretrained.model, filled, fitting=pretrained.with_fitting)

        taken = "The weights come" if pretrained.with_fitting else "The descriptor comes"
        line = f"{task_prefix(task)}{taken} from {pretrained.name}."
        old_types = pretrained.model.config.type_map
        if new_types := [name for name in model.config.type_map if name not in old_types]:
            line += f" It does not know {', '.join(new_types)}, which start from random weights."
        log.info(line)
        if pretrained.model.config.bridging_method and not model.config.bridging_method:
            log.warning(f'{task_prefix(task)}Its ZBL is dropped. model.bridging_method: "ZBL" would keep it.')
        if pretrained.model.core is not None and model.core is None:
            log.warning(f"{task_prefix(task)}Its core is dropped. model.repulsive_core: true would keep it.")
        if pretrained.model.short_range is not None and model.short_range is None:
            log.warning(f"{task_prefix(task)}Its pair table is dropped. model.use_srtab would keep one.")
        if not pretrained.with_fitting:
            origin = "is another task's" if model.fitting_nets[0].net in filled else "starts afresh"
            log.info(f"{task_prefix(task)}The fitting net {origin}.")


def adapt_bias(task: str, model: Potential, training: Sampler) -> None:
    """Refit a model's bias to what the model misses of the task's energies, and log how far it moves."""
    old_bias = model.bias.clone()
    n_frames = refit_bias(model, training.statistics_sample(model.config.data_stat_nbatch))
    if not n_frames:
        log.info(f"{task_prefix(task)}The bias stays, since the sample of the data has no label for it.")
    elif model.readout is not None:
        log.info(f"{task_prefix(task)}The bias is refitted on {n_frames} frames.")
    else:
        moves = zip(model.config.type_map, (model.bias - old_bias).tolist(), strict=True)
        listed = ", ".join(f"{name} {move:+.6g}" for name, move in moves if move) or "nothing"
        log.info(f"{task_prefix(task)}Refitted on {n_frames} frames, the bias moves by {listed} eV.")


def take_frozen_parts(task: str, model: Potential, training: Sampler) -> None:
    """Give the parts of a linear model that name a file its weights, and give the model their bias.

    If another net is beside them, the bias is then refitted to what all parts together miss.
    """
    options = model.config.fitting_net
    if options.type != "linear" or not options.model_files:
        return
    model.bias.zero_()
    for index, (part, file) in enumerate(zip(model.descriptor.parts(), options.model_files, strict=True)):
        if file is not None and (reader := model.reader_of(index)) is not None:
            frozen = identify(Path(file)).read(None).model
            try:
                part.descriptor.load_state_dict(frozen.descriptor.state_dict())
                reader.net.load_state_dict(frozen.fitting.state_dict())
            except RuntimeError as error:
                raise UserError(
                    f"{file} is not the model that part {index} of the input describes."
                ) from error
            model.bias += options.weights[index] * frozen.bias
    if options.has_fresh_net:
        adapt_bias(task, model, training)
