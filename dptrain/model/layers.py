"""Linear layers, nets, embeddings and the layer norm. Vectors are rows, so a linear map is `x W + b`.

A *stack* is a layer or a net that has separate weights for each type, or for each pair of types.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from dptrain.model.activations import activation
from dptrain.model.declarations import DeclaringModule, TypeAxis, TypeMatch
from dptrain.model.grouped import grouped_matmul


def normal(*shape: int, std: float, mean: float = 0.0) -> nn.Parameter:
    """Draw a float64 parameter from a normal distribution."""
    return nn.Parameter(mean + std * torch.randn(shape, dtype=torch.float64))


def take(table: Tensor, index: Tensor) -> Tensor:
    """Return `table[index]`, with a backward pass that is fast and deterministic on a CPU."""
    return table.index_select(0, index.flatten()).view(*index.shape, *table.shape[1:])


class RowGroups(NamedTuple):
    """Which net of a stack each row goes through. Rows of one net are adjacent, in the nets' order.

    Attributes:
        net: (rows,) the net of each row.
        sizes: The lengths of the runs of rows, as `grouped_matmul` takes them.
    """

    net: Tensor
    sizes: Tensor


class Linear(DeclaringModule):
    """A linear map or, with `stack`, one for each entry of that axis."""

    matrices = ("w",)

    def __init__(self, n_in: int, n_out: int, *, bias: bool = True, stack: TypeAxis | None = None) -> None:
        super().__init__()
        self.stack_shape = () if stack is None else (stack.size,)
        self.w = normal(*self.stack_shape, n_in, n_out, std=1 / math.sqrt(n_in + n_out))
        self.b = normal(*self.stack_shape, n_out, std=1.0) if bias else None
        if stack is not None:
            self.type_axes = {name: stack for name, _ in self.named_parameters()}

    def forward(self, x: Tensor, groups: RowGroups | None = None) -> Tensor:
        """Map (rows, ..., in) to (rows, ..., out). Without `groups`, row k of a stack goes through map k."""
        if self.w.shape[-2] == 1:  # fuses with what follows, which a matrix product would not
            y = x * self._per_row(self.w.squeeze(-2), x, groups)
        elif groups is None:
            y = x @ self.w.to(x.dtype)
        else:
            y = grouped_matmul(x, self.w, groups.sizes, False)
        return y if self.b is None else y + self._per_row(self.b, x, groups)

    def _per_row(self, vectors: Tensor, x: Tensor, groups: RowGroups | None) -> Tensor:
        """Line a stack's vectors up with the rows of `x`."""
        if not self.stack_shape:
            return vectors
        if groups is not None:
            vectors = take(vectors, groups.net)
        return vectors if x.dim() == 2 else vectors[:, None]


class Layer(Linear):
    """A linear map and an activation, with a skip connection if it keeps or doubles the width.

    Attributes:
        skip_copies: How many copies of the input, side by side, are added to the output: 0, 1 or 2.
        idt: With `resnet_dt` and a skip connection, the learned scale of the layer's own term.
    """

    def __init__(
        self,
        n_in: int,
        n_out: int,
        act: str,
        *,
        resnet_dt: bool,
        bias: bool = True,
        stack: TypeAxis | None = None,
    ) -> None:
        super().__init__(n_in, n_out, bias=bias, stack=stack)
        self.act = activation(act)
        self.skip_copies = {n_in: 1, 2 * n_in: 2}.get(n_out, 0)
        has_scale = resnet_dt and self.skip_copies > 0
        self.idt = normal(*self.stack_shape, n_out, mean=0.1, std=0.001) if has_scale else None
        if has_scale and stack is not None:
            self.type_axes["idt"] = stack

    def forward(self, x: Tensor, groups: RowGroups | None = None) -> Tensor:
        y = self.act(super().forward(x, groups))
        if self.idt is not None:
            y = y * self._per_row(self.idt, x, groups)
        if self.skip_copies == 2:  # a broadcast, since a concatenation would be written to memory
            return (y.unflatten(-1, (2, -1)) + x.unsqueeze(-2)).flatten(-2)
        return y + x if self.skip_copies else y

    def own_term_on_columns(self, x: Tensor) -> Tensor:
        """Map (rows, in, items) to (rows, out, items), without the skip connection.

        With few channels, only this order vectorises.
        """
        assert self.b is not None
        y = self.act(torch.bmm(self.w.T.expand(x.shape[0], -1, -1), x) + self.b[:, None])
        return y if self.idt is None else y * self.idt[:, None]

    def with_skip(self, y: Tensor, x: Tensor) -> Tensor:
        """Add the skip connection from `x` to the layer's own term `y`. Their channels are on axis 1."""
        if not self.skip_copies:
            return y
        return (y.unflatten(1, (self.skip_copies, -1)) + x[:, None]).flatten(1, 2)

    def on_channels(self, x: Sequence[Tensor]) -> list[Tensor]:
        """Map one tensor for each input channel to one for each output channel.

        This takes an operation for each weight, but a compiler can fuse them all, with the next layer's too.
        """
        assert self.b is not None
        outputs = []
        for channel, bias in enumerate(self.b):
            y = self.act(sum((part * w for part, w in zip(x, self.w[:, channel], strict=True)), bias))
            if self.idt is not None:
                y = y * self.idt[channel]
            outputs.append(y + x[channel % len(x)] if self.skip_copies else y)
        return outputs


class Net(nn.Module):
    """A chain of layers with the widths `neuron`, or a stack of such chains."""

    def __init__(
        self,
        n_in: int,
        neuron: Sequence[int],
        act: str,
        *,
        resnet_dt: bool,
        bias: bool = True,
        stack: TypeAxis | None = None,
    ) -> None:
        super().__init__()
        self.widths = (n_in, *neuron)
        self.act_name = act
        self.resnet_dt = resnet_dt
        self.layers = nn.ModuleList(
            Layer(width_in, width_out, act, resnet_dt=resnet_dt, bias=bias, stack=stack)
            for width_in, width_out in pairwise(self.widths)
        )

    def typed_layers(self) -> list[Layer]:
        """Return `layers` as a list whose items the type checker knows."""
        return [layer for layer in self.layers if isinstance(layer, Layer)]

    def forward(self, x: Tensor, groups: RowGroups | None = None) -> Tensor:
        for layer in self.layers:
            x = layer(x, groups)
        return x


class OneHotEmbedding(nn.Module):
    """A learned vector for each of `n_values` values. As in DeePMD-kit, it is a layer on one-hot vectors."""

    def __init__(self, n_values: int, channels: int, *, bias: bool) -> None:
        super().__init__()
        self.net = Net(n_values, [channels], "linear", resnet_dt=False, bias=bias)

    def forward(self) -> Tensor:
        """Return the vectors, (values, channels). They include the layer's skip connection, if it has one."""
        return self.net(self._one_hot())

    def _one_hot(self) -> Tensor:
        weight = next(self.parameters())
        return torch.eye(self.net.widths[0], dtype=weight.dtype, device=weight.device)


class TypeEmbedding(OneHotEmbedding):
    """A learned vector for each atom type. It is a `TypeConverter`.

    Attributes:
        chosen: In a view of some types only, their indices among the types of the net.
    """

    chosen: Tensor | None

    def __init__(self, n_types: int, channels: int, *, bias: bool) -> None:
        super().__init__(n_types, channels, bias=bias)
        self.register_buffer("chosen", None, persistent=False)

    def copy_types(self, source: Self, match: TypeMatch) -> None:
        """Give the common types the vectors that they have in `source`.

        Copying their weights would not do. With as many types as channels, or half as many, the layer has a
        skip connection, which adds to a vector at the place of its type.
        """
        if match.same_type_map:
            self.load_state_dict(source.state_dict())
            return
        (layer,) = self.net.typed_layers()
        (source_layer,) = source.net.typed_layers()
        if layer.b is not None and source_layer.b is not None:
            layer.b.copy_(source_layer.b)
        layer.w[match.in_model] = 0
        layer.w[match.in_model] = source()[match.in_source].to(layer.w) - self()[match.in_model]

    def view_types(self, whole: Self, types: Tensor) -> None:
        """Compute from now on with the net of `whole`, and only for these of its types."""
        self.net = whole.net
        self.chosen = types

    def _one_hot(self) -> Tensor:
        one_hot = super()._one_hot()
        return one_hot if self.chosen is None else take(one_hot, self.chosen)


class LayerNorm(nn.Module):
    """Normalises the last axis to zero mean and unit variance, and then scales and shifts each channel."""

    def __init__(self, channels: int, eps: float, *, trainable: bool) -> None:
        super().__init__()
        self.eps = eps
        self.w = nn.Parameter(torch.ones(channels, dtype=torch.float64), requires_grad=trainable)
        self.b = nn.Parameter(torch.zeros(channels, dtype=torch.float64), requires_grad=trainable)

    def forward(self, x: Tensor) -> Tensor:
        x = x - x.mean(-1, keepdim=True)
        return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + self.eps) * self.w + self.b


class Calibration(nn.Module):
    """Shifts and scales the channels of a descriptor by their statistics in the training data.

    Attributes:
        scaled: How many leading channels are divided by their root mean square.
        centred: How many of the next are centred, and divided by their deviation. The rest stay as they are.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, channels: int, *, scaled: int, centred: int) -> None:
        super().__init__()
        self.scaled = scaled
        self.centred = centred
        self.register_buffer("mean", torch.zeros(channels, dtype=torch.float64))
        self.register_buffer("std", torch.ones(channels, dtype=torch.float64))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std
