"""Bringing a job's processes together, and noticing when one of them dies or hangs."""

import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from dptrain.errors import UserError
from dptrain.job import Job
from dptrain.train import watchdog
from dptrain.train.ranks import LostPeerError, Ranks, describe_loss

log = logging.getLogger(__name__)

# A rank may compile or count neighbours for hours while the others wait. The pulse finds dead and hung ones.
_COLLECTIVE_TIMEOUT = timedelta(days=2)
_MEETING_TIMEOUT = timedelta(minutes=10)
_PULSE_SECONDS = 0.5
# Once a process is lost, the leading one has this long to end its step and save.
_SAVING_SECONDS = 60.0
# The others stay a little longer, since mpirun kills all processes when the first one fails.
_LEADER_SECONDS = 3.0


@contextmanager
def joined(job: Job) -> Iterator[Ranks]:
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
    if ranks.has_unsaved_work and not ranks.leads:
        time.sleep(_LEADER_SECONDS)
    os._exit(1)
