"""Stopping a run whose virials contradict its forces in sign, in the order of shear terms or in size."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dptrain.config.input import Input
from dptrain.config.multi_task import of_task
from dptrain.config.virials import OPPOSITE_SIGN, OWN_ORDER, OWN_SIGN, STRESS_UNITS
from dptrain.data.sample import FRAME_COST
from dptrain.data.stress import Sampled, frames_with
from dptrain.data.system import System
from dptrain.errors import UserError
from dptrain.graph.edges import find_edges
from dptrain.graph.structure import Floats
from dptrain.train.virials.advice import (
    CONFIRMATIONS,
    DataSection,
    Verdict,
    contradiction,
    partial_contradiction,
)
from dptrain.train.virials.match import AS_GIVEN, Match, match_virials
from dptrain.train.virials.pair_fit import CUTOFF, VOIGT, Example, PairFit

# The work, in the units of `data/sample.py`, of fitting forces and of comparing virials.
_FITTED = 15_000
_COMPARED = 100_000
_MOST_ATOMS = 3000  # of a frame, to bound the memory
_LARGEST_LABEL = 1e30  # the squares of larger ones could overflow

# The fit explains a frame whose forces have at least this RMS, in eV/Å, if it leaves at most this share of
# their squares.
_SMALLEST_FORCE = 0.01
_MOST_UNEXPLAINED = 0.6
# Labels that are this many times larger or smaller than the implied virials are in another unit.
_LARGEST_SCALE = 60.0
# A fit that misses their size by more than this factor is not trusted with their sign.
_USUAL_SCALE = 4.0
# By how much a fit to forces and virials together must get better when the virials are corrected.
_MISFIT_RATIO = 2.5
_MARGIN_FOR_SIGN = 0.1
_MARGIN_FOR_UNIT = 0.5
_FRAMES_OF_A_STRETCH = 24


class _Comparison(NamedTuple):
    """A frame's virial and the one that the forces imply, each (6,) in eV per atom.

    Attributes:
        is_explained: Whether the frame has forces of its own, which the fit reproduces.
    """

    sampled: Sampled
    label: Floats
    implied: Floats
    is_explained: bool


def check_virials(config: Input, training: Sequence[System], validation: Sequence[System], task: str) -> None:
    """Refuse virials that the forces clearly contradict, if the loss has a term for them."""
    if "v" not in config.loss.active_terms() or not any(system.count("virial") for system in training):
        return
    examples = [example for _, example in _examples(frames_with("force", training, _FITTED))]
    if not examples:
        return
    fit = PairFit(examples, len(training[0].needs.type_map))
    if config.training.validation_fraction is None:
        sections = {"training_data": training, "validation_data": validation}
    else:
        sections = {"training_data": [*training, *validation]}
    known_types = _explained_types(fit, examples)
    for name, systems in sections.items():
        section = DataSection(of_task(task, f"training.{name}"), systems)
        _check_section(_compare(fit, systems, known_types), section)


def _examples(frames: Iterable[Sampled]) -> Iterator[tuple[Sampled, Example]]:
    for sampled in frames:
        is_sane = all(np.abs(label).max() < _LARGEST_LABEL for label in sampled.frame.labels.values())
        if is_sane and len(sampled.frame.structure.atype) <= _MOST_ATOMS:
            with suppress(UserError):  # other checks report a faulty structure
                yield sampled, Example(sampled.frame, find_edges(sampled.frame.structure, CUTOFF))


def _explains(predicted: Floats, force: Floats) -> bool:
    mean_square = np.mean(force**2)
    residual = np.mean((predicted - force) ** 2)
    return bool(mean_square >= _SMALLEST_FORCE**2 and residual <= _MOST_UNEXPLAINED * mean_square)


def _explained_types(fit: PairFit, examples: Sequence[Example]) -> set[int]:
    """Return the types of the atoms in the frames whose forces the fit reproduces."""
    types: set[int] = set()
    for example in examples:
        if _explains(fit.predict(example)[0], example.frame.labels["force"]):
            types.update(example.frame.structure.atype.tolist())
    return types


def _compare(fit: PairFit, systems: Sequence[System], known_types: set[int]) -> list[_Comparison]:
    """Return the comparisons of the frames on which the fit has a say, in their stored order."""
    comparisons = []
    for sampled, example in _examples(frames_with("virial", systems, _COMPARED)):
        labels = example.frame.labels
        atype = example.frame.structure.atype
        force, implied = fit.predict(example)
        is_explained = "force" in labels and _explains(force, labels["force"])
        if is_explained or known_types.issuperset(atype.tolist()):
            label = labels["virial"][VOIGT] / len(atype)
            comparisons.append(_Comparison(sampled, label, implied, is_explained))
    return sorted(
        comparisons, key=lambda comparison: (comparison.sampled.system.source.name, comparison.sampled.row)
    )


def _check_section(comparisons: Sequence[_Comparison], section: DataSection) -> None:
    """Judge each source alone. Pool those that do not tell by their folder, and the rest together."""
    verdicts: list[Verdict] = []
    undecided = []
    for frames in _grouped(comparisons, _source_name):
        verdict = _judge([_source_name(frames[0])], frames)
        if verdict is None:
            undecided += frames
        else:
            verdicts.append(verdict)

    for pool_of in (_folder_and_convention, _convention):
        pools = _grouped(undecided, pool_of)
        undecided = []
        for frames in pools:
            verdict = _judge(sorted({_source_name(comparison) for comparison in frames}), frames)
            if verdict is None:
                undecided += frames
            else:
                verdicts.append(verdict)
    if any(verdict.corrections for verdict in verdicts):
        raise contradiction(verdicts, section)
    for frames in _grouped(comparisons, _source_name):
        _check_stretches(frames, section)


def _source_name(comparison: _Comparison) -> str:
    return comparison.sampled.system.source.name


def _convention(comparison: _Comparison) -> Hashable:
    return comparison.sampled.system.convention


def _folder_and_convention(comparison: _Comparison) -> Hashable:
    return Path(_source_name(comparison)).parent, _convention(comparison)


def _grouped(
    comparisons: Sequence[_Comparison], key: Callable[[_Comparison], Hashable]
) -> list[list[_Comparison]]:
    groups: dict[Hashable, list[_Comparison]] = {}
    for comparison in comparisons:
        groups.setdefault(key(comparison), []).append(comparison)
    return list(groups.values())


def _judge(sources: list[str], frames: Sequence[_Comparison]) -> Verdict | None:
    """Return what these frames show, or None if they do not tell."""
    explained = [comparison for comparison in frames if comparison.is_explained]
    if (match := _match(explained)) is not None and _is_certain(match, explained):
        return Verdict(sources, len(explained), match, _corrections(match, explained))
    # A strained perfect crystal has no forces. The fit still tells its shear terms apart, but it may be wrong
    # about the sign and size of an elastic constant.
    if (match := _match(frames)) is not None and match.interpretation.sign == 1:
        return Verdict(sources, len(frames), match, _corrections(match._replace(scale=1.0), frames))
    return None


def _is_certain(match: Match, frames: Sequence[_Comparison]) -> bool:
    """Whether no pair potential reconciles the forces with the sign and size of the virials as they are.

    Forces leave the elastic constants of a small cell open, so a fit to them alone can get those wrong.
    """
    is_rescaled = _is_in_other_unit(match)
    if match.interpretation.sign == 1 and not is_rescaled:
        return True
    if not is_rescaled and not 1 / _USUAL_SCALE < match.scale < _USUAL_SCALE:
        return False
    work = sum(len(comparison.sampled.frame.structure.atype) + FRAME_COST for comparison in frames)
    some = frames[:: 1 + work // _FITTED]
    examples = [example for _, example in _examples(comparison.sampled for comparison in some)]
    fit = PairFit(examples, len(some[0].sampled.system.needs.type_map))
    reordered = np.empty((len(some), 6))
    reordered[:, [0, 1, 2, *match.interpretation.order]] = [comparison.label for comparison in some]
    corrected = reordered * match.interpretation.sign / (match.scale if is_rescaled else 1)
    margin = _MARGIN_FOR_UNIT if is_rescaled else _MARGIN_FOR_SIGN
    return fit.misfit_with(reordered) > _MISFIT_RATIO * fit.misfit_with(corrected) + margin


def _is_in_other_unit(match: Match) -> bool:
    return not 1 / _LARGEST_SCALE < match.scale < _LARGEST_SCALE


def _match(frames: Sequence[_Comparison]) -> Match | None:
    return match_virials(
        np.array([comparison.label for comparison in frames]),
        np.array([comparison.implied for comparison in frames]),
    )


def _corrections(match: Match, frames: Sequence[_Comparison]) -> dict[str, str | None]:
    """Return the values of the keys that have to change. A key that confirms the data is not doubted."""
    stated = frames[0].sampled.system.convention
    corrections: dict[str, str | None] = {}
    if _is_in_other_unit(match):
        are_stresses = all(comparison.sampled.from_stress for comparison in frames)
        corrections["stress_unit"] = _nearest_unit(stated.unit_in_ev / match.scale) if are_stresses else None
    if match.interpretation.sign != 1:
        corrections["virial_sign"] = OPPOSITE_SIGN if stated.sign == 1 else OWN_SIGN
    if match.interpretation.order != AS_GIVEN.order:
        # The frames were compared after the stated order had moved their terms.
        terms = OWN_ORDER.split()
        really = {
            term: terms[component - 3]
            for term, component in zip(terms, match.interpretation.order, strict=True)
        }
        corrections["shear_order"] = " ".join(really[term] for term in stated.order)
    return {key: value for key, value in corrections.items() if getattr(stated, key) != CONFIRMATIONS[key]}


def _nearest_unit(size: float) -> str | None:
    """Return the unit of stress that is within a factor of three of `size` eV/Å³, if there is one."""
    distances = {unit: abs(math.log(own / size)) for unit, own in STRESS_UNITS.items()}
    nearest = min(distances, key=distances.__getitem__)
    return nearest if distances[nearest] < math.log(3) else None


def _check_stretches(frames: Sequence[_Comparison], section: DataSection) -> None:
    """Refuse a file that was joined from parts with different conventions, which no key can correct."""
    half = _FRAMES_OF_A_STRETCH // 2
    parts = [frames[start : start + 2 * half] for start in range(0, len(frames) - half, half)]
    parts += _grouped(frames, lambda comparison: comparison.sampled.system)
    for part in parts:
        verdict = _judge([_source_name(frames[0])], part) if len(part) < len(frames) else None
        if verdict is not None and verdict.corrections:
            raise partial_contradiction(verdict, part[0].sampled.row, part[-1].sampled.row, section)
