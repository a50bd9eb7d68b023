"""The optimiser, and the schedule of the learning rate.

`Optimizer` divides the weights into groups (`weight_groups.py`), each under one rule (`adam.py`, `muon.py`).
The step of a task is a program over those groups (`update.py`).
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dptrain.compile.example import example_graph
from dptrain.config.input import Input
from dptrain.config.optimizer import LearningRateConfig, OptimizerConfig
from dptrain.errors import UserError
from dptrain.model.declarations import declared_decaying
from dptrain.model.sharing import trained_weights
from dptrain.train.adam import AdamGroup
from dptrain.train.muon import MuonGroup, muon_matrices
from dptrain.train.replay import Replay
from dptrain.train.task import Task
from dptrain.train.update import SharedInputs, TaskUpdate
from dptrain.train.weight_groups import ALIGNMENT_BYTES, EMA, WeightGroup


class AsyncScalar:
    """A number that travels to the host by itself, once the device has got as far as computing it."""

    def __init__(self, value: Tensor) -> None:
        self._value = value.to("cpu", non_blocking=True, copy=True)
        self._arrival = torch.cuda.current_stream().record_event() if value.is_cuda else None

    def has_arrived(self) -> bool:
        return self._arrival is None or bool(self._arrival.query())

    def read(self) -> float:
        """Wait for the number, and return it."""
        if self._arrival is not None:
            self._arrival.synchronize()
        return float(self._value)


class Optimizer:
    """Updates the weights of all tasks with Adam, or with Muon for the matrices and Adam for the rest.

    From the first step that is not finite on, it changes nothing. The device decides that by itself.
    A weight that the step's task does not use stays as it is, and so do its moments.

    Making it moves the weights into buffers of its own, where they stay for the whole run.

    Attributes:
        ema: The moving average of the weights. It has none of them unless the input enables it.
    """

    def __init__(self, tasks: Mapping[str, Task], config: Input) -> None:
        groups = _group_weights(tasks, config.optimizer)
        self.ema = EMA(list(groups) if config.training.enable_ema else [])
        shared = SharedInputs([task.layout for task in tasks.values()])
        self._device = shared.device
        self._muon_groups = [group for group in groups if isinstance(group, MuonGroup)]
        self._updates = {}
        for name, task in tasks.items():
            own = [group for group, users in groups.items() if name in users]
            idle = [group for group, users in groups.items() if name not in users]
            self._updates[name] = TaskUpdate(own, idle, task.layout, shared, config.training)
        self._moments = {name: moments for group in groups for name, moments in group.moments().items()}
        # A checkpoint holds moments only for the weights that have taken a step, in this job or before it.
        self._loaded_weights: set[str] = set()
        self._stepped_tasks: set[str] = set()

    def step(self, task_name: str, gradients: Sequence[Tensor], lr: float, loss: Tensor) -> AsyncScalar:
        """Apply a task's gradient, which is in the buckets of its `layout`. The result is 1 if it did not."""
        self._stepped_tasks.add(task_name)
        return AsyncScalar(self._updates[task_name].run(gradients, lr, loss))

    def compile(self, options: Mapping[str, Any], *, replays: bool) -> None:
        """Compile the update of each task for a GPU, and check it. Raises `CompileError`.

        Args:
            replays: Whether the compiled updates are to be replayed as CUDA graphs.
        """
        replay = Replay(self._device, "the update") if replays else None
        for update in self._updates.values():
            update.compile(options, replay)

    def use_native_products(self) -> None:
        """Have Muon multiply as a model that is compiled for a CPU does. That has loaded the operator."""
        for group in self._muon_groups:
            group.product = lambda a, b: torch.ops.dptrain_native.matmul(a, b, None, None)

    def state_dict(self) -> dict[str, Any]:
        """Return the moments of each weight, by the weight's name."""
        names = set(self._loaded_weights)
        for task_name in self._stepped_tasks:
            names.update(name for group in self._updates[task_name].groups for name in group.members)
        return {name: dict(moments) for name, moments in self._moments.items() if name in names}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take up saved moments. The options stay the input's. A weight under a new rule starts afresh."""
        for name, moments in self._moments.items():
            saved = state.get(name, {})
            if moments.keys() <= saved.keys():
                self._loaded_weights.add(name)
                for key, moment in moments.items():
                    moment.copy_(saved[key])


class _Kind(NamedTuple):
    """What the weights of a group have in common.

    Attributes:
        users: The names of the tasks that use them.
        matrix_shape: Their last two axes under Muon, and None under Adam.
        alone: The name of a weight that shares its group with no other.
        decays: Whether the weight decay acts on them.
    """

    users: frozenset[str]
    dtype: torch.dtype
    matrix_shape: torch.Size | None
    alone: str | None
    decays: bool


def _group_weights(tasks: Mapping[str, Task], config: OptimizerConfig) -> dict[WeightGroup, frozenset[str]]:
    """Divide the trainable weights into as few groups as will do, and name the tasks that use each group."""
    models = {name: task.model for name, task in tasks.items()}
    has_muon = config.type == "HybridMuon"
    matrices = muon_matrices(models.values(), config.muon_mode) if has_muon else set()
    decaying = {weight for model in models.values() for weight in declared_decaying(model)}
    used = {name: _used_weights(task) for name, task in tasks.items()}
    by_kind: dict[_Kind, dict[str, Tensor]] = defaultdict(dict)
    for name, weight in trained_weights(models).items():
        users = frozenset(task_name for task_name in tasks if weight in used[task_name])
        kind = _Kind(users, weight.dtype, None, None, decays=weight in decaying or not has_muon)
        if weight in matrices:
            # A stack has no gaps, so a weight of an odd size would put those behind it out of alignment.
            is_odd = weight.nbytes % ALIGNMENT_BYTES != 0
            kind = _Kind(users, weight.dtype, weight.shape[-2:], name if is_odd else None, decays=True)
        by_kind[kind][name] = weight

    groups: dict[WeightGroup, frozenset[str]] = {}
    for kind, members in by_kind.items():
        is_adam = kind.matrix_shape is None
        group = AdamGroup(members, config, decays=kind.decays) if is_adam else MuonGroup(members, config)
        groups[group] = kind.users
    return groups


def _used_weights(task: Task) -> set[Tensor]:
    """Return the weights that a task's model computes with.

    The last layers of a descriptor may have others, for features that nothing reads. Those must not decay.
    A model does not branch on its input, so any structure tells.
    """
    terms = task.view.atom_terms(example_graph(task.view, cells=1), training=True)
    total = torch.stack([term.sum().double() for term in terms]).sum()
    grads = torch.autograd.grad(total, task.weights, allow_unused=True)
    return {weight for weight, grad in zip(task.weights, grads, strict=True) if grad is not None}


class Schedule:
    """The learning rate of each step, from step 0 to `n_steps` − 1.

    Attributes:
        decay_span: The number of steps after the warm-up.
        decay_interval: The number of steps between two drops of an exponential decay.
    """

    def __init__(self, config: LearningRateConfig, n_steps: int) -> None:
        self.n_steps = n_steps
        self._config = config
        self._start_lr = config.start_lr
        self._stop_lr = (
            config.start_lr * (config.stop_lr_ratio or 0) if config.stop_lr is None else config.stop_lr
        )
        self._warmup = (
            config.warmup_steps if config.warmup_ratio is None else int(config.warmup_ratio * n_steps)
        )
        if self._warmup and self._warmup >= n_steps:
            raise UserError(
                f"learning_rate.warmup_steps is {self._warmup}; it must be below the {n_steps} steps."
            )
        self.decay_span = n_steps - self._warmup
        self.decay_interval = config.decay_steps
        if config.decay_rate is None and self.decay_interval >= self.decay_span:  # the rate would never drop
            self.decay_interval = 100 if self.decay_span >= 1010 else self.decay_span // 100 + 1

    def __call__(self, step: int) -> float:
        config = self._config
        if step < self._warmup:
            first = config.warmup_start_factor
            return self._start_lr * (first + (1 - first) * step / self._warmup)
        step -= self._warmup
        if config.type == "exp":
            return self._exponential(step)
        if config.type == "cosine":
            return self._interpolated("cosine", step / self.decay_span)
        # Warm-up, stable, decay: the rate stays until the last `phase` steps.
        phase = min(max(int(config.decay_phase_ratio * self.n_steps), 1), self.decay_span)
        return self._interpolated(config.decay_type, max(0.0, (step - self.decay_span + phase) / phase))

    def _exponential(self, step: int) -> float:
        factor = self._config.decay_rate
        if factor is None:
            factor = (max(self._stop_lr, 1e-10) / self._start_lr) ** (self.decay_interval / self.decay_span)
        drops = step / self.decay_interval if self._config.smooth else step // self.decay_interval
        return max(self._stop_lr, self._start_lr * math.pow(factor, drops))

    def _interpolated(self, shape: str, progress: float) -> float:
        """Return the rate at `progress`, from 0 to 1, on the way from the first rate to the last."""
        if shape == "inverse_linear":
            return 1 / (progress / self._stop_lr + (1 - progress) / self._start_lr)
        left = (1 + math.cos(math.pi * progress)) / 2 if shape == "cosine" else 1 - progress
        return self._stop_lr + (self._start_lr - self._stop_lr) * left
