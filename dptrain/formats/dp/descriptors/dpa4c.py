"""DPA4C in a `.dp` file, and the tables of vectors that DPA4 has too."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dptrain.config.descriptors.dpa4c import DPA4CConfig
from dptrain.formats.dp import blocks
from dptrain.formats.dp.container import Divisor, FormatError, Tree, Variable, tagged, variables
from dptrain.model.descriptors.dpa4c import CONDITIONING_SCALE, DPA4C, ENVELOPE_EXPONENT, GatedNet
from dptrain.model.descriptors.radial import TypeTable, VectorTable
from dptrain.model.layers import Linear

_OPTIONS = (
    "type rcut channels lmax basis_type n_radial radial_modes exclude_types precision trainable seed "
    "add_chg_spin_ebd default_chg_spin"
)


class _PaddedVectors(Variable):
    """The vectors of the types. The file has one more, for atoms of padding, on which no result depends."""

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.tensor) + 1, self.tensor.shape[1]

    def get(self) -> NDArray[Any]:
        return np.pad(super().get(), ((0, 1), (0, 0)))

    def set(self, array: NDArray[Any], place: str) -> None:
        super().set(array[:-1], place)


def vectors(table: VectorTable) -> Variable:
    """Return the variable that holds a table's vectors."""
    return (_PaddedVectors if isinstance(table, TypeTable) else Variable)(table.vectors)


def refuse_native_spin(options: Tree) -> None:
    if options.get("use_spin") is not None:
        raise FormatError("it reads the atoms' spins, which dptrain does not support")


def read_options(node: Tree) -> Tree:
    blocks.require_version(node, (1,))
    refuse_native_spin(node)
    return blocks.known_options(node, DPA4CConfig)


def describe(descriptor: DPA4C, type_map: list[str]) -> Tree:
    config = descriptor.config
    common = blocks.options(config, "channels precision trainable")
    basis = blocks.options(config, "rcut basis_type n_radial precision")
    invariants = descriptor.invariants
    alignments = [module for module in invariants.alignments if isinstance(module, Linear)]
    charge_state = None
    if descriptor.charge_spin is not None and descriptor.charge_net is not None:
        charge_state = tagged(
            "ChargeStateEmbedding",
            1,
            **common,
            pair_hidden_width=2 * descriptor.pair_net.width,
            charge_embedding=_table(descriptor.charge_spin.charge),
            spin_embedding=_table(descriptor.charge_spin.spin),
            network=_net(descriptor.charge_net),
        )
    return tagged(
        "Descriptor",
        1,
        **blocks.options(config, _OPTIONS),
        ntypes=len(type_map),
        type_map=type_map,
        use_spin=None,
        spin=None,
        spin_channels=None,
        charge_spin_embedding=charge_state,
        type_embedding=_table(descriptor.types),
        radial_basis=tagged(
            "RadialBasis",
            1,
            config=basis | {"exponent": ENVELOPE_EXPONENT, "apply_envelope": False},
            **variables(adam_freqs=descriptor.basis.knots[None]),
        ),
        radial_embedding=_net(descriptor.radial_net),
        radial_mode_head=None if descriptor.profiles is None else blocks.layer(descriptor.profiles),
        pair_film=tagged(
            "OrderedPairFiLM",
            1,
            **common,
            radial_modes=config.radial_modes,
            spin_channels=0,
            network=_net(descriptor.pair_net, CONDITIONING_SCALE),
            **variables(),
        ),
        readout=tagged(
            "InvariantReadout",
            1,
            **common,
            lmax=config.lmax,
            channel_alignment=[blocks.layer(module) | {"resnet": True} for module in alignments],
            probe_projections=[
                blocks.layer(module) if isinstance(module, Linear) else None for module in invariants.probes
            ],
        ),
        **variables(mean=descriptor.calibration.mean, stddev=Divisor(descriptor.calibration.std)),
    )


def _table(table: VectorTable) -> Tree:
    config = {
        "ntypes": table.vectors.shape[0],
        "embed_dim": table.vectors.shape[1],
        "precision": blocks.precision(table.vectors),
        "trainable": table.vectors.requires_grad,
        "padding": isinstance(table, TypeTable),
        "seed": None,
    }
    return tagged("SeZMTypeEmbedding", 1, config=config, **variables(adam_type_embedding=vectors(table)))


def _net(net: GatedNet, output_scale: float = 1.0) -> Tree:
    return tagged(
        "SwiGLUMLP",
        1,
        mlp_layers=[net.hidden.w.shape[0], *net.output.w.shape],
        output_scale=output_scale,
        precision=blocks.precision(net.hidden.w),
        trainable=net.hidden.w.requires_grad,
        **variables(**{"0.matrix": net.hidden.w, "1.matrix": net.output.w}),
    )
