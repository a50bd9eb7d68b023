"""Opening a model for prediction, and evaluating it on NumPy arrays.

A model runs in one of two ways: eagerly, or through the program of a `Package`. That program comes from a
`.pt2` file or, for `compile=True`, from the compile cache.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar, cast

import numpy as np
import torch
from numpy.typing import ArrayLike

from dptrain.compile.options import use_lasting_cache
from dptrain.data.system import frame_chunks
from dptrain.deploy.domains import Domains, Evaluation, Program, evaluate_whole
from dptrain.deploy.memory import MemoryPlan
from dptrain.errors import UserError
from dptrain.formats.any_model import ModelFormat, identify
from dptrain.graph.ghosts import engine_inputs
from dptrain.graph.graph import TableSize, make_grid
from dptrain.graph.neighbor_list import NeighborList, find_neighbors
from dptrain.graph.padding import split_by_padding
from dptrain.graph.structure import Floats, Structure
from dptrain.model.device import choose_device, memory_errors_explained
from dptrain.model.potential import Potential
from dptrain.model.prediction import ValueOutputs, eager_function
from dptrain.model.values import Values

if TYPE_CHECKING:
    from dptrain.compile.aot import Package


@dataclass(frozen=True)
class Output:
    """A model's results in eV and Å, each with a leading frame axis if `coord` had one.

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


@dataclass(frozen=True)
class Descriptors:
    """What a model's descriptor gives for the atoms of a frame: (atoms, channels), in its own precision."""

    descriptor: Floats


Result = TypeVar("Result", Output, Values, Descriptors)


class AnyPredictor(Generic[Result]):
    """A model that is ready to evaluate. It is a `Predictor`, a `ValuePredictor` or a `DescriptorPredictor`.

    Attributes:
        config: The `model` section of the input that builds it.
        type_map: The names that `atype` indexes.
        rcut: The cutoff of its neighbour list, in Å.
        package: The compiled code that gives every output, or None if the model runs eagerly.
        shortest: The shortest distance in its training data, in Å, if that is known.
        memory: Decides how much is evaluated at once.
    """

    def __init__(
        self, model: Potential, package: "Package | None" = None, *, shortest: float | None = None
    ) -> None:
        self.model = model
        self.package = package
        self.shortest = shortest
        self.config = model.config
        self.type_map = list(model.config.type_map)
        self.rcut = model.graph_spec.rcut
        self.memory = MemoryPlan(model)
        self._eager = eager_function(model)

    def tabulate(self, table: TableSize) -> None:
        """Use this table in eager mode from now on, for every batch that is within its reach."""
        self._eager = type(self._eager)(self.model, make_grid(*table, self.model.device))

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
    ) -> Result:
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
        return replace(
            outputs[0], **{name: np.stack([getattr(output, name) for output in outputs]) for name in present}
        )

    def evaluate(
        self,
        structures: Sequence[Structure],
        *,
        atom_virial: bool = False,
        descriptor: bool = False,
        neighbors: Sequence[NeighborList] | None = None,
    ) -> Iterator[Result]:
        """Yield the results of each structure in turn.

        Small structures are evaluated together, and one that the memory could not hold is divided.

        Args:
            neighbors: The list of each structure up to `rcut` or beyond, if the caller has it already.
        """
        most_atoms = max((len(structure.atype) for structure in structures), default=1)
        for indices in frame_chunks(range(len(structures)), most_atoms, self.memory.chunk_atoms):
            chunk = [structures[index] for index in indices]
            with memory_errors_explained(f"at {chunk[0].origin}", "Ask for more, or free some."):
                if neighbors is None:
                    found = [find_neighbors(structure, self.rcut) for structure in chunk]
                else:
                    found = [neighbors[index] for index in indices]
                outputs = self._evaluate_chunk(chunk, found, atom_virial=atom_virial, descriptor=descriptor)
            for structure, output in zip(chunk, outputs, strict=True):
                _refuse_not_finite(structure, output, self.model)
                yield output

    @torch.inference_mode(False)  # forces are gradients, whatever mode the caller is in
    def _evaluate_chunk(
        self,
        structures: Sequence[Structure],
        found: Sequence[NeighborList],
        *,
        atom_virial: bool,
        descriptor: bool,
    ) -> list[Result]:
        """Evaluate the structures in batches of like density, so that a dense one does not pad the rest."""
        sizes = [len(structure.atype) for structure in structures]
        widths = [neighbors.width for neighbors in found]
        densest = int(np.argmax(widths))
        max_slots = self.memory.batch_slots(structures[densest], found[densest])
        outputs: dict[int, Result] = {}
        for batch in split_by_padding(sizes, widths, max_slots):
            members = [structures[index] for index in batch]
            evaluation = self._plan(members, [found[index] for index in batch])
            results = self._run(evaluation, members, atom_virial=atom_virial, descriptor=descriptor)
            outputs.update(zip(batch, results, strict=True))
        return [outputs[index] for index in range(len(structures))]

    def _plan(self, structures: Sequence[Structure], found: Sequence[NeighborList]) -> Evaluation:
        """Return the evaluation of a batch: in one call, or in domains if it is one very large structure."""
        program: Program = self.package or self._eager
        if len(structures) == 1 and (max_atoms := self.memory.domain_atoms(structures[0], found[0])):
            return Domains(self.model, program, structures[0], found[0], max_atoms)
        inputs = engine_inputs(structures, self.model.graph_spec, self.model.device, found=found)
        return partial(evaluate_whole, program, inputs)

    def _run(
        self, evaluation: Evaluation, structures: Sequence[Structure], *, atom_virial: bool, descriptor: bool
    ) -> Iterable[Result]:
        """Run the evaluation of a batch, and return the results of each of its structures."""
        raise NotImplementedError


class Predictor(AnyPredictor[Output]):
    """A model of the energy that is ready to evaluate."""

    def _run(
        self, evaluation: Evaluation, structures: Sequence[Structure], *, atom_virial: bool, descriptor: bool
    ) -> Iterable[Output]:
        sizes = [len(structure.atype) for structure in structures]
        with_moments = atom_virial and self.model.descriptor.exchanges > 0
        per_atom = _sum_at_owners(evaluation, sum(sizes), with_moments=with_moments, descriptor=descriptor)
        return _split_by_structure(per_atom, sizes, atom_virial)


class ValuePredictor(AnyPredictor[Values]):
    """A model of a dipole, a polarisability, a density of states or a property that is ready to evaluate."""

    def _evaluate_chunk(
        self,
        structures: Sequence[Structure],
        found: Sequence[NeighborList],
        *,
        atom_virial: bool,
        descriptor: bool,
    ) -> list[Values]:
        if self.model.ignores_idle_edges and not descriptor:
            counted = self.model.counted.cpu().numpy()
            found = [each.of_centers(counted[own.atype]) for own, each in zip(structures, found, strict=True)]
        return super()._evaluate_chunk(structures, found, atom_virial=atom_virial, descriptor=descriptor)

    @torch.no_grad()
    def _run(
        self, evaluation: Evaluation, structures: Sequence[Structure], *, atom_virial: bool, descriptor: bool
    ) -> Iterable[Values]:
        if atom_virial:
            raise UserError(f"A {self.config.fitting_net.type} model has no virial.")
        owners = []
        values = []
        descriptors = []
        for inputs, outputs in evaluation(None):
            own = cast(ValueOutputs, outputs)
            owners.append(inputs.mapping[0, : inputs.nlist.shape[1]].cpu())
            values.append(own.atom_value.cpu())
            descriptors.append(
                own.descriptor[own.position].cpu().double() if descriptor else values[-1][:, :0]
            )
        order = torch.cat(owners).argsort()
        starts = list(accumulate(len(structure.atype) for structure in structures[:-1]))
        by_structure = (np.split(torch.cat(rows)[order].numpy(), starts) for rows in (values, descriptors))
        return [
            replace(
                Values.of_atoms(self.config, value, structure.atype), descriptor=rows if descriptor else None
            )
            for structure, value, rows in zip(structures, *by_structure, strict=True)
        ]


def require_energy(predictor: "Predictor | ValuePredictor", name: object, purpose: str) -> Predictor:
    """Return the predictor of an energy model, and refuse any other. `purpose` names what needs energies."""
    if isinstance(predictor, ValuePredictor):
        kind = predictor.config.fitting_net.type
        raise UserError(f"{name} is a {kind} model, and {purpose} needs a model of the energy.")
    return predictor


class _PerAtom(NamedTuple):
    """The results for the atoms of a batch, each with the shares of its ghosts."""

    energy: Floats
    force: Floats
    edge_virial: Floats
    atom_virial: Floats
    descriptor: Floats | None


def _sum_at_owners(evaluation: Evaluation, n_atoms: int, *, with_moments: bool, descriptor: bool) -> _PerAtom:
    """Run an evaluation, and add up what its calls give for each atom.

    Args:
        with_moments: Compute the atomic virials as DeePMD-kit defines them for a model that passes messages:
            W_j = Σ_i ∂E_i/∂r_j ⊗ (r_i − r_j), summed over the images of atom j. That is the moment of the
            forces, less the forces of the energies weighted by each coordinate, so it takes three more
            passes. In a local model it equals the sum of the edges' shares at their neighbours.
    """
    energy = torch.zeros(n_atoms, dtype=torch.float64)
    force = energy.new_zeros(n_atoms, 3)
    edge_virial = energy.new_zeros(n_atoms, 3, 3)
    atom_virial = torch.zeros_like(edge_virial) if with_moments else edge_virial
    descriptors = None
    for inputs, outputs in evaluation(None):
        owner = inputs.mapping[0].cpu()
        own = owner[: inputs.nlist.shape[1]]
        shares = outputs.force.view(-1, 3).cpu()
        energy[own] = outputs.atom_energy.flatten().cpu()
        force.index_add_(0, owner, shares)
        edge_virial.view(-1, 9).index_add_(0, owner, outputs.atom_virial.view(-1, 9).cpu())
        if with_moments:
            atom_virial.index_add_(0, owner, shares[:, :, None] * inputs.coord[0, :, None, :3].cpu())
        if descriptor:
            if descriptors is None:
                descriptors = energy.new_empty(n_atoms, outputs.descriptor.shape[1])
            descriptors[own] = outputs.descriptor[outputs.position].cpu().double()
    if with_moments:
        for axis in range(3):
            for inputs, outputs in evaluation(axis):
                shares = outputs.force.view(-1, 3).cpu()
                atom_virial[:, :, axis].index_add_(0, inputs.mapping[0].cpu(), shares, alpha=-1)
    return _PerAtom(
        energy=energy.numpy(),
        force=force.numpy(),
        edge_virial=edge_virial.numpy(),
        atom_virial=atom_virial.numpy(),
        descriptor=None if descriptors is None else descriptors.numpy(),
    )


def _split_by_structure(per_atom: _PerAtom, sizes: Sequence[int], atom_virial: bool) -> Iterator[Output]:
    """Yield the results of each structure of a batch."""
    for end, size in zip(accumulate(sizes), sizes, strict=True):
        atoms = slice(end - size, end)
        yield Output(
            energy=per_atom.energy[atoms].sum(),
            force=per_atom.force[atoms],
            virial=per_atom.edge_virial[atoms].sum(0),
            atom_energy=per_atom.energy[atoms],
            atom_virial=per_atom.atom_virial[atoms] if atom_virial else None,
            descriptor=None if per_atom.descriptor is None else per_atom.descriptor[atoms],
        )


def _refuse_not_finite(structure: Structure, output: Output | Values | Descriptors, model: Potential) -> None:
    if not all(array is None or np.isfinite(array).all() for array in vars(output).values()):
        raise UserError(
            f"{structure.origin}: the model has no finite result here. Look for atoms that almost "
            f"touch, or for far more neighbours than the model's sel.{model.limits_of_tables()}"
        )


@torch.inference_mode(False)  # weights that were made in that mode could give no forces
def open_predictor(
    path: str | PathLike[str], *, head: str | None = None, device: str | None = None, compiled: bool = False
) -> Predictor | ValuePredictor:
    """Open a model file of any format; `dptrain.load` describes the arguments.

    A package runs compiled code, whatever `compiled` says.
    """
    file = identify(Path(path))
    stored = file.read(head)
    if file.format is ModelFormat.PACKAGE:
        use_lasting_cache()  # before anything imports Inductor, which would choose a folder of its own
        from dptrain.deploy.package import open_package  # Inductor takes seconds to import

        return Predictor(stored.model, open_package(file.path, stored, device))

    model = stored.model.to(choose_device(device)).requires_grad_(False)
    if not compiled:
        kind = Predictor if model.readout is None else ValuePredictor
        return kind(model, shortest=stored.neighbor_stats.shortest)
    refuse_compiling_values(model, file.path)
    use_lasting_cache()
    from dptrain.deploy.package import compile_model

    return Predictor(model, compile_model(model, file.path))


def refuse_compiling_values(model: Potential, source: Path) -> None:
    """Raise `UserError` unless the model is one of the energy."""
    if model.readout is not None:
        kind = model.config.fitting_net.type
        raise UserError(f"{source} is a {kind} model, and only energy models run compiled.")


def to_structures(
    model: Potential,
    coord: ArrayLike,
    atype: ArrayLike,
    box: ArrayLike | None,
    extras: dict[str, ArrayLike | None],
) -> list[Structure]:
    """Check a user's arrays, as `Predictor.predict` takes them, and return a structure for each frame."""
    shape = _as_floats("coord", coord).shape
    if len(shape) not in (2, 3) or shape[-1] != 3 or 0 in shape:
        raise UserError(f"coord has shape {shape}; give (atoms, 3) or (frames, atoms, 3).")
    n_frames = shape[0] if len(shape) == 3 else 1
    n_atoms = shape[-2]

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
        is_unused_mask = name == "aparam" and model.config.fitting_net.use_aparam_as_mask
        if value is None or is_unused_mask:
            continue
        if name not in model.graph_spec.extras:
            raise UserError(f"{name} is given, but this model does not take it.")
        width = model.graph_spec.extras[name].width
        frame_shape = (n_atoms, width) if name == "aparam" else (width,)
        columns[name] = _for_each_frame(name, value, n_frames, frame_shape)
    return [
        Structure(**{name: column[index] for name, column in columns.items()}, origin=f"frame {index}")
        for index in range(n_frames)
    ]


def _as_floats(name: str, value: ArrayLike) -> Floats:
    try:
        return np.asarray(value, np.float64)
    except (TypeError, ValueError) as error:
        raise UserError(f"{name} must hold numbers in rows of equal length ({error}).") from error


def _for_each_frame(name: str, value: ArrayLike, n_frames: int, shape: tuple[int, ...]) -> Floats:
    """Return an input as (frames, *shape), whether it was given for each frame or once for all."""
    array = _as_floats(name, value)
    if array.shape not in (shape, (n_frames, *shape)):
        raise UserError(f"{name} has shape {array.shape}; give {shape} or {(n_frames, *shape)}.")
    if not np.isfinite(array).all():
        raise UserError(f"{name} holds NaN or infinite values.")
    return np.broadcast_to(array, (n_frames, *shape))
