"""What compiling for a GPU needs of the machine: compilers, the CUDA toolkit and the cache."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.utils.cpp_extension

from dptrain.compile.errors import CompileError, require_tools

CUDA = torch.device("cuda")


def test_a_missing_c_compiler_is_named(monkeypatch):
    require_tools(CUDA)
    monkeypatch.setenv("CC", "/no/such/gcc")
    with pytest.raises(CompileError, match=r"needs a C compiler .*/no/such/gcc: No such file"):
        require_tools(CUDA)


def test_missing_headers_are_named_in_the_compilers_words(monkeypatch, tmp_path):
    monkeypatch.setattr("sysconfig.get_path", lambda name: tmp_path)
    with pytest.raises(CompileError, match=r"\(fatal error: .*Python\.h.*\); install gcc and python3-dev"):
        require_tools(CUDA)


@pytest.mark.parametrize(
    ("is_set", "reason"), [(False, "none was found"), (True, r"error: .*cuda_runtime\.h")]
)
def test_only_a_package_needs_the_toolkit(monkeypatch, tmp_path, is_set, reason):
    # This compiler sees no toolkit that is installed among the system's headers.
    compiler = tmp_path / "g++"
    compiler.write_text('#!/bin/sh\nexec g++ -nostdinc "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setattr(torch.utils.cpp_extension, "CUDA_HOME", str(tmp_path) if is_set else None)
    require_tools(CUDA)
    with pytest.raises(CompileError, match=f"needs the CUDA toolkit .*{reason}"):
        require_tools(CUDA, package=True)


_COMPILE_AND_RUN = """
import torch
from dptrain.compile.module import CompiledModule
class Tiny(torch.nn.Module):
    def forward(self, x):
        return (x.tanh().sum(1),)
x = torch.ones(5, 7, device="cuda")
CompiledModule(Tiny(), [x], {})(x)
torch.cuda.synchronize()
"""


def test_a_cached_program_needs_neither_tritons_cache_nor_a_compiler(tmp_path):
    """On the mock, only `--null` builds real kernels."""
    caches = {
        "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache"),
        "TRITON_CACHE_DIR": str(tmp_path / "triton"),
    }
    command = [sys.executable, "-c", _COMPILE_AND_RUN]
    subprocess.run(command, env=os.environ | caches, check=True)
    for path in filter(Path.is_file, tmp_path.rglob("*")):
        if path.parent.name != "programs":
            path.write_bytes(b"damaged")
    subprocess.run(command, env=os.environ | caches | {"CC": "/no/gcc", "CXX": "/no/g++"}, check=True)
