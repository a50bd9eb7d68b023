"""Real solid harmonics, scaled so that Y_l(a)·Y_l(b) = |a|ˡ |b|ˡ P_l(cos θ)."""

from math import sqrt

import torch
from torch import Tensor


def solid_harmonics(vector: Tensor, lmax: int) -> list[Tensor]:
    """From (rows, 3, width), return (rows, 2l + 1, width) for each degree l from 2 to `lmax`."""
    x, y, z = vector.unbind(1)
    r2 = x * x + y * y + z * z
    # Orders m ≥ 0 are the cosine terms and m < 0 the sine terms.
    degrees = [{0: torch.ones_like(x)}, {0: z, 1: x, -1: y}]
    for n in range(1, lmax):
        last, before = degrees[n], degrees[n - 1]
        scale = sqrt((2 * n + 1) / (2 * n + 2))
        new = {n + 1: scale * (x * last[n] - y * last[-n]), -n - 1: scale * (y * last[n] + x * last[-n])}
        for m, value in last.items():
            raised = (2 * n + 1) * z * value
            if m in before:
                raised = raised - sqrt((n + m) * (n - m)) * r2 * before[m]
            new[m] = raised / sqrt((n + m + 1) * (n - m + 1))
        degrees.append(new)
    return [torch.stack(list(degree.values()), 1) for degree in degrees[2:]]
