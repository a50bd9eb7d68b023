"""A library with the native operators linked in, run by processes that know nothing of dptrain."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from dptrain.compile.aot import PACKAGE_OPTIONS
from dptrain.compile.internals.ahead import compile_ahead
from dptrain.compile.internals.symbolic import trace_symbolically
from dptrain.compile.native import standalone
from dptrain.compile.options import with_defaults
from dptrain.formats.pt2 import program_archive
from dptrain.model import table
from dptrain.model.grouped import grouped_matmul

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("standalone"),
    pytest.mark.skipif(not standalone.runs_here("x86-64-v3"), reason="needs a CPU with AVX2"),
]

RUN_PACKAGE = """
import os, torch
threads = len(os.listdir("/proc/self/task"))
loader = torch._C._aoti.AOTIModelPackageLoader("model.pt2", "model", False, 1, -1)
assert len(os.listdir("/proc/self/task")) == threads
torch.save(loader.run(torch.load("inputs.pt")), "outputs.pt")
"""


def every_operator(x, w, sizes, index, orders):
    y = grouped_matmul(torch.tanh(x @ w[0]) + x.sin() @ w[1], w, sizes, True)
    u = y[:, 0].sigmoid()
    edges = table.evaluate(table.project(y, u, orders), u, orders)
    counts = index.new_zeros(7).index_add(0, index, torch.ones_like(index))
    return edges.new_zeros(7, 4, 20).index_add(0, index, edges), counts


def inputs_of(rows):
    torch.manual_seed(rows)
    x = torch.randn(rows, 4, 20, dtype=torch.float64)
    w = torch.randn(2, 20, 20, dtype=torch.float64)
    orders = torch.tensor([0.0, 8.0], dtype=torch.float64)
    return [x, w, torch.tensor([3, rows - 3]), torch.randint(7, (rows,)), orders]


@pytest.fixture(scope="module")
def files():
    """The files of a program for x86-64-v3, by name."""
    varying = [(0,), (), (), (0,), ()]
    graph = trace_symbolically(every_operator, inputs_of(9), varying, {})
    options = with_defaults(PACKAGE_OPTIONS, torch.device("cpu"))
    with standalone.linked_kernels("x86-64-v3") as native_options, torch.no_grad():
        return compile_ahead(graph, inputs_of(9), varying, ["sums", "counts"], options | native_options, {})


@pytest.fixture
def library(files):
    (content,) = (content for name, content in files.items() if name.endswith(".so"))
    return content


def deepmd_python():
    """Return the interpreter of DeePMD-kit's environment, which has another torch."""
    if shutil.which("dp") is None:
        pytest.skip("needs dp")
    return Path(shutil.which("dp")).resolve().with_name("python")


@pytest.mark.parametrize("python", [lambda: sys.executable, deepmd_python], ids=["ours", "deepmd"])
def test_the_library_needs_only_libtorch(files, python, scratch):
    Path("model.pt2").write_bytes(program_archive(files | standalone.companion_files(), {}))
    torch.save(inputs_of(50), "inputs.pt")
    subprocess.run([python(), "-c", RUN_PACKAGE], check=True)
    torch.testing.assert_close(torch.load("outputs.pt"), list(every_operator(*inputs_of(50))))


def test_a_library_for_an_older_cpu_has_no_avx_512(library, scratch):
    Path("model.so").write_bytes(library)
    code = subprocess.check_output(["objdump", "--disassemble", "model.so"], text=True)
    assert "%ymm" in code
    assert not re.search(r"%zmm|%k[0-7]|%[xy]mm(1[6-9]|[23]\d)", code)


def test_imports_that_libtorch_2_11_lacks_are_found(library, monkeypatch):
    assert standalone.imports_missing_in_deepmd(library) == []
    fewer = standalone.libtorch_2_11_names() - {"aoti_torch_copy_"}
    monkeypatch.setattr(standalone, "libtorch_2_11_names", lambda: fewer)
    assert standalone.imports_missing_in_deepmd(library) == ["aoti_torch_copy_"]


def test_deepmds_libtorch_has_all_the_listed_names():
    (libtorch,) = deepmd_python().parents[1].glob("lib/*/site-packages/torch/lib/libtorch_cpu.so")
    exported = subprocess.check_output(["nm", "--dynamic", "--defined-only", libtorch], text=True).split()
    missing = standalone.libtorch_2_11_names() - set(exported)
    assert {name for name in missing if "cuda" not in name} == set()


@pytest.mark.skipif(not shutil.which("valgrind"), reason="needs valgrind, whose CPU has no AVX-512")
def test_a_cpu_without_the_instructions_gets_a_message(scratch):
    Path("main.cpp").write_text('#include <dlfcn.h>\nint main() { dlopen("./kernels.so", RTLD_LAZY); }')
    with standalone.linked_kernels("x86-64-v4") as options:
        kernels = f"-l{options['aot_inductor.custom_op_libs'][0]}"
        # libtorch is left out, since valgrind is slow to start it.
        subprocess.run(["g++", "-shared", kernels, "-o", "kernels.so"], check=True)
    subprocess.run(["g++", "main.cpp", "-ldl"], check=True)
    done = subprocess.run(["valgrind", "--tool=none", "--quiet", "./a.out"], capture_output=True, text=True)
    assert done.returncode == 1
    assert "built for a CPU of level x86-64-v4, and this CPU has only x86-64-v3" in done.stderr
