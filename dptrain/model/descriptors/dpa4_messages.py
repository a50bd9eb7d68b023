"""The messages of DPA4: a neighbour's features, rotated into the frame of the edge and mixed there.

In that frame only the `LOCAL_ORDERS` are kept. A message then has two parts. The *even* part has order 0,
with a row of channels for each degree. The *odd* part has the orders −1 and then +1, each for the degrees
from 1. A map commutes with a roll about the edge if it is any real matrix on the even part, and a complex one
on the odd part.

Two rearrangements save most of the memory and a third of the arithmetic:

- The rotation and the mixing of the degrees are multiplied first, to one small matrix for each edge.
- The last layer is linear. So the messages are rotated back and summed before it, by one matrix product for
  each atom, and the layer acts on those sums.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dptrain.config.descriptors.dpa4 import EPS, DPA4Config
from dptrain.graph.structure import Floats, Ints
from dptrain.model.activations import activation
from dptrain.model.declarations import DeclaringModule
from dptrain.model.descriptors.dpa4_atoms import (
    GATE_STD,
    Degrees,
    MessageProduct,
    ProductGrid,
    filled,
    for_each_focus,
    glorot,
    rms_scaled,
    uniform,
)
from dptrain.model.environment import Ghosts, with_ghosts
from dptrain.model.harmonics import degree_of_each
from dptrain.model.layers import normal, take

# The share of a message that is spread evenly over the foci, whichever of them wins.
_EVEN_SHARE = 0.02
# Its softplus is 1, so a fresh atom's attention has the weight of one further neighbour to spare.
_FIRST_SPARE = 0.5413
_TINY = 1e-30


class EdgeInputs(NamedTuple):
    """What the messages of all blocks read. The type of `source` and `to_local` is that of the messages.

    Attributes:
        neighbor: (atoms, width) the atom that sends each message.
        weight: (atoms, width) an edge's weight in the attention, which is 0 in dead slots.
        source: (atoms, width, in) the radial net's last hidden layer and then the sum of the two types'
            vectors. Each edge's *radial features* are linear in this.
        radial_map: (in, degrees, channels) that linear map.
        to_local: (atoms, width, local rows · columns) the entry of the rotation for each entry of the matrix
            of `LocalLayout`.
        to_even, to_odd: The rotation's rows: (atoms, coefficients, width) of order 0, and
            (atoms, coefficients · 2, width) of the orders ±1.
    """

    neighbor: Tensor
    weight: Tensor
    source: Tensor
    radial_map: Tensor
    to_local: Tensor
    to_even: Tensor
    to_odd: Tensor


class LocalLayout(NamedTuple):
    """The matrix that takes a neighbour's features to the rows of a message, entry by entry.

    Its rows are those of the even part and then of the odd part. Its columns are the coefficients, once for
    each of the mixtures.

    Attributes:
        rotation: (3 · coefficients, entries) picks the entry of `rotation_rows` that is a factor of each.
        mixture: (entries,) the output of the mixer that is its other factor.
    """

    rotation: Floats
    mixture: Ints


def n_mixtures(config: DPA4Config) -> int:
    return config.radial_so2_rank if config.radial_so2_mode == "degree_channel" else 1


def local_layout(config: DPA4Config) -> LocalLayout:
    """Lay out the matrix. Without a mixer, a row reads only the coefficients of its own degree."""
    lmax = config.lmax
    rank = n_mixtures(config)
    degree_in = degree_of_each(lmax)
    order = np.repeat([0, 1, 2], [lmax + 1, lmax, lmax])[:, None, None]
    degree_out = np.r_[0 : lmax + 1, 1 : lmax + 1, 1 : lmax + 1][:, None, None]
    # The mixer gives a square matrix for the even part and then one for the odd, each by the degree it reads.
    of_even = degree_in * (lmax + 1) + degree_out
    of_odd = (lmax + 1) ** 2 + np.maximum(degree_in - 1, 0) * lmax + degree_out - 1
    mixture = np.where(order == 0, of_even, of_odd) * rank + np.arange(rank)[:, None]
    entry = np.broadcast_to(order * len(degree_in) + np.arange(len(degree_in)), mixture.shape)
    is_read = (degree_in == degree_out) | (config.radial_so2_mode != "none")
    rotation = (np.arange(3 * len(degree_in))[:, None, None, None] == entry) & is_read
    return LocalLayout(rotation.reshape(len(rotation), -1).astype(np.float64), mixture.ravel())


class MixingLayer(DeclaringModule):
    """A residual layer in the frame of an edge. Each weight holds those of all foci side by side.

    Attributes:
        even: The matrix for the even part.
        odd: The real and then the imaginary part of the matrix for the odd part.
        gate: From the scalars to the gates of the higher degrees. The last layer is linear, and has none.
    """

    matrices = ("even", "odd", "gate")

    def __init__(self, config: DPA4Config, channels: int, *, is_last: bool) -> None:
        super().__init__()
        self.n_focus = config.n_focus
        self.act = activation(config.activation_function)
        self.channels = channels
        n_odd = config.lmax * channels
        n_even = n_odd + channels
        self.even = glorot(n_even, config.n_focus * n_even, n_out=n_even)
        self.odd = glorot(n_odd, config.n_focus * 2 * n_odd, n_out=2 * n_odd, scale=math.sqrt(0.5))
        self.gate = None if is_last else normal(channels, config.n_focus * n_odd, std=GATE_STD)

    def real_matrices(self, focus: int) -> tuple[Tensor, Tensor]:
        """Return the matrices for the even part and for the odd part, with both of its orders."""
        real, imaginary = self.odd.chunk(self.n_focus, 1)[focus].chunk(2, 1)
        odd = torch.cat([torch.cat([real, imaginary], 1), torch.cat([-imaginary, real], 1)])
        return self.even.chunk(self.n_focus, 1)[focus], odd

    def forward(self, even: Tensor, odd: Tensor, focus: int) -> tuple[Tensor, Tensor]:
        """Update the two parts of the messages of one focus, which are each (edges, rows · channels)."""
        assert self.gate is not None
        even_matrix, odd_matrix = (matrix.to(even.dtype) for matrix in self.real_matrices(focus))
        # Splits and concatenations are each other's gradients. Those of slices would be padded with zeros.
        sizes = [self.channels, even.shape[1] - self.channels]
        scalars, higher = even.split(sizes, 1)
        new_scalars, new_higher = (even @ even_matrix).split(sizes, 1)
        gate = torch.sigmoid(new_scalars @ self.gate.chunk(self.n_focus, 1)[focus].to(even.dtype))
        updates = zip(odd.chunk(2, 1), (odd @ odd_matrix).chunk(2, 1), strict=True)
        return (
            torch.cat([scalars + self.act(new_scalars), higher + gate * new_higher], 1),
            torch.cat([old + gate * new for old, new in updates], 1),
        )

    def on_sums(self, focus: int) -> Tensor:
        """Return the layer, with its skip connection, as a map of the sums of `Convolution._sum_messages`.

        The result is (degrees, sums, channels).
        """
        even, odd = (
            matrix + torch.eye(len(matrix), dtype=matrix.dtype, device=matrix.device)
            for matrix in self.real_matrices(focus)
        )
        of_even = even.unflatten(1, (-1, self.channels)).transpose(0, 1)
        of_odd = odd.unflatten(1, (2, -1, self.channels)).permute(2, 1, 0, 3).flatten(1, 2)
        return torch.cat([of_even, nn.functional.pad(of_odd, (0, 0, 0, 0, 1, 0))], 1)


class Convolution(DeclaringModule):
    """Sends messages along all edges, and sums those of each atom with attention.

    Attributes:
        before, after: (degrees, in, out) map the channels to those of all foci, and back.
        widening: Does the same for the radial features, unless the two widths are equal.
        mixer: From the radial features to the matrices that mix the degrees.
        mixture_scales: (mixtures, channels of all foci) how much of each mixture a channel takes.
        query, key, attention_norm: Of the scalars of the two atoms, whose product is a part of the logit.
        radial_logit: (channels, foci) gives the other part.
        spare: (foci,) its softplus is the weight that the attention keeps from the neighbours.
        output_gate, gate_norm: Let an atom's scalars scale its sum.
        focus_logit, focus_norm: Let the foci compete for each edge.
        restoring: (degrees, 1, 1) makes up for the orders that an edge's frame has dropped.
    """

    matrices = ("before", "after", "widening", "mixer", "mixture_scales", "query", "key")
    elementwise = ("attention_norm", "gate_norm", "focus_norm")
    decaying = ("radial_logit", "output_gate", "focus_logit")
    mixture: Tensor
    restoring: Tensor

    def __init__(self, config: DPA4Config) -> None:
        super().__init__()
        self.lmax = lmax = config.lmax
        self.n_focus = n_focus = config.n_focus
        self.channels = channels = config.focus_dim or config.channels
        width = n_focus * channels
        self.before = glorot(lmax + 1, config.channels, width)
        self.after = filled(0.0, lmax + 1, width, config.channels)
        self.widening = None if width == config.channels else uniform(config.channels, width)
        rank = n_mixtures(config)
        has_mixer = config.radial_so2_mode != "none"
        self.mixer = glorot((lmax + 1) * width, rank * ((lmax + 1) ** 2 + lmax**2)) if has_mixer else None
        self.mixture_scales = glorot(rank, width) if config.radial_so2_mode == "degree_channel" else None
        self.layers = nn.ModuleList(
            MixingLayer(config, channels, is_last=number == config.mixing_layers)
            for number in range(1, config.mixing_layers + 1)
        )

        self.query = uniform(channels, width)
        self.key = uniform(channels, width)
        self.attention_norm = filled(1.0, n_focus, channels)
        self.radial_logit = normal(channels, n_focus, std=GATE_STD)
        self.spare = filled(_FIRST_SPARE, n_focus)
        self.output_gate = normal(channels, n_focus, std=GATE_STD)
        self.gate_norm = filled(1.0, n_focus, channels)
        self.focus_logit = normal(channels, n_focus, std=GATE_STD) if n_focus > 1 else None
        self.focus_norm = filled(1.0, n_focus, channels) if n_focus > 1 and config.edge_norm else None
        n_orders = 2 * config.kmax + 1
        self.product = None
        if config.message_node_so3:
            mixing = "branch" if config.grid_branch[1] else None
            self.product = MessageProduct(lmax, n_focus, channels, n_orders, mixing)

        restoring = ((2 * torch.arange(lmax + 1, dtype=torch.float64) + 1) / 3).clamp(min=1).sqrt()
        self.register_buffer("restoring", restoring[:, None, None], persistent=False)
        self.register_buffer("mixture", torch.from_numpy(local_layout(config).mixture), persistent=False)

    def forward(
        self, features: Tensor, edges: EdgeInputs, degrees: Degrees, grid: ProductGrid, ghosts: Ghosts | None
    ) -> Tensor:
        """Return the update of the features. With `ghosts`, this makes one exchange."""
        own = degrees.linear(features, self.before)
        scalars = own[0].unflatten(1, (self.n_focus, -1))
        normed = rms_scaled(scalars, self.attention_norm, EPS)
        queries = for_each_focus(normed, self.query) / math.sqrt(self.channels)
        sent, keys = self._to_send(own, for_each_focus(normed, self.key), ghosts)

        radial_map = edges.radial_map if self.widening is None else edges.radial_map @ self.widening
        to_logit = (radial_map[:, 0].unflatten(1, (self.n_focus, -1)) * self.radial_logit.T).sum(2)
        matrix = edges.to_local
        if self.mixer is not None:
            to_mixture = (radial_map.flatten(1) @ self.mixer).index_select(1, self.mixture)
            matrix = matrix * (edges.source @ to_mixture.to(matrix.dtype))
        matrix = matrix.reshape(-1, 3 * self.lmax + 1, sent[0].shape[1])
        radial_maps = radial_map.chunk(self.n_focus, 2)
        messages = [
            self._receive(*of_focus, matrix, edges) for of_focus in zip(sent, radial_maps, strict=True)
        ]
        shares = self._compete([even for even, _ in messages], edges)

        gates = torch.sigmoid((rms_scaled(scalars, self.gate_norm, EPS) * self.output_gate.T).sum(2))
        spare = nn.functional.softplus(self.spare) + EPS
        sums = []
        for focus, (even, odd) in enumerate(messages):
            logits = (queries[:, focus, None] * take(keys[focus], edges.neighbor)).sum(2)
            logits = logits + (edges.source * to_logit[:, focus]).sum(2)
            weights = _attention(logits, edges.weight, spare[focus]) * gates[:, focus, None] * shares[focus]
            sums.append(self._sum_messages(even, odd, focus, weights, edges, degrees))
        total = torch.cat(sums, 2)
        if self.product is not None:
            total = total + self.product(total, own, degrees, grid)
        return degrees.linear(total, self.after)

    def _to_send(
        self, own: Tensor, keys: Tensor, ghosts: Ghosts | None
    ) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
        """Return what all atoms send, (atoms, columns, channels), and their keys, each for every focus."""
        sent = own.transpose(0, 1)
        keys = keys.flatten(1)
        if ghosts is not None:
            joined = with_ghosts(torch.cat([sent, keys[:, None]], 1).flatten(1), ghosts)
            sent, keys = joined.unflatten(1, (-1, keys.shape[1])).split([own.shape[0], 1], 1)
            keys = keys.squeeze(1)
        if self.mixture_scales is not None:
            sent = (sent[:, None] * self.mixture_scales[:, None]).flatten(1, 2)
        return sent.chunk(self.n_focus, 2), keys.chunk(self.n_focus, 1)

    def _receive(
        self, sent: Tensor, radial_map: Tensor, matrix: Tensor, edges: EdgeInputs
    ) -> tuple[Tensor, Tensor]:
        """Return the even and the odd part of the messages of one focus, before their first layer."""
        local = matrix @ take(sent.contiguous(), edges.neighbor.flatten()).to(matrix.dtype)
        even, odd = local.flatten(1).split(
            [(self.lmax + 1) * self.channels, 2 * self.lmax * self.channels], 1
        )
        if self.mixer is not None:
            return even, odd
        radial = edges.source.flatten(0, 1) @ radial_map.flatten(1).to(matrix.dtype)
        _, higher = radial.split([self.channels, self.lmax * self.channels], 1)
        return even * radial, torch.cat([part * higher for part in odd.chunk(2, 1)], 1)

    def _compete(self, evens: list[Tensor], edges: EdgeInputs) -> list[Tensor | float]:
        """Return each focus's share, (atoms, width), of each edge. It follows from the messages' scalars."""
        if self.focus_logit is None:
            return [1.0]
        logits = []
        for focus, even in enumerate(evens):
            scalars, _ = even.split([self.channels, self.lmax * self.channels], 1)
            scalars = scalars.to(self.focus_logit.dtype)
            if self.focus_norm is not None:
                scalars = rms_scaled(scalars, self.focus_norm[focus], EPS)
            logits.append((scalars * self.focus_logit[:, focus]).sum(1).view_as(edges.weight))
        shares = torch.stack(logits).softmax(0) * (1 - _EVEN_SHARE) + _EVEN_SHARE / self.n_focus
        return list(shares.unbind())

    def _sum_messages(
        self, even: Tensor, odd: Tensor, focus: int, weights: Tensor, edges: EdgeInputs, degrees: Degrees
    ) -> Tensor:
        """Take the messages of one focus through their layers, and sum them to features."""
        *inner_layers, last_layer = self.layers
        assert isinstance(last_layer, MixingLayer)
        for layer in inner_layers:
            even, odd = layer(even, odd, focus)
        n_atoms, n_coefficients, width = edges.to_even.shape
        sums = [
            ((rows * weights[:, None]).to(part.dtype) @ part.view(n_atoms, width, -1)).view(
                n_atoms, n_coefficients, -1
            )
            for rows, part in ((edges.to_even, even), (edges.to_odd, odd))
        ]
        joined = torch.cat(sums, 2).to(weights.dtype).transpose(0, 1)
        return degrees.linear(joined, last_layer.on_sums(focus) * self.restoring)


def _attention(logits: Tensor, weight: Tensor, spare: Tensor) -> Tensor:
    """Return weight · exp(logit) over its sum along the row plus `spare`."""
    # Any shift gives the same result. As an integer it has no gradient, which `detach` would not stop.
    largest = (logits + weight.clamp(min=_TINY).log()).amax(1, keepdim=True)
    shift = largest.clamp(min=0).int().to(logits.dtype)
    terms = weight * torch.exp(logits - shift)
    return terms / (terms.sum(1, keepdim=True) + spare * torch.exp(-shift))
