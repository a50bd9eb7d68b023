"""Compiling a trace together with its backward pass, into a program that can be stored whole."""

import pickle
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
import torch._dynamo
import torch._inductor.config
import torch._inductor.utils
from torch import Tensor, fx
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.standalone_compile import AOTCompiledArtifact, standalone_compile

from dptrain.compile.internals.building import collecting_libraries, supplying_libraries
from dptrain.compile.internals.overhead import with_less_overhead
from dptrain.compile.internals.repeats import merged_repeats
from dptrain.compile.internals.symbolic import (
    Decompositions,
    Guarded,
    Varying,
    cancelled_powers,
    fake_inputs,
    guard_source,
    separate_sizes,
    sums_without_guards,
    varying_sizes,
)

# The file of a stored `Program` that holds all but its C++ libraries.
_GRAPHS = "graphs.pickle"
_REPORT_OF_STRIDES = "torch._inductor.output_code.set_tracing_context_output_strides"


class Program(Guarded):
    """A graph and its backward pass, compiled for all sizes that pass a guard.

    It comes from the stages behind `torch.compile(dynamic=True)`, without Dynamo, which would only record the
    flat graph a second time. Unlike the result of `torch.compile`, it can be stored whole.
    """

    def __init__(self, artifact: Any, varying: Varying, guard: str, libraries: Mapping[str, bytes]) -> None:
        super().__init__(varying, guard)
        self._artifact = artifact
        self._libraries = libraries

    @classmethod
    @with_less_overhead
    def compile(
        cls,
        graph: fx.GraphModule,
        inputs: Sequence[Tensor],
        varying: Varying,
        options: dict[str, Any],
        decompositions: Decompositions,
    ) -> "Program":
        """Compile a trace. `decompositions` apply once the backward pass has been derived."""
        for node in graph.graph.nodes:
            node.meta.clear()  # with `cpp_wrapper`, the trace's own stand-ins would be used in place of ours
        # As from Dynamo, the sizes are inputs too. The backward pass may be given only their products.
        with graph.graph.inserting_before(next(iter(graph.graph.nodes))):
            for index in range(sum(map(len, varying))):
                graph.graph.placeholder(f"size{index}")
        graph.recompile()
        with (
            separate_sizes(),
            cancelled_powers(),
            sums_without_guards(),
            torch._inductor.config.patch(options),
        ):
            mode, fakes = fake_inputs(inputs, varying)
            sizes = varying_sizes(fakes, varying)
            names = ", ".join(map(str, sizes))
            with (
                torch._guards.tracing(torch._guards.TracingContext(mode)),
                _backward_settings(),
                merged_repeats(inputs[0].device),
                mock.patch(_REPORT_OF_STRIDES, _report_symbolic_strides),
                mock.patch.dict(select_decomp_table(), decompositions),
                collecting_libraries(inputs[0].device) as libraries,
            ):
                artifact = standalone_compile(
                    graph, [*sizes, *fakes], dynamic_shapes="from_tracing_context", options={}, aot=True
                )
        return cls(artifact, varying, guard_source(mode, names), libraries)

    def to_files(self) -> dict[str, bytes]:
        """Return Inductor's code for the graphs, and the C++ libraries that it built from that code."""
        graphs = pickle.dumps((self._artifact.serialize(), self._varying, self.guard))
        return {_GRAPHS: graphs, **self._libraries}

    @classmethod
    def from_files(cls, files: Mapping[str, bytes], options: dict[str, Any]) -> "Program":
        """Load the result of `to_files`. That needs no C++ compiler."""
        libraries = dict(files)
        artifact, varying, guard = pickle.loads(libraries.pop(_GRAPHS))
        with torch._inductor.config.patch(options), supplying_libraries(libraries):
            return cls(AOTCompiledArtifact.deserialize(artifact), varying, guard, libraries)

    def __call__(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return self._artifact(*varying_sizes(inputs, self._varying), *inputs)


def _report_symbolic_strides(*arguments: Any) -> None:
    """Tell the backward pass how the forward pass lays out what it keeps, in terms of the sizes.

    Inductor may choose another layout than that of the trace. torch 2.11 and 2.13 then compile the backward
    pass for the strides of the example, with no guard, and the gradients of all other sizes are wrong.
    """
    with mock.patch.object(torch._guards.TracingContext.get(), "fakify_first_call", True):
        torch._inductor.utils.set_tracing_context_output_strides(*arguments)


def _backward_settings() -> AbstractContextManager[None]:
    """Set when the backward pass is compiled, and what the forward pass keeps for it."""
    return torch._functorch.config.patch(
        # torch 2.11 would compile the backward pass when it first runs, too late to be stored.
        force_non_lazy_backward_lowering=True,
        # Keep the results of matrix products only, and compute activations again from those.
        ban_recompute_used_far_apart=False,
        ban_recompute_long_fusible_chains=False,
        ban_recompute_materialized_backward=False,
    )
