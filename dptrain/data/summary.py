"""The table of systems that is printed before training."""

from collections import Counter
from collections.abc import Mapping

from dptrain.data.sampling import Sampler
from dptrain.data.system import System

_FIRST_ROWS, _LAST_ROWS = 15, 5
_NAME_WIDTH = 48
_HEADER = ("system", "atoms", "frames", "batch", "probability", "periodic", "labels")


def describe(title: str, sampler: Sampler) -> list[str]:
    """Return the lines of a table with a row per system, or the first and last few, and the totals."""
    systems = sampler.systems
    hidden = len(systems) - _FIRST_ROWS - _LAST_ROWS
    rows: list[tuple[str, ...]] = [_HEADER]
    if hidden > 1:
        rows += [_row(sampler, number) for number in range(_FIRST_ROWS)]
        rows.append((f"... {hidden} more", *[""] * (len(_HEADER) - 1)))
        rows += [_row(sampler, number) for number in range(-_LAST_ROWS, 0)]
    else:
        rows += [_row(sampler, number) for number in range(len(systems))]

    n_frames = sum(system.n_frames for system in systems)
    label_counts: Counter[str] = Counter()
    for system in systems:
        label_counts.update(system.label_counts)
    rows.append(("total", "", str(n_frames), "", "", "", _labels(label_counts, n_frames)))

    name_width, *widths, _ = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = [f"{title}: {len(systems)} system{'' if len(systems) == 1 else 's'}"]
    if sampler.pooling:
        lines[0] += f", drawn together in batches of {sampler.pooling}"
    for name, *cells, labels in rows:
        lines.append("  ".join(["", name.ljust(name_width), *map(str.rjust, cells, widths), labels]).rstrip())
    if n_weighted := sum(system.count("label_weights") for system in systems):
        lines.append(f"  Weights in the data scale the loss of {n_weighted} of these frames.")
    return lines


def _row(sampler: Sampler, number: int) -> tuple[str, ...]:
    system = sampler.systems[number]
    return (
        # The end of a path is what tells systems apart.
        system.name if len(system.name) <= _NAME_WIDTH else "..." + system.name[3 - _NAME_WIDTH :],
        str(system.n_atoms),
        str(system.n_frames),
        "-" if sampler.pooling else str(sampler.batch_sizes[number]),
        f"{sampler.probabilities[number]:#.3g}",
        _periodicity(system),
        _labels(system.label_counts, system.n_frames),
    )


def _periodicity(system: System) -> str:
    if system.count("box") == system.n_frames and not system.count("pbc"):
        return "yes"
    return "partly" if system.periodic else "no"


def _labels(counts: Mapping[str, int], n_frames: int) -> str:
    """List the labels, with the number of frames for any that some frames lack."""
    return ", ".join(name if n == n_frames else f"{name} ({n})" for name, n in counts.items()) or "none"
