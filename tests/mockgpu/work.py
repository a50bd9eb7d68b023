"""Doing the device's work on the CPU: at once or, during a capture, at each replay of the graph."""

import ctypes
import traceback

import torch

from mockgpu import driver

_CPU = torch.device("cpu")
# The functions that graphs have recorded. The driver knows each by its place.
_recorded = []


def on_host(value):
    """Return an argument of a kernel as the CPU's operators take it.

    A tensor of the device, or a pinned one, becomes a view of its address that does not own the memory.
    So a replay meets whatever lies there by then, as on a device.
    """
    if isinstance(value, list | tuple):
        return [on_host(item) for item in value]
    if isinstance(value, torch.Tensor) and (value.is_cuda or value.is_pinned()):
        storage = value.untyped_storage()
        alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), _CPU, storage.nbytes())
        view = torch.empty(0, dtype=value.dtype, device=_CPU)
        return view.set_(alias, value.storage_offset(), value.shape, value.stride())
    if isinstance(value, torch.device):
        return _CPU
    return None if isinstance(value, torch.Generator) else value


def memory_at(address, dtype):
    """Return a tensor of one element at an address, which is all that the interpreter needs of a pointer."""
    alias = torch._C._construct_storage_from_data_pointer(address, _CPU, dtype.itemsize)
    return torch.empty(0, dtype=dtype, device=_CPU).set_(alias)


def current_stream():
    return torch._C._cuda_getCurrentRawStream(torch._C._cuda_getDevice())


def is_capturing(stream):
    return bool(driver().mock_is_capturing(ctypes.c_void_p(stream)))


def submit(stream, work):
    """Call `work()` now or, if the stream is being captured, whenever its graph is replayed."""
    if is_capturing(stream):
        driver().mock_record(ctypes.c_void_p(stream), ctypes.c_long(len(_recorded)))
        _recorded.append(work)
    else:
        work()


def callback(*parameters):
    """Make a function one that the driver can call. An exception is printed, and becomes the status 1."""

    def decorate(function):
        def call(*args):
            try:
                function(*args)
            except Exception:
                traceback.print_exc()
                return 1
            return 0

        return ctypes.CFUNCTYPE(ctypes.c_int, *parameters)(call)

    return decorate


@callback(ctypes.c_long)
def _replay(number):
    with torch._C._DisableTorchDispatch(), torch.inference_mode():
        _recorded[number]()


driver().mock_set_runner(_replay)
