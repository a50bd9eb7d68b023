"""Compiling a small module that needs no backward pass, such as the optimiser's update.

Such a module is traced at every start, which takes little time, and its trace is the key in the cache. So the
module's code may live anywhere.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dptrain.compile.cache import entry_path, load_entry, save_entry, setting_of
from dptrain.compile.errors import failures_explained, require_tools
from dptrain.compile.internals.program import Program
from dptrain.compile.internals.symbolic import Varying, trace_symbolically
from dptrain.compile.options import decompositions, with_defaults


def module_state(module: nn.Module) -> dict[str, Tensor]:
    """Return a module's parameters, without gradients, and then its buffers, by name."""
    named = [*module.named_parameters(), *module.named_buffers()]
    return {name: tensor.detach() for name, tensor in named}


class CompiledModule:
    """A module whose `forward` maps tensors to a tuple of tensors, compiled or loaded when this is made.

    Each call reads the present values of the module's parameters and buffers, and changes those that the
    module changes in place. They must stay where they are. The caller compares it with eager mode.
    """

    def __init__(
        self,
        module: nn.Module,
        example: Sequence[Tensor],
        options: Mapping[str, Any],
        varying: Varying | None = None,
    ) -> None:
        """Compile the module for arguments like `example`, or raise `CompileError`.

        Args:
            options: The user's options for Inductor.
            varying: For each argument, the axes whose sizes vary. By default there are none.
        """
        state = module_state(module)
        self._state = list(state.values())

        def run(*tensors: Tensor) -> Any:
            given_state = dict(zip(state, tensors, strict=False))
            return torch.func.functional_call(module, given_state, tensors[len(state) :])

        inputs = [*self._state, *example]
        varying = [()] * len(state) + list(varying or [()] * len(example))
        device = example[0].device
        options = with_defaults(options, device)
        with failures_explained(), torch.no_grad():
            traced = trace_symbolically(run, inputs, varying, {})
            facts = {
                "trace": traced.code,
                "inputs": [_form(tensor, axes) for tensor, axes in zip(inputs, varying, strict=True)],
                "options": options,
                "precision": torch.get_float32_matmul_precision(),
            }
            path = entry_path(facts | setting_of(device))
            program = load_entry(path, lambda files: Program.from_files(files, options))
            if program is None:
                require_tools(device)
                program = Program.compile(traced, inputs, varying, options, decompositions(device))
                save_entry(path, program.to_files())
        self._program = program

    def accepts(self, *arguments: Tensor) -> bool:
        """Tell whether the program is right for arguments of these sizes."""
        return self._program.accepts([*self._state, *arguments])

    def __call__(self, *arguments: Tensor) -> Sequence[Tensor]:
        return self._program([*self._state, *arguments])

    def call_with_state(self, state: Mapping[str, Tensor], *arguments: Tensor) -> Sequence[Tensor]:
        """Run on other tensors in place of those of `module_state`, which come in the same order."""
        return self._program([*state.values(), *arguments])


def _form(tensor: Tensor, varying_axes: Sequence[int]) -> tuple[str, list[int | None]]:
    """Return what a program assumes of an input: its dtype, and the sizes that do not vary."""
    sizes = [None if axis in varying_axes else size for axis, size in enumerate(tensor.shape)]
    return str(tensor.dtype), sizes
