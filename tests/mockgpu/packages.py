"""Values for the packages of AOTInductor, whose C++ calls kernels and operators without Python.

In place of a kernel's machine code, a package that is built on the mock gets its source, and the driver hands
each launch back to the interpreter. The package's calls of CUDA operators would pass the dispatcher by, so
the driver takes those too.
"""

import ctypes
import json
from functools import cache
from pathlib import Path

import torch
from torch._inductor.codecache import CudaKernelParamCache, PyCodeCache

from mockgpu import driver
from mockgpu.work import callback, memory_at

_TRITON_NUMBERS = {
    "i32": ctypes.c_int32,
    "i64": ctypes.c_int64,
    "fp32": ctypes.c_float,
    "fp64": ctypes.c_double,
}
_TRITON_POINTERS = {
    "*i1": torch.bool,
    "*u8": torch.uint8,
    "*i8": torch.int8,
    "*i32": torch.int32,
    "*i64": torch.int64,
    "*fp32": torch.float32,
    "*fp64": torch.float64,
}
_C_NUMBERS = {"int32_t": ctypes.c_int32, "int64_t": ctypes.c_int64, "double": ctypes.c_double}
_Addresses = ctypes.POINTER(ctypes.c_void_p)

_torch = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"))
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_open_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def store_as_source(kernel):
    """Give AOTInductor a kernel's source, as if it were the machine code of its first configuration."""
    name = kernel.inductor_meta["kernel_name"]
    blocks = kernel.configs[0].kwargs
    parameters = [parameter for parameter in kernel.fn.arg_names if parameter not in blocks]
    facts = {
        "mangled_name": name,
        "num_warps": 1,
        "shared_mem": 0,
        "config": dict(blocks),
        "inductor_meta": kernel.inductor_meta,
        "triton_meta": kernel.triton_meta,
        "def_args": parameters,
        "call_args": parameters,
    }
    stored = {"name": name, "parameters": parameters, "source": Path(kernel.filename).read_text()}
    CudaKernelParamCache.set(name, facts, json.dumps(stored).encode(), "cubin")


@cache
def _stored_kernel(path):
    stored = json.loads(Path(path).read_text())
    return getattr(PyCodeCache.load(stored["source"]), stored["name"]), stored["parameters"]


@callback(ctypes.c_char_p, _Addresses, ctypes.c_void_p)
def _launch(path, addresses, stream):
    kernel, parameters = _stored_kernel(path.decode())
    constants = kernel.triton_meta["constants"]
    passed = [name for name in parameters if name not in constants]
    values = dict(constants)
    for name, address in zip(passed, addresses[: len(passed)], strict=True):
        kind = kernel.triton_meta["signature"][name]
        if kind in _TRITON_POINTERS:
            values[name] = memory_at(_pointer_at(address), _TRITON_POINTERS[kind])
        else:
            values[name] = _TRITON_NUMBERS[kind].from_address(address).value
    kernel.interpret([values[name] for name in parameters], stream or 0)


@callback(ctypes.c_char_p, ctypes.c_char_p, _Addresses)
def _call_operator(name, declaration, addresses):
    """Do the work of `aoti_torch_cuda_NAME`, given its C parameters and the address of each."""
    kinds = {}
    for parameter in declaration.decode().replace("const ", "").split(", "):
        kind, parameter_name = parameter.split()
        kinds[parameter_name] = kind
    places = dict(zip(kinds, addresses[: len(kinds)], strict=True))
    operator = _operator_named(name.decode())
    args = []
    kwargs = {}
    for declared in operator._schema.arguments:
        length = places.get(f"{declared.name}_len_")
        value = _read(kinds[declared.name], places[declared.name], length and _read("int64_t", length))
        if value is not None and "bool" in str(declared.type):
            value = bool(value)
        elif "number" in str(declared.type) and value is not None and value.is_integer():
            value = int(value)  # a float cannot scale integers
        if declared.kwarg_only:
            kwargs[declared.name] = value
        else:
            args.append(value)
    results = operator(*args, **kwargs)
    for index, result in enumerate(results if isinstance(results, tuple) else [results]):
        if place := places.get(f"ret{index}"):
            handle = _open_capsule(torch._C._aoti.unsafe_alloc_void_ptr_from_tensor(result), None)
            ctypes.c_void_p.from_address(_pointer_at(place)).value = handle


@cache
def _operator_named(name):
    """Return the operator of a name such as `sort_stable`, in which an underscore may precede an overload."""
    if hasattr(torch.ops.aten, name):
        return getattr(torch.ops.aten, name).default
    splits = [(name[:place], name[place + 1 :]) for place, letter in enumerate(name) if letter == "_"]
    for base, overload in splits:
        if hasattr(getattr(torch.ops.aten, base, None), overload):
            return getattr(getattr(torch.ops.aten, base), overload)
    raise LookupError(name)


def _read(kind, address, length=None):
    """Return the C value at an address. A pointer is a list if it has a `length`, and else optional."""
    if kind in _C_NUMBERS:
        return _C_NUMBERS[kind].from_address(address).value
    pointer = _pointer_at(address)
    if kind == "AtenTensorHandle":
        copy = ctypes.c_void_p()
        _torch.aoti_torch_new_tensor_handle(ctypes.c_void_p(pointer), ctypes.byref(copy))
        return torch._C._aoti.alloc_tensor_by_stealing_from_void_ptr(_new_capsule(copy, None, None))
    if kind == "char*":
        return ctypes.string_at(pointer).decode()
    if length is not None:
        item_size = ctypes.sizeof(_C_NUMBERS.get(kind[:-1], ctypes.c_void_p))
        return [_read(kind[:-1], pointer + index * item_size) for index in range(length)]
    return _read(kind[:-1], pointer) if pointer else None


def _pointer_at(address):
    return ctypes.c_void_p.from_address(address).value or 0


def install(*, interprets):
    driver().mock_set_package_calls(_launch if interprets else None, _call_operator)
