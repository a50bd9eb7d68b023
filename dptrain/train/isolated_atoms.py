"""What training data says of the energies of lone atoms: either their values, or that it cannot tell them."""

import logging
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from dptrain.config.input import Input, task_prefix
from dptrain.config.model import ModelConfig
from dptrain.config.sel import replaced
from dptrain.data.faults import listed
from dptrain.data.system import Needs, System
from dptrain.graph.edges import find_edges
from dptrain.graph.structure import Floats
from dptrain.targets import ENERGY

log = logging.getLogger(__name__)

# Isolated atoms of one element whose energies differ by more than this, in eV, are in different states.
_SAME_ENERGY = 1e-3


def with_isolated_atoms(
    config: Input, training: Sequence[System], validation: Sequence[System], task: str
) -> ModelConfig:
    """Return the model with the energies of the data's isolated atoms, unless the input has its own.

    An isolated atom is a frame of one atom that has no image within the cutoff. One that
    `validation_fraction` has held out counts too.
    """
    model = config.model
    if model.lone_atom_energies is not None or model.fitting_net.observable or model.is_only_joined:
        return model
    held_out = validation if config.training.validation_fraction is not None else []
    found = _isolated_energies([*training, *held_out], model.cutoff)
    prefix = task_prefix(task)
    if found and (parameters := Needs.of(model).parameters):
        log.info(
            f"{prefix}The energy of an isolated atom depends on {parameters[0]}, so those in the data are "
            "only trained on. model.fitting_net.atom_ener would hold them."
        )
        return model

    held = {}
    for index in sorted(found.keys() - {*model.preset_energies(), *model.atom_exclude_types}):
        if np.ptp(found[index]) <= _SAME_ENERGY:
            held[index] = found[index][0]
        else:
            log.warning(
                f"{prefix}The data has isolated {model.type_map[index]} atoms from {min(found[index]):.6g} "
                f"to {max(found[index]):.6g} eV, so none of these energies is held. Leave out the wrong "
                "ones, or give model.fitting_net.atom_ener."
            )
    if not held:
        return model
    energies = ", ".join(f"{model.type_map[index]} {energy} eV" for index, energy in held.items())
    log.info(
        f"{prefix}A new run holds the energies of the data's isolated atoms: {energies}. With "
        "model.lone_atom_energies: [] it would fit the bias, which gives a pretrained model a better start."
    )
    return replaced(model, "lone_atom_energies", [held.get(index) for index in range(len(model.type_map))])


def _isolated_energies(systems: Sequence[System], rcut: float) -> dict[int, list[float]]:
    """Return the energies of all isolated atoms, by the index of their type."""
    energies = defaultdict(list)
    for system in systems:
        for frame in system.only((system.sizes() == 1) & system.has(ENERGY.name)).all_frames():
            if not len(find_edges(frame.structure, rcut).center):
                energies[frame.structure.atype.item()].append(float(frame.labels[ENERGY.name]))
    return energies


def report_undetermined(model: ModelConfig, compositions: Floats, task: str) -> None:
    """Say which elements' shares of the energy the data leaves open.

    Args:
        compositions: (any, types) rows that span the compositions of the frames that have an energy.
    """
    given = model.held_energies().keys() | model.preset_energies().keys() | set(model.atom_exclude_types)
    free = [index for index in np.flatnonzero(compositions.any(0)) if index not in given]
    counts = compositions[:, free].astype(np.float64)
    # An element's energy follows from the frames' if and only if its axis lies within their span.
    within_span = (np.linalg.pinv(counts, rcond=1e-9) @ counts).diagonal()
    names = [model.type_map[index] for index, share in zip(free, within_span, strict=True) if share < 0.999]
    if names:
        log.warning(
            f"{task_prefix(task)}The data cannot fix the energies of {listed(names)}, since its frames have "
            "too few compositions. Forces do not depend on them, but the energies of lone atoms and of other "
            "compositions will be arbitrary. Add isolated atoms to the data, or give "
            "model.fitting_net.atom_ener."
        )
