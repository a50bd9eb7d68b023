"""`dptrain neighbor-stat`"""

import math

import click

from dptrain.cli.common import LABEL_KEYS, log, logged, names_of_types


@click.command("neighbor-stat")
@click.option("-s", "--system", default=".", help="A folder, file or glob of data (default: this folder).")
@click.option("-r", "--rcut", type=click.FloatRange(0, min_open=True), required=True, help="The cutoff in Å.")
@click.option("-t", "--type-map", metavar="NAME...", help="The types, such as O H (default: the data's).")
@click.argument("more_types", metavar="", nargs=-1)  # click has no option with any number of values
@click.option("--mixed-type", "--one-type", is_flag=True, help="Count neighbours of all types together.")
@LABEL_KEYS
@logged
def neighbor_stat(
    system: str,
    rcut: float,
    type_map: str | None,
    more_types: tuple[str, ...],
    mixed_type: bool,
    label_keys: dict[str, str],
) -> None:
    """Report the shortest distance and the most neighbours of any atom, over every frame."""
    if more_types and type_map is None:
        raise click.UsageError(f"Got an unexpected argument ({more_types[0]}). Name the data with --system.")
    if not math.isfinite(rcut):
        raise click.UsageError("--rcut must be a finite number.")

    from dptrain.config.descriptors import ListRequest
    from dptrain.data.elements import elements_of
    from dptrain.data.find import open_sources, systems_for
    from dptrain.data.needs import Needs
    from dptrain.graph.survey import Survey

    sources = open_sources([system], Needs([]), None, label_keys)
    names = names_of_types([type_map or "", *more_types])
    if not names and not any(source.elements for source in sources):
        names = [str(kind) for kind in range(1 + max(max(each.examples(), default=0) for each in sources))]
    names = names or elements_of(sources, "Give the names of its types with --type-map.")
    survey, lists = Survey(), {"sel": ListRequest(rcut, "auto", per_type=not mixed_type)}
    for each in systems_for(sources, Needs(names)):
        for frame in each.all_frames():
            survey.add(frame.structure, lists, len(names))
    log.info(f"type_map: {' '.join(names)}")
    shortest = f"over {rcut:f}" if survey.shortest is None else f"{survey.shortest:f}"
    log.info(f"min_nbor_dist: {shortest}")
    log.info(f"max_nbor_size: [{' '.join(map(str, survey.largest['sel']))}]")
