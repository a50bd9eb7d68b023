"""The optimiser, the moving average of the weights, and the schedule of the learning rate."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from dptrain.config.input import Input
from dptrain.config.optimizer import LearningRateConfig
from dptrain.errors import UserError
from dptrain.model.potential import Potential
from dptrain.model.sharing import trained_weights
from dptrain.train.muon import Muon, muon_matrices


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
    A weight without a gradient, which belongs to another task, stays as it is, and so do its moments.

    Attributes:
        ema: The moving average of the weights. It has none of them unless the input enables it.
    """

    def __init__(self, models: Mapping[str, Potential], config: Input) -> None:
        options = config.optimizer
        weights = trained_weights(models)
        uses_muon = options.type == "HybridMuon"
        matrices = muon_matrices(models.values()) if uses_muon else set()
        self._weights = list(weights.values())
        self._max_norm = config.training.gradient_max_norm
        self._muon = Muon({name: weight for name, weight in weights.items() if weight in matrices}, options)
        self._adam_weights = {name: weight for name, weight in weights.items() if weight not in matrices}
        self._adam = torch.optim.Adam(
            [{"params": list(self._adam_weights.values())}],
            betas=(options.adam_beta1, options.adam_beta2),
            eps=1e-20 if uses_muon else 1e-8,
            weight_decay=0 if uses_muon else options.weight_decay,
            decoupled_weight_decay=options.type == "AdamW",
            fused=True,
        )
        self._adam_lr_divisor = options.lr_adjust if options.lr_adjust > 0 else 1
        self._halted = torch.zeros((), dtype=torch.float32, device=self._weights[0].device)
        self.ema = EMA(weights if config.training.enable_ema else {}, config.training.ema_decay)

    def step(self, lr: float, loss: Tensor) -> AsyncScalar:
        """Apply the gradients that the weights hold, and drop them. The result is 1 if it skipped them."""
        grads = [weight.grad for weight in self._weights if weight.grad is not None]
        norm = torch.nn.utils.get_total_norm(grads)
        self._halted = torch.where((norm + loss).isfinite(), self._halted, 1)
        if self._max_norm:
            torch.nn.utils.clip_grads_with_norm_(self._weights, self._max_norm, norm)
        self._adam.param_groups[0]["lr"] = lr / self._adam_lr_divisor
        self._adam.found_inf = self._halted  # type: ignore[attr-defined]  # as `torch.amp.GradScaler` sets it
        self._adam.step()
        self._muon.step(lr, self._halted)
        self.ema.update(self._halted)
        for weight in self._weights:
            weight.grad = None
        return AsyncScalar(self._halted)

    def state_dict(self) -> dict[str, Any]:
        """Return the moments of each weight, by the weight's name."""
        moments = self._adam.state
        of_adam = {
            name: dict(moments[weight]) for name, weight in self._adam_weights.items() if weight in moments
        }
        return of_adam | self._muon.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take up saved moments. The options stay the input's. A weight under a new rule starts afresh."""
        by_index = {
            index: state[name]
            for index, name in enumerate(self._adam_weights)
            if "exp_avg" in state.get(name, ())
        }
        self._adam.load_state_dict(self._adam.state_dict() | {"state": by_index})
        self._muon.load_state_dict(state)


class EMA:
    """An exponential moving average of the weights.

    It starts from the first weights, with no correction for them, as in DeePMD-kit. Unlike that of
    `torch.optim.swa_utils`, it can be told on the device to leave a step out.
    """

    def __init__(self, weights: Mapping[str, Tensor], decay: float) -> None:
        self._weights = weights
        self._decay = decay
        self._averages = {name: weight.detach().clone() for name, weight in weights.items()}

    @torch.no_grad()
    def update(self, halted: Tensor) -> None:
        """Move the averages towards the weights, unless `halted` is 1."""
        for dtype in {weight.dtype for weight in self._weights.values()}:
            names = [name for name, weight in self._weights.items() if weight.dtype == dtype]
            averages = [self._averages[name] for name in names]
            weights = [self._weights[name] for name in names]
            share = (1 - self._decay) * (1 - halted.to(dtype))
            if share.is_cpu:
                torch._foreach_lerp_(averages, weights, float(share))
            else:
                lerp_on_device(averages, weights, share)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Give the models the averages in place of their weights, for the length of a block."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def state_dict(self) -> dict[str, Tensor]:
        return self._averages

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Take up saved averages. A weight that had none starts from its present value."""
        for name in self._averages.keys() & state.keys():
            self._averages[name].copy_(state[name])

    def _swap(self) -> None:
        for name, weight in self._weights.items():
            weight.data, self._averages[name] = self._averages[name], weight.data


def lerp_on_device(starts: list[Tensor], ends: list[Tensor], share: Tensor) -> None:
    """Move each of `starts` by `share` of the way to its end, in place.

    Reading `share` would stall the device, and `_foreach_lerp_` would give each weight a kernel for it.
    """
    moves = torch._foreach_sub(ends, starts)
    torch._foreach_mul_(moves, share)
    torch._foreach_add_(starts, moves)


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
