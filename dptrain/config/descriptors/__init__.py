"""The options of the descriptors, with a module for each family. A new one joins `DescriptorConfig`."""

from typing import Any, get_args

from pydantic import ValidationInfo

from dptrain.config.descriptors.base import ListRequest
from dptrain.config.descriptors.dpa1 import DPA1Config
from dptrain.config.descriptors.dpa2 import DPA2Config
from dptrain.config.descriptors.dpa3 import DPA3Config
from dptrain.config.descriptors.dpa4 import DPA4Config
from dptrain.config.descriptors.dpa4c import DPA4CConfig
from dptrain.config.descriptors.se_e2 import SeE2AConfig, SeE2RConfig
from dptrain.config.section import check_type

__all__ = ["DescriptorConfig", "ListRequest"]

DescriptorConfig = SeE2AConfig | SeE2RConfig | DPA1Config | DPA2Config | DPA3Config | DPA4Config | DPA4CConfig

# The descriptors that DeePMD-kit has and dptrain lacks.
OTHER_DESCRIPTORS = (
    *("loc_frame", "se_e3", "se_at", "se_a_3be", "se_t", "se_e3_tebd", "se_a_mask"),
    *("se_a_tpe", "se_a_ebd", "se_a_ebd_v2", "se_a_tpe_v2", "hybrid"),
)


def select_descriptor(raw: Any, info: ValidationInfo) -> Any:
    """Check `raw` as the descriptor that its `type` names. A union would complain once for each member."""
    if isinstance(raw, DescriptorConfig):
        return raw
    if not isinstance(raw, dict):
        raise ValueError("must be a table of keys")
    if not raw:
        raise ValueError("needs a type, unless `train --use-pretrain-script` takes it from a stored model")
    by_type = {name: config for config in get_args(DescriptorConfig) for name in config.type_names()}
    check_type(raw.get("type"), list(by_type), OTHER_DESCRIPTORS)
    return by_type[raw["type"]].model_validate(raw, context=info.context)
