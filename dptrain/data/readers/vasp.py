"""VASP's OUTCAR and vasprun.xml. dpdata parses each ionic step; the steps are found here.

dpdata's loops over whole files would hide which steps they drop, hold all of a vasprun.xml in memory, and
take neither compressed nor joined files.
"""

import io
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from ase.units import GPa
from dpdata.formats.vasp import outcar, xml

from dptrain.data.faults import cause
from dptrain.data.readers.file_kinds import open_bytes
from dptrain.data.readers.parsed import (
    CUT_SHORT,
    MACHINE_LEARNED,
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

# dpdata checks what it reads with assertions, and otherwise fails wherever a number is missing.
_PARSE_ERRORS = (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)

_ITERATION = re.compile(r"-+ *Iteration[\d *]*\( *(\d+)\)")
# Fortran leaves no space before a number that fills its field, and prints stars for one that overflows it.
_TOUCHING_MINUS = re.compile(r"(?<=\d)-(?=\d)")
_OVERFLOWED_STRESS = re.compile(r"(?m)^ *in kB.*\*.*$")
_OVERFLOWED_NUMBER = re.compile(rb"\*{5,}")
_XML_BYTES_AT_ONCE = 2**16
_VASP_KILOBAR = 1e-22 / 1.60217733e-19  # in eV/Å³, with the value of the electronvolt that VASP adds P·V with


@dataclass
class _Run:
    """What the head of an OUTCAR says, and how far its steps have been read.

    With ML_LMLFF, VASP prints the force field's prediction for every step, ab initio or not. So the
    predictions count the steps.

    Attributes:
        nelm: The most electronic iterations that a step may take.
        predicts_first: Whether the prediction of an ab initio step is printed before that step.
    """

    elements: list[str]
    nelm: int
    predicts_first: bool = False
    n_predictions: int = 0
    n_steps: int = 0
    finished: bool = False

    def machine_learned(self, *, before_ab_initio: bool) -> list[LeftOut]:
        """Return the steps since the last ab initio one."""
        own_predictions = 1 if before_ab_initio and self.predicts_first else 0
        count = max(0, self.n_predictions - own_predictions - self.n_steps)
        self.n_steps += count
        return [LeftOut(MACHINE_LEARNED)] * count

    def end(self) -> Steps:
        """Yield the last machine-learned steps, and a remark if the run did not finish."""
        yield from self.machine_learned(before_ab_initio=False)
        if not self.finished:
            yield CUT_SHORT


def read_outcar(path: Path, *, free_energy: bool) -> Steps:
    """Yield each ionic step of one run, or of several that were joined with `cat`.

    Args:
        free_energy: Whether the label is the free energy TOTEN, and not energy(sigma->0).
    """
    run: _Run | None = None
    lines: list[str] = []  # since the run or the latest electronic iteration began
    earlier_steps = 0
    iterations = 0
    with io.TextIOWrapper(open_bytes(path), encoding="utf-8", errors="replace") as file:
        for line in file:
            if line.startswith(" vasp.") or (run is not None and line.startswith(" POTCAR:")):
                if run is not None:
                    yield from run.end()
                    earlier_steps += run.n_steps
                run = None
                lines = []
            lines.append(line)
            iteration = _ITERATION.match(line.lstrip()) if "Iteration" in line else None
            is_prediction = "free  energy ML TOTEN" in line
            if run is None:
                if not (iteration or is_prediction or "free  energy   TOTEN" in line):
                    continue
                run, remarks = _run_of(lines, path)
                run.predicts_first = is_prediction
                yield from remarks

            if iteration:
                iterations = int(iteration[1])
                lines = []
            elif is_prediction:
                run.n_predictions += 1
                lines = []
            elif "energy  without entropy" in line and "ML energy" not in line and line.endswith("\n"):
                yield from run.machine_learned(before_ab_initio=True)
                place = f"{path}: frame {earlier_steps + run.n_steps}"
                yield _outcar_step(lines, run, place, iterations < run.nelm, free_energy)
                run.n_steps += 1
                lines = []
            elif "General timing and accounting" in line:
                run.finished = True
    if run is not None:
        yield from run.end()
    elif any(line.startswith((" vasp.", " POTCAR:")) for line in lines):
        yield CUT_SHORT
    else:
        raise UserError(f"{path} is not VASP's output, or is cut short. Copy it again.")


def _run_of(head: list[str], path: Path) -> tuple[_Run, list[Remark]]:
    """Parse the head of an OUTCAR, and return dpdata's warnings about it as remarks."""
    # VASP 6.3 and earlier omit the TITEL of a repeated potential. Without TITELs dpdata reads the POTCAR
    # lines, which name every potential twice.
    if sum("POTCAR:" in line for line in head) > 2 * sum("TITEL" in line for line in head):
        head = [line for line in head if "TITEL" not in line]
    try:
        with warnings.catch_warnings(record=True) as doubts:
            warnings.simplefilter("always", UserWarning)
            names, _, atom_types, nelm, _ = outcar.system_info(head, type_idx_zero=True)
    except _PARSE_ERRORS as error:
        raise UserError(
            f"{path} does not begin as an OUTCAR does, with its potentials, ions per type and NELM "
            f"({cause(error)}). Give the whole file, or the run's vasprun.xml."
        ) from error
    assert nelm is not None
    remarks = [Remark(str(doubt.message).rstrip(".")) for doubt in doubts]
    return _Run(elements_of_atoms(names, atom_types), nelm), remarks


def _outcar_step(
    lines: list[str], run: _Run, place: str, converged: bool, free_energy: bool
) -> ParsedFrame | LeftOut | UserError:
    """Parse the lines from a step's last electronic iteration to its energy(sigma->0)."""
    text = _OVERFLOWED_STRESS.sub("in kB" + " nan" * 6, _TOUCHING_MINUS.sub(" -", "".join(lines)))
    try:
        positions, cell, energy, forces, kilobars, _ = outcar.analyze_block(
            text.split("\n"), len(run.elements), run.nelm
        )
        if not forces:
            return LeftOut(NO_FORCES if converged else UNCONVERGED)
        if not cell:
            raise ValueError("it has no cell")
        parsed = dft_frame(
            run.elements,
            positions,
            cell[-3:],
            energy=energy if free_energy else float(lines[-1].rpartition("=")[2]),
            forces=forces,
            pressure=None if kilobars is None else kilobars * 0.1 * GPa,
        )
    except _PARSE_ERRORS as error:
        return _damaged(place, error) if converged else LeftOut(UNCONVERGED)
    return parsed if converged else LeftOut(UNCONVERGED, parsed)


def read_vasprun(path: Path, *, free_energy: bool) -> Steps:
    """Yield each ionic step. `free_energy` is as in `read_outcar`."""
    elements: list[str] | None = None
    parameters = ElementTree.Element("parameters")
    frame = 0
    for section in _sections(path):
        if isinstance(section, Remark):
            yield section
        elif section.tag == "parameters":
            parameters = section
        elif section.tag == "atominfo":
            try:
                names, atom_types = xml.analyze_atominfo(section)
                elements = elements_of_atoms(names, [number - 1 for number in atom_types])
            except _PARSE_ERRORS as error:
                raise _damaged(f"{path}: the list of atoms", error) from error
        elif section.tag == "structure" and "name" not in section.attrib:
            yield LeftOut(MACHINE_LEARNED)  # such steps stand outside any <calculation>
            frame += 1
        elif section.tag == "calculation":
            try:
                if elements is None:
                    raise ValueError("no list of atoms comes before it")
                yield _vasprun_step(section, elements, parameters, free_energy)
            except _PARSE_ERRORS as error:
                yield _damaged(f"{path}: frame {frame}", error)
            frame += 1


def _sections(path: Path) -> Iterator[ElementTree.Element | Remark]:
    """Yield each complete child of <modeling>, with only one in memory at a time."""
    parser: Any = ElementTree.XMLPullParser(("start", "end"))
    ancestors: list[ElementTree.Element] = []
    with open_bytes(path) as file:
        while lines := file.readlines(_XML_BYTES_AT_ONCE):
            try:
                parser.feed(_OVERFLOWED_NUMBER.sub(b" nan ", b"".join(lines)))
                events = list(parser.read_events())
            except (ElementTree.ParseError, LookupError, ValueError) as error:  # two for unknown encodings
                raise _damaged(str(path), error) from error
            for event, element in events:
                if event == "start":
                    ancestors.append(element)
                    continue
                ancestors.pop()
                if len(ancestors) == 1:
                    ancestors[0].remove(element)
                    yield element
    try:
        parser.close()
    except ElementTree.ParseError:
        yield CUT_SHORT


def _vasprun_step(
    step: ElementTree.Element, elements: list[str], parameters: ElementTree.Element, free_energy: bool
) -> ParsedFrame | LeftOut:
    """Parse one <calculation>."""
    if step.find("varray[@name='forces']") is None or step.find("energy/i[@name='e_fr_energy']") is None:
        return LeftOut(NO_FORCES)
    if not (iterations := step.findall("scstep")):
        return LeftOut(MACHINE_LEARNED)
    nelm = int(_number(parameters, ".//i[@name='NELM']"))
    fractions, cell, energy, forces, kilobars, converged = xml.analyze_calculation(step, nelm)
    # Unlike an OUTCAR's, this energy includes P·V, and dpdata leaves that in.
    pstress = float(parameters.findtext(".//i[@name='PSTRESS']", "0"))
    energy -= pstress * _VASP_KILOBAR * np.linalg.det(cell)
    if not free_energy:
        # VASP 5 writes a wrong e_0_energy for the step. That of the last iteration lacks dispersion terms,
        # as does the free energy beside it.
        last_extrapolated = _number(iterations[-1], "energy/i[@name='e_0_energy']")
        last_free = _number(iterations[-1], "energy/i[@name='e_fr_energy']")
        energy += last_extrapolated - last_free
    pressure = None
    if kilobars is not None:  # its two triangles differ by numerical noise
        pressure = (np.triu(kilobars) + np.triu(kilobars, 1).T) * (0.1 * GPa)
    parsed = dft_frame(elements, fractions @ cell, cell, energy=energy, forces=forces, pressure=pressure)
    return parsed if converged else LeftOut(UNCONVERGED, parsed)


def _number(element: ElementTree.Element, query: str) -> float:
    if (text := element.findtext(query)) is None:
        raise ValueError(f"it lacks {query}")
    return float(text)


def _damaged(place: str, error: Exception) -> UserError:
    return UserError(f"{place} is damaged ({cause(error)}). Copy the file again.")
