"""The table of errors with which a run ends."""

from collections.abc import Callable, Iterator

from dptrain.train.judge import AVERAGE, PLAIN
from dptrain.train.reporting.examination import QUANTITIES
from dptrain.train.reporting.validation import Results, examine_weights
from dptrain.train.run import Run

# The most atoms on which the last table spends time that the input has not asked for.
FINAL_ATOMS = {"training": 4_000, "validation": 40_000}


def final_table(run: Run, known: Results, interrupted: Callable[[], bool]) -> Iterator[str]:
    """Yield nothing if it is `interrupted`. The validation results of the last step may be `known`."""
    rows: dict[str, tuple[str, dict[str, float]]] = {}
    for kind in (PLAIN, AVERAGE) if run.config.training.enable_ema else (PLAIN,):
        for name, task in run.tasks.items():
            for part, data in (("training", task.training), ("validation", task.validation)):
                if data is None or (kind, part, task.validation is None) == (AVERAGE, "training", False):
                    continue
                result = known.get(kind, {}).get(name) if part == "validation" else None
                result = result or examine_weights(run, kind, task, data, interrupted, FINAL_ATOMS[part])
                if result is None:
                    return
                total = sum(system.n_frames for system in data.systems)
                frames = str(total) if result.n_frames == total else f"{result.n_frames} of {total}"
                rows[f"{name} {part}{', moving average' * (kind == AVERAGE)}".strip()] = frames, result.errors
    names = [f"{letter}:{mean}" for letter in "EFV" for mean in ("MAE", "RMSE")]
    names = [name for name in names if any(name in errors for _, errors in rows.values())]
    table = [["Final errors", "frames", *names], ["", "", *(QUANTITIES[name[0]].unit for name in names)]]
    for title, (frames, errors) in rows.items():
        table.append(
            [f"  {title}", frames, *(f"{1000 * errors[n]:.4g}" if n in errors else "-" for n in names)]
        )
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    for title, *cells in table:
        yield "  ".join([title.ljust(first), *map(str.rjust, cells, widths)])
