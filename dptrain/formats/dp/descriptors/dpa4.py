"""DPA4 in a `.dp` file. Its arrays lie in one flat table, under their names in DeePMD-kit's checkpoints.

That table also holds indices that follow from the options. DeePMD-kit computes with the file's, so we write
them as it would, and we pass over them in reading.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dptrain.config.descriptors.dpa4 import EPS, DPA4Config
from dptrain.formats.dp.container import Constant, FormatError, Tree, Variable, tagged, variables
from dptrain.formats.dp.descriptors.dpa4c import refuse_native_spin, vectors
from dptrain.model.descriptors.dpa4 import DPA4, Block, EnvironmentSeed
from dptrain.model.descriptors.dpa4_atoms import (
    EquivariantNorm,
    FeedForward,
    MessageProduct,
    ScalarFeedForward,
)
from dptrain.model.descriptors.dpa4_messages import Convolution, MixingLayer
from dptrain.model.harmonics import degree_of_each
from dptrain.model.layers import Linear

Arrays = dict[str, Tensor | Variable | None]

# Version 1.0 has other equations, and 1.1 differs from 1.2 only in models with spins.
VERSIONS = (1.1, 1.2)
# The keys of the file's options that an input lacks.
_NOT_IN_INPUT = ("ntypes", "type_map", "inner_clamp_r_inner", "inner_clamp_r_outer", "use_spin")


def read_options(node: Tree) -> Tree:
    require_version(node["@version"])
    refuse_native_spin(node["config"])
    options = {key: value for key, value in node["config"].items() if key not in _NOT_IN_INPUT}
    return options | {"type": "dpa4"}


def require_version(version: float) -> None:
    if version not in VERSIONS:
        raise FormatError(
            f"its DPA4 has version {version}, and dptrain reads {VERSIONS[0]} and {VERSIONS[1]}"
        )


def describe(descriptor: DPA4, type_map: list[str]) -> Tree:
    config = descriptor.config
    options = config.deepmd_script() | {"ntypes": len(type_map), "type_map": type_map}
    del options["type"], options["use_amp"]
    if descriptor.bridge is not None:
        options |= {
            "inner_clamp_r_inner": descriptor.bridge.inner,
            "inner_clamp_r_outer": descriptor.bridge.outer,
        }
    return tagged(
        "Descriptor",
        VERSIONS[-1],
        type="SeZM",
        config=options,
        env_mat={"rcut": config.rcut, "rcut_smth": config.rcut, "protection": EPS, "use_exp_switch": False},
        **variables(**{name: array for name, array in _arrays(descriptor).items() if array is not None}),
    )


def _constant(values: Any) -> Constant:
    return Constant(torch.from_numpy(np.array(values)))


def _under(prefix: str, arrays: Mapping[str, Tensor | Variable | None]) -> Arrays:
    return {f"{prefix}.{name}": array for name, array in arrays.items()}


def _weights(modules: Iterable[nn.Module]) -> list[Tensor]:
    return [module.w for module in modules if isinstance(module, Linear)]


def _arrays(descriptor: DPA4) -> Arrays:
    config = descriptor.config
    signs = np.array([-1.0, -1.0, 1.0])
    arrays: Arrays = {
        "version_tensor": _constant(VERSIONS[-1]),
        "mean": _constant([]),
        "stddev": _constant([]),
        "wigner_calc.l1_perm": _constant([1, 2, 0]),
        "wigner_calc.l1_sign_outer": _constant(np.outer(signs, signs)),
        "type_embedding.adam_type_embedding": vectors(descriptor.types),
        "radial_basis.adam_freqs": descriptor.basis.knots[None],
    }
    if descriptor.charge_spin is not None and descriptor.charge_mix is not None:
        of_charge: Arrays = {
            "charge_embedding.adam_type_embedding": vectors(descriptor.charge_spin.charge),
            "spin_embedding.adam_type_embedding": vectors(descriptor.charge_spin.spin),
            "mix_layer.matrix": descriptor.charge_mix.w,
            "mix_layer.bias": descriptor.charge_mix.b,
        }
        arrays |= _under("charge_spin_embedding", of_charge)
    # The file numbers the maps, the norms and the activations of the radial net together.
    stride = 3 if config.edge_norm else 2
    for number, weight in enumerate(_weights(descriptor.radial_layers)):
        arrays[f"radial_embedding.net.{stride * number}.matrix"] = weight
    for number, scale in enumerate(descriptor.radial_norms):
        arrays[f"radial_embedding.net.{stride * number + 1}.adam_scale"] = scale
    if descriptor.seed is not None:
        arrays |= _seed(descriptor.seed, config.lmax)
    for number, block in enumerate(descriptor.blocks):
        assert isinstance(block, Block)
        arrays |= _under(f"blocks.{number}", _block(block, config))
    *inner_nets, last_net = descriptor.readout
    for number, net in enumerate(inner_nets):
        arrays |= _under(f"readout_pre_layers.{number}", _feed_forward(net))
    return arrays | _under("output_ffn", _feed_forward(last_net))


def _seed(seed: EnvironmentSeed, lmax: int) -> Arrays:
    degree = degree_of_each(lmax)[1:]
    of_net: Arrays = {
        "env_type_embed.adam_type_embedding": vectors(seed.types),
        "rbf_proj_layer1.matrix": seed.radial_hidden.w,
        "rbf_proj_layer2.matrix": seed.radial_output.w,
        "g_layer1.matrix": seed.hidden.w,
        "g_layer2.matrix": seed.embedding.w,
        "output_proj.matrix": seed.output.w,
    }
    arrays = _under("env_seed_embedding", of_net) | {
        "gie.non_scalar_row_index": _constant(np.arange(len(degree)) + 1),
        "gie.zonal_m0_col_index_for_row": _constant(degree * (degree + 1)),
        "gie.radial_slot_index_for_row": _constant(degree - 1),
    }
    for number, effect in enumerate(("scale", "shift")):
        arrays[f"film_{effect}_strength_log"] = seed.strengths[number]
        arrays[f"film_{effect}_norm.adam_scale"] = seed.norms[number][None] if seed.norms else None
    return arrays


def _block(block: Block, config: DPA4Config) -> Arrays:
    arrays = _under("so2_conv", _convolution(block.convolution))
    norm_names = {"before_messages": "pre_so2_norm", "after_messages": "post_so2_norm"}
    for number, net in enumerate(block.nets):
        arrays |= _under(f"ffns.{number}", _feed_forward(net))
        norm_names |= {
            f"before_{number}": f"pre_ffn_norms.{number}",
            f"after_{number}": f"post_ffn_norms.{number}",
        }
    degree = degree_of_each(config.lmax)
    for place, norm in block.norms.items():
        assert isinstance(norm, EquivariantNorm)
        of_norm: Arrays = {
            "adam_scale": norm.scale[:, None],
            "bias": norm.bias[None],
            "expand_index": _constant(degree),
            "balance_weight": _constant(1 / ((2 * degree + 1) * norm.scale.numel())),
        }
        arrays |= _under(norm_names[place], of_norm)
    return arrays


def _by_degree(name: str, weights: Tensor) -> Arrays:
    """Describe a linear map that has a matrix for each degree."""
    return _under(name, {"weight": weights, "expand_index": _constant(degree_of_each(len(weights) - 1))})


def _feed_forward(net: nn.Module) -> Arrays:
    if isinstance(net, ScalarFeedForward):
        arrays = _by_degree("so3_linear_1", net.first.w[None]) | _by_degree("so3_linear_2", net.last.w[None])
        return arrays | {"act.expand_index": _constant(np.arange(0))}
    assert isinstance(net, FeedForward)
    arrays = _by_degree("so3_linear_1", net.first) | _by_degree("so3_linear_2", net.last)
    arrays["act.scalar_gate.weight"] = net.gate
    return arrays | _under("act.grid_op", _mixing(net))


def _mixing(net: FeedForward | MessageProduct) -> Arrays:
    """Describe the maps of the channels around a product, if there are any."""
    if net.mixing is None:
        return {}
    arrays: Arrays = {
        "left_proj.weight": net.left,
        "right_proj.weight": net.right,
        "out_proj.weight": net.out,
    }
    if net.mixing == "branch":  # with one branch to choose from, the router has no effect
        arrays["router.weight"] = _constant(np.zeros((len(net.gate), 1)))
    return arrays


def _convolution(module: Convolution) -> Arrays:
    arrays = _by_degree("pre_focus_mix", module.before) | _by_degree("post_focus_mix", module.after)
    arrays |= {
        "radial_hidden_proj.weight": module.widening,
        "attn_q_proj.weight": module.query,
        "attn_k_proj.weight": module.key,
        "attn_qk_norm.adam_scale": module.attention_norm,
        "attn_output_gate_norm.adam_scale": module.gate_norm,
        "adamw_attn_logit_w": module.radial_logit[..., None],
        "adamw_attn_z_bias_raw": module.spare[..., None],
        "adamw_attn_gate_w": module.output_gate[..., None],
        "adamw_focus_compete_w": module.focus_logit,
        "focus_compete_norm.adam_scale": module.focus_norm,
    }
    if module.mixer is not None:
        of_mixer = {
            "weight": module.mixer,
            "channel_basis": module.mixture_scales,
            **_mixer_indices(module.lmax),
        }
        arrays |= _under("radial_degree_mixer", of_mixer)
    if module.product is not None:
        of_product = {
            "frame_expand.weight": module.product.expand,
            "frame_contract.weight": module.product.contract,
            "scalar_gate.weight": module.product.gate,
            "residual_scale": module.product.scale,
            **_under("grid_op", _mixing(module.product)),
        }
        arrays |= _under("message_node_grid_product", of_product)

    even, negative, positive = _local_rows(module.lmax)
    for number, layer in enumerate(module.layers):
        assert isinstance(layer, MixingLayer)
        of_layer: Arrays = {"weight_m0": layer.even, "weight_m.0": layer.odd, "m0_idx": _constant(even)}
        of_layer |= {"neg_indices": _constant(negative), "pos_indices": _constant(positive)}
        arrays |= _under(f"so2_linears.{number}", of_layer)
        if layer.gate is not None:
            gate_of_row = _constant(np.tile(np.arange(module.lmax), 3))
            arrays |= _under(
                f"non_linearities.{number}", {"gate_linear.weight": layer.gate, "expand_index": gate_of_row}
            )
    return arrays


def _local_rows(lmax: int) -> list[Any]:
    """Return the rows of a message that have the orders 0, −1 and +1."""
    return np.split(np.arange(3 * lmax + 1), [lmax + 1, 2 * lmax + 1])


def _mixer_indices(lmax: int) -> Arrays:
    """Return, for each entry of the mixer's matrix that is not 0, its output and its place in the matrix."""
    blocks = [(rows[:, None] + rows * (3 * lmax + 1)).ravel() for rows in _local_rows(lmax)]
    n_even = (lmax + 1) ** 2
    outputs = np.r_[0:n_even, np.tile(n_even + np.arange(lmax**2), 2)]
    return {
        "kernel_compact_index": _constant(outputs),
        "kernel_dense_index": _constant(np.concatenate(blocks)),
    }
