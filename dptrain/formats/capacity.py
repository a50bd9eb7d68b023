"""Making room in a stored model for the neighbours that it was trained on, which DeePMD-kit would cut."""

from dataclasses import replace

from dptrain.formats.stored import StoredModel
from dptrain.model.descriptors.widening import NotExactError
from dptrain.model.widen import widened


class CannotWidenError(Exception):
    """DeePMD-kit cannot run the model as it was trained. The text is whole sentences, less the last stop."""


def with_room(stored: StoredModel) -> StoredModel:
    """Return the same model with capacities that cut no training frame, or `stored` itself if none does."""
    overflow = describe_overflow(stored)
    if not overflow:
        return stored
    try:
        return replace(stored, model=widened(stored.model, stored.neighbor_stats.largest))
    except NotExactError as error:
        raise CannotWidenError(f"{overflow}. More slots would change the model, since {error}") from error


def describe_overflow(stored: StoredModel) -> str:
    """Name the lists in which training used more neighbours than DeePMD-kit would keep, if there are any."""
    config = stored.model.config
    if config.truncate_neighbors:
        return ""
    lines = []
    for key, request in config.descriptor.neighbor_lists().items():
        if stored.neighbor_stats.overflows(key, request.sel):
            largest = stored.neighbor_stats.largest[key]
            lines.append(
                f"model.descriptor.{key} is {request.sel}, but the training data has up to "
                f"{largest if request.per_type else largest[0]} neighbours"
            )
    return "; ".join(lines)
