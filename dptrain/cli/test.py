"""The commands that report errors: `test` and `plot`."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from dptrain.cli.common import PATH, log, logged, read_plan
from dptrain.cli.options import (
    COMPILE,
    DATAFILE,
    HEAD,
    LABEL_KEYS,
    MODEL,
    SYSTEM,
    check_file,
    check_folder,
    check_picture,
    data_paths,
    data_section,
    open_model,
    virial_options,
)
from dptrain.errors import UserError

if TYPE_CHECKING:
    from dptrain.data.system import Needs, System

    # Opens the data, once the model has said what it needs of it.
    DataOpener = Callable[[Needs], list[System]]

_CURVE_FILE = "lcurve.out"


@click.command()
@MODEL
@SYSTEM
@DATAFILE
@click.option("--train-data", type=PATH, help="Test on the training data of this input.")
@click.option("--valid-data", type=PATH, help="Test on the validation data of this input.")
@click.option(
    "-n", "--numb-test", type=click.IntRange(0), default=0, help="Frames of each system; 0 for all."
)
@click.option("--shuffle-test", is_flag=True, help="Take them at random, not from the start.")
@click.option("-r", "--rand-seed", type=click.IntRange(0), help="The seed for that.")
@click.option(
    "-d", "--detail-file", type=PATH, help="Write labels and predictions to files with this prefix."
)
@click.option(
    "-a",
    "--atomic",
    is_flag=True,
    help="Compare atomic energies or values too; for a tensor, in place of the frames'.",
)
@click.option(
    "--worst", type=click.IntRange(0), default=5, show_default=True, help="Frames to name for each quantity."
)
@click.option(
    "--json",
    "json_file",
    type=PATH,
    is_flag=False,
    flag_value="test.json",
    metavar="[FILE]",
    help="Write the report as JSON too (default: test.json; - for standard output).",
)
@click.option(
    "--plot",
    type=PATH,
    is_flag=False,
    flag_value="test.png",
    metavar="[FILE]",
    help="Draw parity plots and error histograms, as .png, .pdf or .svg (default: test.png).",
)
@COMPILE
@LABEL_KEYS
@virial_options
@HEAD
@logged
def test(
    model: Path,
    numb_test: int,
    shuffle_test: bool,
    rand_seed: int | None,
    detail_file: Path | None,
    atomic: bool,
    worst: int,
    json_file: Path | None,
    plot: Path | None,
    compiled: bool,
    head: str | None,
    **data_options: Any,
) -> None:
    """Report a model's errors on labelled data."""
    if rand_seed is not None and not shuffle_test:
        log.info("--rand-seed has no effect without --shuffle-test.")
    open_systems = _data_opener(head, **data_options)
    if detail_file is not None:
        check_folder(detail_file.parent)
    if json_file is not None and json_file != Path("-"):
        _check_json_file(json_file)
    if plot is not None:
        check_picture(plot)

    import numpy as np

    from dptrain.deploy.workload import prepare_for
    from dptrain.evaluation.test import test_systems

    predictor, needs, model = open_model(model, head)
    systems = open_systems(needs)
    prepare_for(predictor, model, systems, compiled=compiled, limit=numb_test)
    test_systems(
        predictor,
        systems,
        limit=numb_test,
        shuffle=np.random.default_rng(rand_seed) if shuffle_test else None,
        detail=detail_file,
        atomic=atomic,
        n_worst=worst,
        json_file=json_file,
        picture=plot,
        model_name=str(model),
    )


def _check_json_file(path: Path) -> None:
    """Refuse to overwrite anything but an earlier report. Inputs are JSON too, and a slip would cost one."""
    check_file(path)
    if path.exists():
        with path.open("rb") as file:
            start = file.read(100)
        if start and b'"dptrain_test"' not in start:
            raise UserError(f"{path} exists, and is no report of `dptrain test`. Name another file.")


def _data_opener(
    head: str | None,
    system: str | None,
    datafile: Path | None,
    train_data: Path | None,
    valid_data: Path | None,
    **data_flags: Any,
) -> "DataOpener":
    """Check the options that name the data now, and return what opens it once the model is known."""
    from dptrain.data.datasets import Dataset

    if sum(option is not None for option in (system, datafile, train_data, valid_data)) > 1:
        raise click.UsageError("Give only one of --system, --datafile, --train-data and --valid-data.")
    input_path = train_data or valid_data
    if input_path is None:
        section = data_section(data_paths(system, datafile), **data_flags)
        return lambda needs: _checked(Dataset(section, needs).systems(needs))
    for key, value in data_flags.items():
        if value:
            flag = "--" + key.replace("_", "-").removesuffix("s")  # label_keys comes from --label-key
            raise click.UsageError(f"With an input, set {key} there in place of {flag}.")
    return _input_data_opener(input_path, head, wants_training=train_data is not None)


def _input_data_opener(input_path: Path, head: str | None, *, wants_training: bool) -> "DataOpener":
    """Return what opens the training or the validation data of an input, divided as a run divides it."""
    from dptrain.config.input import SINGLE_TASK
    from dptrain.data.datasets import Dataset

    plan, _ = read_plan(input_path, pretrain_script=True)  # the nets may be left to a pretrained model
    task = head if plan.is_multi_task else SINGLE_TASK
    if task not in plan.tasks:
        raise UserError(f"{input_path} has the tasks {', '.join(plan.tasks)}. Pick one with --head.")
    training = plan.tasks[task].training
    from_training_data = wants_training or training.validation_fraction is not None
    section = training.training_data if from_training_data else training.validation_data
    if section is None:
        raise UserError(f"{input_path} has no training.validation_data.")

    def open_systems(needs: "Needs") -> list["System"]:
        dataset = Dataset(section, needs, root=input_path.parent)
        if not from_training_data:
            return _checked(dataset.systems(needs))
        trained_on, held_out = dataset.divided(needs, training)
        return _checked(trained_on if wants_training else held_out)

    return open_systems


def _checked(systems: list["System"]) -> list["System"]:
    """Return the systems, unless they do not suit the model or hold bad values."""
    from dptrain.data.find import check_fit, check_values

    check_fit(systems)
    check_values(systems)
    return systems


@click.command()
@click.argument("runs", metavar="[RUN]...", type=PATH, nargs=-1)
@click.option(
    "-o", "--output", type=PATH, default="lcurve.png", show_default=True, help=".png, .pdf or .svg."
)
@click.option("--label", "labels", multiple=True, help="A run's name in the legend; once for each run.")
@click.option(
    "--average", type=click.IntRange(1, 10**9), default=1, help="Draw the mean of each N rows.", metavar="N"
)
@click.option("--log-steps", is_flag=True, help="Put the steps on a logarithmic axis too.")
@click.option(
    "--watch", type=click.IntRange(1, 86400), metavar="SECONDS", help="Redraw this often, until Ctrl-C."
)
@logged
def plot(
    runs: tuple[Path, ...],
    output: Path,
    labels: tuple[str, ...],
    average: int,
    log_steps: bool,
    watch: int | None,
) -> None:
    """Draw the learning curves of each RUN: a folder (default: this one), or its lcurve.out."""
    runs = runs or (Path(),)
    if labels and len(labels) != len(runs):
        raise click.UsageError(f"Give --label once for each of the {len(runs)} runs, or not at all.")
    files = [run / _CURVE_FILE if run.is_dir() else run for run in runs]
    for file in files:
        if not file.exists():
            raise UserError(f"There is no {file}. Give a run's folder, or the file that disp_file names.")
    check_picture(output)
    names = labels or [_run_name(file) for file in files]

    from dptrain.evaluation.curves import NamedCurve, draw_curves, read_curve

    def draw() -> bool:
        """Draw the runs that have rows, and return whether there are any."""
        curves = [read_curve(file) for file in files]
        started = []
        for name, file, curve in zip(names, files, curves, strict=True):
            if curve:
                started.append(NamedCurve(name, curve))
            else:
                log.warning(f"{file} has no rows yet.")
        if started:
            draw_curves(output, started, average=average, log_steps=log_steps)
            log.info(f"Wrote {output}.")
        return bool(started)

    if watch is None:
        if not draw():
            raise UserError("There is nothing to draw. A run writes its first row after step 1.")
        return
    with suppress(KeyboardInterrupt):
        while True:
            draw()
            time.sleep(watch)


def _run_name(file: Path) -> str:
    """Return a curve's name in the legend: its folder, or its file if that has a name of its own."""
    if file.name != _CURVE_FILE:
        return str(file)
    return str(file.parent) if file.parent.name else file.parent.resolve().name
