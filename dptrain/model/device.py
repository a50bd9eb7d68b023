"""Choosing where a model runs."""

import torch

from dptrain.errors import UserError


def choose_device(name: str | None = None) -> torch.device:
    available = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    available += ["cuda"] * (len(available) > 1)
    if name is not None and name not in available:
        raise UserError(f'There is no device "{name}" here, only {", ".join(available)}.')
    return torch.device(name or available[-1])


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return f"CUDA, {torch.cuda.get_device_name(device)}"
    threads = torch.get_num_threads()
    return f"CPU, {threads} thread{'s' * (threads > 1)}"
