"""DPA2's initial features, and its stack of repformer layers."""

import math

import torch
from torch import Tensor, nn

from dptrain.config.descriptors.dpa2 import DPA2Config
from dptrain.config.sel import capacity
from dptrain.graph.graph import Graph, Rows
from dptrain.graph.grid import Grid
from dptrain.graph.spec import ListSpec
from dptrain.model.activations import activation
from dptrain.model.descriptors.base import Descriptor, add_to_radial, invariants
from dptrain.model.descriptors.dpa2.attention import Neighborhood
from dptrain.model.descriptors.dpa2.repformer import RepformerLayer
from dptrain.model.descriptors.embedding import TypedEmbedding
from dptrain.model.descriptors.messages import dots
from dptrain.model.environment import Environment
from dptrain.model.layers import Linear, TypeEmbedding, take
from dptrain.model.table import Table

REPINIT, REPFORMER, THREE_BODY = range(3)  # the order of the lists


class DPA2(Descriptor):
    passes_messages = True

    def __init__(self, config: DPA2Config, n_types: int) -> None:
        super().__init__()
        self.config = config
        init, former = config.repinit, config.repformer
        self.channels = former.g1_dim + config.concat_output_tebd * init.tebd_dim
        self.act = activation(former.activation_function)
        self.types = TypeEmbedding(n_types, init.tebd_dim, bias=config.use_tebd_bias)

        blocks = [
            (init.rcut, init.rcut_smth, init.nsel, init.set_davg_zero),
            (former.rcut, former.rcut_smth, former.nsel, former.set_davg_zero),
            (init.three_body_rcut, init.three_body_rcut_smth, init.three_body_sel, init.set_davg_zero),
        ][: 2 + init.use_three_body]
        self.lists = tuple(
            ListSpec(rcut, capacity(sel), by_type=index == REPINIT)
            for index, (rcut, _, sel, _) in enumerate(blocks)
        )
        self.environments = nn.ModuleList(
            Environment(n_types, rcut, rcut_smth, config.env_protection, zero_mean=zero, list_index=index)
            for index, (rcut, rcut_smth, _, zero) in enumerate(blocks)
        )

        def embedding(neuron: list[int], one_side: bool) -> TypedEmbedding:
            mode, act = init.tebd_input_mode, init.activation_function
            return TypedEmbedding(
                neuron,
                init.tebd_dim,
                mode,
                act,
                resnet_dt=init.resnet_dt,
                one_side=one_side,
                smooth=config.smooth,
            )

        self.two_body = embedding(init.neuron, init.type_one_side)
        self.tabulated_nets = self.two_body.n_functions(n_types)
        self.three_body = embedding(init.three_body_neuron, False) if init.use_three_body else None
        n_in = init.neuron[-1] * init.axis_neuron + init.use_three_body * init.three_body_neuron[-1]
        self.g1_embd = None if n_in == former.g1_dim else Linear(n_in, former.g1_dim, bias=False)
        if self.g1_embd is not None:
            nn.init.xavier_uniform_(self.g1_embd.w)
        add_types = config.add_tebd_to_repinit_out
        self.tebd_transform = Linear(init.tebd_dim, former.g1_dim, bias=False) if add_types else None
        self.g2_embd = Linear(1, former.g2_dim)
        self.layers = nn.ModuleList(
            RepformerLayer(former, last=index == former.nlayers - 1) for index in range(former.nlayers)
        )

    def forward(self, graph: Graph) -> Tensor:
        types = self.types()
        own_type = take(types, graph.atype)
        g1 = self._two_body(graph, types)
        if self.three_body is not None:
            g1 = torch.cat([g1, self._three_body(self.three_body, graph, types)], -1)
        if self.g1_embd is not None:
            g1 = self.g1_embd(g1)
        if self.tebd_transform is not None:
            g1 = g1 + self.tebd_transform(own_type)
        g1 = self.act(g1)

        rows = graph.lists[REPFORMER]
        r, w, s, h = self.environment(REPFORMER)(rows, graph.atype)
        if self.config.repformer.direct_dist:
            s, h = r / self.config.repformer.rcut, rows.vector / self.config.repformer.rcut
        g2 = self.act(self.g2_embd(s[..., None]))
        near = self._neighborhood(rows, w)
        for layer in self.layers:
            g1, g2, h = layer(g1, g2, h, near)
        return torch.cat([g1, own_type], -1) if self.config.concat_output_tebd else g1

    def series(self, grid: Grid) -> Tensor:
        return self.two_body.series(Table(self.environment(REPINIT), grid), self.types())

    def environment(self, index: int) -> Environment:
        module = self.environments[index]
        assert isinstance(module, Environment)
        return module

    def _two_body(self, graph: Graph, types: Tensor) -> Tensor:
        rows, environment = graph.lists[REPINIT], self.environment(REPINIT)
        geometry = environment(rows, graph.atype)
        moment = self.two_body.moment(geometry.matrix(), geometry, environment, types, graph)
        s = take(environment.empty_slot(), graph.atype)
        moment = add_to_radial(moment, rows.empty * s[:, None] * self.two_body.of_empty_slot(s, types, graph))
        return invariants(moment / self.lists[REPINIT].capacity, self.config.repinit.axis_neuron)

    def _three_body(self, embedding: TypedEmbedding, graph: Graph, types: Tensor) -> Tensor:
        rows = graph.lists[THREE_BODY]
        geometry = self.environment(THREE_BODY)(rows, graph.atype)
        total = embedding.sum_over_pairs(
            dots(geometry.h), geometry.w, types, take(graph.atype, rows.neighbor)
        )
        return total / self.lists[THREE_BODY].capacity ** 2

    def _neighborhood(self, rows: Rows, w: Tensor) -> Neighborhood:
        size, smooth = self.lists[REPFORMER].capacity, self.config.smooth
        if smooth:
            weight, average, by_root = w, w / size, w / math.sqrt(size)
        else:
            weight = rows.live.to(w.dtype)
            count = weight.sum(1, keepdim=True)
            average, by_root = weight / (count + 1e-4), weight / (count.sqrt() + 1e-4)
        symmetric = by_root if self.config.repformer.use_sqrt_nnei else average
        return Neighborhood(rows.neighbor, rows.live, size, w if smooth else None, weight, average, symmetric)
