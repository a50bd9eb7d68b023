"""The `dptrain` command, and its `--version`."""

import platform
from collections.abc import Iterator

import click

from dptrain.cli.data import check, init, neighbor_stat, pack
from dptrain.cli.model_files import change_bias, compress, convert, freeze, show
from dptrain.cli.predict import eval_desc, model_devi, predict
from dptrain.cli.probe import probe
from dptrain.cli.test import plot, test
from dptrain.cli.train import bench, example, train
from dptrain.errors import UserError, message_of
from dptrain.job import Job
from dptrain.version import __version__


def _version_lines() -> Iterator[str]:
    """Yield the lines of `--version` one by one, so that the first show even if torch cannot be imported."""
    yield f"dptrain, version {__version__}"
    yield f"Python    {platform.python_version()} on {platform.platform()}"

    import torch

    from dptrain.compile.options import use_lasting_cache
    from dptrain.model.device import choose_device, describe_device, limit_threads

    yield f"torch     {torch.__version__}"
    limit_threads(Job.from_environment().cores())
    yield f"Device    {describe_device(choose_device())}; {torch.backends.cpu.get_cpu_capability()}"
    yield f"Cache     {use_lasting_cache()}"

    from dptrain.compile.internals.building import describe_cpp_compiler

    yield f"Compiler  {describe_cpp_compiler() or 'none found; install g++, or set CXX to one'}"


def _show_version(context: click.Context, option: click.Parameter, asked: bool) -> None:
    if asked and not context.resilient_parsing:
        try:
            for line in _version_lines():
                click.echo(line)
        except BrokenPipeError:  # as under `head`; click ends quietly
            raise
        except (UserError, OSError) as error:
            raise click.ClickException(message_of(error)) from error
        context.exit()


_VERSION = click.option(
    "--version",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_show_version,
    help="Show the versions, device, cache folder and compiler, for a bug report.",
)


@click.group(
    commands=[
        bench,
        change_bias,
        check,
        compress,
        convert,
        eval_desc,
        example,
        freeze,
        init,
        model_devi,
        neighbor_stat,
        pack,
        plot,
        predict,
        probe,
        show,
        test,
        train,
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@_VERSION
@click.option("--pt", "--pytorch", is_flag=True, help="As in `dp --pt`: freeze writes a .pth by default.")
@click.option(
    "--pt-expt",
    "--pytorch-exportable",
    is_flag=True,
    help="As in `dp --pt-expt`: freeze writes a .pt2 by default.",
)
@click.option(
    "-b", "--backend", type=click.Choice(["pt", "pytorch", "pt-expt", "pytorch-exportable"]), hidden=True
)
def main(pt: bool, pt_expt: bool, backend: str | None) -> None:  # `options.model_suffix` reads these
    """Train Deep Potential models, compiled, from DeePMD-kit's inputs and data."""
