"""Declaring an operator of dptrain's own, which a trace records as one node.

`torch.library.custom_op` does the same. But its first call imports Dynamo, which takes as long as importing
torch, and which a command that compiles nothing does not need.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Kernel = Callable[..., Tensor]


def declare_operator(
    name: str,
    kernel: Kernel,
    *,
    fake: Kernel,
    save: Callable[..., None],
    backward: Callable[..., Any],
    on_gpu: Kernel | None = None,
) -> Kernel:
    """Declare `torch.ops.dptrain.NAME`, and return it.

    Args:
        kernel: Has annotations for all arguments, changes none of them, and returns a new tensor.
        fake: Returns an empty tensor of the result's shape.
        save: Takes `ctx`, `inputs` and `output`, as `setup_context` of an autograd function does.
        backward: Takes `ctx` and the result's gradient, and returns the gradient of each argument.
        on_gpu: Takes the place of `kernel` on a GPU.
    """
    full_name = f"dptrain::{name}"
    schema = torch.library.infer_schema(kernel, mutates_args=())
    torch.library.define(full_name, schema, tags=[torch.Tag.pt2_compliant_tag])
    torch.library.impl(full_name, "default", kernel)
    if on_gpu is not None:
        torch.library.impl(full_name, "cuda", on_gpu)
    torch.library.register_fake(full_name, fake)
    torch.library.register_autograd(full_name, backward, setup_context=save)
    operator: Kernel = getattr(torch.ops.dptrain, name).default
    return operator
