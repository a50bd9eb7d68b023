"""The `model.fitting_net` section, with a module for each family. A new one joins `FittingConfig`."""

from typing import Any, get_args

from pydantic import ValidationInfo

from dptrain.config.fitting.energy import FittingBase, GatedFittingConfig, PlainFittingConfig
from dptrain.config.fitting.linear import LinearFittingConfig
from dptrain.config.fitting.values import (
    DipoleFittingConfig,
    DosFittingConfig,
    PolarFittingConfig,
    PropertyFittingConfig,
)
from dptrain.config.section import select_by_type

FittingConfig = (
    PlainFittingConfig
    | GatedFittingConfig
    | DipoleFittingConfig
    | PolarFittingConfig
    | DosFittingConfig
    | PropertyFittingConfig
    | LinearFittingConfig
)


def select_fitting(raw: Any, info: ValidationInfo) -> Any:
    """Check `raw` as the net that its `type` names, and fill in its automatic widths."""
    fitting = select_by_type(raw, info, get_args(FittingConfig), FittingBase.other_types, default="ener")
    descriptor = (info.data or {}).get("descriptor")
    if isinstance(fitting, LinearFittingConfig) and len(parts := getattr(descriptor, "list", ())) == len(
        fitting.nets
    ):
        return fitting.model_copy(update={"nets": list(map(_with_widths, fitting.nets, parts))})
    return _with_widths(fitting, descriptor)


def _with_widths(fitting: Any, descriptor: Any) -> Any:
    """Give a net on DPA4 numbers for its widths. A `.dp` file has those, and must compare as equal."""
    has_automatic_widths = isinstance(fitting, GatedFittingConfig | PropertyFittingConfig)
    if has_automatic_widths and getattr(descriptor, "type", None) == "dpa4":
        return fitting.with_widths(descriptor.channels)
    return fitting
