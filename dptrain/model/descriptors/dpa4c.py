"""DPA4C: invariants of one sum over the edges, in which one radial net serves all elements.

An edge of length r and direction u has the *amplitude* s(r) (f(r) γ + β + M h(r)), with s the envelope. The
radial net gives f and the profiles h. The ordered pair of types gives γ, β and M, its *conditioning*. The
moment of degree l is the sum of the amplitudes times the harmonics of u.
"""

import math

import torch
from torch import Tensor, nn

from dptrain.config.descriptors.dpa4c import DPA4CConfig
from dptrain.graph.graph import SIZES, Graph, Grid, Rows
from dptrain.model import pieces
from dptrain.model.activations import swiglu
from dptrain.model.descriptors.dpa4c_invariants import Invariants, channels_by_degree
from dptrain.model.descriptors.radial import LEAST_MASS, ChargeSpinTables, UnlimitedDescriptor, envelope
from dptrain.model.environment import Ghosts, at_centers, length, neighbor_types, sum_rows
from dptrain.model.harmonics import solid_harmonics
from dptrain.model.layers import Calibration, Linear, take

ENVELOPE_EXPONENT = 5
# Keeps the conditioning of a fresh model near to none.
CONDITIONING_SCALE = 0.1
# With more types than this, a step conditions only the pairs of those that its batch has.
_FEW_TYPES = 16


class GatedNet(nn.Module):
    """One hidden layer with a SwiGLU, and no biases.

    Attributes:
        width: Of the hidden layer: 8/3 of `channels`, rounded up to a multiple of 8.
    """

    def __init__(self, n_in: int, channels: int, n_out: int) -> None:
        super().__init__()
        self.width = 8 * math.ceil(channels / 3)
        self.hidden = Linear(n_in, 2 * self.width, bias=False)
        self.output = Linear(self.width, n_out, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.output(swiglu(self.hidden(x)))


class DPA4C(UnlimitedDescriptor):
    """The moment of degree 0, the others' invariants, the two divisors of the sums and the type's vector.

    Attributes:
        pair_table, radial_table: The conditioning of all pairs and the radial net's table, in a package,
            whose weights never change. Elsewhere they are None.
    """

    tabulated_nets = 1
    table_has_no_reach = True
    pair_table: Tensor | None
    radial_table: Tensor | None

    def __init__(self, config: DPA4CConfig, n_types: int) -> None:
        channels = config.channels
        # A charge gives each frame a conditioning of its own. That is then computed for each row by type.
        super().__init__(config, n_types, channels, by_type=config.add_chg_spin_ebd)
        self.config = config
        self.has_bfloat16_form = config.use_amp
        self.reads_present_types = n_types > _FEW_TYPES and not config.add_chg_spin_ebd
        self.widths = channels_by_degree(channels, config.lmax)
        self.radial_net = GatedNet(config.n_radial, channels, channels)
        modes = config.radial_modes
        self.profiles = Linear(self.radial_net.width, modes, bias=False) if modes else None
        self.pair_net = GatedNet(2 * channels, 2 * channels, (2 + modes) * channels)
        self.invariants = Invariants(self.widths[1:])
        self.charge_spin = None
        self.charge_net = None
        if config.add_chg_spin_ebd:
            self.charge_spin = ChargeSpinTables(channels)
            self.charge_net = GatedNet(2 * channels, channels, channels + 2 * self.pair_net.width)
            nn.init.zeros_(self.charge_net.output.w)
        self.channels = 2 * channels + self.invariants.channels + 2
        self.calibration = Calibration(self.channels, scaled=channels + self.invariants.channels, centred=2)
        self.register_buffer("pair_table", None, persistent=False)
        self.register_buffer("radial_table", None, persistent=False)

    def forward(self, graph: Graph, ghosts: Ghosts | None = None, edge_sums: Tensor | None = None) -> Tensor:
        config = self.config
        rows = graph.main_list
        n_atoms = graph.atype.shape[0]
        type_vectors = self.types()
        own_vector = take(type_vectors, graph.atype)
        if self.charge_spin is None or self.charge_net is None:
            conditioning = self._condition_edges(graph, ghosts, type_vectors)
        else:
            from_charge = self.charge_net(self.charge_spin(graph.charge_spin))
            shift, hidden_bias = from_charge.split([config.channels, 2 * self.pair_net.width], 1)
            conditioning = self._condition_rows(rows, own_vector, hidden_bias)[:, None]
            own_vector = own_vector + shift

        r = length(rows.vector)
        weight = envelope(r, config.rcut, ENVELOPE_EXPONENT)
        square = weight * weight
        harmonics = solid_harmonics(rows.vector / r[:, None], config.lmax)
        angular = torch.stack([weight, *(square * each for degree in harmonics[1:] for each in degree)], 1)
        sums = sum_rows(angular @ self._amplitude(r, conditioning, graph), rows, n_atoms)
        masses = sum_rows(torch.stack([square.sum(1), (square * square).sum(1)], 1), rows, n_atoms)
        divisors = (masses + LEAST_MASS).sqrt()

        scalar_divisor, angular_divisor = divisors.unbind(1)
        scalars, higher = sums.split([1, sums.shape[1] - 1], 1)
        by_degree = higher.split([len(degree) for degree in harmonics[1:]], 1)
        moments = [
            (moment[:, :, :width] / angular_divisor[:, None, None]).permute(2, 1, 0)
            for moment, width in zip(by_degree, self.widths[1:], strict=True)
        ]
        invariants = self.invariants(moments)
        parts = [scalars.squeeze(1) / scalar_divisor[:, None], invariants.T, divisors, own_vector]
        return self.calibration(torch.cat(parts, 1))

    def table_tail(self, grid: Grid) -> Tensor:
        return pieces.tail(self._tabulate(grid))

    def table_error(self, grid: Grid, finer: Grid) -> Tensor:
        r = torch.linspace(0, self.config.rcut, pieces.TERMS * len(finer.nodes)).to(grid.nodes)[1:]
        exact = self._radial(r, r.dtype)
        error = pieces.look_up(self._tabulate(grid), r, self.config.rcut, grid) - exact
        return error.norm(dim=1).max() / exact.norm(dim=1).max().clamp(min=1e-300)

    def calibrated_scale(self) -> float:
        return float(self.types().detach().square().mean().sqrt())

    @torch.no_grad()
    def frozen_buffers(self, grid: Grid | None) -> dict[str, Tensor]:
        buffers = {}
        if self.charge_net is None:
            buffers["pair_table"] = self._condition_pairs(self.types())
        if grid is not None:
            table = self._tabulate(grid).to(self.basis.knots.dtype)
            buffers["radial_table"] = nn.functional.pad(table, (0, 0, 0, 0, 0, SIZES[-1] - len(table)))
        return buffers

    def _tabulate(self, grid: Grid) -> Tensor:
        return pieces.tabulate(lambda r: self._radial(r, r.dtype), self.config.rcut, grid)

    def _amplitude(self, r: Tensor, conditioning: Tensor, graph: Graph) -> Tensor:
        """Return the amplitudes without their envelope, (rows, width, channels)."""
        config = self.config
        if graph.grid is None:
            radial = self._radial(r, torch.bfloat16 if graph.in_bfloat16 else r.dtype).to(r.dtype)
        else:
            table = self._tabulate(graph.grid).to(r.dtype) if self.radial_table is None else self.radial_table
            radial = pieces.look_up(table, r, config.rcut, graph.grid)
        scale, shift, *mixtures = conditioning.split(config.channels, -1)
        shared, *profiles = radial.split([config.channels, *[1] * config.radial_modes], -1)
        amplitude = shared * scale + shift
        for mixture, profile in zip(mixtures, profiles, strict=True):
            amplitude = amplitude + mixture * profile
        return amplitude

    def _radial(self, r: Tensor, dtype: torch.dtype) -> Tensor:
        """Return f and then h, (..., channels + modes), computed in `dtype`."""
        hidden = swiglu(self.radial_net.hidden(self.basis(r).to(dtype)))
        maps: list[Tensor] = [
            linear.w for linear in (self.radial_net.output, self.profiles) if linear is not None
        ]
        return hidden @ torch.cat(maps, 1).to(dtype)

    def _condition_edges(self, graph: Graph, ghosts: Ghosts | None, type_vectors: Tensor) -> Tensor:
        """Return (atoms, width, conditioning)."""
        center = graph.atype[:, None]
        neighbor = neighbor_types(graph.main_list, graph.atype, ghosts)
        if self.pair_table is not None:
            return take(self.pair_table, center * type_vectors.shape[0] + neighbor)
        if graph.present_types is not None:
            type_vectors = take(type_vectors, graph.present_types)
            place = (graph.group_sizes > 0).cumsum(0) - 1
            center = take(place, center)
            neighbor = take(place, neighbor)
        return take(self._condition_pairs(type_vectors), center * type_vectors.shape[0] + neighbor)

    def _condition_pairs(self, vectors: Tensor) -> Tensor:
        """Return (types², conditioning), by the centre's type and within that by the neighbour's."""
        return self._condition(vectors[:, None], vectors[None], 0).flatten(0, 1)

    def _condition_rows(self, rows: Rows, own_vector: Tensor, hidden_bias: Tensor) -> Tensor:
        """Return (rows, conditioning) for a list by type, given two tensors with a row for each atom."""
        assert rows.neighbor_type is not None
        neighbor = take(self.types(), rows.neighbor_type)
        return self._condition(at_centers(rows, own_vector), neighbor, at_centers(rows, hidden_bias))

    def _condition(self, center: Tensor, neighbor: Tensor, hidden_bias: Tensor | int) -> Tensor:
        """Return γ, β and each column of M side by side, for the vectors of two types, which broadcast."""
        channels = self.config.channels
        from_center, from_neighbor = self.pair_net.hidden.w.chunk(2)
        hidden = swiglu(center @ from_center + neighbor @ from_neighbor + hidden_bias)
        bounded = torch.tanh(CONDITIONING_SCALE * self.pair_net.output(hidden))
        scale, shift, *mixture = bounded.split([channels, channels, *[bounded.shape[-1] - 2 * channels]], -1)
        parts = [1 + scale, center + neighbor + shift]
        if self.profiles is not None:
            parts.append(mixture[0].unflatten(-1, (channels, -1)).mT.flatten(-2))
        return torch.cat(parts, -1)
