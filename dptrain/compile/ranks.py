"""What a package's program for several MPI ranks has beyond the ordinary one: the exchange of ghosts.

DeePMD-kit's pair style passes that program eight more inputs, which describe LAMMPS's communication, and
supplies two operators that take them. libtorch finds those by name when the program runs, so dptrain only
declares them. In Python they are stand-ins that work within one process, for the check of the program.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

_ARGUMENTS = (
    "Tensor sendlist, Tensor sendproc, Tensor recvproc, Tensor sendnum, Tensor recvnum, Tensor {}, "
    "Tensor communicator, Tensor nlocal, Tensor nghost"
)
_N_SWAPS = 7  # in an example; no other axis has this size


class Communication(NamedTuple):
    """The further inputs. They are on the host, whatever the device. A *swap* is one message to a rank.

    Attributes:
        send_lists: (swaps,) the address of the list of atoms that each swap sends.
        destinations, sources: (swaps,) the ranks.
        n_sent, n_received: (swaps,) the numbers of atoms.
        communicator: (1,) MPI's.
        n_own, n_ghosts: () the numbers of this rank's atoms.
    """

    send_lists: Tensor
    destinations: Tensor
    sources: Tensor
    n_sent: Tensor
    n_received: Tensor
    communicator: Tensor
    n_own: Tensor
    n_ghosts: Tensor

    def exchange(self, features: Tensor) -> Tensor:
        """Fill the ghosts' rows of (rows, channels) with their owners', and overwrite the argument."""
        return _Exchange.apply(features, self)


# The axes of each field of `Communication` that vary.
VARYING_AXES: tuple[tuple[int, ...], ...] = ((0,), (0,), (0,), (0,), (0,), (), (), ())


def stand_in_communication(owner: Tensor, n_own: int) -> Communication:
    """Return the inputs for the stand-in operators, which take each atom's `owner` as their `send_lists`."""
    destinations, sources, n_sent, n_received = (torch.zeros(_N_SWAPS, dtype=torch.int32) for _ in range(4))
    return Communication(
        send_lists=owner.cpu(),
        destinations=destinations,
        sources=sources,
        n_sent=n_sent,
        n_received=n_received,
        communicator=torch.zeros(1, dtype=torch.int64),
        n_own=torch.tensor(n_own, dtype=torch.int32),
        n_ghosts=torch.tensor(len(owner) - n_own, dtype=torch.int32),
    )


def example_communication() -> Communication:
    """Return inputs to trace with."""
    return stand_in_communication(torch.arange(_N_SWAPS), _N_SWAPS)


class _Exchange(torch.autograd.Function):
    """DeePMD-kit's `border_op`, with `border_op_backward` as its gradient."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, communication: Communication) -> Tensor:
        ctx.communication = communication
        return _call(torch.ops.deepmd_export.border_op, features, communication)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _call(torch.ops.deepmd_export.border_op_backward, gradient, ctx.communication), None


def _call(operator: Any, values: Tensor, communication: Communication) -> Tensor:
    return operator(*communication[:5], values.contiguous(), *communication[5:])


def _fill_ghosts(owner: Tensor, *arguments: Tensor) -> Tensor:
    """Stand in for `border_op`. Like that, it overwrites its input, which its schema does not declare."""
    *_, features, _, n_own, _ = arguments
    features[n_own : len(owner)] = features[owner[n_own:]]
    return features.clone()


def _return_to_owners(owner: Tensor, *arguments: Tensor) -> Tensor:
    """Stand in for `border_op_backward`, which overwrites its input too."""
    *_, gradient, _, n_own, _ = arguments
    ghosts = gradient[n_own : len(owner)]
    gradient.index_add_(0, owner[n_own:].to(gradient.device), ghosts.clone())
    ghosts.zero_()
    return gradient.clone()


@cache
def declare_operators() -> None:
    """Declare DeePMD-kit's operators, with the stand-ins as their code.

    That happens only for freezing, since a process that has declared them cannot import DeePMD-kit.
    """
    for name, argument, stand_in in (
        ("deepmd_export::border_op", "g1", _fill_ghosts),
        ("deepmd_export::border_op_backward", "grad_g1", _return_to_owners),
    ):
        schema = f"({_ARGUMENTS.format(argument)}) -> Tensor"
        # DeePMD-kit reads the rows from memory, whatever the tensor's strides.
        torch.library.define(name, schema, tags=(torch.Tag.needs_contiguous_strides,))
        torch.library.impl(name, "default", stand_in)
        torch.library.register_fake(name, lambda *arguments: arguments[5].new_empty(arguments[5].shape))
