"""Replaying a function of tensors as a CUDA graph, which costs the host one launch in place of hundreds.

A CUDA graph repeats the kernels that it has captured, on the same addresses and with the same sizes. So the
caller names each form of its work by a key, and a form goes through these stages as its key comes up again:

1. It runs plainly, which also lets Triton choose its kernels. A form that never returns costs nothing more.
2. It runs plainly, and is captured.
3. It runs both ways. The inputs are now others, so a value that the capture has frozen shows as a difference.
4. From then on it is replayed.
"""

import logging
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

log = logging.getLogger(__name__)

# The graphs need memory of their own, about as much as a plain run. None is captured once the process holds
# this share of the device's memory. Work of that size does not wait for the host anyway.
_MEMORY_SHARE = 1 / 3
_MOST_CAPTURES = 128
# A GPU adds in a varying order, so two runs differ by rounding. A fault of a capture is far larger.
_TOLERANCE = 1e-3

Function = Callable[..., Sequence[Tensor]]


@dataclass
class _Capture:
    """One form of the work, ready to be replayed.

    Attributes:
        function: Kept, so that the tensors which it refers to stay where they are.
        inputs, outputs: The tensors that the graphs read and write.
        parts: The replays of its graphs, with the host's work between them.
    """

    function: Function
    inputs: list[Tensor]
    outputs: Sequence[Tensor] = ()
    parts: list[Callable[[], None]] = field(default_factory=list)
    is_trusted: bool = False

    def __call__(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        for own, given in zip(self.inputs, inputs, strict=True):
            own.copy_(given, non_blocking=True)
        for part in self.parts:
            part()
        return self.outputs


class Replay:
    """Runs functions on one GPU, and replays those whose keys recur. If that fails, all run plainly.

    All captures share their memory, so the results of a call hold only until the next call.

    Attributes:
        replays: How many calls were served by a replay alone.
        is_on: False once it has given up.
    """

    def __init__(self, device: torch.device, what: str) -> None:
        """Make an empty store of captures. `what` names the work in the log, as in "the update"."""
        self.replays = 0
        self._device = device
        self._what = what
        self.is_on = True
        self._stream = torch.cuda.Stream(device)
        self._capturing: tuple[_Capture, torch.cuda.CUDAGraph] | None = None
        self._captures: dict[Hashable, _Capture] = {}
        self.clear()

    def clear(self) -> None:
        """Drop all captures, and give their memory back."""
        if self._captures:
            self._captures = {}
            torch.cuda.empty_cache()
        self._seen: set[int] = set()
        self._is_full = False
        self._pool = torch.cuda.graph_pool_handle()

    def yield_memory(self) -> bool:
        """Give up for the sake of work that has run out of memory, and tell whether that has freed any."""
        if not self._captures or self._capturing is not None:
            return False
        self._give_up("other work needs their memory")
        return True

    def __call__(
        self, key: Hashable, function: Function, *inputs: Tensor, state: Sequence[Tensor] = ()
    ) -> Sequence[Tensor]:
        """Return `function(*inputs)`, with the inputs on the device.

        Args:
            key: Equal for two calls only if they launch the same kernels with the same sizes, and read the
                same tensors apart from `inputs`.
            inputs: On the device or, pinned, on the host.
            state: The tensors that the function changes in place.
        """
        capture = self._captures.get(key)
        if capture is not None and capture.is_trusted:
            self.replays += 1
            return capture(inputs)
        on_device = [tensor.to(self._device, non_blocking=True) for tensor in inputs]
        if capture is not None:
            return self._run_both_ways(capture, function, on_device, state)
        outputs = function(*on_device)
        if self.is_on and not self._is_full:
            if hash(key) not in self._seen:
                self._seen.add(hash(key))
            elif self._has_room():
                self._capture(key, _Capture(function, [tensor.clone() for tensor in on_device]))
            else:
                self._is_full = True
                log.info(f"There is no room for more than {len(self._captures)} CUDA graphs of {self._what}.")
        return outputs

    def on_host(self, work: Callable[[], None]) -> None:
        """Do some work of the host from within a function. A replay does it at the same place."""
        if self._capturing is None:
            work()
            return
        capture, _ = self._capturing
        self._end_graph()
        capture.parts.append(work)
        self._begin_graph(capture)

    def _give_up(self, reason: str) -> None:
        """Run plainly from here on."""
        log.warning(f"CUDA graphs are switched off for {self._what}, which is slower: {reason}.")
        self.is_on = False
        self.clear()

    def _has_room(self) -> bool:
        allowed = _MEMORY_SHARE * torch.cuda.get_device_properties(self._device).total_memory
        if torch.cuda.memory_reserved(self._device) >= allowed:
            torch.cuda.empty_cache()  # it may only be what one large batch has left
        return torch.cuda.memory_reserved(self._device) < allowed and len(self._captures) < _MOST_CAPTURES

    def _capture(self, key: Hashable, capture: _Capture) -> None:
        """Record the kernels of a function. None of them runs."""
        torch.cuda.synchronize(self._device)
        try:
            with torch.cuda.stream(self._stream):
                self._begin_graph(capture)
                try:
                    capture.outputs = capture.function(*capture.inputs)
                finally:
                    self._end_graph()
        except Exception as error:  # the same function has just run plainly, so the capture is to blame
            first_line, *_ = str(error).strip().split("\n")
            self._give_up(f"the capture failed ({first_line})")
        else:
            self._captures[key] = capture

    def _begin_graph(self, capture: _Capture) -> None:
        graph = torch.cuda.CUDAGraph()
        # NCCL's threads go on calling CUDA, which by default would spoil the capture.
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        self._capturing = (capture, graph)

    def _end_graph(self) -> None:
        if self._capturing is None:
            return
        capture, graph = self._capturing
        self._capturing = None
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")  # as between two calls of `on_host`
            graph.capture_end()
        capture.parts.append(graph.replay)

    def _run_both_ways(
        self, capture: _Capture, function: Function, inputs: Sequence[Tensor], state: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        """Compare a replay with a plain run, and keep the plain run's results and state."""
        before = [tensor.detach().clone() for tensor in state]
        outputs = function(*inputs)
        kept = [tensor.clone() for tensor in outputs]
        after = [tensor.detach().clone() for tensor in state]
        _restore(state, before)
        replayed = [*capture(inputs), *_changes(state, before)]
        expected = [*kept, *_changes(after, before)]
        sizes = torch.stack([tensor.double().norm() for tensor in expected])
        errors = torch.stack(
            [(a.double() - b.double()).norm() for a, b in zip(replayed, expected, strict=True)]
        )
        _restore(state, after)
        if not sizes.isfinite().all():  # then the next call has to tell
            return kept
        # The second term is for a tensor that cancels to zero, where nothing but rounding is left to compare.
        capture.is_trusted = bool((errors <= _TOLERANCE * (sizes + 1e-6 * sizes.max())).all())
        if not capture.is_trusted:
            self._give_up("a replay gave other results than a plain run")
        return kept


def _changes(state: Sequence[Tensor], before: Sequence[Tensor]) -> list[Tensor]:
    return [now.detach().double() - then.double() for now, then in zip(state, before, strict=True)]


@torch.no_grad()
def _restore(state: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for tensor, value in zip(state, values, strict=True):
        tensor.copy_(value)
