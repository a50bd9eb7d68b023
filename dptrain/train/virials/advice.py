"""The messages on virials that contradict the forces, with the keys that correct or confirm them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from dptrain.config.virials import OWN_ORDER, OWN_SIGN, OWN_UNIT
from dptrain.data.faults import listed
from dptrain.data.stress import input_line
from dptrain.data.system import System
from dptrain.errors import UserError
from dptrain.train.virials.match import Match

CONFIRMATIONS = {"stress_unit": OWN_UNIT, "virial_sign": OWN_SIGN, "shear_order": OWN_ORDER}


class DataSection(NamedTuple):
    """A data section of the input: its dotted path, and its systems."""

    key: str
    systems: Sequence[System]


class Verdict(NamedTuple):
    """What the frames of some files or folders show.

    Attributes:
        corrections: The keys that would make them agree with the forces. A unit is None if none would.
        is_sharp: Whether the fit is so good on these frames that a single frame can be told apart.
    """

    sources: list[str]
    n_frames: int
    match: Match
    corrections: dict[str, str | None]
    is_sharp: bool


def contradiction(results: Sequence[tuple[DataSection, Sequence[Verdict]]]) -> UserError:
    """Return the error for whole files or folders, given the verdicts on each section of the input."""
    lines = []
    unjudged = []
    for section, verdicts in results:
        if wrong := [verdict for verdict in verdicts if verdict.corrections]:
            lines += _advice(wrong, section)
        judged = {source for verdict in verdicts for source in verdict.sources}
        sources = {system.source.name for system in section.systems if system.count("virial")}
        unjudged += sorted(sources - judged)
    if unjudged:
        lines.append(
            f"The forces do not tell about {listed(unjudged)}. Where those were written in the same way, "
            "correct them too."
        )
    return UserError("\n".join(lines))


def _advice(wrong: Sequence[Verdict], section: DataSection) -> list[str]:
    first = wrong[0]
    more = f" and {len(first.sources) - 1} more" if len(first.sources) > 1 else ""
    lines = [f"The virials of {first.sources[0]}{more} {_symptom(first)}."]
    if n_others := sum(len(verdict.sources) for verdict in wrong[1:]):
        lines.append(f"Those of {n_others} other files or folders disagree with their forces too.")
    if any(None in verdict.corrections.values() for verdict in wrong):
        lines.append("A virial is −stress · volume of the whole cell, in eV. Correct the data.")
    else:
        lines.append(f"To correct them, set in {section.key}\n  {_settings(wrong, section, confirm=False)}")
    confirmation = _settings(wrong, section, confirm=True)
    # A correction that the input should not have made is taken back by the very keys that confirm.
    if confirmation not in lines[-1]:
        lines.append(f"If they are right, confirm that with\n  {confirmation}")
    return lines


def partial_contradiction(verdict: Verdict, first: int, last: int, section: DataSection) -> UserError:
    """Return the error for the frames from `first` to `last` of one file or folder."""
    return UserError(
        f"The virials of frames {first} to {last} of {verdict.sources[0]} {_symptom(verdict)}.\n"
        "That does not hold for all of its frames, so it may have been joined from parts. Store each part "
        f"by itself; {' and '.join(verdict.corrections)} can then correct it.\n"
        f"If they are right, confirm that in {section.key} with\n"
        f"  {_settings([verdict], section, confirm=True)}"
    )


def _symptom(verdict: Verdict) -> str:
    match = verdict.match
    symptoms = {
        "stress_unit": f"are about {match.scale:.3g} times those that the forces imply",
        "virial_sign": "have the opposite sign of those that the forces imply",
        "shear_order": "have their shear terms in another order than the forces imply",
    }
    text = ", and ".join(symptoms[key] for key in verdict.corrections)
    if verdict.corrections.keys() == {"stress_unit"}:
        return text
    return (
        f"{text} (over {verdict.n_frames} frames, they correlate by {match.correlation_as_given:.2f} as "
        f"they are read, and by {match.correlation:.2f} once corrected)"
    )


def _settings(wrong: Sequence[Verdict], section: DataSection, *, confirm: bool) -> str:
    """Return the keys as they should stand in the input, with what it says of other files kept."""
    conventions = {
        system.source.name: system.convention for system in section.systems if system.count("virial")
    }
    lines = []
    for key, confirmation in CONFIRMATIONS.items():
        changes = {
            source: confirmation if confirm else verdict.corrections[key]
            for verdict in wrong
            if key in verdict.corrections
            for source in verdict.sources
        }
        if changes:
            values = {
                source: getattr(convention, key) for source, convention in conventions.items()
            } | changes
            lines.append(input_line(key, _shortest_form(values)))
    return ", ".join(lines)


def _shortest_form(values: Mapping[str, str | None]) -> str | dict[str, str] | None:
    """Return one value if all sources have it, and else a table of files and whole folders."""
    if len(set(values.values())) == 1:
        return next(iter(values.values()))
    below: dict[Path, list[str | None]] = {}
    for source, value in values.items():
        for folder in Path(source).parents:
            below.setdefault(folder, []).append(value)
    uniform = {folder for folder, own in below.items() if len(own) > 1 and len(set(own)) == 1}
    table = {}
    for source, value in values.items():
        if value is not None:
            # The nearest folder only, so that data which is added elsewhere later is not changed unseen.
            folder = Path(source).parent
            table[str(folder).removesuffix("#") if folder in uniform and folder.name else source] = value
    return table
