"""`dptrain test`"""

from pathlib import Path
from typing import Any

import click

from dptrain.cli.common import HEAD, PATH, log, logged
from dptrain.errors import UserError


@click.command()
@click.option("-m", "--model", type=PATH, default="frozen_model", help="A frozen model or a checkpoint.")
@click.option("-s", "--system", help="A folder to search for systems (default: this one).")
@click.option("-f", "--datafile", type=PATH, help="A file that lists one system on each line.")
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
@click.option("-a", "--atomic", is_flag=True, help="Compare atomic energies too.")
@click.option("--compile", "compiled", is_flag=True, help="Compile the model first; worth it on large sets.")
@HEAD
@logged
def test(
    model: Path,
    numb_test: int,
    shuffle_test: bool,
    rand_seed: int | None,
    detail_file: Path | None,
    atomic: bool,
    compiled: bool,
    head: str | None,
    **sources: Any,
) -> None:
    """Report a model's errors on labelled data."""
    if rand_seed is not None and not shuffle_test:
        log.info("--rand-seed has no effect without --shuffle-test.")
    paths, patterns = _data_paths(**sources)

    import numpy as np

    from dptrain.data.find import find_systems
    from dptrain.data.system import Needs
    from dptrain.deploy.predictor import open_predictor
    from dptrain.deploy.test import test_systems

    predictor = open_predictor(model, head=head, compiled=compiled)
    systems = find_systems(paths, Needs.of(predictor.model.config), patterns)
    shuffle = np.random.default_rng(rand_seed) if shuffle_test else None
    test_systems(predictor, systems, limit=numb_test, shuffle=shuffle, detail=detail_file, atomic=atomic)


def _data_paths(
    system: str | None, datafile: Path | None, train_data: Path | None, valid_data: Path | None
) -> tuple[list[str], list[str] | None]:
    """Return the folders to search, and any `rglob_patterns`."""
    if sum(each is not None for each in (system, datafile, train_data, valid_data)) > 1:
        raise click.UsageError("Give only one of --system, --datafile, --train-data and --valid-data.")
    if datafile is not None:
        lines = datafile.read_text(encoding="utf-8-sig", errors="replace").splitlines()
        return [line.strip() for line in lines if line.strip()], None
    if (input_path := train_data or valid_data) is None:
        return [system or "."], None

    from dptrain.config.load import load_input

    training = load_input(input_path)[0].training
    data = training.training_data if train_data else training.validation_data
    if data is None:
        raise UserError(f"{input_path} has no training.validation_data.")
    return [str(input_path.parent / path) for path in data.systems], data.rglob_patterns
