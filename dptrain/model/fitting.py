"""The fitting net, which maps an atom's descriptor to its energy."""

import torch
from torch import Tensor, nn

from dptrain.config.model import FittingConfig
from dptrain.graph.graph import ExtraInput, Graph
from dptrain.model.declarations import TypeAxis
from dptrain.model.layers import Linear, Net, RowGroups, take


class Standardize(nn.Module):
    """Centres and scales `fparam` or `aparam` by the statistics of the training data."""

    mean: Tensor
    inv_std: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width, dtype=torch.float64))
        self.register_buffer("inv_std", torch.ones(width, dtype=torch.float64))

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.mean) * self.inv_std).to(self.mean.dtype)


class Fitting(nn.Module):
    """The fitting net: one for all types or, if `per_type`, one for each.

    Its input is the descriptor, then the extra inputs, then the case embedding.

    Attributes:
        extras: Those of `fparam` and `aparam` that it reads.
        case_embd: (dim_case_embd,) tells apart the tasks that share this net.
        zeroed: (types,) true for the types whose energy is measured from that of a zero descriptor. It is
            None unless `atom_ener` gives a number.
    """

    case_embd: Tensor | None
    zeroed: Tensor | None

    def __init__(self, config: FittingConfig, channels: int, n_types: int, *, per_type: bool) -> None:
        super().__init__()
        self.per_type = per_type
        self.fparam = Standardize(config.numb_fparam) if config.numb_fparam else None
        self.aparam = Standardize(config.numb_aparam) if config.numb_aparam else None
        self.extras: dict[str, ExtraInput] = {}
        if config.numb_fparam:
            default = None if config.default_fparam is None else tuple(config.default_fparam)
            self.extras["fparam"] = ExtraInput(config.numb_fparam, default)
        if config.numb_aparam and not config.use_aparam_as_mask:
            self.extras["aparam"] = ExtraInput(config.numb_aparam)
        case = torch.zeros(config.dim_case_embd, dtype=torch.float64) if config.dim_case_embd else None
        self.register_buffer("case_embd", case)

        given = [value is not None for value in config.atom_ener]
        zeroed = [not per_type or index >= len(given) or given[index] for index in range(n_types)]
        self.register_buffer("zeroed", torch.tensor(zeroed) if any(given) else None, persistent=False)

        n_in = channels + sum(extra.width for extra in self.extras.values()) + config.dim_case_embd
        stack = TypeAxis(n_types) if per_type else None
        self.net = Net(
            n_in, config.neuron, config.activation_function, resnet_dt=config.resnet_dt, stack=stack
        )
        self.head = Linear(self.net.widths[-1], 1, stack=stack)
        layers = self.linear_layers()
        flags = [config.trainable] * len(layers) if isinstance(config.trainable, bool) else config.trainable
        for layer, trainable in zip(layers, flags, strict=True):
            layer.requires_grad_(trainable)

    def linear_layers(self) -> list[Linear]:
        """Return all layers, from the one that reads the descriptor to the one that gives the energy."""
        return [*self.net.typed_layers(), self.head]

    def forward(self, descriptor: Tensor, graph: Graph) -> Tensor:
        """Return (atoms,) energies in eV, without the bias of each type."""
        descriptor = descriptor.to(self.head.w.dtype)
        other_inputs = [getattr(self, name)(getattr(graph, name)) for name in self.extras]
        if self.case_embd is not None:
            other_inputs.append(self.case_embd.expand(descriptor.shape[0], -1))
        groups = RowGroups(graph.atype, graph.group_sizes) if self.per_type else None

        def energy(x: Tensor) -> Tensor:
            if other_inputs:
                x = torch.cat([x, *other_inputs], -1)
            return self.head(self.net(x, groups), groups).squeeze(-1)

        if self.zeroed is None:
            return energy(descriptor)
        return energy(descriptor) - take(self.zeroed, graph.atype) * energy(torch.zeros_like(descriptor))
