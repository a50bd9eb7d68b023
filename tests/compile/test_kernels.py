"""The native operators against torch, on seeded shapes around every size at which they change their way."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from dptrain.compile.native.operators import start_building
from dptrain.graph.graph import make_grid
from dptrain.model import grouped
from dptrain.model import table as series
from dptrain.model.activations import silut

native = torch.ops.dptrain_native
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("kernels")]

SIZES = [1, 2, 3, 5, 6, 7, 8, 9, 12, 13, 16, 17, 25, 64, 95, 97, 101, 159, 161, 240, 330, 1100]


@pytest.fixture(
    params=[(torch.float64, 1), (torch.float64, 2), (torch.float32, 3), (torch.float64, 12)], ids=str
)
def dtype(request):
    start_building()()
    before = torch.get_num_threads()
    torch.manual_seed(0)
    torch.set_num_threads(request.param[1])
    yield request.param[0]
    torch.set_num_threads(before)


def strided(rng, dtype, *shape):
    """Return random matrices: contiguous, transposed, part of wider ones, with gaps, or one row repeated."""
    *lead, rows, columns = shape
    match rng.integers(6):
        case 0 | 1:
            return torch.randn(shape, dtype=dtype)
        case 2:
            return torch.randn(*lead, columns, rows, dtype=dtype).mT
        case 3:
            return torch.randn(*lead, rows, columns + 3, dtype=dtype)[..., 1:-2]
        case 4:
            return torch.randn(*lead, rows, 2 * columns, dtype=dtype)[..., ::2]
    return torch.randn(1, columns, dtype=dtype).expand(shape)


def assert_close(actual, expected):
    assert actual.is_contiguous()
    scale = 1e-13 if actual.dtype == torch.float64 else 2e-5
    torch.testing.assert_close(actual, expected, rtol=0, atol=scale * max(10, float(expected.abs().max())))


def test_products(dtype):
    rng = np.random.default_rng(0)
    long = [(20_000, 32, 64, 32), (32, 20_000, 64, 7), (8, 4, 40_000, 4), (11, 1600, 240, 3)]
    for rows, depth, columns, second in [*rng.choice(SIZES, (150, 4)).tolist(), *long]:
        is_stack = rows * columns < 5000 and depth < 500 and rng.random() < 0.5
        lead = [int(rng.choice([1, 3, 40]))] if is_stack else []
        a, c = (strided(rng, dtype, *lead, rows, inner) for inner in (depth, second))
        b, d = (strided(rng, dtype, *lead, inner, columns) for inner in (depth, second))
        assert_close(native.matmul(a, b, None, None), a @ b)
        assert_close(native.matmul(a, b, c, d), a @ b + c @ d)


def test_stacks_of_tiny_products(dtype):
    rng = np.random.default_rng(3)
    for rows, depth, columns, count in rng.choice([1, 7, 9, 16, 32, 48, 64], (400, 4)).tolist():
        a, c = (strided(rng, dtype, count, rows, depth) for _ in range(2))
        b, d = (strided(rng, dtype, count, depth, columns) for _ in range(2))
        assert_close(native.matmul(a, b, c, d), a @ b + c @ d)


def test_grouped_products(dtype):
    rng = np.random.default_rng(1)
    for n_in, n_out in rng.choice(SIZES[:-1], (30, 2)).tolist():
        sizes = torch.tensor(rng.choice([0, 0, 1, 7, 60], 5).tolist() + [2])  # noqa: RUF005
        groups = int(rng.choice([2, 3, 6]))
        has_middle_axis = rng.integers(2)
        rows = [int(sizes.sum()), 4] if has_middle_axis else [int(sizes.sum())]
        x, z = (strided(rng, dtype, *rows, n_in) for _ in range(2))
        y, w = (strided(rng, dtype, *rows, n_out) for _ in range(2))
        weights = strided(rng, dtype, groups, n_in, n_out)
        for factor, transposed in ((x, False), (y, True)):
            expected = grouped.grouped_matmul(factor, weights, sizes, transposed)
            assert_close(native.grouped_matmul(factor, weights, sizes, transposed), expected)
        first, second = (grouped._grouped_outer(*pair, sizes, groups) for pair in ((x, y), (z, w)))
        assert_close(native.grouped_outer(x, y, sizes, groups, None, None), first)
        assert_close(native.grouped_outer(x, y, sizes, groups, z, w), first + second)


def test_scatters(dtype):
    rng = np.random.default_rng(2)
    for rows, count, width in [(2, 2, 1), (7, 300, 3), (5, 4000, 64), (300, 4000, 101)]:
        base, values = strided(rng, dtype, rows, width), strided(rng, dtype, count, width)
        index = torch.randint(rows, (count,))
        assert_close(native.index_add(base, index, values), base.index_add(0, index, values))
    with pytest.raises((RuntimeError, IndexError), match=r"out of (range|bounds)"):
        native.index_add(base, index + rows, values)


@pytest.mark.parametrize("kind", [torch.int64, torch.int32, torch.bool])
@pytest.mark.parametrize("shape", [(), (3,), (3, 20)])
def test_scatters_of_integers_and_of_values_that_broadcast(dtype, kind, shape):
    base = torch.randint(2, (40, *shape)).to(kind)
    index = torch.randint(40, (600,))[::2]
    values = torch.randint(1000, (*shape, 300)).to(kind).movedim(-1, 0)
    for given in (values, values[:1], values.flatten()[0]):
        expected = base.index_put((index,), given, accumulate=True)
        assert torch.equal(native.index_add(base, index, given), expected)
        assert torch.equal(native.index_add(base, index.int(), given), expected)
    assert torch.equal(native.index_add(base, index[:0], values[:0]), base)


def test_threads_do_not_change_the_bits_of_a_scatter(dtype):
    for width in (3, 64):
        base = torch.randn(50, width, dtype=dtype)
        values = torch.randn(40_000, width, dtype=dtype)
        index = torch.randint(50, (len(values),))
        in_order = base.numpy().copy()
        np.add.at(in_order, index.numpy(), values.numpy())
        np.testing.assert_array_equal(native.index_add(base, index, values), in_order)


def test_openblas_starts_no_threads_and_leaves_scipy_its_own_copy():
    program = """
import ctypes, os
from dptrain.compile.native.operators import _load_openblas
before = len(os.listdir("/proc/self/task"))
_load_openblas()
assert len(os.listdir("/proc/self/task")) == before
assert not hasattr(ctypes.CDLL(None), "scipy_dgemm_")
assert os.environ["OPENBLAS_NUM_THREADS"] == "2"
"""
    subprocess.run(
        [sys.executable, "-c", program], env=os.environ | {"OPENBLAS_NUM_THREADS": "2"}, check=True
    )


@pytest.mark.parametrize(("width", "points"), [(2, 16), (7, 24), (8, 48), (37, 160)])
def test_series(dtype, width, points):
    rng = np.random.default_rng(width)
    orders = make_grid(points, 1.0, torch.device("cpu")).orders
    u = 2 * torch.rand(50, width, dtype=dtype) - 1
    k = torch.arange(points)[:, None]
    angle = u.double().acos()[:, None]
    polynomials = torch.cos((k - k % 8) * angle) * torch.cos(k % 8 * angle)
    edges = strided(rng, dtype, 50, 5, width)
    coefficients = strided(rng, dtype, 50, 5, points)
    tolerance = {"rtol": 0, "atol": 1e-10 if dtype == torch.float64 else 1e-2}
    for project, evaluate in ((native.project, native.evaluate), (series.project, series.evaluate)):
        actual = project(edges, u, orders.to(dtype)), evaluate(coefficients, u, orders.to(dtype))
        expected = edges.double() @ polynomials.mT, coefficients.double() @ polynomials
        torch.testing.assert_close([tensor.double() for tensor in actual], list(expected), **tolerance)


@pytest.mark.parametrize("threshold", [0.4, 3.0])
def test_siluts_derivatives_are_those_of_finite_differences(threshold):
    x = torch.linspace(-6, 7, 30, dtype=torch.float64, requires_grad=True)
    for order in (0, 1):
        assert torch.autograd.gradcheck(silut, (x, threshold, order), atol=1e-8, rtol=1e-6)
