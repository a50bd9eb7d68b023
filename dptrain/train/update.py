"""The update of one task as a tensor program, from the norm of the gradient to the moving average.

The learning rate is a tensor, and no size or branch depends on the data. So on a GPU the program is compiled
and replayed as a CUDA graph. A CPU runs it eagerly, where a few operators for each group cost too little to
be worth compiling.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dptrain.compile.check import full_precision
from dptrain.compile.errors import CompileError, failures_explained
from dptrain.compile.module import CompiledModule, module_state
from dptrain.config.training import TrainingConfig
from dptrain.model.gradients import GradientLayout
from dptrain.train.replay import Replay
from dptrain.train.weight_groups import WeightGroup

# A compiled update may be off by this share of a tensor's change, since Muon iterates in float32.
_TOLERANCE = 2e-3
# It may also be off by this many roundings of the tensor itself, which can be far larger than its change.
_ROUNDINGS = 4


class SharedInputs:
    """The tensors that the updates of all tasks have in common.

    Attributes:
        lr: The learning rate of the step.
        halted: Whether any step so far has not been finite.
    """

    def __init__(self, layouts: Sequence[GradientLayout]) -> None:
        self.device = layouts[0].weights[0].device
        self.lr = torch.zeros((), dtype=torch.float64, device=self.device)
        self.halted = torch.zeros((), dtype=torch.bool, device=self.device)
        self._most_numbers: Counter[torch.dtype] = Counter()
        for layout in layouts:
            self._most_numbers |= _numbers_by_dtype(layout.weights)
        self._gradients: dict[torch.dtype, Tensor] = {}
        self._indices: dict[tuple[WeightGroup, tuple[int, ...]], Tensor] = {}

    def gradient(self, dtype: torch.dtype, size: int) -> Tensor:
        """Return the room for a task's whole gradient of one dtype."""
        if dtype not in self._gradients:
            self._gradients[dtype] = torch.zeros(self._most_numbers[dtype], dtype=dtype, device=self.device)
        return self._gradients[dtype][:size]

    def gradient_index(self, group: WeightGroup, starts: tuple[int, ...]) -> Tensor:
        """Return `group.gradient_index`. A shared descriptor comes first in all tasks, so one serves."""
        if (group, starts) not in self._indices:
            self._indices[group, starts] = group.gradient_index(starts)
        return self._indices[group, starts]


def takes_device_form(device: torch.device) -> bool:
    """Tell whether the update has to do without reading any number on the host."""
    return device.type != "cpu"


class TaskUpdate(nn.Module):
    """Applies the gradient of one task. Its buffers, with those of its groups, are all that it changes.

    Attributes:
        groups: The weights that the task uses.
        lr, halted: Those of `SharedInputs`.
    """

    lr: Tensor
    halted: Tensor

    def __init__(
        self,
        groups: Sequence[WeightGroup],
        idle_groups: Sequence[WeightGroup],
        layout: GradientLayout,
        shared: SharedInputs,
        config: TrainingConfig,
    ) -> None:
        """Make the update of `groups`. Of `idle_groups`, which are all others, only the average moves."""
        super().__init__()
        self.groups = list(groups)
        self._averaged_groups = [*groups, *idle_groups] if config.enable_ema else []
        self._all_groups = nn.ModuleList(self._averaged_groups or groups)
        self._max_norm = config.gradient_max_norm
        self._ema_share = 1 - config.ema_decay
        self.register_buffer("lr", shared.lr)
        self.register_buffer("halted", shared.halted)
        self._is_for_device = takes_device_form(shared.device)
        self._call: Callable[..., Sequence[Tensor]] = self.forward
        self._replay: Replay | None = None
        self._state = list(self.buffers())

        # A CPU reads each weight's gradient from the bucket where it lies.
        self._sizes_in_buckets = [[weight.numel() for weight in bucket] for bucket in layout.buckets]
        places = {weight: place for place, weight in enumerate(layout.weights)}
        self._places = [[places[member] for member in group.members.values()] for group in groups]

        # A device joins the buckets of each dtype, and gathers a group's gradient in the kernel that uses it.
        self._joined: dict[torch.dtype, Tensor] = {}
        if self._is_for_device:
            for dtype, size in _numbers_by_dtype(layout.weights).items():
                self._joined[dtype] = shared.gradient(dtype, size)
            starts = _starts_by_dtype(layout.weights)
            for number, group in enumerate(groups):
                own_starts = tuple(starts[member] for member in group.members.values())
                self.register_buffer(f"index{number}", shared.gradient_index(group, own_starts))

    def run(self, gradients: Sequence[Tensor], lr: float, loss: Tensor) -> Tensor:
        """Apply a gradient that is in the buckets of the task's layout, and return `halted`."""
        self.lr.fill_(lr)
        loss = loss.detach()
        if not self._is_for_device:
            self.forward(loss, *gradients)
            return self.halted
        for dtype, joined in self._joined.items():
            torch.cat([gradient for gradient in gradients if gradient.dtype == dtype], out=joined)
        if self._replay is None:
            self._apply_joined(loss)
        else:
            self._replay(self, self._apply_joined, loss, state=self._state)
        return self.halted

    def forward(self, loss: Tensor, *gradients: Tensor) -> tuple[Tensor]:
        """Take the step unless the optimiser has halted, or halts now. Return the norm of the gradient.

        Args:
            gradients: On a device, one vector for each dtype. On a CPU, the buckets.
        """
        norm = torch.stack([gradient.dot(gradient) for gradient in gradients]).sum().sqrt()
        self.halted.logical_or_(~(norm + loss).isfinite())
        if self._max_norm:
            factor = (self._max_norm / (norm + 1e-6)).clamp(max=1)  # as in `clip_grad_norm_`
            gradients = tuple(gradient * factor for gradient in gradients)
        if self._is_for_device:
            self._step_on_device(gradients)
        elif not self.halted:
            self._step_on_cpu(gradients)
        return (norm,)

    def compile(self, options: Mapping[str, Any], replay: Replay | None) -> None:
        """Compile the form for a device, check it, and from now on run it through `replay`, if there is one.

        Raises `CompileError` if it cannot be compiled, or differs from eager mode.
        """
        loss = torch.zeros_like(self.lr)
        compiled = CompiledModule(self, [loss, *self._joined.values()], options)
        with failures_explained("check"), full_precision():
            self._check(compiled)
        self._call = compiled
        self._replay = replay

    def _apply_joined(self, loss: Tensor) -> Sequence[Tensor]:
        return self._call(loss, *self._joined.values())

    def _step_on_device(self, gradients: Sequence[Tensor]) -> None:
        """Take the step at a length of 1 or 0, so that the host need not know which."""
        by_dtype = {gradient.dtype: gradient for gradient in gradients}
        running = ~self.halted
        by_rule: dict[type[WeightGroup], dict[WeightGroup, Tensor]] = defaultdict(dict)
        for number, group in enumerate(self.groups):
            gradient = by_dtype[group.weights.dtype].index_select(0, self.get_buffer(f"index{number}"))
            by_rule[type(group)][group] = gradient.where(running, 0)
        for rule, of_groups in by_rule.items():
            rule.step_on_device(of_groups, self.lr, running)
        for group in self._averaged_groups:
            group.advance_average(self._ema_share * running.to(group.weights.dtype))

    def _step_on_cpu(self, gradients: Sequence[Tensor]) -> None:
        grads: list[Tensor] = []
        for gradient, sizes in zip(gradients, self._sizes_in_buckets, strict=True):
            grads += gradient.split_with_sizes(sizes)
        for group, places in zip(self.groups, self._places, strict=True):
            group.step_on_cpu([grads[place] for place in places], self.lr)
        for group in self._averaged_groups:
            group.advance_average(self._ema_share)

    def _check(self, compiled: CompiledModule) -> None:
        """Take the same steps in both ways on copies of the state, and raise `CompileError` if they differ.

        The gradients are random, because real ones have so low a rank that Muon would magnify the rounding.
        The last step is not finite, and so has to change nothing.
        """
        start = module_state(self) | {"lr": torch.ones_like(self.lr)}
        expected = {name: tensor.clone() for name, tensor in start.items()}
        actual = {name: tensor.clone() for name, tensor in start.items()}
        generator = torch.Generator().manual_seed(0)
        for scale in (1.0, 0.1, torch.nan):
            arguments = [torch.zeros_like(self.lr)]
            for joined in self._joined.values():
                arguments.append((scale * torch.randn(len(joined), generator=generator)).to(joined))
            torch.func.functional_call(self, expected, tuple(arguments))
            compiled.call_with_state(actual, *arguments)
        for name, before in start.items():
            wanted = expected[name].double()
            rounding = torch.finfo(before.dtype).eps if before.is_floating_point() else 0
            allowed = _TOLERANCE * (wanted - before.double()).norm() + _ROUNDINGS * rounding * wanted.norm()
            if not (actual[name].double() - wanted).norm() <= allowed:
                raise CompileError(f"its result for {name.rpartition('.')[2]} differs from eager mode's")


def _numbers_by_dtype(weights: Sequence[Tensor]) -> Counter[torch.dtype]:
    numbers: Counter[torch.dtype] = Counter()
    for weight in weights:
        numbers[weight.dtype] += weight.numel()
    return numbers


def _starts_by_dtype(weights: Sequence[Tensor]) -> dict[Tensor, int]:
    """Return where each weight begins once all of its dtype are joined."""
    starts = {}
    numbers: Counter[torch.dtype] = Counter()
    for weight in weights:
        starts[weight] = numbers[weight.dtype]
        numbers[weight.dtype] += weight.numel()
    return starts
