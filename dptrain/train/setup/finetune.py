"""Making the models of a run from pretrained ones, for other elements and other data."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from torch import nn

from dptrain.config.model import ModelConfig
from dptrain.config.multi_task import NEW_FITTING
from dptrain.config.retype import retyped, with_types_of
from dptrain.config.sel import replaced, resolve_sel
from dptrain.data.sampling import Sampler
from dptrain.errors import UserError
from dptrain.formats.any_model import check_head, locate_model, read_model
from dptrain.formats.checkpoint import DeepmdCheckpointError, is_torch_data, read_checkpoint
from dptrain.model.potential import Potential
from dptrain.model.retype import transplant
from dptrain.model.statistics import refit_bias
from dptrain.train.setup.inherit import inherited_config

log = logging.getLogger(__name__)

_SINGLE = "Default"  # DeePMD-kit's name for the only branch of a model


class PretrainedBranch(NamedTuple):
    """What a task inherits: the descriptor of `model` and, if `with_fitting`, the rest of it.

    A task that `goes_on` is that branch itself, with data like its own.
    """

    model: Potential
    name: str
    with_fitting: bool
    goes_on: bool = False


class Pretrained:
    """Each branch is read once, since one of DeePMD-kit's takes two runs of `dp`."""

    def __init__(self, path: Path) -> None:
        self._path, self._branches = locate_model(path, first_suffix=".pt"), list[str]()
        self._models: dict[str | None, Potential] = {}
        if is_torch_data(self._path):
            try:
                self._models = {
                    name or None: model for name, model in read_checkpoint(self._path).models.items()
                }
                self._branches = [name for name in self._models if name]
            except DeepmdCheckpointError as found:
                self._branches = found.branches

    def for_init_model(self, task: str, branch: str | None) -> PretrainedBranch:
        if task and task not in self._branches:
            raise UserError(f'{self._path} has no branch "{task}". --finetune can start a new task from it.')
        return self._parent(task or branch, with_fitting=True)

    def for_finetune(self, task: str, branch: str | None) -> PretrainedBranch:
        """Without a `branch`, a task goes on from its namesake, or else gets a new fitting net."""
        if branch is None and (task in self._branches or not (task or self._branches)):
            return self._parent(task or None, with_fitting=True)._replace(goes_on=bool(task))
        if branch not in (None, NEW_FITTING):
            return self._parent(
                None if branch == _SINGLE and not self._branches else branch, with_fitting=True
            )
        if branch is None:
            key = f"model.model_dict.{task}.finetune_head" if task else "--model-branch"
            choices = ", ".join(self._branches or [_SINGLE])
            log.info(f"No branch is named for the fitting net; {key} may be one of {choices}.")
        return self._parent(next(iter(self._branches), None), with_fitting=False)

    def _parent(self, head: str | None, *, with_fitting: bool) -> PretrainedBranch:
        if head not in self._models:
            if head is None:
                check_head(self._path, head, self._branches)
            self._models[head] = read_model(self._path, head).model
        name = str(self._path) if head is None else f"the branch {head} of {self._path}"
        return PretrainedBranch(self._models[head], name, with_fitting)


# These go with the data, and are no part of the architecture.
_TUNABLE = frozenset(
    {
        *("precision", "atom_exclude_types", "pair_exclude_types", "default_fparam", "default_chg_spin"),
        *("seed", "data_stat_nbatch", "data_stat_protect", "rcond", "preset_out_bias", "lone_atom_energies"),
    }
)


def with_script_of(parent: PretrainedBranch, wanted: ModelConfig) -> ModelConfig:
    """Take the options of the parts that are inherited, apart from `trainable`."""
    stored = retyped(parent.model.config, wanted.type_map)
    for part in ("descriptor", "fitting_net")[: 1 + parent.with_fitting]:
        wanted = replaced(
            wanted, part, replaced(getattr(stored, part), "trainable", getattr(wanted, part).trainable)
        )
    return wanted


def tuned_config(wanted: ModelConfig, parent: PretrainedBranch) -> ModelConfig:
    """Refuse another architecture. New types may still lack their slots; see `with_new_slots`."""
    old = parent.model.config.type_map
    if not set(wanted.type_map) & set(old):
        raise UserError(
            f"model.type_map has {', '.join(wanted.type_map[:10])}, and {parent.name} knows none of them: it "
            f"has {', '.join(old[:10])}{', ...' * (len(old) > 10)}. Types are matched by name."
        )
    longer = with_types_of(wanted, parent.model.config)
    if kept := longer.type_map[len(wanted.type_map) :]:
        log.info(f"model.type_map also keeps {', '.join(kept)}, whose slots are a part of this descriptor.")
    stored = retyped(parent.model.config, longer.type_map)
    given = longer.descriptor.neighbor_lists()
    for key, request in stored.descriptor.neighbor_lists().items():
        if key in given and isinstance(request.sel, list) and isinstance(asked := given[key].sel, list):
            sel = [
                has if name in old else new
                for name, has, new in zip(stored.type_map, request.sel, asked, strict=True)
            ]
            stored = replaced(stored, f"descriptor.{key}", sel)
    if not parent.with_fitting:
        stored = replaced(stored, "fitting_net", longer.fitting_net)
    return inherited_config(longer, stored, parent.name, "--use-pretrain-script takes its options.", _TUNABLE)


def with_new_slots(
    config: ModelConfig, parent: PretrainedBranch, largest: dict[str, list[int]] | None
) -> ModelConfig:
    """Where each type has a capacity, fit those of new types to the `largest` neighbour counts."""
    is_new = [name not in parent.model.config.type_map for name in config.type_map]
    for key, request in config.descriptor.neighbor_lists().items():
        if not isinstance(sel := request.sel, list) or not any(is_new):
            continue
        unset = any(new and not size for new, size in zip(is_new, sel, strict=True))
        asked = replaced(config, f"descriptor.{key}", "auto") if unset else config
        fitted = resolve_sel(asked, largest)[0].descriptor.neighbor_lists()[key].sel
        assert isinstance(fitted, list)
        sel = [max(size, fit) if new else size for new, size, fit in zip(is_new, sel, fitted, strict=True)]
        config = replaced(config, f"descriptor.{key}", sel)
        log.info(f"model.descriptor.{key} is {sel}, with the slots of the new types.")
    return config


def take_weights(models: Mapping[str, Potential], parents: Mapping[str, PretrainedBranch]) -> None:
    """Over fresh weights and statistics. A shared part comes from the first task that inherits it."""
    filled: set[nn.Module] = set()
    for task in sorted(models, key=lambda task: not parents[task].with_fitting):
        model, parent = models[task], parents[task]
        transplant(model, parent.model, filled, fitting=parent.with_fitting)
        net = "is another task's" if model.fitting.net in filled else "starts afresh"
        taken = "The weights come" if parent.with_fitting else "The descriptor comes"
        new = [name for name in model.config.type_map if name not in parent.model.config.type_map]
        fresh = f" It does not know {', '.join(new)}, which start from random weights." if new else ""
        log.info(f"{f'{task}: ' * bool(task)}{taken} from {parent.name}.{fresh}")
        if not parent.with_fitting:
            log.info(f"{f'{task}: ' * bool(task)}The fitting net {net}.")


def adapt_bias(task: str, model: Potential, training: Sampler) -> None:
    """Fit it to what the model misses of the new energies."""
    before, where = model.bias.clone(), f"{task}: " * bool(task)
    if n_frames := refit_bias(model, training.statistics_sample(model.config.data_stat_nbatch)):
        moves = zip(model.config.type_map, (model.bias - before).tolist(), strict=True)
        listed = ", ".join(f"{name} {move:+.6g}" for name, move in moves if move) or "nothing"
        log.info(f"{where}Refitted on {n_frames} frames, the bias moves by {listed} eV.")
    else:
        log.info(f"{where}The bias stays, since the sample of the data has no energy.")
