"""The embedding of DPA1 and DPA2: one net for all types, which enter through a type embedding.

Throughout, `type_vectors` is the output of that type embedding, (types, tebd_dim).
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dptrain.graph.graph import Graph
from dptrain.model.descriptors.messages import outer
from dptrain.model.environment import Environment, Geometry, at_centers, sum_rows
from dptrain.model.grouped import grouped_matmul
from dptrain.model.layers import Net, take
from dptrain.model.table import Table

# After `eval()`, a net on pairs of edges is written out by channel if its later layers have at most this
# many weights. DeePMD-kit's default has 40.
_FEW_WEIGHTS = 64


class TypedEmbedding(nn.Module):
    """Embeds a number together with one type or two.

    In concat mode the types' vectors join the number at the input. In strip mode they pass through a net
    of their own, whose output scales the embedding of the number; if `smooth`, that fades with the switch.
    """

    def __init__(
        self,
        neuron: Sequence[int],
        tebd_dim: int,
        mode: str,
        act: str,
        *,
        resnet_dt: bool,
        one_side: bool,
        smooth: bool,
    ) -> None:
        super().__init__()
        self.one_side = one_side
        self.smooth = smooth
        type_channels = tebd_dim if one_side else 2 * tebd_dim
        strip = mode == "strip"
        self.net = Net(1 if strip else 1 + type_channels, neuron, act, resnet_dt=resnet_dt)
        self.strip = Net(type_channels, neuron, act, resnet_dt=resnet_dt) if strip else None

    def forward(
        self, x: Tensor, switch: Tensor, type_vectors: Tensor, first_type: Tensor, second_type: Tensor
    ) -> Tensor:
        """Embed `x` (...) to (..., channels).

        The switch and the two types broadcast against `x`. With `one_side`, the second type is unused.
        """
        if self.strip is None:
            return self._concat(x, type_vectors, first_type, second_type)
        factor = self._type_factor(self.strip, type_vectors, first_type, second_type)
        return self.net(x[..., None]) * (1 + (factor * switch[..., None] if self.smooth else factor))

    def n_functions(self, n_types: int) -> int:
        """Count the different functions of the number that the net is, for all choices of the types."""
        if self.strip is not None:
            return 1
        return n_types if self.one_side else n_types**2

    def series(self, table: Table, type_vectors: Tensor) -> Tensor:
        """Return the series, (functions, points, channels), by first type and within that by second type."""
        if self.strip is not None:
            return table.coefficients(self.net(table.points()[:, None]))[None]
        n_types = type_vectors.shape[0]
        function = torch.arange(self.n_functions(n_types), device=type_vectors.device)[:, None]
        pair = (function, function) if self.one_side else (function // n_types, function % n_types)
        points = table.points().expand(function.shape[0], -1)
        return table.coefficients(self._concat(points, type_vectors, *pair))

    def moment(
        self, basis: Tensor, geometry: Geometry, environment: Environment, type_vectors: Tensor, graph: Graph
    ) -> Tensor:
        """Sum `basis` (rows, components, width) ⊗ the embedding of `s` to (atoms, components, channels).

        The rows are those of the environment's list, which must be laid out by type.
        """
        rows = graph.neighbor_lists[environment.list_name]
        assert rows.neighbor_type is not None and rows.group_sizes is not None
        n_atoms = graph.atype.shape[0]
        pair = rows.neighbor_type[:, None], at_centers(rows, graph.atype)[:, None]
        table = None if graph.grid is None else Table(environment, graph.grid)
        if self.strip is not None:
            # The type factor is the same along a row, so it can wait until the row has been summed.
            factor = self._type_factor(self.strip, type_vectors, *pair)
            faded = basis * geometry.switch[:, None] if self.smooth else basis
            if table is None:
                both = torch.cat([basis, faded], 1) if self.smooth else basis
                sums = both @ self.net(geometry.s[..., None])
                plain = sums[:, : basis.shape[1]]
                typed = sums[:, -basis.shape[1] :]  # the same, unless the embedding is smooth
                return sum_rows(plain + typed * factor, rows, n_atoms)
            # With many types an atom has many rows. The part without a type is multiplied once for them all.
            series = self.series(table, type_vectors).squeeze(0)
            plain = table.project(basis, geometry.s)
            typed = table.project(faded, geometry.s) if self.smooth else plain
            return sum_rows(plain, rows, n_atoms) @ series + sum_rows(typed @ series * factor, rows, n_atoms)
        if table is None:
            per_row = basis @ self(geometry.s, geometry.switch, type_vectors, *pair)
        else:
            projected = table.project(basis, geometry.s)
            per_row = grouped_matmul(projected, self.series(table, type_vectors), rows.group_sizes, False)
        return sum_rows(per_row, rows, n_atoms)

    def sum_over_pairs(
        self, x: Tensor, switch: Tensor, type_vectors: Tensor, neighbor_type: Tensor
    ) -> Tensor:
        """Sum `x` times its embedding over each atom's pairs of edges, to (atoms, channels).

        `x` is (atoms, width, width). The edges' `switch` and `neighbor_type` are (atoms, width).
        """
        layer, *later_layers = self.net.typed_layers()
        assert layer.b is not None
        if self.strip is not None or layer.skip_copies:
            weight = x[..., None]
            embedded = self(x, outer(switch), type_vectors, neighbor_type[:, :, None], neighbor_type[:, None])
            return (weight * embedded).sum((1, 2))
        # From here on the channels come before the edges; see `Layer.own_term_on_columns`.
        from_first, from_second = (
            take(type_vectors @ w, neighbor_type).mT.contiguous() for w in layer.w[1:].chunk(2)
        )
        from_first = (from_first + layer.b[:, None])[..., None]
        from_second = from_second[:, :, None]
        # In training, a net that is written out would need a sum over the pairs for each weight's gradient.
        if not self.training and sum(later.w.numel() for later in later_layers) <= _FEW_WEIGHTS:
            parts = zip(layer.w[0], from_first.unbind(1), from_second.unbind(1), strict=True)
            channels = [layer.act(x * w + first + second) for w, first, second in parts]
            for later_layer in later_layers:
                channels = later_layer.on_channels(channels)
            return torch.stack([(channel * x).sum((1, 2)) for channel in channels], 1)
        y = layer.act(x[:, None] * layer.w[0, :, None, None] + (from_first + from_second)).flatten(2)
        weight = x.flatten(1)[:, None]
        total = (y * weight).sum(2)
        for later_layer in later_layers:
            # The skip connection is linear, so its share of the sum is known already.
            own_term = later_layer.own_term_on_columns(y)
            total = later_layer.with_skip((own_term * weight).sum(2), total)
            if later_layer is not later_layers[-1]:
                y = later_layer.with_skip(own_term, y)
        return total

    def of_empty_slot(self, s: Tensor, type_vectors: Tensor, graph: Graph) -> Tensor:
        """Return the embedding of one empty slot of each atom, (atoms, channels).

        DeePMD-kit gives an empty slot the type of the frame's first atom.
        """
        return self(s, torch.zeros_like(s), type_vectors, graph.first_type, graph.atype)

    def empty_slots_have_type(self, environment: Environment) -> bool:
        """Tell whether the type that `of_empty_slot` gives to an empty slot changes the slot's term."""
        if self.strip is not None and self.smooth:
            return False  # the type's factor fades with the switch, which is 0 there
        return len(environment.mean) > 1 and bool(environment.mean.any())

    def _concat(self, x: Tensor, type_vectors: Tensor, first_type: Tensor, second_type: Tensor) -> Tensor:
        """Return the net's output for `x` joined with the vectors of the types."""
        sides = [first_type] if self.one_side else [first_type, second_type]
        layer, *later_layers = self.net.typed_layers()
        assert layer.b is not None
        if layer.skip_copies:  # a skip connection needs the input as a whole
            parts = [x[..., None], *(take(type_vectors, atype).expand(*x.shape, -1) for atype in sides)]
            return self.net(torch.cat(parts, -1))
        # The types' shares of the first layer are looked up, so the input is never built.
        maps = layer.w[1:].chunk(len(sides))
        y = x[..., None] * layer.w[0] + layer.b
        for w, atype in zip(maps, sides, strict=True):
            y = y + take(type_vectors @ w, atype)
        y = layer.act(y)
        for later_layer in later_layers:
            y = later_layer(y)
        return y

    def _type_factor(self, net: Net, type_vectors: Tensor, first_type: Tensor, second_type: Tensor) -> Tensor:
        """Run the net of strip mode once for each type or pair of types, and look its outputs up."""
        if self.one_side:
            return take(net(type_vectors), first_type)
        n_types = type_vectors.shape[0]
        as_first = type_vectors[:, None].expand(n_types, n_types, -1)
        as_second = type_vectors.expand(n_types, n_types, -1)
        pairs = torch.cat([as_first, as_second], -1).flatten(0, 1)
        return take(net(pairs), first_type * n_types + second_type)
