"""Compiling a model ahead of time, into a package.

A program takes the weights as inputs, so the cache can keep it for every model of the same form, and can
never hand back old weights.
"""

import logging
from pathlib import Path
from typing import Any

import torch

from dptrain.compile import internals
from dptrain.compile.cache import load_entry, program_path, save_entry
from dptrain.compile.errors import failures_explained, require_compiler
from dptrain.compile.example import example_graph
from dptrain.compile.machine import this_machine
from dptrain.compile.native.operators import start_building
from dptrain.compile.native.rewrite import use_native_kernels
from dptrain.compile.options import PACKAGE_OPTIONS, with_defaults
from dptrain.compile.package import EXACT, TABULATED, TableSize, signature
from dptrain.compile.trace import graph_inputs, trace_weighted, varying_inputs
from dptrain.formats.package import write_package
from dptrain.formats.stored import StoredModel
from dptrain.graph.graph import Graph
from dptrain.model import series, silut
from dptrain.model.potential import Potential

log = logging.getLogger(__name__)

_GUARD = "guard"


def build_package(path: Path, stored: StoredModel, table: TableSize | None) -> None:
    """Build for the device that the model is on. With a table, there is a second program."""
    model = stored.model
    examples = {EXACT: example_graph(model)}
    if table is not None:
        examples[TABULATED] = examples[EXACT].with_table(*table)
    with failures_explained():
        kernels = start_building()() if model.device.type == "cpu" else None
    programs = {name: _program(model, example) for name, example in examples.items()}
    manifest = {
        "machine": this_machine(model.device)._asdict(),
        "table": None if table is None else table._asdict(),
        "programs": {
            name: {"inputs": signature(model, example), "guard": programs[name].pop(_GUARD).decode()}
            for name, example in examples.items()
        },
    }
    with failures_explained("write"):
        write_package(path, stored, manifest, programs, kernels)


def _program(model: Potential, example: Graph) -> dict[str, bytes]:
    """The files of a program, and its guard."""
    options = with_defaults(PACKAGE_OPTIONS, model.device)
    path = program_path(model, options, ahead=True, tabulated=example.grid is not None)
    if (stored := load_entry(path, lambda files: files)) is not None:
        return stored
    require_compiler()
    form = "model" if example.grid is None else "tabulated form"
    log.info(f"Compiling the {form}. That takes up to a few minutes, once for all models of its shape.")
    with failures_explained():
        files = _compile(model, example, options)
    save_entry(path, files)
    return files


def _compile(model: Potential, example: Graph, options: dict[str, Any]) -> dict[str, bytes]:
    weights = model.bias.new_ones(len(example.atype))
    traced = trace_weighted(model, example, weights)
    inputs = [tensor.detach() for tensor in (*graph_inputs(model, example), weights)]
    varying = [*varying_inputs(model, example), (0,)]
    decompositions = dict(silut.DECOMPOSITIONS)
    if model.device.type == "cpu":
        options = options | {"post_grad_custom_pre_pass": internals.GraphPass(use_native_kernels)}
    else:
        decompositions |= series.DECOMPOSITIONS
    with torch.no_grad():
        files, guard = internals.compile_ahead(traced, inputs, varying, options, decompositions)
    return files | {_GUARD: guard.encode()}
