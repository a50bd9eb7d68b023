"""A model's gradient as a few flat tensors, and the operators by which a compiled backward pass writes them.

A model has up to hundreds of weights. Whatever is done for each of them, such as an addition or a message to
the other ranks, costs a GPU a launch. So the gradients of neighbouring weights are joined into *buckets*.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

# A bucket is full once it has this share of all numbers, or this many if that is more.
_BUCKET_SHARE = 1 / 8
_SMALLEST_FULL_BUCKET = 2**17

BucketListener = Callable[[int, Tensor], None]
"""Takes the index and the gradient of a bucket. It may read the gradient, and must not change it."""

_listener: ContextVar[BucketListener | None] = ContextVar("listener", default=None)


class GradientLayout:
    """The division of some weights into buckets.

    Attributes:
        buckets: Runs of neighbouring weights of one dtype, in the order of `weights`. A weight that fills a
            bucket has one to itself, so that its gradient need not be copied.
    """

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self.weights = list(weights)
        full = max(_SMALLEST_FULL_BUCKET, _BUCKET_SHARE * _size(weights))
        self.buckets: list[list[Tensor]] = []
        bucket: list[Tensor] = []
        for weight in weights:
            if not bucket or weight.dtype != bucket[0].dtype or max(_size(bucket), weight.numel()) >= full:
                bucket = []
                self.buckets.append(bucket)
            bucket.append(weight)

    def zeros(self) -> list[Tensor]:
        """Return a gradient of zero."""
        return [bucket[0].new_zeros(_size(bucket)) for bucket in self.buckets]

    def flatten(self, grads: Sequence[Tensor]) -> list[Tensor]:
        """Join a gradient for each weight into one for each bucket."""
        rest = iter(grads)
        return [_joined([next(rest) for _ in bucket]) for bucket in self.buckets]

    def unflatten(self, gradients: Sequence[Tensor]) -> list[Tensor]:
        """Return a view of the buckets' gradients for each weight."""
        grads = []
        for bucket, gradient in zip(self.buckets, gradients, strict=True):
            parts = gradient.split([weight.numel() for weight in bucket])
            grads += [part.view(weight.shape) for part, weight in zip(parts, bucket, strict=True)]
        return grads


def _size(weights: Sequence[Tensor]) -> int:
    return sum(weight.numel() for weight in weights)


def _joined(grads: Sequence[Tensor]) -> Tensor:
    return grads[0].flatten() if len(grads) == 1 else torch.cat([grad.flatten() for grad in grads])


@torch.library.custom_op("dptrain::into_bucket", mutates_args=())
def into_bucket(weights: list[Tensor], stand_in: Tensor, index: int | None) -> list[Tensor]:
    """Return the weights as they are, and in the backward pass give their joined gradients to `stand_in`.

    Args:
        stand_in: A vector of the bucket's size, whose values are never read.
        index: The bucket's index, if its gradient is to be announced to a listener.
    """
    return [weight.clone() for weight in weights]


@into_bucket.register_fake
def _(weights: list[Tensor], stand_in: Tensor, index: int | None) -> list[Tensor]:
    return [torch.empty_like(weight) for weight in weights]


def _remember_index(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    *_, ctx.index = inputs


def _join_and_announce(ctx: Any, grads: list[Tensor]) -> tuple[list[None], Tensor, None]:
    gradient = _joined(grads)
    if ctx.index is not None:
        gradient = gradient.clone()  # the compiler drops this copy
        _announce(gradient, ctx.index)
    return [None] * len(grads), gradient, None


into_bucket.register_autograd(_join_and_announce, setup_context=_remember_index)

# What the compiler puts in place of the operator, once it has taken its derivative.
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    torch.ops.dptrain.into_bucket.default: lambda weights, *_: list(weights)
}


# It changes nothing, but the compiler would drop an operator that has neither a result nor an effect.
@torch.library.custom_op("dptrain::announce", mutates_args=("gradient",))
def _announce(gradient: Tensor, index: int) -> None:
    if (listener := _listener.get()) is not None:
        listener(index, gradient)


@contextmanager
def announcing_to(listener: BucketListener | None) -> Iterator[None]:
    """Have a backward pass call `listener` with each bucket, as soon as the bucket's gradient is complete.

    The pass runs on this thread. torch would hand a GPU's to another, which costs time and loses the context.
    """
    token = _listener.set(listener)
    try:
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        _listener.reset(token)
