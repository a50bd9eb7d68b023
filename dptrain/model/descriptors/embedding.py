"""The embedding of DPA1 and DPA2: one net for all types, which enter through a type embedding."""

from collections.abc import Sequence
from math import sqrt

import torch
from torch import Tensor, nn

from dptrain.graph.graph import Graph
from dptrain.model.descriptors.messages import outer
from dptrain.model.environment import Environment, Geometry, at_centers, sum_rows
from dptrain.model.grouped import grouped_matmul
from dptrain.model.layers import Layer, Net, take
from dptrain.model.table import Table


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
        self.one_side, self.smooth = one_side, smooth
        n_typed = tebd_dim if one_side else 2 * tebd_dim
        strip = mode == "strip"
        self.net = Net(1 if strip else 1 + n_typed, neuron, act, resnet_dt=resnet_dt)
        self.strip = Net(n_typed, neuron, act, resnet_dt=resnet_dt) if strip else None

    def forward(self, x: Tensor, switch: Tensor, types: Tensor, first: Tensor, second: Tensor) -> Tensor:
        """Return (..., channels) for `x` and `switch` (...).

        Args:
            types: (types, tebd_dim) the type embedding.
            first, second: Types that broadcast against `x`. `second` is unused if `one_side`.
        """
        if self.strip is None:
            return self._concat(x, types, first, second)
        factor = self._type_factor(self.strip, types, first, second)
        return self.net(x[..., None]) * (1 + (factor * switch[..., None] if self.smooth else factor))

    def n_functions(self, n_types: int) -> int:
        """How many different functions of the number the net is."""
        return 1 if self.strip is not None else n_types if self.one_side else n_types**2

    def series(self, table: Table, types: Tensor) -> Tensor:
        """(functions, points, channels), by first type and, within that, by second type."""
        if self.strip is not None:
            return table.coefficients(self.net(table.points()[:, None]))[None]
        n = types.shape[0]
        index = torch.arange(self.n_functions(n), device=types.device)[:, None]
        pair = (index, index) if self.one_side else (index // n, index % n)
        return table.coefficients(self._concat(table.points().expand(index.shape[0], -1), types, *pair))

    def moment(
        self, basis: Tensor, geometry: Geometry, environment: Environment, types: Tensor, graph: Graph
    ) -> Tensor:
        """Sum `basis` (rows, components, width) ⊗ the embedding of `s` over the main list's rows."""
        rows, n = graph.lists[0], basis.shape[1]
        assert rows.neighbor_type is not None and rows.group_sizes is not None
        pair = rows.neighbor_type[:, None], at_centers(rows, graph.atype)[:, None]
        table = None if graph.grid is None else Table(environment, graph.grid)
        if self.strip is not None:
            # The type factor is the same along a row, so it can wait until the row has been summed.
            if self.smooth:
                basis = torch.cat([basis, basis * geometry.w[:, None]], 1)
            if table is None:
                sums = basis @ self.net(geometry.s[..., None])
            else:
                sums = table.project(basis, geometry.s) @ self.series(table, types).squeeze(0)
            per_row = sums[:, :n] + sums[:, -n:] * self._type_factor(self.strip, types, *pair)
        elif table is None:
            per_row = basis @ self(geometry.s, geometry.w, types, *pair)
        else:
            projected = table.project(basis, geometry.s)
            per_row = grouped_matmul(projected, self.series(table, types), rows.group_sizes, False)
        return sum_rows(per_row, rows, graph.atype.shape[0])

    def sum_over_pairs(self, x: Tensor, switch: Tensor, types: Tensor, kind: Tensor) -> Tensor:
        """Sum `x` times its embedding over each atom's pairs of edges, to (atoms, channels).

        `x` is (atoms, width, width); the edges' `switch` and neighbour types `kind` are (atoms, width).
        """
        layer, *rest = self.net.layers
        assert isinstance(layer, Layer) and layer.b is not None
        if self.strip is not None or layer.copies:
            return (x[..., None] * self(x, outer(switch), types, kind[:, :, None], kind[:, None])).sum((1, 2))
        first, second = (take(types @ w, kind).permute(2, 0, 1).contiguous() for w in layer.w[1:].chunk(2))
        shift = (first + layer.b[:, None, None])[..., None] + second[:, :, None]
        y = layer.act(x * layer.w[0, :, None, None, None] + shift).flatten(1)
        for later in rest:
            assert isinstance(later, Layer)
            y = later.on_columns(y)
        return (y.unflatten(1, (x.shape[0], -1)) * x.flatten(1)).sum(2).T

    def of_empty_slot(self, s: Tensor, types: Tensor, graph: Graph) -> Tensor:
        """(atoms, channels). DeePMD-kit gives an empty slot the type of the frame's first atom."""
        return self(s, torch.zeros_like(s), types, graph.first_type, graph.atype)

    def _concat(self, x: Tensor, types: Tensor, first: Tensor, second: Tensor) -> Tensor:
        indices = [first] if self.one_side else [first, second]
        layer, *rest = self.net.layers
        assert isinstance(layer, Layer) and layer.b is not None
        if layer.copies:  # a skip connection needs the input as a whole
            return self.net(
                torch.cat([x[..., None], *(take(types, t).expand(*x.shape, -1) for t in indices)], -1)
            )
        # The types' shares of the first layer are tables, so the input is never built.
        shares = (take(types @ w, t) for w, t in zip(layer.w[1:].chunk(len(indices)), indices, strict=True))
        y = layer.act(sum(shares, x[..., None] * layer.w[0] + layer.b))
        for later in rest:
            y = later(y)
        return y

    def _type_factor(self, net: Net, types: Tensor, first: Tensor, second: Tensor) -> Tensor:
        if self.one_side:
            return take(net(types), first)
        n = types.shape[0]
        pairs = torch.cat([types[:, None].expand(n, n, -1), types.expand(n, n, -1)], -1).flatten(0, 1)
        return take(net(pairs), first * n + second)


def solid_harmonics(vector: Tensor, lmax: int) -> list[Tensor]:
    """From (rows, 3, width), return (rows, 2l + 1, width) for each degree l from 2 to `lmax`."""
    x, y, z = vector.unbind(1)
    r2 = x * x + y * y + z * z
    # Orders m ≥ 0 are the cosine terms and m < 0 the sine terms.
    degrees = [{0: torch.ones_like(x)}, {0: z, 1: x, -1: y}]
    for n in range(1, lmax):
        last, before = degrees[n], degrees[n - 1]
        scale = sqrt((2 * n + 1) / (2 * n + 2))
        new = {n + 1: scale * (x * last[n] - y * last[-n]), -n - 1: scale * (y * last[n] + x * last[-n])}
        for m, value in last.items():
            raised = (2 * n + 1) * z * value
            if m in before:
                raised = raised - sqrt((n + m) * (n - m)) * r2 * before[m]
            new[m] = raised / sqrt((n + m + 1) * (n - m + 1))
        degrees.append(new)
    return [torch.stack(list(degree.values()), 1) for degree in degrees[2:]]
