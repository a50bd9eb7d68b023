"""Values for torch's CUDA operators.

The real operator checks its arguments, allocates its results and launches kernels that do nothing. The CPU's
operator then fills the results in.
"""

import threading
import warnings

import torch

from mockgpu import driver
from mockgpu.work import current_stream, is_capturing, on_host, submit

aten = torch.ops.aten

_WITHOUT_KERNEL = {
    "empty",
    "empty_strided",
    "resize_",
    "set_",
    "record_stream",
    "is_pinned",
    "is_set_to",
    "_local_scalar_dense",
    "_efficientzerotensor",
    "_pin_memory",
}
_PRODUCTS = {"aten::mm", "aten::bmm", "aten::addmm", "aten::baddbmm"}
_DATA_DEPENDENT = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}

_thread = threading.local()
_libraries = []


def install():
    """Put `_Emulated` in front of each CUDA operator that computes something."""
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    with warnings.catch_warnings(action="ignore"):  # that kernels are overridden
        for qualified in torch._C._dispatch_get_all_op_names():
            namespace, _, name = qualified.partition("::")
            base, _, overload = name.partition(".")
            has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key(qualified, "CUDA") or name == "copy_"
            if namespace != "aten" or base in _WITHOUT_KERNEL or not has_kernel:
                continue
            operator = getattr(getattr(aten, base), overload or "default")
            if not operator.is_view:
                library.impl(name, _Emulated(operator), "CUDA", with_keyset=True, allow_override=True)


def uninstall():
    _libraries.pop()._destroy()


class _Emulated:
    """The kernel of one operator on the mock."""

    def __init__(self, operator):
        self.operator = operator
        self.real = torch.library.get_kernel(operator, "CUDA")
        self.is_data_dependent = bool(_DATA_DEPENDENT & set(operator.tags))

    def __call__(self, keys, *args, **kwargs):
        args = self._with_numbers_as_tensors(args)
        with torch._C._DisableTorchDispatch():
            if self._reads_on_host(args, kwargs):
                return self._after_waiting(args, kwargs)
            if getattr(_thread, "is_in_operator", False):
                return self.real.call_boxed(keys, *args, **kwargs)
            _thread.is_in_operator = True
            driver().mock_dry(1)
            try:
                results = self.real.call_boxed(keys, *args, **kwargs)
            finally:
                driver().mock_dry(0)
                _thread.is_in_operator = False
            self._compute(results, args, kwargs)
            return results

    def _with_numbers_as_tensors(self, args):
        """Undo the dispatcher's change of wrapped numbers into Python's."""
        converted = list(args)
        for index, (value, declared) in enumerate(zip(args, self.operator._schema.arguments, strict=False)):
            if isinstance(value, int | float | complex) and str(declared.type) == "Tensor":
                tensor = next(other for other in args if isinstance(other, torch.Tensor))
                converted[index] = torch.tensor(value, dtype=torch.result_type(tensor, value), device="cpu")
        return converted

    def _reads_on_host(self, args, kwargs):
        """Tell whether the real operator would wait for the device, to learn a value or a result's size."""
        if self.operator is aten.index.Tensor:
            return any(index is not None and index.dtype == torch.bool for index in args[1])
        return self.is_data_dependent and kwargs.get("output_size") is None

    def _after_waiting(self, args, kwargs):
        torch.cuda.current_stream().synchronize()
        return _on_device(self.operator(*on_host(args), **kwargs))

    def _compute(self, results, args, kwargs):
        stream = current_stream()
        if is_capturing(stream):
            args = _with_scalars_fixed(args)
        host_args = on_host(args)
        host_kwargs = {name: on_host(value) for name, value in kwargs.items()}
        host_results = on_host(results)
        is_product = self.operator._schema.name in _PRODUCTS and host_args[0].dtype == torch.float32
        rounds = is_product and torch.backends.cuda.matmul.allow_tf32

        def work():
            given = [*host_args[:-2], *map(_as_tf32, host_args[-2:])] if rounds else host_args
            _fill(host_results, self.operator(*given, **host_kwargs))

        submit(stream, work)


def _with_scalars_fixed(value):
    """Copy the host's unpinned tensors, which a kernel takes by value."""
    if isinstance(value, list | tuple):
        return [_with_scalars_fixed(item) for item in value]
    is_scalar = isinstance(value, torch.Tensor) and value.is_cpu and not value.is_pinned()
    return value.clone() if is_scalar else value


def _on_device(value):
    if isinstance(value, tuple):
        return tuple(map(_on_device, value))
    if not isinstance(value, torch.Tensor):
        return value
    result = torch.empty(value.shape, dtype=value.dtype, device="cuda")
    on_host(result).copy_(value)
    return result


def _fill(result, value):
    if isinstance(result, list):
        for pair in zip(result, value, strict=True):
            _fill(*pair)
    elif isinstance(result, torch.Tensor) and result.data_ptr() != value.data_ptr():
        result.copy_(value)


def _as_tf32(factor):
    """Round float32 numbers to the 10 bits of mantissa that tensor cores read."""
    return ((factor.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)
