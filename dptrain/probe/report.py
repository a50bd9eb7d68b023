"""Running all probes on a model, and writing what they find: a verdict, JSON, a picture and structures."""

import json
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import ase.io
import numpy as np
from ase import Atoms

from dptrain.data.system import System
from dptrain.deploy.predictor import Predictor
from dptrain.errors import UserError
from dptrain.files import replacing, set_aside
from dptrain.probe.crystal import probe_crystal
from dptrain.probe.curves import MOST_PAIRED_TYPES, probe_dimers, probe_scaling
from dptrain.probe.dynamics import probe_dynamics
from dptrain.probe.subject import LEVELS, Finding, Level, Sample, Subject, choose_frames

log = logging.getLogger(__name__)

FORMAT = 1  # of the JSON
REPORT = "probe.json"
_PICTURE = "probe.png"
_STRUCTURES = "to_label.xyz"
_MOST_CRYSTALS = 8
_TITLES = {
    "dimers": "Dimers",
    "scaling": "Compression and expansion",
    "crystals": "Crystals",
    "dynamics": "Hot molecular dynamics",
}


class ProbeOptions(NamedTuple):
    """How far the probes go.

    Attributes:
        n_frames: The most frames of the data that are scaled, and that dynamics start from.
        picoseconds: The length of each run of dynamics; 0 for none.
        temperature: That of the dynamics in K, or None to take it from each frame.
    """

    n_frames: int
    picoseconds: float
    temperature: float | None


def probe_model(
    predictor: Predictor, model_name: str, systems: Sequence[System], options: ProbeOptions, folder: Path
) -> Level:
    """Log each finding as it is made, write the files into `folder`, and return the verdict."""
    subject = Subject(predictor)
    sample = Sample([], [], list(range(len(predictor.type_map))))
    if systems:
        sample = choose_frames(subject, systems, options.n_frames)
    else:
        log.info("Without data, only dimers are probed. Give frames with --system for the other probes.")
    if len(sample.types) > MOST_PAIRED_TYPES:
        log.info(f"Of these {len(sample.types)} elements, each is paired only with itself.")

    crystals = (probe_crystal(subject, frame) for frame in sample.lowest[:_MOST_CRYSTALS])
    starts = sample.typical if options.picoseconds else []
    pending: dict[str, Iterable[Finding]] = {
        "dimers": probe_dimers(subject, sample.types),
        "scaling": (probe_scaling(subject, frame) for frame in sample.typical),
        "crystals": filter(None, crystals),
        "dynamics": (
            probe_dynamics(subject, frame, options.picoseconds, options.temperature) for frame in starts
        ),
    }
    findings = {kind: list(_logged(_TITLES[kind], of_kind)) for kind, of_kind in pending.items()}
    levels = [finding.level for of_kind in findings.values() for finding in of_kind]
    if not levels:
        raise UserError("There is nothing to probe: the model excludes every pair of its types.")
    verdict = max(levels, key=LEVELS.index)

    folder.mkdir(parents=True, exist_ok=True)
    written = [_write_json(folder / REPORT, findings, model_name, verdict)]
    written += _write_structures(folder / _STRUCTURES, findings)
    if find_spec("matplotlib") is None:
        log.info("The curves are not drawn, since that needs matplotlib: pip install matplotlib")
    else:
        from dptrain.probe.picture import draw_findings

        draw_findings(folder / _PICTURE, findings, _TITLES, f"{model_name}: {verdict}")
        written.append(folder / _PICTURE)
    log.info(f"Wrote {', '.join(map(str, written))}.")
    for line in _verdict_lines(levels, has_core=predictor.model.core is not None):
        log.info(line)
    return verdict


def _logged(title: str, findings: Iterable[Finding]) -> Iterator[Finding]:
    for number, finding in enumerate(findings):
        if number == 0:
            log.info(title)
        level = "FAIL" if finding.level == "fail" else finding.level
        log.info(f"  {level:<9}{finding.name}: {finding.message}.")
        yield finding


def _verdict_lines(levels: Sequence[Level], *, has_core: bool) -> Iterator[str]:
    if "fail" not in levels:
        warnings = f", {levels.count('warning')} of them with a warning" if "warning" in levels else ""
        yield f"Verdict: the model passes all {len(levels)} probes{warnings}."
        return
    yield f"Verdict: the model FAILS {levels.count('fail')} of {len(levels)} probes. Do not simulate with it."
    core = "" if has_core else " with model.repulsive_core: true"
    yield f"Label the structures in {_STRUCTURES}, add them to the data, and train again{core}."


def _write_json(path: Path, findings: Mapping[str, list[Finding]], model_name: str, verdict: Level) -> Path:
    content: dict[str, Any] = {"dptrain_probe": FORMAT, "model": model_name, "verdict": verdict}
    for kind, of_kind in findings.items():
        content[kind] = [
            {"name": finding.name, "level": finding.level, "message": finding.message}
            | {key: _plain(value) for key, value in finding.values.items()}
            for finding in of_kind
        ]
    with replacing(path) as scratch:
        scratch.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")
    return path


def _plain(value: Any) -> Any:
    """Return arrays as lists, with null in place of NaN, which JSON lacks."""
    return np.ma.masked_invalid(value).tolist() if isinstance(value, np.ndarray) else value


def _write_structures(path: Path, findings: Mapping[str, list[Finding]]) -> list[Path]:
    """Write the structures to label, without the model's results. Those of an earlier probe are kept."""
    set_aside(path)  # the user may have labelled it in place
    structures = []
    for kind, of_kind in findings.items():
        for finding in of_kind:
            for atoms in finding.to_label:
                bare = Atoms(atoms.numbers, atoms.positions, cell=atoms.cell, pbc=atoms.pbc)
                bare.info = atoms.info | {
                    "config_type": f"probe_{kind}",
                    "fault": finding.message.replace("Å", "A"),
                }
                if "aparam" in atoms.arrays:
                    bare.arrays["aparam"] = atoms.arrays["aparam"]
                structures.append(bare)
    if not structures:
        return []
    with replacing(path) as scratch:
        ase.io.write(scratch, structures, format="extxyz")
    return [path]
