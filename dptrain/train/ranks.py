"""The processes that train together, and all that passes between them.

Gradients go through NCCL on CUDA. All else goes through Gloo on the host, where it stalls no device.
"""

import json
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dptrain.errors import UserError, message_of
from dptrain.job import Job
from dptrain.model.device import choose_device
from dptrain.train.memory import is_out_of_memory
from dptrain.train.watchdog import Watchdog

_LOOK_UP_EVERY = timedelta(seconds=0.2)


class SharedError(UserError):
    """Every rank raises it at the same place, so they can go on to use collectives."""


class LostPeerError(Exception):
    """Another process has ended or hangs, so no collective can succeed any more."""


class Ranks:
    """With a single process, each collective hands back what it is given.

    Attributes:
        seconds: The time that the host has spent in the collectives of steps, waiting for others included.
        lost: Why the other processes are out of reach, once they are. Any thread may set it.
        has_unsaved_work: Whether the main thread should get time to save before such a loss ends the process.
    """

    def __init__(self, job: Job) -> None:
        self.job, self.size, self.leads, self.seconds = job, job.size, job.rank == 0, 0.0
        self.device = _device_of(job)
        self.watchdog = Watchdog()
        self.lost: str | None = None
        self.has_unsaved_work = False

    def go_alone(self) -> None:
        """Leave the other processes out of all later collectives, in order to save without them."""
        self.size = 1

    def exchange(self, numbers: Sequence[float], error: Exception | None = None) -> Tensor:
        """Return every rank's `numbers`, (ranks, numbers). If any has an `error`, all raise it."""
        mine = torch.tensor([error is not None, *numbers], dtype=torch.float64)
        with self._collective():
            everyone = torch.stack(self._gather(mine))
        if everyone[:, 0].any():
            raise SharedError(next(filter(None, self.collect(error and message_of(error))))) from error
        return everyone[:, 1:]

    @contextmanager
    def together(self) -> Iterator[None]:
        """Wait for all to end the block, which holds no collective. An error in it reaches them all."""
        failure = None
        try:
            yield
        except (UserError, OSError) as error:
            failure = error
        self.exchange([], failure)

    def collect(self, value: Any) -> list[Any]:
        """Return every rank's `value`, which is plain data."""
        mine = json.dumps(value).encode()
        return [json.loads(self.share(mine, source)) for source in range(self.size)]

    def share(self, content: bytes, source: int = 0) -> bytes:
        """Return the `content` of one rank."""
        if self.size == 1:
            return content
        with self._collective():
            length = torch.tensor([len(content)])
            self._wait(dist.broadcast(length, source, async_op=True))
            buffer = bytearray(content if source == self.job.rank else int(length))
            if buffer:
                self._wait(dist.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), source, async_op=True))
        return bytes(buffer)

    def add_up(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Sum each tensor over the ranks, in one message for each precision."""
        totals = list(tensors)
        if self.size == 1:
            return totals
        with self._collective():
            for dtype in dict.fromkeys(each.dtype for each in tensors):
                alike = {index: each for index, each in enumerate(tensors) if each.dtype == dtype}
                flat = torch.cat([each.flatten() for each in alike.values()])
                if flat.is_cpu:
                    self._wait(dist.all_reduce(flat, async_op=True))
                else:
                    dist.all_reduce(flat)  # only the device waits for it
                for index, part in zip(
                    alike, flat.split([each.numel() for each in alike.values()]), strict=True
                ):
                    totals[index] = part.view_as(alike[index])
        return totals

    def _gather(self, mine: Tensor) -> list[Tensor]:
        everyone = [mine.clone() for _ in range(self.size)]
        if self.size > 1:
            self._wait(dist.all_gather(everyone, mine, async_op=True))
        return everyone

    def _wait(self, work: Any) -> None:
        """Wait for a collective on the host. A plain one could not be left when another process hangs."""
        while not work.is_completed():
            if self.lost is not None:
                raise LostPeerError(self.lost)
            with suppress(RuntimeError):  # the time is up, or the collective has failed
                work.wait(_LOOK_UP_EVERY)
        work.wait()

    @contextmanager
    def _collective(self) -> Iterator[None]:
        start = time.perf_counter()
        try:
            with self.watchdog.collective():
                yield
        except RuntimeError as error:
            if self.size == 1 or is_out_of_memory(error):
                raise
            self.lost = self.lost or describe_loss(error)
            raise LostPeerError(self.lost) from error
        self.seconds += time.perf_counter() - start


def describe_loss(error: Exception) -> str:
    """Return the message for a collective that has failed."""
    reason = " ".join(str(error).splitlines()[:4])[:500]
    return f"Another process of this run has ended or cannot be reached.\ntorch says: {reason}"


def _device_of(job: Job) -> torch.device:
    device = choose_device()
    if job.size == 1 or device.type == "cpu":
        return device
    # A scheduler may show each process its own GPU and no other.
    device = torch.device("cuda", job.local_rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device
