"""Options of the DPA1 descriptor."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from dptrain.config.descriptors.base import (
    LN_EPS,
    TYPE_EMBEDDING_KEYS,
    ListRequest,
    LnEps,
    MomentDescriptor,
    SelOfAll,
    TebdMode,
)
from dptrain.config.findings import Findings, joined, shown
from dptrain.config.limits import MAX_LAYERS, AtMost
from dptrain.config.marks import Changeable, InitOnly
from dptrain.config.section import ForeignKeys, Unsupported
from dptrain.config.values import Count, Expect, Number, Positive, Size, Width

_FIXED_IN_V2 = {"tebd_input_mode": "strip", "smooth_type_embedding": True}
Degree = Annotated[Size, Field(le=4), Expect("an integer from 1 to 4")]


class DPA1Config(MomentDescriptor):
    """One embedding net for all types, with a type embedding and optional attention between neighbours."""

    aliases: ClassVar[dict[str, str]] = MomentDescriptor.aliases | {
        "smooth_type_embdding": "smooth_type_embedding"
    }
    type_aliases: ClassVar[dict[str, str]] = {"se_atten": "dpa1"}
    foreign: ClassVar[ForeignKeys] = TYPE_EMBEDDING_KEYS | {
        "attn_mask": Unsupported("masking the diagonal of the attention", False)
    }
    folded: ClassVar[dict[str, str]] = {
        "stripped_type_embedding": "True or false overrides tebd_input_mode with strip or concat."
    }

    type: Literal["dpa1", "se_atten_v2"] = Field(
        "dpa1",
        description="Selects this descriptor. se_atten_v2 is dpa1 with tebd_input_mode fixed at strip, and "
        "smooth_type_embedding at true.",
    )
    sel: SelOfAll = Field("auto", description="Capacity for the neighbours of all types together.")
    set_davg_zero: Annotated[bool, InitOnly] = Field(
        True,
        description="Do not subtract the mean from the environment matrix. For se_atten_v2 the default is "
        "false.",
    )
    lmax: Degree = Field(1, description="Highest angular degree of the moments.")
    tebd_dim: Width = Field(8, description="Width of the type embedding.")
    tebd_input_mode: TebdMode = Field(
        "concat",
        description="With concat, the type embeddings are inputs of the embedding net. With strip, they pass "
        "through a second net, whose output scales the first net's.",
    )
    smooth_type_embedding: bool = Field(
        False, description="Fade the type term and the attention at the cutoff."
    )
    use_tebd_bias: bool = Field(False, description="Give the type embedding a bias.")
    concat_output_tebd: bool = Field(True, description="Append the centre's type embedding to the output.")
    attn_layer: Annotated[Count, AtMost(MAX_LAYERS)] = Field(2, description="Number of attention layers.")
    attn: Width = Field(128, description="Width of the queries, keys and values.")
    attn_dotr: bool = Field(True, description="Multiply attention by the cosine between the two neighbours.")
    normalize: bool = Field(True, description="Scale queries, keys and values to unit length.")
    scaling_factor: Positive = Field(
        1.0, description="The attention logits are divided by √(attn · scaling_factor)."
    )
    temperature: Number | None = Field(
        None,
        description="If this is given, the attention logits are multiplied by it, and scaling_factor is not "
        "used.",
    )
    trainable_ln: Annotated[bool, Changeable] = Field(
        True, description="Learn the scale and shift of the layer norms."
    )
    ln_eps: LnEps = Field(LN_EPS, description="Added to the variance in the layer norms.")

    @classmethod
    def prepare(cls, keys: dict[str, Any], findings: Findings) -> None:
        is_v2 = keys.get("type") == "se_atten_v2"
        stripped = keys.pop("stripped_type_embedding", None)
        path = joined(cls.place, "stripped_type_embedding")
        if is_v2 and stripped is False:
            findings.refuse(
                path, stripped, 'se_atten_v2 is always stripped; use "type": "dpa1" to change that'
            )
        elif isinstance(stripped, bool):
            keys["tebd_input_mode"] = "strip" if stripped else "concat"
        elif stripped is not None:
            findings.refuse(path, stripped, "must be true, false or null")
        if is_v2:
            keys.setdefault("set_davg_zero", False)
            for key, fixed in _FIXED_IN_V2.items():
                if keys.setdefault(key, fixed) != fixed:
                    reason = f'se_atten_v2 fixes it at {shown(fixed)}; use "type": "dpa1" to change it'
                    findings.refuse(joined(cls.place, key), keys[key], reason)

    def neighbor_lists(self) -> dict[str, ListRequest]:
        return {"sel": ListRequest(self.rcut, self.sel, per_type=False)}

    def notices_far_neighbors(self) -> str | None:
        if self.attn_layer and not self.smooth_type_embedding:
            return "attention without smooth_type_embedding"
        types_fade = self.smooth_type_embedding and self.tebd_input_mode == "strip"
        if not (self.set_davg_zero or types_fade):
            return "set_davg_zero false"
        return None if self.set_davg_zero else super().notices_far_neighbors()

    def deepmd_script(self) -> dict[str, Any]:
        script = super().deepmd_script()
        # DeePMD-kit has no default for temperature and lmax, and refuses a null temperature.
        if self.temperature is None:
            del script["temperature"]
        if self.lmax == 1:
            del script["lmax"]
        if self.type == "se_atten_v2":
            return {key: value for key, value in script.items() if key not in _FIXED_IN_V2}
        return script | {"type": "se_atten", "stripped_type_embedding": None}
