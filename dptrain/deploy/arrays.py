"""Checking the arrays that a caller of `predict` passes."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dptrain.errors import UserError
from dptrain.graph.structure import Floats, Structure
from dptrain.model.potential import Potential


def to_structures(
    model: Potential,
    coord: ArrayLike,
    atype: ArrayLike,
    box: ArrayLike | None,
    extras: dict[str, ArrayLike | None],
) -> list[Structure]:
    shape = _numbers("coord", coord).shape
    if len(shape) not in (2, 3) or shape[-1] != 3 or 0 in shape:
        raise UserError(f"coord has shape {shape}; give (atoms, 3) or (frames, atoms, 3).")
    n_frames, n_atoms = (1, *shape)[-3:-1]

    types = _for_each_frame("atype", atype, n_frames, (n_atoms,))
    names = model.config.type_map
    if not np.isin(types, range(len(names))).all():
        raise UserError(f"atype must hold whole numbers from 0 to {len(names) - 1}, which index {names}.")
    columns: dict[str, Any] = {
        "coord": _for_each_frame("coord", coord, n_frames, (n_atoms, 3)),
        "atype": types.astype(np.int64),
    }
    if box is not None:
        columns["box"] = _for_each_frame("box", box, n_frames, (3, 3))
        if not columns["box"].any():
            raise UserError("box is all zeros. Give None for a structure without periodicity.")
    for name, value in extras.items():
        if value is None or (name == "aparam" and model.config.fitting_net.use_aparam_as_mask):
            continue
        if name not in model.graph_spec.extras:
            raise UserError(f"{name} is given, but this model does not take it.")
        width = model.graph_spec.extras[name].width
        columns[name] = _for_each_frame(
            name, value, n_frames, (n_atoms, width) if name == "aparam" else (width,)
        )
    return [
        Structure(**{name: column[index] for name, column in columns.items()}, origin=f"frame {index}")
        for index in range(n_frames)
    ]


def _numbers(name: str, value: ArrayLike) -> Floats:
    try:
        return np.asarray(value, np.float64)
    except (TypeError, ValueError) as error:
        raise UserError(f"{name} must hold numbers in rows of equal length ({error}).") from error


def _for_each_frame(name: str, value: ArrayLike, n_frames: int, shape: tuple[int, ...]) -> Floats:
    array = _numbers(name, value)
    if array.shape not in (shape, (n_frames, *shape)):
        raise UserError(f"{name} has shape {array.shape}; give {shape} or {(n_frames, *shape)}.")
    if not np.isfinite(array).all():
        raise UserError(f"{name} holds NaN or infinite values.")
    return np.broadcast_to(array, (n_frames, *shape))
