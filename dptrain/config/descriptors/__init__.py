"""The options of the descriptors, with a module for each family. A new one joins the union in `hybrid.py`."""

from typing import Any, get_args

from pydantic import ValidationInfo

from dptrain.config.descriptors.base import ListRequest
from dptrain.config.descriptors.hybrid import OTHER_DESCRIPTORS, HybridConfig, SingleDescriptorConfig
from dptrain.config.section import select_by_type

__all__ = ["OTHER_DESCRIPTORS", "DescriptorConfig", "ListRequest"]

DescriptorConfig = SingleDescriptorConfig | HybridConfig


def select_descriptor(raw: Any, info: ValidationInfo) -> Any:
    """Check `raw` as the descriptor that its `type` names."""
    if raw == {}:
        raise ValueError("needs a type, unless `train --use-pretrain-script` takes it from a stored model")
    return select_by_type(raw, info, get_args(DescriptorConfig), OTHER_DESCRIPTORS, default=None)
