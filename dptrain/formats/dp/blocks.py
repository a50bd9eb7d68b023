"""The objects of a `.dp` file that all models use: layers, nets, embeddings and statistics.

A function that is named after such an object returns its tree for a module of ours.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel
from torch import Tensor, nn

from dptrain.config.findings import shown
from dptrain.formats.dp.container import FormatError, Tree, Variable, tagged, variables
from dptrain.model.descriptors.base import Descriptor
from dptrain.model.environment import Environment
from dptrain.model.layers import Layer, LayerNorm, Linear, Net, OneHotEmbedding


def options(config: BaseModel, names: str) -> Tree:
    """Return the options of a section that have these names, which are given with spaces between them."""
    dumped = config.model_dump(mode="json")
    return {name: dumped[name] for name in names.split()}


def known_options(node: Tree, config: type[BaseModel]) -> Tree:
    """Return those keys of a file's object that are options of the input too."""
    return {name: value for name, value in node.items() if name in config.model_fields}


def require_version(node: Tree, versions: Collection[int]) -> None:
    """Refuse a descriptor whose object has none of these versions."""
    if node["@version"] not in versions:
        raise FormatError(
            f"its descriptor has version {shown(node['@version'])}; the newest we read is {max(versions)}"
        )


def precision(tensor: Tensor) -> str:
    """Name the dtype of a tensor as the option `precision` does."""
    return str(tensor.dtype).removeprefix("torch.")


def layer(module: Linear, act: str = "none", index: int | None = None) -> Tree:
    """Describe a layer or, with `index`, that layer of a stack."""
    tensors: dict[str, Tensor | None] = {"w": module.w, "b": module.b, "idt": getattr(module, "idt", None)}
    if index is not None:
        tensors = {name: None if tensor is None else tensor[index] for name, tensor in tensors.items()}
    return tagged(
        "Layer",
        2,
        bias=module.b is not None,
        use_timestep=tensors["idt"] is not None,
        activation_function=act,
        resnet=isinstance(module, Layer),
        precision=precision(module.w),
        trainable=module.w.requires_grad,
        **variables(**tensors),
    )


def layers(owner: nn.Module, names: str) -> Tree:
    """Describe the linear layers that `owner` has under these names, given with spaces between them."""
    return {name: layer(module) for name in names.split() if (module := getattr(owner, name)) is not None}


def layer_norm(module: LayerNorm) -> Tree:
    keys = {"eps": module.eps, "trainable": module.w.requires_grad, "precision": precision(module.w)}
    return tagged("LayerNorm", 1, **keys, **variables(w=module.w, b=module.b))


def net_keys(net: Net, dtype: str, index: int | None) -> Tree:
    """Return the keys that embedding and fitting networks have in common."""
    return {
        "in_dim": net.widths[0],
        "neuron": list(net.widths[1:]),
        "activation_function": net.act_name,
        "resnet_dt": net.resnet_dt,
        "precision": dtype,
        "layers": [layer(module, net.act_name, index) for module in net.typed_layers()],
    }


def embedding_network(net: Net, index: int | None = None) -> Tree:
    keys = net_keys(net, precision(next(net.parameters())), index)
    return tagged("EmbeddingNetwork", 2, bias=keys["layers"][0]["bias"], **keys)


def embedding_collection(net: Net, n_types: int, n_type_axes: int) -> Tree:
    """Describe one embedding net (no type axis), or a stack with one for each type (1) or pair (2)."""
    if n_type_axes == 0:
        networks = [embedding_network(net)]
    else:
        networks = [embedding_network(net, index) for index in range(n_types**n_type_axes)]
    return collection("embedding_network", n_types, n_type_axes, networks)


def collection(kind: str, n_types: int, n_type_axes: int, networks: list[Tree]) -> Tree:
    return tagged(
        "NetworkCollection", 1, ndim=n_type_axes, ntypes=n_types, network_type=kind, networks=networks
    )


def type_embedding(module: OneHotEmbedding, type_map: list[str] | None) -> Tree:
    network = embedding_network(module.net)
    return tagged(
        "TypeEmbedNet",
        2,
        ntypes=network["in_dim"],
        neuron=network["neuron"],
        resnet_dt=False,
        activation_function="Linear",
        padding=True,
        use_econf_tebd=False,
        use_tebd_bias=network["bias"],
        type_map=type_map,
        precision=network["precision"],
        trainable=network["layers"][0]["trainable"],
        embedding=network,
    )


@dataclass
class _PerSlot(Variable):
    """Statistics, (types, 1 or 2), which the file repeats for every slot: (types, capacity, width).

    Attributes:
        width: 1 for the radial part alone, or 4 with the angular part, which is repeated for x, y and z.
            Where we have no angular column, as for the mean, the file has zeros.
        divides: Whether the model divides by these numbers.
    """

    capacity: int
    width: int
    divides: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.tensor), self.capacity, self.width

    def get(self) -> NDArray[Any]:
        columns = super().get()
        row = np.pad(columns, ((0, 0), (0, 3))) if columns.shape[1] == 1 else columns[:, [0, 1, 1, 1]]
        return np.repeat(row[:, None, : self.width], self.capacity, axis=1)

    def set(self, array: NDArray[Any], place: str) -> None:
        super().set(array[:, 0, : self.tensor.shape[1]], place)
        if self.divides and not self.tensor.all():
            raise FormatError(f"{place} holds a zero, by which the model would divide")
        repeated = self.get()
        tolerance = 1e-12 if repeated.dtype == np.float64 else 1e-6
        if not np.allclose(repeated, array, rtol=tolerance, atol=0):
            raise FormatError(f"{place} differs between slots or directions, which dptrain cannot reproduce")


def environment(descriptor: Descriptor, module: Environment) -> Tree:
    """Describe the options and the statistics of one of a descriptor's environments."""
    capacity = descriptor.capacity(module.list_name)
    width = 1 if module.std.shape[1] == 1 else 4
    return {
        "env_mat": {
            "rcut": module.rcut,
            "rcut_smth": module.rcut_smth,
            "protection": module.protection,
            "use_exp_switch": module.exponential,
        },
        "@variables": {
            "davg": _PerSlot(module.mean[:, None], capacity, width),
            "dstd": _PerSlot(module.std, capacity, width, divides=True),
        },
    }
