"""Compiling a trace ahead of time with AOTInductor, and loading the result."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch._dynamo
import torch._inductor.config
from torch import Tensor, fx
from torch._inductor.decomposition import select_decomp_table

from dptrain.compile.internals.building import working_in
from dptrain.compile.internals.symbolic import (
    Decompositions,
    Guarded,
    Varying,
    fake_inputs,
    guard_source,
    separate_sizes,
    sums_without_guards,
    varying_sizes,
)
from dptrain.compile.scratch import environment_variable, folder_for_code, scratch_folder


def compile_ahead(
    graph: fx.GraphModule,
    inputs: Sequence[Tensor],
    varying: Varying,
    options: dict[str, Any],
    decompositions: Decompositions,
) -> tuple[dict[str, bytes], str]:
    """Build a graph with AOTInductor. Return its files by name, and the guard for `LoadedProgram`.

    `torch.export` would only record the flat graph a second time.
    """
    with separate_sizes(), sums_without_guards(), torch._inductor.config.patch(options):
        mode, fakes = fake_inputs(inputs, varying)
        names = ", ".join(map(str, varying_sizes(fakes, varying)))
        for node in graph.graph.nodes:
            node.meta.clear()
        for node, fake in zip(graph.graph.find_nodes(op="placeholder"), fakes, strict=True):
            node.meta["val"] = fake  # where AOTInductor looks for the sizes that vary
        with (
            torch._guards.tracing(torch._guards.TracingContext(mode)),
            mock.patch.dict(select_decomp_table(), decompositions),
            warnings.catch_warnings(),
            scratch_folder() as scratch,
            working_in(scratch),
        ):
            warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # torch 2.13's, of its own code
            packaged = {"aot_inductor.package": True, "aot_inductor.output_path": f"{scratch}/package"}
            paths: Any = torch._inductor.aot_compile(graph, tuple(inputs), options=packaged)
            files = {Path(path).name: Path(path).read_bytes() for path in paths if path}
    return files, guard_source(mode, names)


class LoadedProgram(Guarded):
    """A program of `compile_ahead`, from a `.pt2` archive. It trusts its inputs' types and strides."""

    def __init__(self, path: Path, name: str, varying: Varying, guard: str, device: torch.device) -> None:
        super().__init__(varying, guard)
        device_index = -1 if device.index is None else device.index
        # The loader unpacks the program into TMPDIR, which may be mounted noexec.
        with environment_variable("TMPDIR", str(folder_for_code())):
            # `aoti_load_package` would first run the C++ compiler, to ask it about the CPU.
            self._loader = torch._C._aoti.AOTIModelPackageLoader(str(path), name, False, 1, device_index)

    def __call__(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return self._loader.run(list(inputs))
