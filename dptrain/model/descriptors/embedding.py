"""The embedding of DPA1 and DPA2: one net for all types, which enter through a type embedding."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dptrain.graph.graph import Graph, Rows
from dptrain.model.environment import Geometry, at_centers, sum_rows
from dptrain.model.layers import Net, take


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
        typed = self._look_up(types, first, second)
        if self.strip is None:
            return self.net(torch.cat([x[..., None], typed.expand(*x.shape, -1)], -1))
        return self.net(x[..., None]) * (1 + (typed * switch[..., None] if self.smooth else typed))

    def moment(self, basis: Tensor, geometry: Geometry, types: Tensor, rows: Rows, atype: Tensor) -> Tensor:
        """Sum `basis` (rows, width, components) ⊗ the embedding of `s` over each atom's rows by type."""
        assert rows.neighbor_type is not None
        pair = rows.neighbor_type[:, None], at_centers(rows, atype)[:, None]
        if self.strip is None:
            per_row = basis.mT @ self(geometry.s, geometry.w, types, *pair)
        else:
            # The type factor is the same along a row, so it can wait until the row has been summed.
            n = basis.shape[-1]
            if self.smooth:
                basis = torch.cat([basis, basis * geometry.w[..., None]], -1)
            sums = basis.mT @ self.net(geometry.s[..., None])
            per_row = sums[:, :n] + sums[:, -n:] * self._look_up(types, *pair)
        return sum_rows(per_row, rows, atype.shape[0])

    def of_empty_slot(self, s: Tensor, types: Tensor, graph: Graph) -> Tensor:
        """(atoms, channels). DeePMD-kit gives an empty slot the type of the frame's first atom."""
        return self(s, torch.zeros_like(s), types, graph.first_type, graph.atype)

    def _look_up(self, types: Tensor, first: Tensor, second: Tensor) -> Tensor:
        n = types.shape[0]
        if not self.one_side:
            types = torch.cat([types[:, None].expand(n, n, -1), types.expand(n, n, -1)], -1).flatten(0, 1)
            first = first * n + second
        return take(types if self.strip is None else self.strip(types), first)
