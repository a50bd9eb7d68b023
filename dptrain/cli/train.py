"""`dptrain train`"""

import os
from pathlib import Path

import click

from dptrain.cli.common import PATH, logged, read_training_input
from dptrain.errors import UserError


def _refuse(context: click.Context, option: click.Parameter, value: object) -> None:
    if value:
        raise click.UsageError(
            f"{option.opts[-1]} is not supported. --init-model starts from a model's weights."
        )


@click.command()
@click.argument("input_path", metavar="INPUT", type=PATH)
@click.option("-r", "--restart", type=PATH, help="Continue a run from this checkpoint.")
@click.option(
    "-i",
    "--init-model",
    "-f",
    "--init-frz-model",
    type=PATH,
    help="Start at step 0 from this model's weights.",
)
@click.option("-o", "--output", type=PATH, default="out.json", help="Where the resolved input is written.")
@click.option("--skip-neighbor-stat", is_flag=True, help="Do not count neighbours first; sel stays as given.")
@click.option("-m", "--mpi-log", expose_value=False, hidden=True)
@click.option("-t", "--finetune", expose_value=False, hidden=True, callback=_refuse)
@click.option("--model-branch", expose_value=False, hidden=True, callback=_refuse)
@click.option("--use-pretrain-script", is_flag=True, expose_value=False, hidden=True, callback=_refuse)
@click.option("--force-load", is_flag=True, expose_value=False, hidden=True, callback=_refuse)
@logged
def train(
    input_path: Path, restart: Path | None, init_model: Path | None, output: Path, skip_neighbor_stat: bool
) -> None:
    """Train the model that INPUT, a JSON or YAML file, describes."""
    if restart is not None and init_model is not None:
        raise click.UsageError("Give either --restart or --init-model.")
    for variable in ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS"):
        if os.environ.get(variable, "1") != "1":
            raise UserError(f"{variable} is {os.environ[variable]}, but dptrain trains in one process.")
    config = read_training_input(input_path)
    for name, path in (("-o", output), ("training.disp_file", Path(config.training.disp_file))):
        if path.exists() and path.samefile(input_path):
            raise UserError(f"{name} is {path}, which would overwrite the input. Name another file.")

    from dptrain.train import start

    start.train(config, start.Start(restart, init_model, skip_neighbor_stat, output))
