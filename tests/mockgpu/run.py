#!/usr/bin/env python
"""Run Python on the mock GPU, with any arguments that Python takes. It needs gcc.

tests/mockgpu/run.py -m dptrain train input.json
tests/mockgpu/run.py -m pytest tests/gpu
tests/mockgpu/run.py --null script.py
"""

import argparse
import hashlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
# `scripts/setup deepmd` makes this environment, whose torch is built for CUDA.
DEFAULT_ENVIRONMENT = Path(os.environ.get("MOCKGPU_ENV", ROOT / ".venv-deepmd"))

# The calls that driver.c does not define. The first pattern that fits a name gives its function.
_BODIES = {
    "(Driver|Runtime)GetVersion": "(int *version) { *version = 13000; return 0; }",
    "Occupancy": "(int *blocks) { *blocks = 4; return 0; }",
    "^cuDeviceGet$": "(int *device, int index) { *device = index; return 0; }",
    "cublasGet(Math|Pointer)Mode|StreamGetPriority": "(void *handle, int *value) { *value = 0; return 0; }",
    "(Event|Stream|cublasLt|Desc|Preference|Layout)Create|cuModuleLoad|GetFunction$|CtxGetCurrent|CtxRetain"
    "|__cudaGetKernel": "(long *handle) { *handle = last_handle += 16; return 0; }",
    "(?i)cublas.*(gem[mv]|dot|LtMatmul$)": "(void) { return mock_launch_blas(); }",
    "": "(void) { return 0; }",
}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument(
        "--env",
        type=Path,
        default=DEFAULT_ENVIRONMENT,
        help="an environment whose torch is built for CUDA 13 (default: $MOCKGPU_ENV, or .venv-deepmd)",
    )
    parser.add_argument(
        "--null",
        action="store_true",
        help="compile Triton's kernels for an H100 and launch them into nothing; values are garbage",
    )
    parser.add_argument("--devices", type=int, default=1, help="the number of GPUs")
    for flag in ("-m", "-c"):
        parser.add_argument(flag, nargs=argparse.REMAINDER, help="as for Python")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="a script, and its arguments")
    args = parser.parse_args()

    prefix = args.env.absolute()
    torch_record = next(prefix.glob("lib/python*/site-packages/torch-*.dist-info"), None)
    if torch_record is None:
        parser.error(f"{prefix} has no torch. Run `scripts/setup deepmd`, or give --env.")
    # Programs that were built on the mock must never reach a real cache.
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = caches / "dptrain-mockgpu" / torch_record.stem
    library = build_driver(torch_record.parent, folder)
    mode = "null" if args.null else "values"
    variables = environment(prefix, library, folder / mode) | {
        "MOCKGPU": mode,
        "MOCKGPU_DEVICES": str(args.devices),
        "TRITON_INTERPRET": "0" if args.null else "1",
    }
    python = str(prefix / "bin" / "python")
    program = ["-m", *args.m] if args.m else ["-c", *args.c] if args.c else []
    os.execve(python, [python, *program, *args.script], os.environ | variables)


def environment(prefix, library, cache):
    """Return the variables that put the Python of `prefix` on the mock."""
    paths = [HERE / "startup", HERE.parent, *filter(None, [os.environ.get("PYTHONPATH")]), ROOT]
    return {
        "MOCKGPU_PREFIX": str(prefix),
        "MOCKGPU_DRIVER": str(library),
        "MOCKGPU_FALLBACK": sysconfig.get_path("purelib"),
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "LIBRARY_PATH": str(library.parent),
        "CUDA_HOME": str(library.parent),
        "TRITON_LIBCUDA_PATH": str(library.parent),
        "XDG_CACHE_HOME": str(cache),
        "TORCHINDUCTOR_CACHE_DIR": str(cache / "inductor"),
        "TRITON_HOME": str(cache),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }


def build_driver(site_packages, folder):
    """Return the path of libcuda.so.1 for the torch in `site_packages`, which is built if it is missing.

    Its folder also gets CUDA's headers, so that it can stand for the toolkit.
    """
    source = (HERE / "driver.c").read_text()
    digest = hashlib.sha256((source + Path(__file__).read_text()).encode()).hexdigest()[:12]
    library = folder / f"driver-{digest}" / "libcuda.so.1"
    if library.exists():
        return library
    library.parent.mkdir(parents=True, exist_ok=True)
    # NVIDIA's wheel of the runtime lacks the folder crt/, which Triton has.
    headers = [site_packages / "nvidia/cu13/include", site_packages / "triton/backends/nvidia/include"]
    for place in reversed(headers):
        shutil.copytree(place, library.with_name("include"), dirs_exist_ok=True)
    lines = ["int mock_launch_blas(void);", "static long last_handle = 4096;"]
    for name in sorted(_called_names(site_packages, headers[0])):
        if not re.search(rf"\b{name}\(", source):
            body = next(body for pattern, body in _BODIES.items() if re.search(pattern, name))
            lines.append(f"int {name}{body}")
    lines += _operator_calls(site_packages)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        rest = Path(scratch, "rest.c")
        rest.write_text("\n".join(lines))
        built = Path(scratch, library.name)
        flags = ["-O1", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", *(f"-I{path}" for path in headers)]
        subprocess.check_call(["gcc", *flags, HERE / "driver.c", rest, "-o", built, "-ldl", "-lpthread"])
        link = Path(scratch, "libcuda.so")
        link.symlink_to(library.name)
        link.replace(library.with_name(link.name))
        built.replace(library)
    return library


def _operator_calls(site_packages):
    """Return C that sends each operator which a package can call to `mock_call_operator`."""
    header = site_packages / "torch/include/torch/csrc/inductor/aoti_torch/generated/c_shim_cuda.h"
    lines = [
        "#include <stdint.h>",
        "typedef void *AtenTensorHandle, *AtenGeneratorHandle;",
        "extern int (*mock_call_operator)(const char *, const char *, void **);",
    ]
    for name, declaration in re.findall(r"aoti_torch_cuda_(\w+)\((.+)\);", header.read_text()):
        addresses = ", ".join(f"&{parameter.split()[-1]}" for parameter in declaration.split(", "))
        call = f'mock_call_operator("{name}", "{declaration}", (void *[]){{{addresses}}})'
        lines.append(f"int aoti_torch_cuda_{name}({declaration}) {{ return {call}; }}")
    return lines


def _called_names(site_packages, headers):
    """Return the calls of CUDA and cuBLAS that torch makes, and all of the driver's, for Triton."""
    patterns = ("*cuda*.so", "libtorch_[pc]*.so", "libcaffe2_nvrtc.so")
    libraries = [path for pattern in patterns for path in (site_packages / "torch/lib").glob(pattern)]
    undefined = subprocess.check_output(["nm", "-D", "-u", *libraries], text=True)
    return {
        *re.findall(r" ((?:_*cuda[A-Z]|cu(?!File)[A-Z]|cublas)\w*)", undefined),
        *re.findall(r"CUresult CUDAAPI (cu\w+)\(", (headers / "cuda.h").read_text()),
        "cuDevicePrimaryCtxRelease_v2",
        "cuDeviceTotalMem_v2",
    }


if __name__ == "__main__":
    sys.exit(main())
