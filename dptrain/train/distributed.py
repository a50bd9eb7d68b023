"""The processes that train together, and all that passes between them.

Gradients go through NCCL on CUDA. All else goes through Gloo on the host, where it stalls no device.
"""

import json
import logging
import os
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NamedTuple, NoReturn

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

# A rank may compile or count neighbours for hours while the others wait.
# So collectives wait long, and the heartbeat finds dead and hung processes.
_COLLECTIVE_TIMEOUT = timedelta(days=2)
_RENDEZVOUS_TIMEOUT = timedelta(minutes=10)
# How often a rank that waits in a collective looks whether a process has been lost.
_POLL_INTERVAL = timedelta(seconds=0.2)
_HEARTBEAT_SECONDS = 0.5
# Once a process is lost, the main rank has this long to end its step and save.
_SAVING_SECONDS = 60.0
# The others stay a little longer, since mpirun kills all processes when the first one fails.
_LINGER_SECONDS = 3.0


class SharedError(UserError):
    """An error that every rank raises at the same place, so that they can go on to use collectives."""


class LostPeerError(Exception):
    """Another process has ended or hangs, so no collective can succeed any more."""


class _Status(NamedTuple):
    """What a process tells the others in each heartbeat. The last two come from its `Watchdog`."""

    is_done: bool
    is_overdue: bool
    is_waiting: bool


class Gathering(NamedTuple):
    """Numbers that are on their way between the ranks.

    Attributes:
        rows: (ranks, numbers) where they arrive.
    """

    work: Any
    rows: Tensor


class Ranks:
    """The processes of a job, as one of them sees them, with the collectives between them.

    With a single process, each collective hands back what it is given.

    Attributes:
        is_main: Whether this is rank 0, which alone writes files.
        collective_seconds: The time that the host has spent in collectives, waiting for others included.
        lost: Why the other processes are out of reach, once they are. Any thread may set it.
        has_unsaved_work: Whether the main thread should get time to save before such a loss ends the process.
        ahead_group: The process group of `start_all_gather`.
    """

    def __init__(self, job: Job) -> None:
        self.job = job
        self.rank = job.rank
        self.size = job.size
        self.is_main = job.rank == 0
        self.device = _device_of(job)
        self.watchdog = Watchdog()
        self.collective_seconds = 0.0
        self.lost: str | None = None
        self.has_unsaved_work = False
        self.ahead_group: Any = None

    def go_alone(self) -> None:
        """Leave the other processes out of all later collectives, in order to save without them."""
        self.size = 1

    @contextmanager
    def sync_errors(self) -> Iterator[None]:
        """Wait for all ranks to end the block, and raise any one's error on all. It holds no collective."""
        failure = None
        try:
            yield
        except (UserError, OSError) as error:
            failure = error
        self.all_gather([], failure)

    def all_gather(self, numbers: Sequence[float], error: Exception | None = None) -> Tensor:
        """Return every rank's `numbers`, as (ranks, numbers). If any rank has an `error`, all raise it."""
        own = torch.tensor([error is not None, *numbers], dtype=torch.float64)
        with self._collective():
            rows = [own.clone() for _ in range(self.size)]
            if self.size > 1:
                self._wait(dist.all_gather(rows, own, async_op=True))
        have_failed, gathered = torch.stack(rows).split([1, len(numbers)], dim=1)
        if have_failed.any():
            messages = self.all_gather_json(None if error is None else message_of(error))
            raise SharedError(next(filter(None, messages))) from error
        return gathered

    def all_gather_fields(
        self, fields: Mapping[str, Sequence[float]], error: Exception | None = None
    ) -> dict[str, Tensor]:
        """Gather several named lists of numbers in one message, and return each as (ranks, numbers)."""
        gathered = self.all_gather([number for numbers in fields.values() for number in numbers], error)
        columns = gathered.split([len(numbers) for numbers in fields.values()], dim=1)
        return dict(zip(fields, columns, strict=True))

    def start_all_gather(self, numbers: Sequence[float]) -> Gathering:
        """Begin to gather the `numbers` of several ranks, without waiting.

        These messages have a group of their own, so the ranks may send them at different points among their
        other collectives.
        """
        own = torch.tensor(numbers, dtype=torch.float64)
        rows = own.new_empty(self.size, len(numbers))
        with self._collective():
            return Gathering(dist.all_gather(list(rows.unbind()), own, self.ahead_group, async_op=True), rows)

    def finish_all_gather(self, gathering: Gathering) -> Tensor:
        """Return every rank's numbers, as (ranks, numbers), once they have arrived."""
        with self._collective():
            self._wait(gathering.work)
        return gathering.rows

    def all_gather_json(self, value: Any) -> list[Any]:
        """Return every rank's `value`, which is plain data."""
        return [self.broadcast_json(value, source) for source in range(self.size)]

    def broadcast_json(self, value: Any, source: int = 0) -> Any:
        """Return the `value` of one rank, which is plain data."""
        return json.loads(self.broadcast_bytes(json.dumps(value).encode(), source))

    def broadcast_bytes(self, content: bytes, source: int = 0) -> bytes:
        """Return the `content` of one rank."""
        if self.size == 1:
            return content
        with self._collective():
            length = torch.tensor([len(content)])
            self._wait(dist.broadcast(length, source, async_op=True))
            buffer = bytearray(content if source == self.rank else int(length))
            if buffer:
                self._wait(dist.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), source, async_op=True))
        return bytes(buffer)

    def start_all_reduce(self, tensor: Tensor) -> Any:
        """Begin to sum a tensor over several ranks, in place. Pass the result to `wait` before reading it."""
        with self._collective():
            return dist.all_reduce(tensor, async_op=True)

    def wait(self, work: Any) -> None:
        """Wait for a sum that was begun. On CUDA only the device waits, and the host goes on."""
        with self._collective():
            if self.device.type == "cpu":
                self._wait(work)
            else:
                work.wait()

    def _wait(self, work: Any) -> None:
        """Wait for a collective on the host. A plain one could not be left when another process hangs."""
        while not work.is_completed():
            if self.lost is not None:
                raise LostPeerError(self.lost)
            with suppress(RuntimeError):  # the time is up, or the collective has failed
                work.wait(_POLL_INTERVAL)
        work.wait()

    @contextmanager
    def _collective(self) -> Iterator[None]:
        """Time a collective, tell the watchdog of it, and turn its failure into `LostPeerError`."""
        start = time.perf_counter()
        try:
            with self.watchdog.collective():
                yield
        except RuntimeError as error:
            if self.size == 1 or is_out_of_memory(error):
                raise
            self.lost = self.lost or _describe_lost_peer(error)
            raise LostPeerError(self.lost) from error
        self.collective_seconds += time.perf_counter() - start


def _describe_lost_peer(error: Exception) -> str:
    """Return the message for a collective that has failed."""
    reason = " ".join(str(error).splitlines()[:4])[:500]
    return f"Another process of this run has ended or cannot be reached.\ntorch says: {reason}"


def _device_of(job: Job) -> torch.device:
    """Choose this rank's device. Among several ranks, `put_own_gpu_first` has made its own GPU the first."""
    device = choose_device()
    return torch.device("cuda", 0) if device.type == "cuda" and job.size > 1 else device


@contextmanager
def process_group(job: Job) -> Iterator[Ranks]:
    """Connect to the job's other processes. If one dies or hangs, this one ends too, whatever it is doing."""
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
        store, *_ = next(rendezvous("env://", job.rank, job.size, timeout=_RENDEZVOUS_TIMEOUT))
        backend = "cpu:gloo,cuda:nccl" if ranks.device.type == "cuda" else "gloo"
        dist.init_process_group(
            backend, store=store, rank=job.rank, world_size=job.size, timeout=_COLLECTIVE_TIMEOUT
        )
        ranks.ahead_group = dist.new_group(backend="gloo", timeout=_COLLECTIVE_TIMEOUT)
        heartbeat_group = dist.new_group(backend="gloo", timeout=timedelta(seconds=watchdog.PATIENCE_SECONDS))
    except RuntimeError as error:
        raise UserError(
            f"The {job.size} processes could not meet at {job.address}:{job.port} ({error}). "
            "MASTER_ADDR and MASTER_PORT choose another place, and GLOO_SOCKET_IFNAME another network."
        ) from error
    done = threading.Event()
    heartbeat = threading.Thread(target=_heartbeat, args=(heartbeat_group, ranks, done), daemon=True)
    heartbeat.start()
    try:
        if ranks.device.type == "cuda":
            gpus = ranks.all_gather_json(str(torch.cuda.get_device_properties(ranks.device).uuid))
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
        heartbeat.join(timeout=5)
        if not heartbeat.is_alive() and ranks.lost is None:
            dist.destroy_process_group()


def _heartbeat(group: Any, ranks: Ranks, done: threading.Event) -> None:
    """Exchange signs of life with the other ranks until all are `done`, one is lost, or none progresses."""
    while ranks.lost is None:
        is_done = done.wait(_HEARTBEAT_SECONDS)
        own = torch.tensor(_Status(is_done, ranks.watchdog.is_overdue(), ranks.watchdog.is_waiting)).int()
        rows = [torch.empty_like(own) for _ in range(ranks.job.size)]
        try:
            dist.all_gather(rows, own, group)
        except RuntimeError as error:
            ranks.lost = ranks.lost or _describe_lost_peer(error)
            break
        statuses = [_Status(*row) for row in torch.stack(rows).bool().tolist()]
        if all(status.is_done for status in statuses):
            return
        if all(status.is_overdue for status in statuses):
            ranks.lost = _describe_hang(statuses)
        elif is_done:
            time.sleep(_HEARTBEAT_SECONDS / 10)
    # A main thread that has work to save ends the process itself, unless it is the one that hangs.
    if ranks.has_unsaved_work:
        time.sleep(_SAVING_SECONDS)
    if not done.is_set():
        _give_up(ranks, f"{ranks.lost}\nThe checkpoints are intact.")


def _describe_hang(statuses: Sequence[_Status]) -> str:
    stuck = [str(rank) for rank, status in enumerate(statuses) if not status.is_waiting]
    culprit = f"The process of rank {', '.join(stuck[:8])} hangs" if stuck else "A collective hangs"
    return (
        f"{culprit}: the job has made no progress for {watchdog.PATIENCE_SECONDS / 60:.2g} minutes. "
        "Look at the node, its network and its file system, and run the same command to go on."
    )


def _give_up(ranks: Ranks, message: str) -> NoReturn:
    """End this process at once. Python would wait for threads that are stuck in a collective."""
    log.error(message)
    if ranks.has_unsaved_work and not ranks.is_main:
        time.sleep(_LINGER_SECONDS)
    os._exit(1)
