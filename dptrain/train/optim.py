"""The optimiser, the learning rate and the moving average of the weights."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dptrain.config.input import Input
from dptrain.config.optimizer import LearningRateConfig
from dptrain.errors import UserError
from dptrain.formats.checkpoint import Checkpoint
from dptrain.model.layers import Linear
from dptrain.model.potential import Potential
from dptrain.model.sharing import linked_models, trained_weights
from dptrain.train.muon import Muon


class EMA:
    """It starts from the first weights, with no correction for them, as in DeePMD-kit.

    Unlike that of `torch.optim.swa_utils`, it can be told on the device to leave a step out.
    """

    def __init__(self, weights: Mapping[str, Tensor], decay: float) -> None:
        self._weights, self._decay = weights, decay
        self.state = {name: weight.detach().clone() for name, weight in weights.items()}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        for name in self.state.keys() & state.keys():
            self.state[name].copy_(state[name])

    @torch.no_grad()
    def update(self, halted: Tensor) -> None:
        for dtype in {weight.dtype for weight in self._weights.values()}:
            names = [name for name, weight in self._weights.items() if weight.dtype == dtype]
            averages, weights = ([each[name] for name in names] for each in (self.state, self._weights))
            share = (1 - self._decay) * (1 - halted.to(dtype))
            if share.is_cpu:
                torch._foreach_lerp_(averages, weights, float(share))
            else:
                lerp_on_device(averages, weights, share)

    @contextmanager
    def in_place_of_the_weights(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for name, weight in self._weights.items():
            weight.data, self.state[name] = self.state[name], weight.data


def lerp_on_device(starts: list[Tensor], ends: list[Tensor], share: Tensor) -> None:
    """Reading `share` would stall the device, and `_foreach_lerp_` would give each weight a kernel for it."""
    moves = torch._foreach_sub(ends, starts)
    torch._foreach_mul_(moves, share)
    torch._foreach_add_(starts, moves)


def averaged(checkpoint: Checkpoint) -> Checkpoint:
    """The models of a checkpoint with their average weights, and without a run."""
    models = linked_models({name: each.config for name, each in checkpoint.models.items()}, checkpoint.links)
    for name, model in checkpoint.models.items():
        models[name].load_state_dict(model.state_dict())
    for name, weight in trained_weights(models).items():
        weight.detach().copy_(checkpoint.run["average"][name])
    branches = {name: replace(each, model=models[name]) for name, each in checkpoint.branches.items()}
    return Checkpoint(branches, {}, checkpoint.links)


class AsyncScalar:
    """A number that travels to the host by itself, once the device has got as far as computing it."""

    def __init__(self, value: Tensor) -> None:
        self._value = value.to("cpu", non_blocking=True, copy=True)
        self._arrival = torch.cuda.current_stream().record_event() if value.is_cuda else None

    def has_arrived(self) -> bool:
        return self._arrival is None or bool(self._arrival.query())

    def read(self) -> float:
        if self._arrival is not None:
            self._arrival.synchronize()
        return float(self._value)


class Optimizer:
    """From the first step that is not finite on, it changes nothing. The device decides that by itself.

    A weight without a gradient, which belongs to another task, stays as it is, and so does its memory.
    """

    def __init__(self, models: Mapping[str, Potential], config: Input) -> None:
        named, options = trained_weights(models), config.optimizer
        self._weights, self._max_norm = list(named.values()), config.training.gradient_max_norm
        hybrid = options.type == "HybridMuon"
        layers = (each for model in models.values() for each in model.modules() if isinstance(each, Linear))
        matrices = {layer.w for layer in layers if hybrid and min(layer.w.shape[-2:]) > 1}
        self._muon = Muon({name: each for name, each in named.items() if each in matrices}, options)
        self._by_adam = {name: each for name, each in named.items() if each not in matrices}
        self._adam = torch.optim.Adam(
            [{"params": list(self._by_adam.values())}],
            betas=(options.adam_beta1, options.adam_beta2),
            eps=1e-20 if hybrid else 1e-8,
            weight_decay=0 if hybrid else options.weight_decay,
            decoupled_weight_decay=options.type == "AdamW",
            fused=True,
        )
        self._adam_divisor = options.lr_adjust if options.lr_adjust > 0 else 1
        self.average = EMA(named if config.training.enable_ema else {}, config.training.ema_decay)
        self._halted = torch.zeros((), dtype=torch.float32, device=self._weights[0].device)

    def step(self, rate: float, loss: Tensor) -> AsyncScalar:
        """Apply the gradients that the weights hold, and drop them. The result is 1 if it refused."""
        norm = torch.nn.utils.get_total_norm([each.grad for each in self._weights if each.grad is not None])
        self._halted = torch.where((norm + loss).isfinite(), self._halted, 1)
        if self._max_norm:
            torch.nn.utils.clip_grads_with_norm_(self._weights, self._max_norm, norm)
        self._adam.param_groups[0]["lr"] = rate / self._adam_divisor
        self._adam.found_inf = self._halted  # type: ignore[attr-defined]  # as `torch.amp.GradScaler` sets it
        self._adam.step()
        self._muon.step(rate, self._halted)
        self.average.update(self._halted)
        for weight in self._weights:
            weight.grad = None
        return AsyncScalar(self._halted)

    def state(self) -> dict[str, Any]:
        """The memory of each weight, by the weight's name."""
        known = self._adam.state
        return {
            name: dict(known[each]) for name, each in self._by_adam.items() if each in known
        } | self._muon.state

    def restore(self, state: dict[str, Any]) -> None:
        """Take up a saved `state`. The options stay the input's. A weight under a new rule starts afresh."""
        numbered = {
            index: state[name] for index, name in enumerate(self._by_adam) if "exp_avg" in state.get(name, ())
        }
        self._adam.load_state_dict(self._adam.state_dict() | {"state": numbered})
        self._muon.restore(state)


class Schedule:
    """Steps count from 0 to `n_steps` − 1."""

    def __init__(self, config: LearningRateConfig, n_steps: int) -> None:
        self.config, self.n_steps, self.start = config, n_steps, config.start_lr
        self.stop = self.start * (config.stop_lr_ratio or 0) if config.stop_lr is None else config.stop_lr
        ratio = config.warmup_ratio
        self.warmup = config.warmup_steps if ratio is None else int(ratio * n_steps)
        if self.warmup and self.warmup >= n_steps:
            raise UserError(
                f"learning_rate.warmup_steps is {self.warmup}; it must be below the {n_steps} steps."
            )
        self.span = n_steps - self.warmup
        self.interval = config.decay_steps
        if config.decay_rate is None and self.interval >= self.span:  # the rate would never drop
            self.interval = 100 if self.span >= 1010 else self.span // 100 + 1

    def __call__(self, step: int) -> float:
        if step < self.warmup:
            first = self.config.warmup_start_factor
            return self.start * (first + (1 - first) * step / self.warmup)
        step -= self.warmup
        if self.config.type == "exp":
            return self._exponential(step)
        if self.config.type == "cosine":
            return self._between("cosine", step / self.span)
        phase = min(max(int(self.config.decay_phase_ratio * self.n_steps), 1), self.span)
        return self._between(self.config.decay_type, max(0.0, (step - self.span + phase) / phase))

    def _exponential(self, step: int) -> float:
        interval, rate = self.interval, self.config.decay_rate
        if rate is None:
            rate = (max(self.stop, 1e-10) / self.start) ** (interval / self.span)
        drops = step / interval if self.config.smooth else step // interval
        return max(self.stop, self.start * math.pow(rate, drops))

    def _between(self, shape: str, progress: float) -> float:
        if shape == "inverse_linear":
            return 1 / (progress / self.stop + (1 - progress) / self.start)
        left = (1 + math.cos(math.pi * progress)) / 2 if shape == "cosine" else 1 - progress
        return self.stop + (self.start - self.stop) * left
