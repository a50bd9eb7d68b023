"""Choosing where a model runs."""

import os

import torch

from dptrain.errors import UserError


def choose_device(name: str | None = None) -> torch.device:
    available = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    available += ["cuda"] * (len(available) > 1)
    if name is not None and name not in available:
        raise UserError(f'There is no device "{name}" here, only {", ".join(available)}.')
    return torch.device(name or available[-1])


def limit_threads(cores: int) -> None:
    """torch counts the node's cores, of which a job may have few. `OMP_NUM_THREADS` overrides both."""
    if not os.environ.get("OMP_NUM_THREADS"):
        torch.set_num_threads(min(torch.get_num_threads(), cores))


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return f"CUDA, {torch.cuda.get_device_name(device)}"
    threads = torch.get_num_threads()
    return f"CPU, {threads} thread{'s' * (threads > 1)}"
