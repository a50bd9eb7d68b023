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


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_long)
def _replay(number):
    try:
        with torch._C._DisableTorchDispatch(), torch.inference_mode():
            _recorded[number]()
    except Exception:  # it cannot pass through C, so the driver reports a failed launch
        traceback.print_exc()
        return 1
    return 0


driver().mock_set_runner(_replay)
