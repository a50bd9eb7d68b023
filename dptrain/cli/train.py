"""The commands that train: `train`, `bench` and `example`."""

import os
import shlex
import shutil
from pathlib import Path

import click

from dptrain.cli.common import PATH, log, logged, read_training_input
from dptrain.cli.options import model_suffix, parse_seconds
from dptrain.errors import UserError
from dptrain.job import Job
from dptrain.stop import Stop

# In a checkout it holds links to examples/water; a wheel or an sdist has the files themselves.
_WATER = Path(__file__).parents[1] / "water"


def _refuse(context: click.Context, option: click.Parameter, value: object) -> None:
    """Refuse a flag of DeePMD-kit that dptrain lacks."""
    if value:
        raise click.UsageError(
            f"{option.opts[-1]} is not supported. `--finetune MODEL --model-branch RANDOM` takes a "
            "descriptor and starts the rest afresh."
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
@click.option("-t", "--finetune", type=PATH, help="The same, for other elements and with a refitted bias.")
@click.option("--model-branch", help="The branch to start from; RANDOM takes only the descriptor.")
@click.option("--use-pretrain-script", is_flag=True, help="Take the nets' options from the stored model.")
@click.option("-o", "--output", type=PATH, default="out.json", help="Where the resolved input is written.")
@click.option("--skip-neighbor-stat", is_flag=True, help="Do not count neighbours first; sel stays as given.")
@click.option(
    "--max-time",
    callback=parse_seconds,
    metavar="TIME",
    help="Save and stop after this long, such as 90m, 23.5h or 1-23:30:00.",
)
@click.option("-m", "--mpi-log", expose_value=False, hidden=True)
@click.option("--force-load", is_flag=True, expose_value=False, hidden=True, callback=_refuse)
@logged
def train(
    input_path: Path,
    restart: Path | None,
    init_model: Path | None,
    finetune: Path | None,
    model_branch: str | None,
    use_pretrain_script: bool,
    output: Path,
    skip_neighbor_stat: bool,
    max_time: float | None,
) -> None:
    """Train the model that INPUT, a JSON or YAML file, describes, or go on with this folder's run of it."""
    named = [path for path in (restart, init_model, finetune) if path is not None]
    if len(named) > 1:
        raise click.UsageError("Give only one of --restart, --init-model and --finetune.")
    if (use_pretrain_script and not named) or (model_branch and not (init_model or finetune)):
        raise click.UsageError("--use-pretrain-script and --model-branch need --finetune or --init-model.")
    job = Job.from_environment()
    stop = Stop()
    with stop.listening(max_time):
        plan = read_training_input(input_path, job, pretrain_script=use_pretrain_script)
        written = {
            "-o": output,
            "training.disp_file": Path(plan.common.training.disp_file),
            "validating.full_val_file": Path(plan.common.validating.full_val_file),
        }
        for name, path in written.items():
            if path.exists() and path.samefile(input_path):
                raise UserError(f"{name} is {path}, which would overwrite the input. Name another file.")
        _choose_gpu(job)

        from dptrain.train import trainer
        from dptrain.train.setup.start import TrainFlags

        flags = TrainFlags(
            restart=restart,
            init_model=init_model,
            finetune=finetune,
            branch=model_branch or None,
            pretrain_script=use_pretrain_script,
            skip_neighbor_stat=skip_neighbor_stat,
            output=output,
            for_deepmd=model_suffix() == ".pth",
        )
        trainer.train(plan, flags, job, stop)


@click.command()
@click.argument("input_path", metavar="INPUT", type=PATH)
@click.option(
    "--seconds", type=click.FloatRange(0), default=20, show_default=True, help="How long to time steps."
)
@logged
def bench(input_path: Path, seconds: float) -> None:
    """Measure the step time and memory of INPUT, and project the length of its run."""
    job = Job.from_environment()
    plan = read_training_input(input_path, job)
    _choose_gpu(job)

    from dptrain.train.bench import bench

    for line in bench(plan, job, seconds):
        click.echo(line)


def _choose_gpu(job: Job) -> None:
    """Give each of several processes its GPU. This has to come before `dptrain.train` is imported."""
    from dptrain.model.device import put_own_gpu_first

    if job.size > 1:
        put_own_gpu_first(job.local_rank)


@click.command()
@click.argument("folder", metavar="DIR", type=PATH)
@logged
def example(folder: Path) -> None:
    """Write an input and labelled data for a small model of water into DIR."""
    for name in ("input.yaml", "data"):
        if os.path.lexists(folder / name):
            raise UserError(f"{folder / name} exists, and would be overwritten. Name a new folder.")
    # The input comes last, so that nobody trains on a part of the data. Permissions are not copied,
    # since an installation may be read-only.
    for source in [*filter(Path.is_file, (_WATER / "data").rglob("*")), _WATER / "input.yaml"]:
        target = folder / source.relative_to(_WATER)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)
    log.info(
        f"Wrote input.yaml and data/ in {folder}. Next:\n  cd {shlex.quote(str(folder))}\n"
        "  dptrain train input.yaml\n  dptrain freeze\n  dptrain test -s data/valid"
    )
