"""Giving a trained model larger capacities (`sel`) without changing its results.

dptrain keeps every neighbour and DeePMD-kit only `sel` of them, so the two agree only where `sel` has room.
A capacity enters a result in three ways:

- It divides sums over neighbours. Scaling a linear map before or after the sum undoes that.
- With a mean in the environment matrix, each empty slot adds a constant to those sums. A bias can take
  that back if the descriptor is linear in the sums, which only se_e2_r is.
- Each empty slot adds to the denominator of a smooth attention. Nothing undoes that.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from dptrain.config.sel import resolve_sel
from dptrain.model.descriptors.dpa1 import DPA1
from dptrain.model.descriptors.dpa2 import DPA2, REPFORMER, REPINIT, THREE_BODY, RepformerLayer
from dptrain.model.descriptors.dpa3 import DPA3, RepflowLayer
from dptrain.model.descriptors.se_e2 import _DIVISOR, SeE2A, SeE2R
from dptrain.model.environment import Environment
from dptrain.model.layers import Layer, Linear, Net
from dptrain.model.potential import Potential

_SMOOTH_ATTENTION = "every empty slot counts in the denominator of a smooth attention"


class NotExactError(Exception):
    """No wider model has the same results. The text completes "..., since"."""


@torch.no_grad()
def widened(model: Potential, largest: Mapping[str, list[int]]) -> Potential:
    """Return a copy with room for these neighbour counts, and the same energies for every structure.

    Args:
        model: One without `truncate_neighbors`.
        largest: As in a `NeighborStats`. A capacity below its count is raised as "auto" would raise it.

    Raises:
        NotExactError: If there is no such model.
    """
    counts = {key: largest.get(key, sizes) for key, sizes in _capacities(model).items()}
    wide = Potential(resolve_sel(model.config, counts)[0]).to(model.device)
    wide.load_state_dict(model.state_dict())
    lists = zip(wide.graph_spec.lists, model.graph_spec.lists, strict=True)
    ratios = [new.capacity / old.capacity for new, old in lists]
    match descriptor := wide.descriptor:
        case SeE2A():
            _widen_moment(wide, descriptor.environment, descriptor.nets, ratios[0])
        case SeE2R():
            assert isinstance(model.descriptor, SeE2R)
            _widen_se_e2_r(wide, descriptor, descriptor.slots - model.descriptor.slots, ratios[0])
        case DPA1():
            _widen_dpa1(wide, descriptor, ratios[0])
        case DPA2():
            _widen_dpa2(descriptor, ratios)
        case DPA3():
            _widen_dpa3(descriptor, *ratios)
        case _:
            raise NotExactError("dptrain has no rule for this descriptor")
    return wide


def can_widen(model: Potential) -> bool:
    """Tell whether `widened` would succeed, whichever lists overflow."""
    try:
        widened(model, {key: [size + 1 for size in sizes] for key, sizes in _capacities(model).items()})
    except NotExactError:
        return False
    return True


def _capacities(model: Potential) -> dict[str, list[int]]:
    keys = model.config.descriptor.neighbor_lists()
    return {
        key: [each.sel] if isinstance(each.sel, int) else list(each.sel)
        for key, each in zip(keys, model.graph_spec.lists, strict=True)
    }


def _widen_moment(model: Potential, environment: Environment, embedding: Net | None, ratio: float) -> None:
    """Make up for a moment that is `ratio` times smaller, in a descriptor that is its square.

    Args:
        embedding: None if the environment matrix must stay as it is.
    """
    _require_zero_mean(environment)
    if embedding is not None and _scale_environment(environment, embedding, ratio):
        return
    config = model.config.descriptor
    _scale_fitting_input(model, config.neuron[-1] * config.axis_neuron, ratio**2)  # type: ignore[union-attr]


def _require_zero_mean(environment: Environment) -> None:
    if environment.mean.any():
        raise NotExactError("without set_davg_zero every empty slot adds to the descriptor")


def _scale_environment(environment: Environment, embedding: Net, factor: float) -> bool:
    """Scale the environment matrix and keep the embeddings as they were. Return whether that is possible."""
    first = embedding.layers[0]
    assert isinstance(first, Layer)
    if first.copies:  # the skip connection would carry the factor past the weights
        return False
    environment.std.div_(factor)
    first.w[..., 0, :].div_(factor)
    return True


def _scale_fitting_input(model: Potential, channels: int, factor: float, shift: Tensor | None = None) -> None:
    """Have the fitting net read `factor * x + shift` where it read x, in the leading `channels`.

    A skip connection hands the change on to the next layer. The layer's own term must then be divided by
    the factor, which takes the weights of `resnet_dt`.

    Args:
        shift: (types, channels), for a fitting net of each type.
    """
    layers = [*model.fitting.net.layers, model.fitting.head]
    like = model.fitting.head.w
    scale = like.new_ones(model.fitting.net.widths[0])
    scale[:channels] = factor
    offset = like.new_zeros(*model.fitting.head.stack, len(scale))
    if shift is not None:
        offset[..., :channels] = shift
    for layer in layers:
        assert isinstance(layer, Linear) and layer.b is not None
        layer.b.add_((offset[..., None] * layer.w).sum(-2))
        layer.w.mul_(scale[:, None])
        if not (isinstance(layer, Layer) and layer.copies):
            return
        if layer.idt is None:
            raise NotExactError("the fitting net begins with a skip connection and has no resnet_dt")
        scale = scale.tile(layer.copies)
        offset = offset.tile(layer.copies)
        layer.idt.div_(scale)


def _widen_se_e2_r(model: Potential, descriptor: SeE2R, new_slots: Tensor, ratio: float) -> None:
    if model.fitting.zeroed is not None:
        raise NotExactError("atom_ener measures energies from a zero descriptor, which more slots would move")
    empty = descriptor.environment.empty_slot()
    # (neighbour types, centre types, channels)
    per_slot = descriptor.nets(empty[:, None].expand(len(new_slots), -1, 1))
    added = (new_slots[:, None, None] * per_slot).sum(0) / (_DIVISOR * descriptor.lists[0].capacity)
    _scale_fitting_input(model, descriptor.channels, ratio, -ratio * added)


def _widen_dpa1(model: Potential, descriptor: DPA1, ratio: float) -> None:
    config = descriptor.config
    if config.attn_layer and config.smooth_type_embedding:
        raise NotExactError(_SMOOTH_ATTENTION)
    # The gate fades where the matrix falls below a fixed size, so it would notice a factor.
    gated = config.attn_layer > 0 and config.attn_dotr
    _widen_moment(model, descriptor.environment, None if gated else descriptor.embedding.net, ratio)


def _widen_dpa2(descriptor: DPA2, ratios: list[float]) -> None:
    repinit = descriptor.config.repinit
    two_body = repinit.neuron[-1] * repinit.axis_neuron

    def scale_features(channels: slice, factor: float) -> None:
        if descriptor.g1_embd is None:
            raise NotExactError("no linear layer follows repinit, whose output is as wide as g1_dim")
        descriptor.g1_embd.w[channels].mul_(factor)

    if (ratio := ratios[REPINIT]) > 1:
        _require_zero_mean(descriptor.environment(REPINIT))
        if not _scale_environment(descriptor.environment(REPINIT), descriptor.two_body.net, ratio):
            scale_features(slice(two_body), ratio**2)
    if repinit.use_three_body and ratios[THREE_BODY] > 1:
        scale_features(slice(two_body, None), ratios[THREE_BODY] ** 2)
    # Without `smooth`, the layers divide by the number of neighbours and never see the capacity.
    if ratios[REPFORMER] > 1 and descriptor.config.smooth:
        for layer in descriptor.layers:
            assert isinstance(layer, RepformerLayer)
            _widen_repformer(layer, ratios[REPFORMER])


def _widen_repformer(layer: RepformerLayer, ratio: float) -> None:
    if layer.loc_attn is not None or layer.pair_weights is not None:
        raise NotExactError(_SMOOTH_ATTENTION)
    config = layer.config
    if layer.proj_g1g2 is not None:
        layer.proj_g1g2.w.mul_(ratio)
    # The symmetrised terms come last in the input of `linear1`, and are squares of a sum.
    channels = config.g2_dim * config.update_g1_has_grrg + config.g1_dim * config.update_g1_has_drrd
    start = len(layer.linear1.w) - config.axis_neuron * channels
    layer.linear1.w[start:].mul_(ratio if config.use_sqrt_nnei else ratio**2)


def _widen_dpa3(descriptor: DPA3, edge_ratio: float, angle_ratio: float) -> None:
    flow = descriptor.config.repflow
    for layer in descriptor.layers:
        assert isinstance(layer, RepflowLayer)
        if edge_ratio > 1:
            if flow.update_style != "res_residual":
                raise NotExactError(
                    f"with the update_style {flow.update_style} no weight scales the messages"
                )
            layer.node_sym_linear.w.mul_(edge_ratio)
            for gain in list(layer.node_merge.gains)[-flow.n_multi_edge_message :]:
                gain.mul_(edge_ratio)
        reads_angles = flow.update_angle and (layer.after > 0 or flow.sequential_update)
        if angle_ratio > 1 and reads_angles:
            if not flow.smooth_edge_update:
                raise NotExactError("without smooth_edge_update one layer reads both sums and single edges")
            layer.edge_angle_linear2.w.mul_(angle_ratio**0.5)
