"""The form of the grouped products that a GPU runs, tried on the CPU."""

import pytest
import torch
from torch.testing import assert_close

from dptrain.model.grouped import DECOMPOSITIONS

matmul = DECOMPOSITIONS[torch.ops.dptrain.grouped_matmul.default]
outer = DECOMPOSITIONS[torch.ops.dptrain.grouped_outer.default]


@pytest.mark.parametrize("middle", [(), (1,), (5,)])
@pytest.mark.parametrize(("n_groups", "runs_per_group"), [(1, 3), (2, 1), (3, 3), (49, 1)])
def test_blocks_give_each_row_the_matrix_of_its_group(middle, n_groups, runs_per_group):
    torch.manual_seed(0)
    for n_rows in (1, 2, 7, 8, 64, 127, 128, 1000):
        shares = torch.rand(n_groups * runs_per_group) ** 8  # some groups get no rows
        runs = torch.multinomial(shares, n_rows, replacement=True).sort().values
        sizes = torch.bincount(runs, minlength=len(shares))
        group = runs // runs_per_group
        x = torch.randn(n_rows, *middle, 3, dtype=torch.float64)
        y = torch.randn(n_rows, *middle, 4, dtype=torch.float64)
        w = torch.randn(n_groups, 3, 4, dtype=torch.float64)

        assert_close(matmul(x, w, sizes, False), torch.einsum("r...i,rio->r...o", x, w[group]))
        assert_close(matmul(y, w, sizes, True), torch.einsum("r...o,rio->r...i", y, w[group]))
        per_row = x.view(n_rows, -1, 3).mT @ y.view(n_rows, -1, 4)
        assert_close(outer(x, y, sizes, n_groups), torch.zeros_like(w).index_add(0, group, per_row))
