"""The parts of DPA4 that act on each atom by itself: norms, linear maps and products on a grid.

The *features* of the atoms are (coefficients, atoms, channels), so that a map of the channels is one stack of
matrix products. The *scalars* are their first coefficient.

A *field* is a function of a rotation. It has a term for each coefficient and each of the `LOCAL_ORDERS`,
which is (terms, atoms, channels). With the order 0 alone it is a function of a direction. Two fields are
multiplied at the points of a grid that is exact for the product, so any such grid gives the same result.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn

from dptrain.model.activations import activation, silu
from dptrain.model.declarations import DeclaringModule
from dptrain.model.harmonics import (
    degree_of_each,
    frame_along,
    rotation_recursion,
    rotation_rows,
    sphere_quadrature,
)
from dptrain.model.layers import Linear, normal, take

# The rolls about a direction that give the exact mean of a product of three orders up to 1.
_N_ROLLS = 4
# The spread of the first weights of a gate, which so starts half open.
GATE_STD = 0.01


def uniform(*shape: int) -> nn.Parameter:
    """Draw matrices, (..., in, out), evenly from between ± 1/√in."""
    bound = 1 / math.sqrt(shape[-2])
    return nn.Parameter(torch.empty(shape, dtype=torch.float64).uniform_(-bound, bound))


def glorot(*shape: int, n_out: int | None = None, scale: float = 1.0) -> nn.Parameter:
    """Draw matrices from a normal distribution of variance 1/(in + out), cut at three deviations.

    Args:
        n_out: The width of one map, if several stand side by side.
    """
    std = scale / math.sqrt(shape[-2] + (n_out or shape[-1]))
    drawn = nn.init.trunc_normal_(torch.empty(shape, dtype=torch.float64), std=std, a=-3 * std, b=3 * std)
    return nn.Parameter(drawn)


def filled(value: float, *shape: int) -> nn.Parameter:
    return nn.Parameter(torch.full(shape, value, dtype=torch.float64))


def for_each_focus(x: Tensor, weights: Tensor) -> Tensor:
    """Map (atoms, foci, in) to (atoms, foci, out), with `weights` (in, foci · out)."""
    by_focus = weights.unflatten(1, (x.shape[1], -1)).transpose(0, 1)
    return (x.transpose(0, 1) @ by_focus).transpose(0, 1)


def rms_scaled(x: Tensor, scale: Tensor, eps: float) -> Tensor:
    """Divide the last axis by its root mean square, and multiply it by `scale`."""
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + eps) * scale


class Degrees(nn.Module):
    """The constants that go with the coefficients up to one degree.

    Attributes:
        degree: (coefficients,) that of each.
        is_scalar: (coefficients, 1, 1) 1 for the first, and else 0.
        share: (coefficients, 1, 1) 1 over the number of coefficients of its degree.
    """

    degree: Tensor
    is_scalar: Tensor
    share: Tensor

    def __init__(self, lmax: int) -> None:
        super().__init__()
        self.lmax = lmax
        degree = torch.from_numpy(degree_of_each(lmax))
        self.register_buffer("degree", degree, persistent=False)
        self.register_buffer("is_scalar", (degree == 0).double()[:, None, None], persistent=False)
        self.register_buffer("share", 1 / (2 * degree.double() + 1)[:, None, None], persistent=False)

    def linear(self, features: Tensor, weights: Tensor) -> Tensor:
        """Map the channels of each degree by its own matrix, of (degrees, in, out)."""
        return features @ take(weights, self.degree)

    def to_field(self, features: Tensor, weights: Tensor) -> Tensor:
        """Map features to a field, with `weights` (degrees, orders, in, out)."""
        repeated = features[:, None].expand(-1, weights.shape[1], -1, -1)
        return repeated.flatten(0, 1) @ take(weights, self.degree).flatten(0, 1)

    def from_field(self, field: Tensor, weights: Tensor) -> Tensor:
        """Map a field to features, with `weights` (degrees, orders, in, out)."""
        terms = field @ take(weights, self.degree).flatten(0, 1)
        return terms.unflatten(0, (-1, weights.shape[1])).sum(1)


class ProductGrid(nn.Module):
    """Multiplies fields that have `n_orders` orders, which is 1 or 3.

    Attributes:
        to_points: (points, terms) the value of each term at each point.
        from_points: (terms, points) back from the values to the terms.
        mean_square: (terms, 1, 1) the mean of each term's square over the grid.
    """

    to_points: Tensor
    from_points: Tensor
    mean_square: Tensor

    def __init__(self, lmax: int, n_orders: int, scale: float = 1.0) -> None:
        """Make a grid whose products are multiplied by `scale`."""
        super().__init__()
        self.n_orders = n_orders
        directions, weights = sphere_quadrature(3 * lmax)
        z, y, x = frame_along(torch.from_numpy(directions)[:, :, None]).unbind(1)
        n_rolls = 1 if n_orders == 1 else _N_ROLLS
        angle = torch.arange(n_rolls, dtype=torch.float64) * (2 * math.pi / n_rolls)
        rolled = [
            z.expand(-1, -1, n_rolls),
            y * angle.cos() - x * angle.sin(),
            x * angle.cos() + y * angle.sin(),
        ]
        rows = rotation_rows(torch.stack(rolled, 1), torch.from_numpy(rotation_recursion(lmax)), lmax)
        values = rows.unflatten(1, (3, -1))[:, :n_orders].permute(0, 3, 2, 1).flatten(0, 1).flatten(1)

        weighted = values.T * torch.from_numpy(np.repeat(weights / n_rolls, n_rolls))
        multiplicity = torch.from_numpy(np.repeat(2.0 * degree_of_each(lmax) + 1, n_orders))[:, None]
        self.register_buffer("to_points", values.contiguous(), persistent=False)
        self.register_buffer("from_points", (scale * multiplicity * weighted).contiguous(), persistent=False)
        self.register_buffer(
            "mean_square", scale * (weighted * values.T).sum(1)[:, None, None], persistent=False
        )

    def forward(self, left: Tensor, right: Tensor) -> Tensor:
        """Return the terms of the product of two fields, up to the degree of its factors."""
        values = (self.to_points @ left.flatten(1)) * (self.to_points @ right.flatten(1))
        return (self.from_points @ values).view_as(left)

    def mean(self, left: Tensor, right: Tensor) -> Tensor:
        """Return the first term of that product alone, (atoms, channels). It needs no grid."""
        return (left * right * self.mean_square).sum(0)


class EquivariantNorm(DeclaringModule):
    """Centres the scalars, and divides an atom's features by one size in which all degrees count alike."""

    elementwise = ("scale",)

    def __init__(self, lmax: int, channels: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.scale = filled(1.0, lmax + 1, channels)
        self.bias = filled(0.0, channels)

    def forward(self, features: Tensor, degrees: Degrees) -> Tensor:
        centred = features - degrees.is_scalar * features[0].mean(1, keepdim=True)
        square = (centred * centred * degrees.share).sum(0).mean(1, keepdim=True) / (degrees.lmax + 1)
        scale = take(self.scale, degrees.degree)[:, None]
        return centred * torch.rsqrt(square + self.eps) * scale + degrees.is_scalar * self.bias


class FeedForward(DeclaringModule):
    """Maps features to two fields, multiplies those, and maps the product back. Scalars gate the product.

    Attributes:
        first: (degrees, channels, 2 · orders · hidden) gives both fields.
        left, right, out: Mix the channels of the fields and of their product, if there is a `mixing`.
        last: (degrees, orders · hidden, channels) is 0 in a fresh net.
    """

    matrices = ("first", "gate", "left", "right", "out", "last")

    def __init__(self, lmax: int, channels: int, hidden: int, n_orders: int, mixing: str | None) -> None:
        """Make a net that mixes each field by itself ("branch"), both together ("mlp") or neither."""
        super().__init__()
        self.mixing = mixing
        self.n_orders = n_orders
        self.first = glorot(lmax + 1, channels, 2 * n_orders * hidden)
        self.gate = normal(2 * hidden, hidden, std=GATE_STD)
        if mixing is not None:
            width = 2 * hidden if mixing == "mlp" else hidden
            self.left = uniform(width, width)
            self.right = uniform(width, width)
            self.out = uniform(width, hidden)
        self.last = filled(0.0, lmax + 1, n_orders * hidden, channels)

    def forward(
        self, features: Tensor, degrees: Degrees, grid: ProductGrid, *, only_scalars: bool = False
    ) -> Tensor:
        """Return the update of the features or, with `only_scalars`, that of their scalars."""
        # Each is (degrees, orders, channels, hidden).
        to_left, to_right = self.first.unflatten(2, (2, self.n_orders, -1)).permute(2, 0, 3, 1, 4)
        both = torch.cat([to_left, to_right], -1)
        pair = features[0] @ both[0, 0]
        # Consecutive linear maps are multiplied first, which is less work than taking the atoms through both.
        if self.mixing == "branch":
            to_left = to_left @ self.left
            to_right = to_right @ self.right
        elif self.mixing == "mlp":
            to_left = both @ self.left
            to_right = both @ self.right
        left = degrees.to_field(features, to_left)
        right = degrees.to_field(features, to_right)
        product = grid.mean(left, right) if only_scalars else grid(left, right)
        if self.mixing is not None:
            product = product @ self.out
        product = product * torch.sigmoid(pair @ self.gate)

        last = self.last.unflatten(1, (self.n_orders, -1))
        gate, value = pair.chunk(2, 1)
        of_scalars = silu(gate) * value
        if only_scalars:
            return (product + of_scalars) @ last[0, 0]
        return degrees.from_field(product, last) + degrees.is_scalar * (of_scalars @ last[0, 0])


class ScalarFeedForward(nn.Module):
    """A gated hidden layer on the scalars alone. A fresh one gives 0."""

    def __init__(self, channels: int, hidden: int, act: str) -> None:
        super().__init__()
        self.act = activation(act)
        self.first = Linear(channels, 2 * hidden, bias=False)
        self.last = Linear(hidden, channels, bias=False)
        nn.init.zeros_(self.last.w)

    def forward(self, scalars: Tensor) -> Tensor:
        value, gate = self.first(scalars).chunk(2, 1)
        return self.last(value * self.act(gate))


class MessageProduct(DeclaringModule):
    """The product of an atom's summed messages with its own features, for each focus by itself.

    Attributes:
        left, right, out: Mix the channels of the fields and of their product, if `mixing` is "branch".
    """

    matrices = ("expand", "contract", "gate", "scale", "left", "right", "out")

    def __init__(self, lmax: int, n_focus: int, channels: int, n_orders: int, mixing: str | None) -> None:
        super().__init__()
        self.mixing = mixing
        self.expand = uniform(lmax + 1, channels, n_orders * channels)
        self.contract = uniform(lmax + 1, n_orders * channels, channels)
        self.gate = normal(2 * channels, n_focus * channels, std=GATE_STD)
        self.scale = filled(1e-3, n_focus, channels)
        if mixing is not None:
            self.left = uniform(channels, channels)
            self.right = uniform(channels, channels)
            self.out = uniform(channels, channels)

    def forward(self, messages: Tensor, own: Tensor, degrees: Degrees, grid: ProductGrid) -> Tensor:
        """Multiply two sets of features that have the channels of all foci."""
        n_focus, channels = self.scale.shape
        # Each focus of an atom is treated as an atom.
        left = messages.reshape(messages.shape[0], -1, channels)
        right = own.reshape(left.shape)
        expand = self.expand.unflatten(2, (-1, channels)).transpose(1, 2)
        contract = self.contract.unflatten(1, (-1, channels))
        pair = torch.cat([left[0], right[0]], 1).unflatten(0, (-1, n_focus))
        gate = torch.sigmoid(for_each_focus(pair, self.gate)).flatten(0, 1)
        to_left, to_right = (
            (expand, expand) if self.mixing is None else (expand @ self.left, expand @ self.right)
        )
        product = grid(degrees.to_field(left, to_left), degrees.to_field(right, to_right))
        product = (product if self.mixing is None else product @ self.out) * gate
        of_scalars = (silu(left[0]) * right[0]) @ contract[0, 0]
        result = degrees.from_field(product, contract) + degrees.is_scalar * of_scalars
        return result.reshape(messages.shape) * self.scale.flatten()
