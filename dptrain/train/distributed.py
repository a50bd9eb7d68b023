"""The processes that train together, and all that passes between them.

Gradients go through NCCL on CUDA. All else goes through Gloo on the host, where it stalls no device.
"""

import json
import logging
import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.rendezvous import rendezvous

from dptrain.errors import UserError, message_of
from dptrain.job import Job
from dptrain.model.device import choose_device, is_out_of_memory
from dptrain.train import watchdog
from dptrain.train.watchdog import Watchdog

log = logging.getLogger(__name__)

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
        self.job, self.size, self.is_main, self.seconds = job, job.size, job.rank == 0, 0.0
        self.device = _device_of(job)
        self.watchdog = Watchdog()
        self.lost: str | None = None
        self.has_unsaved_work = False

    def go_alone(self) -> None:
        """Leave the other processes out of all later collectives, in order to save without them."""
        self.size = 1

    def all_gather(self, numbers: Sequence[float], error: Exception | None = None) -> Tensor:
        """Return every rank's `numbers`, (ranks, numbers). If any has an `error`, all raise it."""
        mine = torch.tensor([error is not None, *numbers], dtype=torch.float64)
        with self._collective():
            everyone = torch.stack(self._gather(mine))
        if everyone[:, 0].any():
            raise SharedError(next(filter(None, self.collect(error and message_of(error))))) from error
        return everyone[:, 1:]

    @contextmanager
    def sync_errors(self) -> Iterator[None]:
        """Wait for all to end the block, which holds no collective. An error in it reaches them all."""
        failure = None
        try:
            yield
        except (UserError, OSError) as error:
            failure = error
        self.all_gather([], failure)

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

    def all_reduce(self, tensors: Sequence[Tensor]) -> list[Tensor]:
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


# A rank may compile or count neighbours for hours while the others wait. The pulse finds dead and hung ones.
_COLLECTIVE_TIMEOUT = timedelta(days=2)
_MEETING_TIMEOUT = timedelta(minutes=10)
_PULSE_SECONDS = 0.5
# Once a process is lost, the leading one has this long to end its step and save.
_SAVING_SECONDS = 60.0
# The others stay a little longer, since mpirun kills all processes when the first one fails.
_LEADER_SECONDS = 3.0


@contextmanager
def process_group(job: Job) -> Iterator[Ranks]:
    """Meet the job's other processes. If one dies or hangs, this one ends too, whatever it is doing."""
    ranks = Ranks(job)
    if job.size == 1:
        yield ranks
        return
    if not job.address:
        raise UserError(
            f"The {job.size} processes are on several nodes, and mpirun does not say where they can meet. "
            "Export MASTER_ADDR with the name of the first node, and under Open MPI add -x MASTER_ADDR to "
            "mpirun. Under Slurm, srun in place of mpirun needs neither."
        )
    os.environ |= {"MASTER_ADDR": job.address, "MASTER_PORT": str(job.port)}
    log.info(f"Meeting the other processes at {job.address}:{job.port}.")
    try:
        store, *_ = next(rendezvous("env://", job.rank, job.size, timeout=_MEETING_TIMEOUT))
        backend = "cpu:gloo,cuda:nccl" if ranks.device.type == "cuda" else "gloo"
        dist.init_process_group(
            backend, store=store, rank=job.rank, world_size=job.size, timeout=_COLLECTIVE_TIMEOUT
        )
        group = dist.new_group(backend="gloo", timeout=timedelta(seconds=watchdog.PATIENCE_SECONDS))
    except RuntimeError as error:
        raise UserError(
            f"The {job.size} processes could not meet at {job.address}:{job.port} ({error}). "
            "MASTER_ADDR and MASTER_PORT choose another place, and GLOO_SOCKET_IFNAME another network."
        ) from error
    done = threading.Event()
    pulse = threading.Thread(target=_pulse, args=(group, ranks, done), daemon=True)
    pulse.start()
    try:
        if ranks.device.type == "cuda":
            gpus = ranks.collect(str(torch.cuda.get_device_properties(ranks.device).uuid))
            if len(set(gpus)) < job.size:
                raise UserError(f"{job.size} processes have {len(set(gpus))} GPUs. Start one for each GPU.")
        yield ranks
    except (LostPeerError, UserError) as error:
        if ranks.lost is not None:
            done.set()
            _give_up(ranks, str(error))
        raise
    finally:
        done.set()
        # After an error of this rank alone, the others never answer "done". They notice when it exits.
        pulse.join(timeout=5)
        if not pulse.is_alive() and ranks.lost is None:
            dist.destroy_process_group()


def _pulse(group: Any, ranks: Ranks, done: threading.Event) -> None:
    """Compare notes with the other processes until all are `done`, one is lost, or none makes progress."""
    while ranks.lost is None:
        is_done = done.wait(_PULSE_SECONDS)
        mine = torch.tensor([is_done, ranks.watchdog.is_overdue(), ranks.watchdog.is_waiting]).int()
        everyone = [torch.empty_like(mine) for _ in range(ranks.job.size)]
        try:
            dist.all_gather(everyone, mine, group)
        except RuntimeError as error:
            ranks.lost = ranks.lost or describe_loss(error)
            break
        are_done, are_overdue, are_waiting = torch.stack(everyone).T.tolist()
        if all(are_done):
            return
        if all(are_overdue):
            ranks.lost = _describe_hang(are_waiting)
        elif is_done:
            time.sleep(_PULSE_SECONDS / 10)
    # A main thread that has work to save ends the process itself, unless it is the one that hangs.
    if ranks.has_unsaved_work:
        time.sleep(_SAVING_SECONDS)
    if not done.is_set():
        _give_up(ranks, f"{ranks.lost}\nThe checkpoints are intact.")


def _describe_hang(are_waiting: list[int]) -> str:
    stuck = [str(rank) for rank, is_waiting in enumerate(are_waiting) if not is_waiting]
    culprit = f"The process of rank {', '.join(stuck[:8])} hangs" if stuck else "A collective hangs"
    return (
        f"{culprit}: the job has made no progress for {watchdog.PATIENCE_SECONDS / 60:.2g} minutes. "
        "Look at the node, its network and its file system, and run the same command to go on."
    )


def _give_up(ranks: Ranks, message: str) -> NoReturn:
    """End this process at once. Python would wait for threads that are stuck in a collective."""
    log.error(message)
    if ranks.has_unsaved_work and not ranks.is_main:
        time.sleep(_LEADER_SECONDS)
    os._exit(1)
