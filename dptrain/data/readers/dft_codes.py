"""The output of ABACUS, CP2K, Quantum ESPRESSO and Gaussian, read by dpdata.

dpdata's readers each expect one kind of run, and give wrong labels for some others. Those are refused here.
"""

import io
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from dpdata.format import Format
from dpdata.formats.abacus import md, relax, scf, stru
from dpdata.formats.cp2k.output import Cp2kSystems
from dpdata.formats.gaussian.log import to_system_data as parse_gaussian
from dpdata.unit import EnergyConversion, LengthConversion, PressureConversion

from dptrain.data.faults import cause
from dptrain.data.readers.file_kinds import FileKind, is_compressed, open_bytes
from dptrain.data.readers.parsed import (
    CUT_SHORT,
    NO_FORCES,
    UNCONVERGED,
    LeftOut,
    ParsedFrame,
    Remark,
    Steps,
    dft_frame,
    elements_of_atoms,
)
from dptrain.errors import UserError

_ABACUS_STEP = re.compile(
    r"(?m)^ *(?:final etot is|#TOTAL ENERGY#) +(?P<energy>\S+) +eV|convergence has (?:not|NOT) been achieved"
)
_CP2K_ATOMS = re.compile(r"Atom +Kind +Element +X .*\n\n?((?: *\d.*\n)+)")
_CP2K_STRESS = re.compile(r"STRESS\| \w+ stress tensor \[(\w+)\]\n.*\n((?:.*\n){3})")
_CP2K_PERIODICITY = re.compile(r"(?:CELL|POISSON)\| Periodicity +(\w+)")
_ESPRESSO_HYBRID_ENERGY = re.compile(r"!! +total energy += *(\S+) Ry")
_ESPRESSO_ALAT = re.compile(r"celldm\(1\)= *(\d+\.\d+)")
_ESPRESSO_AXES = re.compile(r"crystal axes: \(cart\. coord\. in units of alat\)\n((?:.*= \(.*\n)+)")
_ESPRESSO_POSITIONS = re.compile(r"positions \(alat units\)\n((?:.*tau\(.*\n)+)")
_ESPRESSO_NUMBER = re.compile(r"-?\d+\.\d+")
_ESPRESSO_TOLERANCE = 1e-3  # Å
_GAUSSIAN_GEOMETRY = re.compile(r"(?m)^(?= +(?:Input|Z-Matrix) orientation:)")
# With MP2, double hybrids, coupled cluster, CI, excited states or ONIOM, "SCF Done" is not the energy.
_GAUSSIAN_BEYOND_SCF = re.compile(r"EUMP2|\bE2\(|E\(CORR\)|E\(Corr\)|E\(CI\)|Total Energy, E\(|ONIOM: extrap")


def read_dft_output(path: Path, kind: FileKind) -> Steps:
    """Return each ionic step in the output of one of the codes other than VASP."""
    code, read = _READERS[kind]
    if kind != "gaussian" and is_compressed(path.name):
        raise UserError(f"{path} is compressed, and dpdata reads the output of {code} only unpacked.")
    with io.TextIOWrapper(open_bytes(path), encoding="utf-8", errors="replace") as file:
        text = file.read()
    try:
        with warnings.catch_warnings(action="ignore"):  # we count the unconverged steps ourselves
            return iter(list(read(path, text)))
    except UserError:
        raise
    except Exception as error:  # dpdata's parsers fail in every way that Python has
        raise UserError(
            f"dpdata cannot read {path} as the output of {code} ({cause(error)}). "
            "docs/dft.md lists the runs that it reads; convert others to extended XYZ or deepmd/npy."
        ) from error


def _dpdata_arrays(format_name: str, source: object) -> Any:
    """Return dpdata's arrays as the run has them. A `LabeledSystem` would rotate some cells."""
    return Format.get_formats()[format_name]().from_labeled_system(source)


def _frames(data: Mapping[str, Any], *, signed_volume: bool = True, pbc: Any = True) -> Iterator[ParsedFrame]:
    """Yield dpdata's frames.

    Args:
        signed_volume: Whether its reader multiplies the stress by the determinant of the cell, and so flips
            the virial of a left-handed one.
    """
    elements = elements_of_atoms(data["atom_names"], data["atom_types"])
    for frame, energy in enumerate(data["energies"]):
        cell = data["cells"][frame]
        pressure = None
        if "virials" in data:
            determinant = np.linalg.det(cell)
            pressure = data["virials"][frame] / (determinant if signed_volume else abs(determinant))
        forces = data["forces"][frame] if len(data.get("forces", ())) else None
        yield dft_frame(
            elements, data["coords"][frame], cell, energy=energy, forces=forces, pressure=pressure, pbc=pbc
        )


def _read_abacus(path: Path, log: str) -> Steps:
    """Yield the steps of an ABACUS run, from its log and the INPUT and STRU above it."""
    folder = path.absolute().parent.parent
    if not (folder / "INPUT").is_file():
        raise UserError(f"{path} can be read only with the INPUT and STRU of its run, in {folder}.")
    settings = (folder / "INPUT").read_text(errors="replace").split("\n")
    if Path(relax.get_log_file(str(folder), settings)).resolve() != path.resolve():
        raise UserError(f"{path} is not of the run that {folder / 'INPUT'} describes. Restore that input.")
    if not Path(structure := scf.get_geometry_in(str(folder), settings)).is_file():
        raise UserError(f"{path} can be read only with the structure of its run, {structure}.")

    calculation = path.stem.removeprefix("running_").removeprefix("cell-")
    energies = [step["energy"] for step in _ABACUS_STEP.finditer(log)]
    if not energies:
        yield CUT_SHORT
        return
    if calculation == "scf":
        energies = energies[-1:]
    elif calculation == "md":
        energies = energies[:: md.get_coord_dump_freq(settings)]
    frames: list[ParsedFrame] = []
    if any(energies):
        data = _dpdata_arrays(f"abacus/{calculation}", str(folder))
        frames = list(_frames(data, signed_volume=calculation != "scf"))
        if _is_left_handed(Path(structure)):
            frames = [_inverted(parsed) if np.linalg.det(parsed.cell) > 0 else parsed for parsed in frames]
    # dpdata does not say which steps it dropped, so its frames are recognised by their energies.
    n_found = 0
    for energy in energies:
        if energy is None:
            yield LeftOut(UNCONVERGED)
        elif n_found < len(frames) and frames[n_found].info["energy"] == float(energy):
            yield frames[n_found]
            n_found += 1
        else:
            yield LeftOut(NO_FORCES)
    if n_found < len(frames):
        raise ValueError("its frames do not match the energies in the log")


def _is_left_handed(structure: Path) -> bool:
    blocks = stru.split_stru_block(structure.read_text(errors="replace").splitlines())
    return bool(np.linalg.det(stru.parse_lattice_vectors_block(blocks["LATTICE_VECTORS"])) < 0)


def _inverted(parsed: ParsedFrame) -> ParsedFrame:
    """Undo what dpdata does to a left-handed STRU: it inverts the cell and the atoms, but not the forces."""
    return parsed._replace(cell=-parsed.cell, positions=-parsed.positions)


def _read_cp2k(path: Path, log: str) -> Steps:
    """Yield the steps of a single point or an MD run of CP2K."""
    periodicity = _CP2K_PERIODICITY.search(log)
    pbc = [periodicity is None or axis in periodicity[1] for axis in "XYZ"]
    if re.search(r"GLOBAL\| Run type +MD", log):
        yield from _read_cp2k_md(path, log, pbc)
        return
    earlier_runs, _, last_run = log.rpartition("Multiplication driver")
    if "ENERGY| Total" in earlier_runs:
        yield Remark("CP2K appended several runs to one file, of which only the last is read")
    *loops, rest = last_run.split("ENERGY| Total")
    if len(loops) > 1:
        raise UserError(
            f"{path} has {len(loops)} steps, and dpdata reads CP2K's single points and MD runs only. "
            "Convert it to deepmd/npy with cp2kdata."
        )
    if _cp2k_is_unconverged(loops[0] if loops else rest):
        yield LeftOut(UNCONVERGED)
    elif not loops:
        yield CUT_SHORT
    elif not re.search(r"ATOMIC FORCES|FORCES\|", rest):
        yield LeftOut(NO_FORCES)
    elif "SCF run converged" not in loops[0]:
        raise ValueError("it reports no SCF run")
    else:
        if (unit := re.search(r"FORCES\| Atomic forces \[(.*)\]", rest)) and unit[1] != "hartree/bohr":
            raise ValueError(f"its forces are in {unit[1]}, and not in hartree/bohr")
        data = _dpdata_arrays("cp2k/output", str(path))
        if stress := _CP2K_STRESS.search(rest):  # dpdata knows only the older layout, "STRESS TENSOR [GPa]"
            rows = np.array([line.split()[2:] for line in stress[2].splitlines()], np.float64)
            pressure = rows * PressureConversion(stress[1], "eV/angstrom^3").value()
            data["virials"] = [pressure * np.linalg.det(data["cells"][0])]
        (parsed,) = _frames(data, pbc=pbc)
        yield parsed._replace(elements=_cp2k_elements(last_run))


def _read_cp2k_md(path: Path, log: str, pbc: list[bool]) -> Steps:
    """Yield the steps of an MD run, from its log and the trajectory beside it."""
    if "INITIAL POTENTIAL ENERGY[hartree]" not in log:
        raise UserError(
            f"{path} is a restarted MD run or one of a newer CP2K, which dpdata does not read. "
            "Convert it to deepmd/npy with cp2kdata."
        )
    project = re.search(r"GLOBAL\| Project name +(\S+)", log)
    trajectories = sorted(path.parent.glob("*pos*.xyz"))
    own = [file for file in trajectories if project and file.name.startswith(f"{project[1]}-pos-")]
    candidates = own or trajectories
    if len(candidates) != 1:
        raise UserError(f"{path} is an MD run, and needs its trajectory PROJECT-pos-1.xyz beside it.")
    loops = log.split("ENERGY| Total")[:-1]
    elements = _cp2k_elements(log)
    steps = Cp2kSystems(str(path), str(candidates[0]))
    for loop, data in zip(loops, steps, strict=False):  # a killed run has begun one more loop
        (parsed,) = _frames(data, pbc=pbc)
        parsed = parsed._replace(elements=elements)
        yield LeftOut(UNCONVERGED, parsed) if _cp2k_is_unconverged(loop) else parsed


def _cp2k_elements(log: str) -> list[str]:
    """Return each atom's element. dpdata gives the name of its kind, and a kind Al may have ELEMENT Co."""
    if (table := _CP2K_ATOMS.search(log)) is None:
        raise ValueError("it has no table of atoms")
    return [row.split()[2] for row in table[1].splitlines()]


def _cp2k_is_unconverged(loop: str) -> bool:
    """Return whether the last of a step's inner SCF loops failed to converge."""
    return loop.rfind("SCF run NOT converged") > loop.rfind("SCF run converged")


def _read_espresso(path: Path, log: str) -> Steps:
    """Yield the single point of pw.x, from its output and the input beside it."""
    way_out = f"Convert it with `ase convert -i espresso-out {path} frames.xyz`."
    is_unconverged = "convergence NOT achieved" in log
    # dpdata would join the structure in the input and the first forces to the last energy.
    n_loops = log.count("Forces acting on atoms") + int(is_unconverged)
    has_moved = "ATOMIC_POSITIONS" in log and log.count("!    total energy") > 1
    if n_loops > 1 or has_moved:
        raise UserError(f"{path} has several steps, and dpdata reads only single points of pw.x. {way_out}")
    if is_unconverged:
        yield LeftOut(UNCONVERGED)
    elif "Forces acting on atoms" not in log:
        yield LeftOut(NO_FORCES) if "JOB DONE" in log else CUT_SHORT
    else:
        names = (path.name.replace("out", "in"), f"{path.stem}.in", f"{path.stem}.pwi")
        inputs = [path.with_name(name) for name in names if name != path.name]
        if not (found := [file for file in inputs if file.is_file()]):
            raise UserError(
                f"{path} needs its input {inputs[0].name} beside it, for the structure. {way_out}"
            )
        try:
            data = _dpdata_arrays("qe/pw/scf", [str(found[0]), str(path)])
        except (RuntimeError, ValueError, IndexError) as error:
            raise UserError(
                f"dpdata cannot read {path} with {found[0]} ({cause(error)}). {way_out}"
            ) from error
        if not _espresso_structure_matches(log, data):
            raise UserError(
                f"{found[0]} has another structure than its output {path}. Restore the input of that run, or "
                f"do without it. {way_out}"
            )
        if hybrid := _ESPRESSO_HYBRID_ENERGY.findall(log):  # dpdata would take an earlier loop's energy
            data["energies"] = [float(hybrid[-1]) * EnergyConversion("rydberg", "eV").value()]
        yield from _frames(data)


def _espresso_structure_matches(log: str, data: Mapping[str, Any]) -> bool:
    """Return whether the cell and positions from the input are those in the output, as far as it has them."""
    if (alat := _ESPRESSO_ALAT.search(log)) is None:
        return True
    unit = float(alat[1]) * LengthConversion("bohr", "angstrom").value()
    for pattern, given in ((_ESPRESSO_AXES, data["cells"]), (_ESPRESSO_POSITIONS, data["coords"])):
        if table := pattern.search(log):
            printed = unit * np.array(_ESPRESSO_NUMBER.findall(table[1]), np.float64)
            if printed.size != np.size(given):
                return False
            if not np.allclose(printed, np.ravel(given), rtol=0, atol=_ESPRESSO_TOLERANCE):
                return False
    return True


def _read_gaussian(path: Path, log: str) -> Steps:
    """Yield each geometry of a Hartree-Fock or DFT job of Gaussian."""
    if _GAUSSIAN_BEYOND_SCF.search(log):
        raise UserError(
            f"{path} uses a method beyond Hartree-Fock and plain DFT. dpdata would take its SCF energy, "
            "which the forces do not belong to. Convert it to extended XYZ with the energy of that method."
        )
    # One geometry at a time, since the jobs of one file may be of different molecules.
    for step in _GAUSSIAN_GEOMETRY.split(log):
        last_loop = step.rpartition(" SCF Done")[0].rpartition(" SCF Done")[2]
        if "Convergence failure" in step or "Convergence criterion not met" in last_loop:
            yield LeftOut(UNCONVERGED)
        elif "Forces (Hartrees/Bohr)" in step:
            data = parse_gaussian(io.StringIO(step))
            n_vectors = 0 if data["nopbc"] else len(data["cells"][0])
            data["cells"] = [np.vstack([data["cells"][0][:n_vectors], np.zeros((3 - n_vectors, 3))])]
            yield from _frames(data, pbc=np.arange(3) < n_vectors)
        elif " SCF Done" in step:
            yield LeftOut(NO_FORCES)
    if not re.search(r"(Normal|Error) termination", log):
        yield CUT_SHORT


_READERS: dict[FileKind, tuple[str, Callable[[Path, str], Steps]]] = {
    "abacus": ("ABACUS", _read_abacus),
    "cp2k": ("CP2K", _read_cp2k),
    "qe": ("Quantum ESPRESSO", _read_espresso),
    "gaussian": ("Gaussian", _read_gaussian),
}
