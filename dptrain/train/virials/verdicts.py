"""Judging the virials of each file or folder, alone or pooled with others, against the implied ones."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dptrain.config.virials import OPPOSITE_SIGN, OWN_ORDER, OWN_SIGN, STRESS_UNITS
from dptrain.data.convention import AS_READ, Convention
from dptrain.data.subsample import FRAME_COST, Sampled
from dptrain.errors import UserError
from dptrain.graph.edges import find_edges
from dptrain.graph.structure import Floats
from dptrain.train.virials.advice import (
    CONFIRMATIONS,
    Verdict,
)
from dptrain.train.virials.match import (
    AS_GIVEN,
    INTERPRETATIONS,
    Interpretation,
    Match,
    alignments,
    match_virials,
)
from dptrain.train.virials.pair_fit import CUTOFF, Example, PairFit

# The work of a fit, in the units of `data/subsample.py`.
FITTED = 15_000
_MOST_ATOMS = 3000  # of a frame, to bound the memory
_LARGEST_LABEL = 1e30  # the squares of larger ones could overflow

# Labels that are this many times larger or smaller than the implied virials are in another unit.
_LARGEST_SCALE = 60.0
# A fit that misses their size by more than this factor is not trusted with their sign.
_USUAL_SCALE = 4.0
# By how much a fit to forces and virials together must get better when the virials are corrected.
_MISFIT_RATIO = 2.5
_MARGIN_FOR_SIGN = 0.1
_MARGIN_FOR_UNIT = 0.5
_FRAMES_OF_A_STRETCH = 24

# A few frames lean to an interpretation if it aligns them at least this well with the implied virials, and as
# given they align at most that well. That counts only where the fit aligns this share of all judged frames.
_ALIGNED = 0.8
_UNALIGNED = 0.3
_SHARP_SHARE = 0.8
# A source that is aligned by this much better without a pool's correction is left out of its verdict.
_CLEAR_LEAD = 0.4
# Frames that lean the same way are judged apart if they are this share of a pool, which chance cannot give.
_LEANING_SHARE = 1 / 3


class Comparison(NamedTuple):
    """A frame's virial and the one that the forces imply, each (6,) in eV per atom.

    Attributes:
        is_explained: Whether the frame has forces of its own, which the fit reproduces.
    """

    sampled: Sampled
    label: Floats
    implied: Floats
    is_explained: bool


Frames = Sequence[Comparison]


def with_edges(frames: Iterable[Sampled]) -> Iterator[tuple[Sampled, Example]]:
    """Find the pairs of those frames that a fit can take."""
    for sampled in frames:
        is_sane = all(np.abs(label).max() < _LARGEST_LABEL for label in sampled.frame.labels.values())
        if is_sane and len(sampled.frame.structure.atype) <= _MOST_ATOMS:
            with suppress(UserError):  # other checks report a faulty structure
                yield sampled, Example(sampled.frame, find_edges(sampled.frame.structure, CUTOFF))


def judge_sources(comparisons: Frames) -> tuple[list[Verdict], list[Frames]]:
    """Return the verdicts, and the frames of each source that has none.

    Each source is judged alone first. Those that do not tell are pooled by the folders above them, from the
    innermost outwards.
    """
    verdicts = []
    undecided = []
    for source in _by_source(comparisons):
        if (verdict := _judge(source)) is None:
            undecided.append(source)
        else:
            verdicts.append(verdict)

    deepest = max((len(_folders(source)) for source in undecided), default=0)
    for depth in range(deepest, -1, -1):
        pools: dict[Hashable, list[Frames]] = {}
        for source in undecided:
            pools.setdefault((_folders(source)[:depth], _convention(source)), []).append(source)
        found = [verdict for pool in pools.values() if len(pool) > 1 and (verdict := _judge_pool(pool))]
        judged = {name for verdict in found for name in verdict.sources}
        undecided = [source for source in undecided if _name(source) not in judged]
        verdicts += found
    return verdicts, undecided


def judge_by_analogy(source: Frames, suspects: Iterable[Interpretation]) -> Verdict | None:
    """Return a verdict on a source that is too small for one, if it leans to a mistake that others have."""
    if _convention(source) != AS_READ:
        return None
    as_given = _alignment(source, AS_GIVEN)
    for suspect in suspects:
        as_suspected = _alignment(source, suspect)
        if as_given <= _UNALIGNED and as_suspected >= _ALIGNED:
            return _verdict(source, Match(suspect, as_suspected, as_given, 1.0))
    return None


def judge_stretches(comparisons: Frames) -> tuple[Verdict, int, int] | None:
    """Return the verdict on a wrong part of a file, with its first and last frame, if there is one."""
    half = _FRAMES_OF_A_STRETCH // 2
    for source in _by_source(comparisons):
        parts = [source[start : start + 2 * half] for start in range(0, len(source) - half, half)]
        parts += _grouped(source, lambda comparison: comparison.sampled.system)
        parts.append(_leaning_together([[comparison] for comparison in source]))
        for part in parts:
            verdict = _judge(part) if len(part) < len(source) else None
            if verdict is not None and verdict.corrections:
                return verdict, part[0].sampled.row, part[-1].sampled.row
    return None


def _judge_pool(pool: Sequence[Frames]) -> Verdict | None:
    """Judge small sources together, without those that clearly differ from the rest."""
    verdict = _judge(_joined(pool))
    if verdict is None:
        return _judge(_leaning_together(pool))
    found = verdict.match.interpretation
    return verdict._replace(sources=[_name(source) for source in pool if not _differs(source, found)])


def _differs(source: Frames, found: Interpretation) -> bool:
    """Tell whether a source goes against a pool's interpretation, with or without forces of its own."""
    as_found = alignments(*_tensors(source), found).mean()
    as_given = alignments(*_tensors(source), AS_GIVEN).mean()
    return bool(as_found < -_CLEAR_LEAD or as_given - as_found > _CLEAR_LEAD)


def _leaning_together(groups: Sequence[Frames]) -> Frames:
    """Return the frames of the groups that lean to the most common mistake, if they are many."""
    doubtful = [group for group in groups if _alignment(group, AS_GIVEN) <= _UNALIGNED]
    least = _LEANING_SHARE * sum(map(len, groups))
    if sum(map(len, doubtful)) < least:
        return []
    candidates = (
        _joined([group for group in doubtful if _alignment(group, mistake) >= _ALIGNED])
        for mistake in INTERPRETATIONS
    )
    most = max(candidates, key=len)
    return most if len(most) >= least else []


def _alignment(frames: Frames, interpretation: Interpretation) -> float:
    """Return the mean alignment of the frames with forces of their own, or NaN if there are none."""
    explained = [comparison for comparison in frames if comparison.is_explained]
    return float(alignments(*_tensors(explained), interpretation).mean()) if explained else math.nan


def _judge(frames: Frames) -> Verdict | None:
    """Return what these frames show, or None if they do not tell."""
    explained = [comparison for comparison in frames if comparison.is_explained]
    match = match_virials(*_tensors(explained))
    if match is not None and _is_certain(match, explained):
        return _verdict(explained, match)
    # A strained perfect crystal has no forces. The fit still tells its shear terms apart, but it may be wrong
    # about the sign and size of an elastic constant.
    match = match_virials(*_tensors(frames))
    if match is not None and match.interpretation.sign == 1:
        return _verdict(frames, match._replace(scale=1.0))
    return None


def _verdict(frames: Frames, match: Match) -> Verdict:
    aligned = alignments(*_tensors(frames), match.interpretation) >= _ALIGNED
    sources = [_name(source) for source in _by_source(frames)]
    return Verdict(sources, len(frames), match, _corrections(match, frames), aligned.mean() >= _SHARP_SHARE)


def _is_certain(match: Match, frames: Frames) -> bool:
    """Tell whether no pair potential fits both the forces and the given sign and size of the virials.

    Forces leave the elastic constants of a small cell open, so a fit to them alone can get those wrong.
    """
    is_rescaled = _is_in_other_unit(match)
    if match.interpretation.sign == 1 and not is_rescaled:
        return True
    if not is_rescaled and not 1 / _USUAL_SCALE < match.scale < _USUAL_SCALE:
        return False
    work = sum(len(comparison.sampled.frame.structure.atype) + FRAME_COST for comparison in frames)
    some = frames[:: 1 + work // FITTED]
    examples = [example for _, example in with_edges(comparison.sampled for comparison in some)]
    fit = PairFit(examples, len(some[0].sampled.system.needs.type_map))
    labels, _ = _tensors(some)
    reordered = match.interpretation.reordered(labels)
    corrected = reordered * match.interpretation.sign / (match.scale if is_rescaled else 1)
    margin = _MARGIN_FOR_UNIT if is_rescaled else _MARGIN_FOR_SIGN
    return fit.misfit_with(reordered) > _MISFIT_RATIO * fit.misfit_with(corrected) + margin


def _is_in_other_unit(match: Match) -> bool:
    return not 1 / _LARGEST_SCALE < match.scale < _LARGEST_SCALE


def _corrections(match: Match, frames: Frames) -> dict[str, str | None]:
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


def _tensors(frames: Frames) -> tuple[Floats, Floats]:
    """Return the labels and the implied virials, each as (frames, 6)."""
    labels = np.array([comparison.label for comparison in frames])
    return labels, np.array([comparison.implied for comparison in frames])


def _name(source: Frames) -> str:
    return source[0].sampled.system.source.name


def _folders(source: Frames) -> tuple[str, ...]:
    return Path(_name(source)).parent.parts


def _convention(source: Frames) -> Convention:
    return source[0].sampled.system.convention


def _joined(groups: Iterable[Frames]) -> Frames:
    return [comparison for group in groups for comparison in group]


def _by_source(comparisons: Frames) -> list[Frames]:
    return _grouped(comparisons, lambda comparison: comparison.sampled.system.source.name)


def _grouped(comparisons: Frames, key: Callable[[Comparison], Hashable]) -> list[Frames]:
    groups: dict[Hashable, list[Comparison]] = {}
    for comparison in comparisons:
        groups.setdefault(key(comparison), []).append(comparison)
    return list(groups.values())
