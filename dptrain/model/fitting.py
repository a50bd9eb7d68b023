"""The fitting net, which maps an atom's descriptor to its energy, or to the inputs of a `Readout`."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from dptrain.config.fitting.energy import FittingBase, GatedFittingConfig, PlainNetConfig
from dptrain.graph.graph import ExtraInput, Graph
from dptrain.model.activations import activation
from dptrain.model.declarations import TypeAxis
from dptrain.model.layers import Linear, Net, RowGroups, take

# How far a task can scale and shift the layers of a fresh net.
_FIRST_STRENGTH = 0.01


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
    """What the fitting nets have in common. A subclass adds `net` and `head`, which tasks can share.

    The input is the descriptor, then the extra inputs, then the case embedding.

    Attributes:
        extras: Those of `fparam` and `aparam` that it reads.
        case_embd: (dim_case_embd,) tells apart the tasks that share this net.
        zeroed: (types,) true for the types whose energy is measured from that of a zero descriptor. It is
            None unless `atom_ener` gives a number.
    """

    case_embd: Tensor | None
    zeroed: Tensor | None
    net: nn.Module
    head: Linear

    def __init__(self, config: FittingBase, n_types: int, *, per_type: bool) -> None:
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

    def linear_layers(self) -> list[Linear]:
        """Return all layers, from the one that reads the descriptor to the one that gives the energy."""
        raise NotImplementedError

    def forward(self, descriptor: Tensor, graph: Graph) -> Tensor:
        """Return (atoms,) energies in eV, without the bias of each type, or else (atoms, outputs)."""
        descriptor = descriptor.to(self.head.w.dtype)
        extras = [getattr(self, name)(getattr(graph, name)) for name in self.extras]
        energy = self._energy(descriptor, extras, graph)
        if self.zeroed is None:
            return energy
        return energy - take(self.zeroed, graph.atype) * self._energy(
            torch.zeros_like(descriptor), extras, graph
        )

    def _energy(self, descriptor: Tensor, extras: list[Tensor], graph: Graph) -> Tensor:
        raise NotImplementedError

    def _input_width(self, channels: int, case: int) -> int:
        return channels + sum(extra.width for extra in self.extras.values()) + case


def _joined(descriptor: Tensor, extras: list[Tensor], case: Tensor | None) -> Tensor:
    others = extras if case is None else [*extras, case.expand(descriptor.shape[0], -1)]
    return torch.cat([descriptor, *others], -1) if others else descriptor


class PlainFitting(Fitting):
    """A net with skip connections: one for all types or, if `per_type`, one for each.

    Args:
        n_outputs: None for an energy.
    """

    net: Net

    def __init__(
        self, config: PlainNetConfig, channels: int, n_types: int, *, per_type: bool, n_outputs: int | None
    ) -> None:
        super().__init__(config, n_types, per_type=per_type)
        self._gives_energy = n_outputs is None
        n_in = self._input_width(channels, config.dim_case_embd)
        stack = TypeAxis(n_types) if per_type else None
        self.net = Net(
            n_in, config.neuron, config.activation_function, resnet_dt=config.resnet_dt, stack=stack
        )
        self.head = Linear(self.net.widths[-1], n_outputs or 1, stack=stack)
        layers = self.linear_layers()
        flags = [config.trainable] * len(layers) if isinstance(config.trainable, bool) else config.trainable
        for layer, trainable in zip(layers, flags, strict=True):
            layer.requires_grad_(trainable)

    def linear_layers(self) -> list[Linear]:
        return [*self.net.typed_layers(), self.head]

    def _energy(self, descriptor: Tensor, extras: list[Tensor], graph: Graph) -> Tensor:
        groups = RowGroups(graph.atype, graph.group_sizes) if self.per_type else None
        out = self.head(self.net(_joined(descriptor, extras, self.case_embd), groups), groups)
        return out.squeeze(-1) if self._gives_energy else out


class CaseModulation(nn.Module):
    """Turns a task's case embedding into a scale and a shift for each of some layers.

    Attributes:
        outputs: One for each layer. They are 0 in a fresh net.
        scale_strength, shift_strength: (layers,) the logarithms of the largest changes.
    """

    def __init__(self, config: GatedFittingConfig, widths: list[int]) -> None:
        super().__init__()
        hidden = 32 * math.ceil(config.dim_case_embd / 8)
        self.act = activation(config.activation_function)
        self.hidden = Linear(config.dim_case_embd, hidden, bias=False)
        self.code = Linear(hidden, 4 * widths[0], bias=False)
        self.outputs = nn.ModuleList(Linear(4 * widths[0], 2 * width, bias=False) for width in widths)
        for weight in self.outputs.parameters():
            nn.init.zeros_(weight)
        first = torch.full([len(widths)], math.log(_FIRST_STRENGTH), dtype=torch.float64)
        self.scale_strength = nn.Parameter(first)
        self.shift_strength = nn.Parameter(first.clone())

    def forward(self, x: Tensor, case: Tensor, layer: int) -> Tensor:
        code = self.code(self.act(self.hidden(case[None])))
        scale, shift = torch.tanh(self.outputs[layer](code)).chunk(2, 1)
        return x * (1 + self.scale_strength[layer].exp() * scale) + self.shift_strength[layer].exp() * shift


class GatedLayers(nn.Module):
    """Hidden layers whose first half of outputs is multiplied by the activation of the second.

    Attributes:
        modulation: Lets the case embedding act on the descriptor and each layer, and not join the input.
    """

    def __init__(self, config: GatedFittingConfig, channels: int, n_in: int) -> None:
        super().__init__()
        self.act = activation(config.activation_function)
        self.widths = (n_in, *config.neuron)
        self.layers = nn.ModuleList(Linear(before, 2 * after) for before, after in pairwise(self.widths))
        self.modulation = CaseModulation(config, [channels, *config.neuron]) if config.modulates else None

    def forward(self, descriptor: Tensor, extras: list[Tensor], case: Tensor | None) -> Tensor:
        if self.modulation is None:
            x = _joined(descriptor, extras, case)
        else:
            x = _joined(self.modulation(descriptor, case, 0), extras, None)
        for number, layer in enumerate(self.layers, 1):
            value, gate = layer(x).chunk(2, 1)
            x = value * self.act(gate)
            if self.modulation is not None:
                x = self.modulation(x, case, number)
        return x


class GatedFitting(Fitting):
    """DPA4's fitting net, which serves all types."""

    net: GatedLayers

    def __init__(self, config: GatedFittingConfig, channels: int, n_types: int) -> None:
        super().__init__(config, n_types, per_type=False)
        n_in = self._input_width(channels, 0 if config.modulates else config.dim_case_embd)
        self.net = GatedLayers(config, channels, n_in)
        self.head = Linear(self.net.widths[-1], 1, bias=False)
        self.requires_grad_(config.trainable if isinstance(config.trainable, bool) else all(config.trainable))

    def linear_layers(self) -> list[Linear]:
        return [*(layer for layer in self.net.layers if isinstance(layer, Linear)), self.head]

    def _energy(self, descriptor: Tensor, extras: list[Tensor], graph: Graph) -> Tensor:
        return self.head(self.net(descriptor, extras, self.case_embd)).squeeze(-1)


class LinearFitting(nn.Module):
    """The weighted sum of a linear model's energies. Each net reads its own part of a hybrid descriptor.

    Args:
        nets: None for a part whose one channel is an energy already.
        widths: The channels of each part.
    """

    case_embd = None

    def __init__(
        self, nets: Sequence[Fitting | None], widths: Sequence[int], weights: Sequence[float]
    ) -> None:
        super().__init__()
        self.nets = nn.ModuleDict({str(index): net for index, net in enumerate(nets) if net is not None})
        self.extras = {name: extra for net in nets if net is not None for name, extra in net.extras.items()}
        self._widths = list(widths)
        self._weights = weights

    def net_of(self, part: int) -> Fitting | None:
        net = dict(self.nets.items()).get(str(part))
        return net if isinstance(net, Fitting) else None

    def forward(self, descriptor: Tensor, graph: Graph) -> Tensor:
        """Return (atoms,) energies in eV and float64, without the bias of each type."""
        energies = []
        for part, own in enumerate(descriptor.split(self._widths, 1)):
            net = self.net_of(part)
            energies.append(
                self._weights[part] * (own.squeeze(1) if net is None else net(own, graph)).double()
            )
        return sum(energies[1:], energies[0])


def make_fitting(
    config: FittingBase, channels: int, n_types: int, *, per_type: bool, n_outputs: int | None = None
) -> Fitting:
    """Return a fresh fitting net for a descriptor of `channels`. It is in float64."""
    if isinstance(config, GatedFittingConfig):
        return GatedFitting(config, channels, n_types)
    assert isinstance(config, PlainNetConfig)
    return PlainFitting(config, channels, n_types, per_type=per_type, n_outputs=n_outputs)
