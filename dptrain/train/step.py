"""The arithmetic of a step: the gradient of its batches, its sum over the ranks, and the update."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dptrain.compile.check import full_precision
from dptrain.data.system import Frame
from dptrain.errors import UserError
from dptrain.graph.graph import Graph, Grid, make_grid
from dptrain.model.device import memory_errors_explained
from dptrain.model.gradients import BucketListener, announcing_to
from dptrain.model.objective import LabelledGraph, Outputs
from dptrain.train.distributed import Ranks
from dptrain.train.optim import AsyncScalar, Optimizer
from dptrain.train.replay import Replay
from dptrain.train.runner import ModelRunner
from dptrain.train.table import Tabulation, flatten
from dptrain.train.task import BatchErrors, LabelledBatch, Task


class StepResult(NamedTuple):
    """What a step has come to.

    Attributes:
        errors: Those of all ranks' batches together, before the update.
        skipped: Reads 1 if the optimiser has refused the update. It is None if no batch had a label.
    """

    errors: BatchErrors
    skipped: AsyncScalar | None


class _Total:
    """The sum of some tensors over the batches of a step and over the ranks.

    They are the gradient of each bucket, and last the `sums` of the loss. With several ranks, a bucket is
    sent as soon as the last batch's backward pass announces it. The exchange overlaps the rest of that pass.
    """

    def __init__(self, task: Task, ranks: Ranks) -> None:
        self._task = task
        self._ranks = ranks
        self._earlier: list[Tensor] | None = None
        self._own: dict[int, Tensor] = {}
        self._exchanges: list[Any] = []
        n_buckets = len(task.layout.buckets)
        # All ranks must send in one order, whichever program each runs. A backward pass ends on bucket 0.
        self._order = [*reversed(range(n_buckets)), n_buckets]

    def add(self, tensors: Sequence[Tensor]) -> None:
        """Add the results of a batch before the last. They are copied, since a replay overwrites them."""
        if self._earlier is None:
            self._earlier = [tensor.clone() for tensor in tensors]
        else:
            torch._foreach_add_(self._earlier, list(tensors))

    def add_last(self, index: int, tensor: Tensor) -> None:
        """Complete this rank's share of one tensor, unless it is complete, and send what is due."""
        if index in self._own:
            return
        self._own[index] = tensor.clone() if self._earlier is None else self._earlier[index].add_(tensor)
        for due in self._order[len(self._exchanges) :]:
            if due not in self._own:
                break
            self._exchanges.append(self._ranks.start_all_reduce(self._own[due]))

    def finish(self, last: Sequence[Tensor]) -> Sequence[Tensor]:
        """Add the results of the last batch, and return the sums."""
        if self._ranks.size == 1:
            if self._earlier is not None:
                self.add(last)
            return self._earlier or last
        for index in self._order:
            self.add_last(index, last[index])
        for exchange in self._exchanges:
            self._ranks.wait(exchange)
        return [self._own[index] for index in range(len(last))]

    def stand_in(self, loss: float) -> list[Tensor]:
        """Return results for a rank that has no last batch: no gradient, and `loss` for all sums."""
        task = self._task
        sums = torch.full([1 + len(task.loss.terms)], loss, dtype=torch.float64, device=task.model.device)
        return [*task.layout.zeros(), sums]


class TrainStep:
    """Computes the gradient of a step's batches, sums it over the ranks, and hands it to the optimiser.

    Attributes:
        failures: Why this rank, one of several, had no gradient for a step, by the number of that step.
        replay: The CUDA graphs of the compiled objectives, if there are to be any.
    """

    def __init__(self, runner: ModelRunner, table: Tabulation, optimizer: Optimizer, ranks: Ranks) -> None:
        self._runner = runner
        self._table = table
        self._optimizer = optimizer
        self._ranks = ranks
        self.failures: dict[int, UserError] = {}
        self.replay: Replay | None = None
        self._replayed_grid: Grid | None = None
        self._listener: BucketListener | None = None

    def start_replaying(self, tasks: Iterable[Task]) -> None:
        """Replay the compiled objectives as CUDA graphs, on a GPU. Call this after each compilation."""
        if self.replay is not None:
            self.replay.clear()
        self.replay = None
        for task in tasks:
            is_wanted = task.config.training.enable_cuda_graphs and task.model.device.type == "cuda"
            is_compiled = self._runner.is_compiled(task.objective, tabulated=self._runner.is_tabulated)
            task.pads_batches = is_wanted and is_compiled
            if task.pads_batches and self.replay is None:
                self.replay = Replay(task.model.device, "the gradient")
                self._runner.free_memory = self.replay.yield_memory

    def __call__(
        self, batches: Sequence[LabelledBatch], total_counts: Sequence[float], lr: float, step: int
    ) -> StepResult:
        """Update the weights as if the batches of all ranks were one.

        Args:
            batches: This rank's batches. All belong to one task.
            total_counts: The sum of the `counts` of all ranks' batches.
            step: How many steps are done.
        """
        if not any(total_counts):
            return StepResult({}, None)
        task = batches[0].task
        labelled = [batch for batch in batches if batch.has_labels]
        total = _Total(task, self._ranks)
        try:
            with memory_errors_explained(f"in step {step + 1}"):
                for batch in labelled[:-1]:
                    total.add(self._share_of(batch, total_counts, lr, step))
                if labelled:
                    last = self._share_of(labelled[-1], total_counts, lr, step, total.add_last)
                else:
                    last = total.stand_in(0.0)
        except UserError as error:
            if self._ranks.size == 1:
                raise
            # A loss that is not a number makes all ranks refuse the step, and costs other steps no message.
            self.failures[step] = error
            last = total.stand_in(math.nan)
        *gradients, sums = total.finish(last)
        errors = task.loss.errors(sums, total_counts)
        return StepResult(errors, self._optimizer.step(task.name, gradients, lr, sums[0]))

    def is_finite_on(self, task: Task, frame: Frame, lr: float) -> bool:
        """Tell whether the loss of this frame alone is finite, and its gradient too."""
        batch = task.make_batch([frame])
        if not batch.has_labels:
            return True
        inputs = batch.on_device()
        graph = self._table.apply(inputs.graph) if self._table.covers(batch.inputs) else inputs.graph
        outputs = self._differentiate(task, inputs._replace(graph=graph), lr)
        return bool((outputs.sums[0] + torch.nn.utils.get_total_norm(outputs.gradients)).isfinite())

    def tune_table(self, batch: LabelledBatch, lr: float) -> bool:
        """Refine the table until it gives this batch's gradient.

        Return False, and leave the table as it was, if that gradient is not finite.
        """
        inputs = batch.on_device()

        def gradient(graph: Graph) -> Tensor:
            return flatten(self._differentiate(batch.task, inputs._replace(graph=graph), lr).gradients)

        with full_precision():
            return self._table.tune(batch.task.view, batch.inputs._replace(graph=inputs.graph), gradient)

    def _differentiate(self, task: Task, inputs: LabelledGraph, lr: float) -> Outputs:
        factors = task.loss_factors(lr).to(task.model.device, non_blocking=True)
        return self._runner.differentiate(task.objective, inputs, factors)

    def _share_of(
        self,
        batch: LabelledBatch,
        total_counts: Sequence[float],
        lr: float,
        step: int,
        listener: BucketListener | None = None,
    ) -> Sequence[Tensor]:
        """Return a batch's share of the gradient of each bucket, and then of the sums."""
        task = batch.task
        factors = task.loss_factors(lr, batch.shares_of(total_counts))
        grid = self._grid_to_train_on(batch, lr, step)
        self._listener = listener if self._ranks.size > 1 else None
        parcel = batch.parcel
        is_compiled = self._runner.is_compiled(task.objective, tabulated=grid is not None)
        if parcel is None or self.replay is None or not is_compiled:
            return self._run(task, grid, batch.on_device(), factors.to(task.model.device, non_blocking=True))

        def run_parcel(buffer: Tensor, factors: Tensor) -> Sequence[Tensor]:
            return self._run(task, grid, batch.tensors.with_tensors(parcel.unpack(buffer)), factors)

        task.pads_batches = self.replay.is_on
        if grid is not self._replayed_grid:
            self.replay.clear()
            self._replayed_grid = grid
        return self.replay((task.name, parcel.places), run_parcel, parcel.buffer, factors)

    def _run(self, task: Task, grid: Grid | None, inputs: LabelledGraph, factors: Tensor) -> list[Tensor]:
        """Return the gradients and then the sums. This is what a CUDA graph captures."""
        inputs = inputs._replace(graph=inputs.graph._replace(grid=grid))
        with announcing_to(self._on_bucket):
            outputs = self._runner.differentiate(task.objective, inputs, factors)
        return [*outputs.gradients, outputs.sums]

    def _on_bucket(self, index: int, gradient: Tensor) -> None:
        """Hand a bucket to the listener of the present step: now, and in every replay of a capture."""

        def tell_listener() -> None:
            if self._listener is not None:
                self._listener(index, gradient)

        if self.replay is None:
            tell_listener()
        else:
            self.replay.on_host(tell_listener)

    def _grid_to_train_on(self, batch: LabelledBatch, lr: float, step: int) -> Grid | None:
        """Return the grid of the table, if there is one that can be trusted on this batch."""
        table = self._table
        if table.is_due(batch.task.view, batch.inputs, step) and not self.tune_table(batch, lr):
            return None
        return make_grid(table.points, table.reach, batch.task.model.device) if table.is_in_use else None
