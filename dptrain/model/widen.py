"""Giving a trained model larger capacities (`sel`) without changing its results.

dptrain keeps every neighbour and DeePMD-kit only `sel` of them, so the two agree only where `sel` has room.
Each descriptor makes up for larger capacities in its own weights as far as it can, in
`Descriptor.compensate_widening`. What remains is a change of its output, which the fitting net undoes here.
"""

from collections.abc import Mapping

import torch

from dptrain.config.sel import resolve_sel
from dptrain.model.descriptors.widening import NotExactError, OutputCorrection
from dptrain.model.layers import Layer
from dptrain.model.potential import Potential, Reader


@torch.no_grad()
def widened(model: Potential, largest: Mapping[str, list[int]]) -> Potential:
    """Return a copy with room for these neighbour counts, and the same results for every structure.

    Args:
        model: One without `truncate_neighbors`.
        largest: As in a `NeighborStats`. A capacity below its count is raised as "auto" would raise it.

    Raises:
        NotExactError: If there is no such model.
    """
    counts = {name: largest.get(name, sizes) for name, sizes in _capacities(model).items()}
    config, _ = resolve_sel(model.config, counts)
    wide = Potential(config).to(model.device)
    wide.load_state_dict(model.state_dict())
    for index, (part, narrow) in enumerate(
        zip(wide.descriptor.parts(), model.descriptor.parts(), strict=True)
    ):
        if part.descriptor.neighbor_lists == narrow.descriptor.neighbor_lists:
            continue
        correction = part.descriptor.compensate_widening(narrow.descriptor)
        keeps_vectors = correction is None and part.descriptor.widening_keeps_vectors
        if config.fitting_net.reads_vectors and part.descriptor.vector_channels and not keeps_vectors:
            raise NotExactError("sel divides the vectors of which the model makes its tensors")
        if correction is not None and (reader := wide.reader_of(index)) is not None:
            _correct_input(reader, correction)
    return wide


def can_widen(model: Potential) -> bool:
    """Tell whether `widened` would succeed, whichever lists overflow."""
    overflowing = {name: [size + 1 for size in sizes] for name, sizes in _capacities(model).items()}
    try:
        widened(model, overflowing)
    except NotExactError:
        return False
    return True


def _capacities(model: Potential) -> dict[str, list[int]]:
    """Return the capacities of each list in the form of `NeighborStats.largest`."""
    return {
        name: [spec.sel] if isinstance(spec.sel, int) else list(spec.sel)
        for name, spec in model.graph_spec.neighbor_lists.items()
    }


def _correct_input(reader: Reader, correction: OutputCorrection) -> None:
    """Change the weights of a fitting net so that it applies `correction` to the descriptor that it reads.

    A skip connection hands the uncorrected input on to the next layer, which then has to correct it too.
    The layer's own term must in that case be divided by the factor, which takes the weights of `resnet_dt`.
    """
    fitting = reader.net
    channels = slice(reader.start, reader.start + correction.channels)
    if correction.shift is not None and not fitting.per_type:
        raise NotExactError("more slots would shift the descriptor of each type, and all types have one net")
    if correction.shift is not None and fitting.zeroed is not None:
        raise NotExactError("atom_ener measures energies from a zero descriptor, which more slots would move")
    scale = fitting.head.w.new_ones(fitting.linear_layers()[0].w.shape[-2])
    scale[channels] = correction.factor
    offset = fitting.head.w.new_zeros(*fitting.head.stack_shape, len(scale))
    if correction.shift is not None:
        offset[..., channels] = correction.shift
    for layer in fitting.linear_layers():
        assert layer.b is not None
        layer.b.add_((offset[..., None] * layer.w).sum(-2))
        layer.w.mul_(scale[:, None])
        if not (isinstance(layer, Layer) and layer.skip_copies):
            return
        if layer.idt is None:
            raise NotExactError("the fitting net begins with a skip connection and has no resnet_dt")
        scale = scale.tile(layer.skip_copies)
        offset = offset.tile(layer.skip_copies)
        layer.idt.div_(scale)
