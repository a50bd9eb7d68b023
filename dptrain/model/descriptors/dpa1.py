"""DPA1: a type embedding in place of a net per type, and attention among each atom's neighbours."""

import math
from typing import Any, Self

import torch
from torch import Tensor, nn

from dptrain.config.descriptors.dpa1 import DPA1Config
from dptrain.config.sel import capacity
from dptrain.graph.graph import Graph, Grid, ListSpec, Rows
from dptrain.model.descriptors.base import ONLY_LIST, Descriptor, add_to_radial, invariants
from dptrain.model.descriptors.embedding import TypedEmbedding
from dptrain.model.descriptors.messages import attend, outer
from dptrain.model.descriptors.widening import (
    SMOOTH_ATTENTION,
    NotExactError,
    OutputCorrection,
    compensate_moment,
)
from dptrain.model.environment import Environment, Geometry, Ghosts, at_centers, neighbor_types
from dptrain.model.harmonics import solid_harmonics
from dptrain.model.layers import LayerNorm, Linear, TypeEmbedding, normal, take
from dptrain.model.table import Table

_TINY = 1e-12  # vectors shorter than this are scaled by its inverse instead of to length 1


class _QuadraticForm(torch.autograd.Function):
    """Computes x G xᵀ for a symmetric G. Given the `product` x G, its slope needs no second one."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gram: Tensor, product: Tensor) -> Tensor:
        ctx.save_for_backward(x, product)
        return (x * product).sum(-1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, product = ctx.saved_tensors
        grad_gram = None
        if ctx.needs_input_grad[1]:
            grad_gram = x.flatten(0, -2).T @ (grad[..., None] * x).flatten(0, -2)
        return 2 * grad[..., None] * product, grad_gram, None


def _inverse_length(x: Tensor, linear: Tensor) -> Tensor:
    """Return 1 / |x @ linear| without forming that product."""
    gram = linear @ linear.T
    return _QuadraticForm.apply(x, gram, x @ gram).clamp(min=_TINY**2).rsqrt()


class Attention(nn.Module):
    """One layer of single-head attention among the edges of each atom."""

    def __init__(self, config: DPA1Config) -> None:
        super().__init__()
        self.config = config
        self.in_proj = Linear(config.neuron[-1], 3 * config.attn)
        self.out_proj = Linear(config.attn, config.neuron[-1])
        self.norm = LayerNorm(config.neuron[-1], config.ln_eps, trainable=config.trainable_ln)

    def forward(self, edge: Tensor, live: Tensor, switch: Tensor | None, gate: Tensor | None) -> Tensor:
        """Update `edge` (atoms, width, channels); `switch` and `gate` are (atoms, width, width)."""
        config = self.config
        assert self.in_proj.b is not None and self.out_proj.b is not None
        # Queries, keys and values are never formed. With a 1 after the channels they are linear in x, so
        # their maps can be multiplied with one another first, and their lengths applied to the weights.
        x = nn.functional.pad(edge, (0, 1), value=1.0)
        query, key, value = torch.cat([self.in_proj.w, self.in_proj.b[None]]).chunk(3, -1)
        scale = config.temperature
        if scale is None:
            scale = 1 / math.sqrt(config.attn * config.scaling_factor)
        logits = x @ (scale * query @ key.T) @ x.mT
        if config.normalize:
            per_query = _inverse_length(x, query)
            per_key = _inverse_length(x, key)
            per_value = _inverse_length(x, value)
            logits = logits * per_query[:, :, None] * per_key[:, None]
            gate = per_value[:, None] if gate is None else gate * per_value[:, None]
        weights = attend(logits, live[:, None], switch, capacity(config.sel))
        mixed = (weights if gate is None else weights * gate) @ x
        return self.norm(edge + mixed @ (value @ self.out_proj.w) + self.out_proj.b)

    def of_empty_slot(self, edge: Tensor) -> Tensor:
        """Update the feature of an empty slot. It attends to nothing, which leaves the bias and the norm."""
        assert self.out_proj.b is not None
        return self.norm(edge + self.out_proj.b)


class DPA1(Descriptor):
    """The invariants of the moment of the edges' embeddings, which attention layers may update first.

    Attributes:
        degree_gain: (lmax − 1,) the learned weights of the angular degrees from 2 on, if there are any.
    """

    widening_keeps_vectors = True

    def __init__(self, config: DPA1Config, n_types: int) -> None:
        super().__init__()
        self.config = config
        has_attention = config.attn_layer > 0
        # Attention needs all edges of an atom in one row.
        self.neighbor_lists = {
            ONLY_LIST: ListSpec(config.rcut, capacity(config.sel), by_type=not has_attention)
        }
        self.moment_channels = config.neuron[-1] * config.axis_neuron
        self.vector_channels = config.neuron[-1]
        self.channels = self.moment_channels + (config.tebd_dim if config.concat_output_tebd else 0)
        self.environment = Environment(
            ONLY_LIST,
            n_types,
            config.rcut,
            config.rcut_smth,
            config.env_protection,
            zero_mean=config.set_davg_zero,
        )
        self.types = TypeEmbedding(n_types, config.tebd_dim, bias=config.use_tebd_bias)
        self.embedding = TypedEmbedding(
            config.neuron,
            config.tebd_dim,
            config.tebd_input_mode,
            config.activation_function,
            resnet_dt=config.resnet_dt,
            one_side=config.type_one_side,
            smooth=config.smooth_type_embedding,
        )
        self.attention = nn.ModuleList(Attention(config) for _ in range(config.attn_layer))
        self.tabulated_nets = 0 if has_attention else self.embedding.n_functions(n_types)
        self.degree_gain = normal(config.lmax - 1, std=0.1) if config.lmax > 1 else None

    def forward(self, graph: Graph, ghosts: Ghosts | None = None, edge_sums: Tensor | None = None) -> Tensor:
        return self.equivariant(graph, ghosts, edge_sums)[0]

    def equivariant(
        self, graph: Graph, ghosts: Ghosts | None = None, edge_sums: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        rows = graph.neighbor_lists[ONLY_LIST]
        type_vectors = self.types()
        moment = self._moment(graph, ghosts, type_vectors) if edge_sums is None else edge_sums

        s = take(self.environment.empty_slot(), graph.atype)
        empty = self.embedding.of_empty_slot(s, type_vectors, graph)
        for layer in self.attention:
            assert isinstance(layer, Attention)
            empty = layer.of_empty_slot(empty)
        moment = add_to_radial(moment, rows.empty * s[:, None] * empty) / self.capacity(ONLY_LIST)

        out = invariants(moment, self.config.axis_neuron)
        if self.config.concat_output_tebd:
            out = torch.cat([out, take(type_vectors, graph.atype)], -1)
        return out, moment[:, 1:4]

    def sum_edges(self, graph: Graph) -> Tensor:
        return self._moment(graph, None, self.types())

    def reads_first_type(self) -> bool:
        return self.embedding.empty_slots_have_type(self.environment)

    def series(self, grid: Grid) -> Tensor:
        return self.embedding.series(Table(self.environment, grid), self.types())

    def compensate_widening(self, narrow: Self) -> OutputCorrection | None:
        if self.attention and self.config.smooth_type_embedding:
            raise NotExactError(SMOOTH_ATTENTION)
        # The gate fades where the matrix falls below a fixed size, so it would notice a factor.
        is_gated = len(self.attention) > 0 and self.config.attn_dotr
        embedding = None if is_gated else self.embedding.net
        ratio = self.capacity_ratio(narrow, ONLY_LIST)
        return compensate_moment(self.environment, embedding, ratio, self.moment_channels)

    def _moment(self, graph: Graph, ghosts: Ghosts | None, type_vectors: Tensor) -> Tensor:
        """Return the moment of the edges, without the empty slots, (atoms, components, channels)."""
        rows = graph.neighbor_lists[ONLY_LIST]
        geometry = self.environment(rows, graph.atype)
        basis = self._basis(geometry, rows, graph.atype)
        if self.attention:
            return basis @ self._attended(geometry, type_vectors, rows, graph.atype, ghosts)
        return self.embedding.moment(basis, geometry, self.environment, type_vectors, graph)

    def _basis(self, geometry: Geometry, rows: Rows, atype: Tensor) -> Tensor:
        """Return the environment matrix and then the degrees from 2 to `lmax`, (rows, components, width)."""
        if self.degree_gain is None:
            return geometry.matrix()
        inverse = (1 / (geometry.r + self.config.env_protection))[:, None]
        std = take(self.environment.std[:, 0], at_centers(rows, atype))
        radial = geometry.switch[:, None] * inverse / std[:, None, None]
        harmonics = solid_harmonics(rows.vector * inverse, self.config.lmax)[2:]
        degrees = zip(self.degree_gain, harmonics, strict=True)
        return torch.cat(
            [geometry.matrix(), *(gain * radial * torch.stack(each, 1) for gain, each in degrees)], 1
        )

    def _attended(
        self, geometry: Geometry, type_vectors: Tensor, rows: Rows, atype: Tensor, ghosts: Ghosts | None
    ) -> Tensor:
        """Return the edges' embeddings after all layers of attention, (atoms, width, channels)."""
        edge = self.embedding(
            geometry.s, geometry.switch, type_vectors, neighbor_types(rows, atype, ghosts), atype[:, None]
        )
        switch = outer(geometry.switch) if self.config.smooth_type_embedding else None
        gate = None
        if self.config.attn_dotr:
            # h / max(|h|, _TINY), without dividing by a length that vanishes at the cutoff.
            direction = rows.vector / geometry.r[:, None]
            unit = direction * ((geometry.h * direction).sum(1, keepdim=True) / _TINY).clamp(max=1)
            gate = unit.mT @ unit
        for layer in self.attention:
            edge = layer(edge, rows.live, switch, gate)
        return edge
