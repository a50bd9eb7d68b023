"""Opening a model for prediction, and evaluating it on NumPy arrays.

A model runs in one of two ways: eagerly, or through the program of a `Package`. That program comes from a
`.pt2` file or, for `compile=True`, from the compile cache.
"""

import logging
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from dptrain.compile.options import use_lasting_cache
from dptrain.data.system import EVALUATED_ATOMS, frame_chunks
from dptrain.errors import UserError
from dptrain.formats.any_model import ModelFormat, identify
from dptrain.formats.pt2 import is_from_this_dptrain, read_manifest
from dptrain.graph.build import build_batch
from dptrain.graph.edges import Edges, whole_cell
from dptrain.graph.graph import Batch
from dptrain.graph.structure import Floats, Structure, wrapped
from dptrain.model.device import choose_device
from dptrain.model.forces import collect, differentiate_in_detail
from dptrain.model.potential import Potential

if TYPE_CHECKING:
    from dptrain.compile.aot import Package

log = logging.getLogger(__name__)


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


class Predictor:
    """A model that is ready to evaluate.

    Attributes:
        config: The `model` section of the input that builds it.
        type_map: The names that `atype` indexes.
        rcut: The cutoff of its neighbour list, in Å.
        package: The compiled code that gives every output, or None if the model runs eagerly.
    """

    def __init__(self, model: Potential, package: "Package | None" = None) -> None:
        self.model = model
        self.package = package
        self.config = model.config
        self.type_map = list(model.config.type_map)
        self.rcut = model.graph_spec.rcut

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
        return Output(**{name: np.stack([getattr(output, name) for output in outputs]) for name in present})

    def evaluate(
        self,
        structures: Sequence[Structure],
        *,
        atom_virial: bool = False,
        descriptor: bool = False,
        edges: Sequence[Edges] | None = None,
    ) -> Iterator[Output]:
        """Yield the results of each structure in turn. Small structures are evaluated together.

        Args:
            edges: Those of each structure within `rcut`, if the caller has found them already.
        """
        most_atoms = max(len(structure.atype) for structure in structures)
        for indices in frame_chunks(range(len(structures)), most_atoms, EVALUATED_ATOMS):
            yield from self._evaluate_batch(
                [structures[index] for index in indices],
                None if edges is None else [edges[index] for index in indices],
                atom_virial=atom_virial,
                descriptor=descriptor,
            )

    @torch.inference_mode(False)  # forces are gradients, whatever mode the caller is in
    def _evaluate_batch(
        self,
        structures: Sequence[Structure],
        edges: Sequence[Edges] | None,
        *,
        atom_virial: bool,
        descriptor: bool,
    ) -> Iterator[Output]:
        batch = build_batch(structures, self.model.graph_spec, self.model.device, found=edges)
        positions = self._wrapped_positions(structures, batch) if atom_virial else None
        if self.package is None:
            terms, descriptors, atom_virials = differentiate_in_detail(self.model, batch.graph, positions)
        else:
            terms, descriptors, atom_virials = self.package.evaluate(batch, positions)
        prediction = collect(terms, batch)

        per_frame = {"energy": prediction.energy, "virial": prediction.virial}
        per_atom = {"force": prediction.force, "atom_energy": prediction.atom_energy}
        if atom_virials is not None:
            per_atom["atom_virial"] = atom_virials[batch.position]
        if descriptor:
            per_atom["descriptor"] = descriptors[batch.position]
        return _split_by_structure(structures, per_frame, per_atom)

    def _wrapped_positions(self, structures: Sequence[Structure], batch: Batch) -> Tensor:
        """Return the coordinates wrapped into their cells, in the order of the graph's atoms."""
        in_cells = [wrapped(structure.coord, *whole_cell(structure)) for structure in structures]
        positions = self.model.bias.new_zeros(len(batch.graph.atype), 3)
        positions[batch.position] = torch.from_numpy(np.concatenate(in_cells)).to(positions)
        return positions


def _split_by_structure(
    structures: Sequence[Structure], per_frame: Mapping[str, Tensor], per_atom: Mapping[str, Tensor]
) -> Iterator[Output]:
    """Yield each structure's share of the results of a batch, and refuse one that is not finite."""
    sizes = [len(structure.atype) for structure in structures]
    columns: dict[str, Any] = {name: values.cpu().split(sizes) for name, values in per_atom.items()}
    columns |= {name: values.cpu() for name, values in per_frame.items()}
    for index, structure in enumerate(structures):
        # Indexing with () turns an array without axes, the energy, into a number.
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
    """Open a model file of any format; `dptrain.load` describes the arguments.

    A package runs its own code, whatever `compiled` says. If another version of dptrain built it, that code
    is left alone, and the model inside is treated like any other.
    """
    if compiled:
        use_lasting_cache()  # before anything imports Inductor, which would choose a folder of its own
    file = identify(Path(path))
    stored = file.read(head)
    model = stored.model
    if file.format is ModelFormat.PACKAGE:
        manifest = read_manifest(file.path)
        if is_from_this_dptrain(manifest):
            from dptrain.deploy.package import open_package  # Inductor takes seconds to import

            return Predictor(model, open_package(file.path, model, device))
        if device is None and manifest["machine"]["device"] == "cpu":
            device = "cpu"
        if not compiled:
            _advise_freezing_again(file.path, tabulated=manifest["table"] is not None)
    if compiled:
        from dptrain.deploy.package import compile_model

        return Predictor(model, compile_model(stored, file.path, device))
    return Predictor(model.to(choose_device(device)).requires_grad_(False))


def _advise_freezing_again(path: Path, *, tabulated: bool) -> None:
    command = ["dptrain", "freeze", "-c", str(path), "-o", "new.pt2"]
    if tabulated:
        command.append("--tabulate")
    log.warning(
        f"{path} was built by another version of dptrain, so its model runs uncompiled; "
        f"`{shlex.join(command)}` restores the speed."
    )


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
