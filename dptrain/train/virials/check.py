"""Stopping a run whose virials contradict its forces in sign, in the order of shear terms or in size."""

from collections.abc import Sequence

import numpy as np

from dptrain.config.input import Input
from dptrain.config.multi_task import of_task
from dptrain.config.virials import OWN_ORDER
from dptrain.data.subsample import frames_with
from dptrain.data.system import System
from dptrain.graph.structure import Floats
from dptrain.train.virials.advice import (
    DataSection,
    Verdict,
    contradiction,
    partial_contradiction,
)
from dptrain.train.virials.match import AS_GIVEN, Interpretation
from dptrain.train.virials.pair_fit import VOIGT, Example, PairFit
from dptrain.train.virials.verdicts import (
    FITTED,
    Comparison,
    judge_by_analogy,
    judge_sources,
    judge_stretches,
    with_edges,
)

# The work of comparing virials, in the units of `data/subsample.py`.
_COMPARED = 100_000

# The fit explains a frame whose forces have at least this RMS, in eV/Å, if it leaves at most this share of
# their squares.
_SMALLEST_FORCE = 0.01
_MOST_UNEXPLAINED = 0.6


def check_virials(config: Input, training: Sequence[System], validation: Sequence[System], task: str) -> None:
    """Refuse virials that the forces clearly contradict, if the loss has a term for them."""
    has_term = config.loss.type == "ener" and "v" in config.loss.active_terms()
    if not has_term or not any(system.count("virial") for system in training):
        return
    examples = [example for _, example in with_edges(frames_with("force", training, FITTED))]
    if not examples:
        return
    fit = PairFit(examples, len(training[0].needs.type_map))
    if config.training.validation_fraction is None:
        sections = {"training_data": training, "validation_data": validation}
    else:
        sections = {"training_data": [*training, *validation]}
    known_types = _explained_types(fit, examples)
    _check_sections(
        [
            (DataSection(of_task(task, f"training.{name}"), systems), _compare(fit, systems, known_types))
            for name, systems in sections.items()
        ]
    )


def _check_sections(sections: Sequence[tuple[DataSection, Sequence[Comparison]]]) -> None:
    """Raise one error for all the wrong files, or else one for the first wrong part of a file."""
    judged = [judge_sources(comparisons) for _, comparisons in sections]
    all_verdicts = [verdict for verdicts, _ in judged for verdict in verdicts]
    suspects = _known_mistakes([section for section, _ in sections], all_verdicts)
    for verdicts, undecided in judged:
        verdicts += filter(None, (judge_by_analogy(source, suspects) for source in undecided))
    results = [(section, verdicts) for (section, _), (verdicts, _) in zip(sections, judged, strict=True)]
    if any(verdict.corrections for _, verdicts in results for verdict in verdicts):
        raise contradiction(results)
    for section, comparisons in sections:
        if (stretch := judge_stretches(comparisons)) is not None:
            raise partial_contradiction(*stretch, section)


def _known_mistakes(sections: Sequence[DataSection], verdicts: Sequence[Verdict]) -> list[Interpretation]:
    """Return the mistakes that were found or that the input corrects, if the fit can tell single frames."""
    if not any(verdict.is_sharp for verdict in verdicts):
        return []
    mistakes = {verdict.match.interpretation for verdict in verdicts if verdict.corrections}
    terms = OWN_ORDER.split()
    for convention in {system.convention for section in sections for system in section.systems}:
        mistakes.add(
            Interpretation(convention.sign, tuple(3 + terms.index(term) for term in convention.order))
        )
    return sorted(mistakes - {AS_GIVEN})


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


def _compare(fit: PairFit, systems: Sequence[System], known_types: set[int]) -> list[Comparison]:
    """Return the comparisons of the frames on which the fit has a say, in their stored order."""
    comparisons = []
    for sampled, example in with_edges(frames_with("virial", systems, _COMPARED)):
        labels = example.frame.labels
        atype = example.frame.structure.atype
        force, implied = fit.predict(example)
        is_explained = "force" in labels and _explains(force, labels["force"])
        if is_explained or known_types.issuperset(atype.tolist()):
            label = labels["virial"][VOIGT] / len(atype)
            comparisons.append(Comparison(sampled, label, implied, is_explained))
    return sorted(
        comparisons, key=lambda comparison: (comparison.sampled.system.source.name, comparison.sampled.row)
    )
