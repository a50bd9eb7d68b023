"""Predictions from NumPy arrays."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from dptrain.compile.options import use_lasting_cache
from dptrain.errors import UserError
from dptrain.formats.any_model import locate_model, read_model
from dptrain.formats.pt2 import is_package
from dptrain.graph.build import build_batch
from dptrain.graph.edges import Edges, whole_cell
from dptrain.graph.structure import Floats, Structure, wrapped
from dptrain.model.device import choose_device
from dptrain.model.forces import ForceField, collect, differentiate_in_detail, eager
from dptrain.model.potential import Potential

if TYPE_CHECKING:
    from dptrain.compile.aot import Package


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


# Small structures are evaluated together, up to this many atoms. Larger batches are no faster on a CPU.
_ATOMS_PER_BATCH = 200


@dataclass(frozen=True)
class Output:
    """Results in eV and Å, each with a leading frame axis if `coord` had one.

    Attributes:
        energy: ()
        force: (atoms, 3)
        virial: (3, 3); the stress is −virial / volume.
        atom_energy: (atoms,)
        atom_virial: (atoms, 3, 3), if asked for.
        descriptor: (atoms, channels), if asked for.
    """

    energy: Floats
    force: Floats
    virial: Floats
    atom_energy: Floats
    atom_virial: Floats | None = None
    descriptor: Floats | None = None


class Predictor:
    """A model, ready to evaluate.

    Attributes:
        config: The `model` section of the input that builds it.
        type_map: The names that `atype` indexes.
        rcut: The cutoff of its neighbour list, in Å.
        package: The code of a `.pt2`, which then gives every output.
    """

    def __init__(
        self, model: Potential, force_field: ForceField | None = None, *, package: "Package | None" = None
    ) -> None:
        self.model, self.config, self.package = model, model.config, package
        self.type_map, self.rcut = list(model.config.type_map), model.graph_spec.lists[0].rcut
        self._force_field = force_field or eager(model, training=False)

    def predict(
        self,
        coord: ArrayLike,
        atype: ArrayLike,
        box: ArrayLike | None = None,
        *,
        fparam: ArrayLike | None = None,
        aparam: ArrayLike | None = None,
        charge_spin: ArrayLike | None = None,
        atom_virial: bool = False,
        descriptor: bool = False,
    ) -> Output:
        """Evaluate `coord` (atoms, 3) or (frames, atoms, 3), in Å.

        `box` has the lattice vectors as rows, and is None without periodicity. It and the other inputs are
        given for each frame, or once for all.
        """
        extras = {"fparam": fparam, "aparam": aparam, "charge_spin": charge_spin}
        structures = to_structures(self.model, coord, atype, box, extras)
        outputs = list(self.evaluate(structures, atom_virial=atom_virial, descriptor=descriptor))
        if np.ndim(coord) == 2:
            return outputs[0]
        present = [name for name, value in vars(outputs[0]).items() if value is not None]
        return Output(**{name: np.stack([getattr(each, name) for each in outputs]) for name in present})

    def evaluate(
        self,
        structures: Sequence[Structure],
        *,
        atom_virial: bool = False,
        descriptor: bool = False,
        found: Sequence[Edges] | None = None,
    ) -> Iterator[Output]:
        """Yield the results of each structure in turn. Their edges within `rcut` may have been `found`."""
        step = max(1, _ATOMS_PER_BATCH // max(len(each.atype) for each in structures))
        for start in range(0, len(structures), step):
            part = slice(start, start + step)
            yield from self._evaluate_together(
                structures[part], atom_virial, descriptor, found and found[part]
            )

    def evaluate_on(self, structure: Structure, edges: Edges, *, atom_virial: bool = False) -> Output:
        """Evaluate one structure whose edges within `rcut` have been found."""
        (output,) = self._evaluate_together([structure], atom_virial, False, [edges])
        return output

    @torch.inference_mode(False)  # forces are gradients, whatever mode the caller is in
    def _evaluate_together(
        self,
        structures: Sequence[Structure],
        virial: bool,
        descriptor: bool,
        found: Sequence[Edges] | None = None,
    ) -> Iterator[Output]:
        batch = build_batch(structures, self.model.graph_spec, self.model.device, found=found)
        positions = descriptors = virials = None
        if virial:
            positions = self.model.bias.new_zeros(len(batch.graph.atype), 3)
            in_cell = np.concatenate([wrapped(each.coord, *whole_cell(each)) for each in structures])
            positions[batch.position] = torch.from_numpy(in_cell).to(positions)
        if self.package is not None:
            terms, descriptors, virials = self.package.evaluate(batch, positions)
        elif virial or descriptor:
            terms, descriptors, virials = differentiate_in_detail(self.model, batch.graph, positions)
        else:
            terms = self._force_field(batch.graph)
        details = {"descriptor": descriptors if descriptor else None, "atom_virial": virials}
        per_atom = {name: value[batch.position] for name, value in details.items() if value is not None}
        result = collect(terms, batch)

        sizes = [len(each.atype) for each in structures]
        per_atom |= {"force": result.force, "atom_energy": result.atom_energy}
        columns: dict[str, Any] = {name: value.cpu().split(sizes) for name, value in per_atom.items()}
        columns |= {"energy": result.energy.cpu(), "virial": result.virial.cpu()}
        for index, structure in enumerate(structures):
            arrays = {name: column[index].double().numpy()[()] for name, column in columns.items()}
            if not all(np.isfinite(array).all() for array in arrays.values()):
                raise UserError(
                    f"{structure.origin}: the model has no finite result here. Look for atoms that almost "
                    "touch, or for far more neighbours than the model's sel."
                )
            yield Output(**arrays)


@torch.inference_mode(False)  # weights that were made in that mode could give no forces
def open_predictor(
    path: str | PathLike[str], *, head: str | None = None, device: str | None = None, compiled: bool = False
) -> Predictor:
    """A package of ours is compiled already, whatever `compiled` says."""
    path = locate_model(Path(path))
    model = read_model(path, head).model
    if is_package(path):
        from dptrain.deploy.package import open_package  # Inductor takes seconds to import

        return Predictor(model, package=open_package(path, model, device))
    model.to(choose_device(device)).requires_grad_(False)
    if not compiled:
        return Predictor(model)
    use_lasting_cache()
    from dptrain.compile.check import check_against_eager
    from dptrain.compile.force_field import CompiledForceField, CompileError
    from dptrain.compile.trace import example_graph

    try:
        force_field = CompiledForceField(model, training=False)
        check_against_eager(force_field, example_graph(model, cells=3, seed=1))
    except CompileError as error:
        raise UserError(f"{path} cannot be compiled: {error}.") from error
    return Predictor(model, force_field)
