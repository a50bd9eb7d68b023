"""Bringing a job's processes together, and noticing when one of them dies."""

import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from dptrain.errors import UserError
from dptrain.job import Job
from dptrain.train.ranks import Ranks, give_up

log = logging.getLogger(__name__)

# A rank may compile or count neighbours for hours while the others wait. The pulse finds dead ones.
_PATIENCE, _PULSE_TIMEOUT, _PULSE_SECONDS = timedelta(days=2), timedelta(minutes=10), 0.5


@contextmanager
def joined(job: Job) -> Iterator[Ranks]:
    """Meet the job's other processes. If one of them dies, this one ends too, whatever it is doing."""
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
        store, *_ = next(rendezvous("env://", job.rank, job.size, timeout=_PULSE_TIMEOUT))
        backend = "cpu:gloo,cuda:nccl" if ranks.device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=job.rank, world_size=job.size, timeout=_PATIENCE)
        group = dist.new_group(backend="gloo", timeout=_PULSE_TIMEOUT)
    except RuntimeError as error:
        raise UserError(
            f"The {job.size} processes could not meet at {job.address}:{job.port} ({error}). "
            "MASTER_ADDR and MASTER_PORT choose another place, and GLOO_SOCKET_IFNAME another network."
        ) from error
    done = threading.Event()
    pulse = threading.Thread(target=_pulse, args=(group, done), daemon=True)
    pulse.start()
    try:
        if ranks.device.type == "cuda":
            gpus = ranks.collect(str(torch.cuda.get_device_properties(ranks.device).uuid))
            if len(set(gpus)) < job.size:
                raise UserError(f"{job.size} processes have {len(set(gpus))} GPUs. Start one for each GPU.")
        yield ranks
    finally:
        done.set()
        # After an error of this rank alone, the others never answer "done". They notice when it exits.
        pulse.join(timeout=5)
        if not pulse.is_alive():
            dist.destroy_process_group()


def _pulse(group: Any, done: threading.Event) -> None:
    all_done = torch.zeros(1)
    while not all_done:
        all_done[0] = done.wait(_PULSE_SECONDS)
        try:
            dist.all_reduce(all_done, dist.ReduceOp.MIN, group)
        except RuntimeError as error:
            give_up(error)
        if done.is_set() and not all_done:
            time.sleep(_PULSE_SECONDS / 10)
