"""Inductor's Triton kernels on the mock: interpreted, or compiled and launched into nothing."""

import ctypes
import sys
from functools import wraps

import numpy as np
import torch
import triton.language as tl
from torch._inductor.output_code import CompiledFxGraph
from torch._inductor.runtime import benchmarking, triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from triton.language import core  # noqa: F401, for `_prepare_interpreter`
from triton.language.extra import libdevice
from triton.runtime import interpreter

from mockgpu import MODE, driver, packages
from mockgpu.work import is_capturing, on_host, submit

# The functions of libdevice, which the interpreter lacks, that NumPy has under the same name.
_IN_NUMPY = (
    "sqrt exp exp2 log log2 log1p expm1 cos sin tanh sinh cosh acos asinh pow floor ceil trunc isnan isinf"
)
_LIBDEVICE = {name: getattr(np, name) for name in _IN_NUMPY.split()} | {
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "nearbyint": np.rint,
    "erf": lambda x: torch.erf(torch.from_numpy(np.array(x))).numpy(),
}
# The interpreter pays for each block, so it gets the largest. Triton allows 2²⁰ elements in all.
_LARGEST_BLOCKS = {"r0_": 1024, "x": 4096, "y": 1024}
_MOST_ELEMENTS = 2**20


def install():
    for kind in (benchmarking.TritonBenchmarker, benchmarking.InductorBenchmarker):
        kind.benchmark_gpu = lambda *args, **kwargs: 1.0
    CompiledFxGraph.__call__ = _counted_as_compiled(CompiledFxGraph.__call__)
    if MODE == "null":
        _compile_one_configuration()
    else:
        _prepare_interpreter()
        CachingAutotuner.run = _run
        CachingAutotuner.interpret = _interpret
        CachingAutotuner.precompile = lambda kernel: kernel.launchers.append(None)
        CachingAutotuner.save_gpu_kernel = lambda kernel, *_: packages.store_as_source(kernel)
    packages.install(interprets=MODE != "null")


def _counted_as_compiled(call):
    @wraps(call)
    def counted(*args, **kwargs):
        driver().mock_enter_compiled(1)
        try:
            return call(*args, **kwargs)
        finally:
            driver().mock_enter_compiled(-1)

    return counted


def _compile_one_configuration():
    """Keep the first configuration of each kernel, since there is nothing to time."""
    initialize = CachingAutotuner.__init__

    def keep_first(self, *args, **kwargs):
        initialize(self, *args, **kwargs)
        self.configs = self.configs[:1]

    CachingAutotuner.__init__ = keep_first


def _prepare_interpreter():
    for name, function in _LIBDEVICE.items():
        setattr(libdevice, name, _on_triton_tensors(function))
    # The interpreter patches the modules that it finds among a kernel's globals, at each call. Once will do.
    interpreter._patch_lang(_prepare_interpreter)
    scope = interpreter._LangPatchScope()
    interpreter._patch_lang = lambda kernel: scope
    tl.tensor.__index__ = lambda self: self.handle.data.item()  # Triton 3.6's own fails with NumPy 2.4
    # It would take the maxima of Inductor's helpers one pair of numbers at a time.
    triton_helpers.max2 = lambda values, axis: tl.max(values, axis)
    triton_helpers.min2 = lambda values, axis: tl.min(values, axis)
    # It would also copy each argument to the host and back.
    interpreter.GridExecutor._init_args_hst = lambda self, args, kwargs: (args, kwargs)
    interpreter.GridExecutor._restore_args_dev = lambda *args: None


def _on_triton_tensors(function):
    def call(*args):
        data = function(*(value.handle.data if isinstance(value, tl.tensor) else value for value in args))
        tensors = [value for value in args if isinstance(value, tl.tensor)]
        largest = max(tensors, key=lambda tensor: tensor.handle.data.size)
        scalar = tl.int1 if data.dtype == bool else largest.dtype
        kind = tl.block_type(scalar, list(data.shape)) if largest.type.is_block() else scalar
        return tl.tensor(interpreter.TensorHandle(data, scalar), kind)

    return call


def _run(kernel, *args, stream):
    """Stand in for `CachingAutotuner.run`."""
    if sys._getframe(1).f_code.co_filename == "<string>":  # a trial run on made-up tensors, while compiling
        return
    if not all(value.is_cuda for value in args if isinstance(value, torch.Tensor)):
        raise ValueError("A Triton kernel was given a tensor of the host.")
    if is_capturing(stream) and len(kernel.configs) > 1 and not hasattr(kernel, "has_run"):
        torch.cuda.synchronize()  # as the timing of its configurations would
    kernel.has_run = True
    _interpret(kernel, args, stream)


def _interpret(kernel, args, stream):
    driver().mock_launch_triton(ctypes.c_void_p(stream))
    config = kernel.configs[0]
    if kernel.inductor_meta["grid_type"] != "MixOrderReductionGrid":
        _enlarge_blocks(config.kwargs, dict(zip(kernel.fn.arg_names, args, strict=False)))
    args, grid = kernel._interpret_args_grid(args, config)
    constants = dict(config.kwargs)
    with torch._C._DisableTorchDispatch():
        host_args = on_host(args)

        def work():
            with np.errstate(all="ignore"):  # masked lanes hold anything
                kernel.fn[grid](*host_args, **constants)

        submit(stream, work)


def _enlarge_blocks(blocks, arguments):
    room = _MOST_ELEMENTS
    if "R0_BLOCK" not in blocks:  # the kernel then holds all of its reduction at once
        room //= _power_of_two(arguments.get("r0_numel", 1))
    for axis, largest in _LARGEST_BLOCKS.items():
        name = f"{axis.upper()}BLOCK"
        if name in blocks:
            blocks[name] = min(largest, room, _power_of_two(arguments[f"{axis}numel"]))
            room //= blocks[name]


def _power_of_two(least):
    return 1 << (least - 1).bit_length()
