"""Real spherical harmonics, integrals over the sphere, and rotations into the frame of an edge.

Degree l has the orders m from −l to l, the sines before the cosines. Its harmonics are scaled so that their
squares add up to 1 on the unit sphere. Degree 1 is (y, z, x). The *coefficients* of a function are those of
all degrees up to `lmax`, one after another.
"""

from functools import cache
from math import sqrt

import numpy as np
import torch
from torch import Tensor

from dptrain.graph.structure import Floats, Ints

# The orders that are kept in the frame of an edge, as `rotation_rows` has them.
LOCAL_ORDERS = (0, -1, 1)


def solid_harmonics(vector: Tensor, lmax: int) -> list[list[Tensor]]:
    """Return the harmonics of (rows, 3, width) by degree and order, each (rows, width).

    They are homogeneous polynomials, so a vector of another length than 1 scales degree l by its l-th power.
    """
    x, y, z = vector.unbind(1)
    r2 = x * x + y * y + z * z
    degrees = [{0: torch.ones_like(x)}, {0: z, 1: x, -1: y}]
    for n in range(1, lmax):
        last = degrees[n]
        before = degrees[n - 1]
        scale = sqrt((2 * n + 1) / (2 * n + 2))
        new = {n + 1: scale * (x * last[n] - y * last[-n]), -n - 1: scale * (y * last[n] + x * last[-n])}
        for m, value in last.items():
            raised = (2 * n + 1) * z * value
            if m in before:
                raised = raised - sqrt((n + m) * (n - m)) * r2 * before[m]
            new[m] = raised / sqrt((n + m + 1) * (n - m + 1))
        degrees.append(new)
    return [[degree[m] for m in sorted(degree)] for degree in degrees[: lmax + 1]]


def degree_of_each(lmax: int) -> Ints:
    """Return the degree of each coefficient."""
    degrees = np.arange(lmax + 1)
    return np.repeat(degrees, 2 * degrees + 1)


def sphere_quadrature(degree: int) -> tuple[Floats, Floats]:
    """Return points, (points, 3), and weights that give the exact mean of polynomials up to `degree`."""
    z, weights = np.polynomial.legendre.leggauss(degree // 2 + 1)
    angle = 2 * np.pi * np.arange(degree + 1) / (degree + 1)
    radius = np.sqrt(1 - z * z)[:, None]
    axes = np.broadcast_arrays(radius * np.cos(angle), radius * np.sin(angle), z[:, None])
    return np.stack(axes, -1).reshape(-1, 3), np.repeat(weights / (2 * len(angle)), len(angle))


@cache
def triple_means(*degrees: int) -> Floats:
    """Return the means over the sphere of the products of three degrees' harmonics: Gaunt's coefficients."""
    points, weights = sphere_quadrature(sum(degrees))
    harmonics = solid_harmonics(torch.from_numpy(points), max(degrees))
    means = np.einsum("p,ip,jp,kp->ijk", weights, *(np.stack(harmonics[degree]) for degree in degrees))
    return np.where(np.abs(means) > 1e-12, means, 0)


def frame_along(direction: Tensor) -> Tensor:
    """Complete unit vectors, (rows, 3, width), to right-handed frames, (rows, 3 axes, 3, width).

    The axes are the frame's z, which is the direction, and then its y and x. The frame jumps by a roll where
    the direction crosses the equator, so only what does not depend on the roll is smooth.
    """
    x, y, z = direction.unbind(1)
    sign = (z >= 0).to(z.dtype) * 2 - 1
    factor = -1 / (sign + z)
    skew = x * y * factor
    axes = [x, y, z, skew, sign + y * y * factor, -y, 1 + sign * x * x * factor, sign * skew, -sign * x]
    return torch.stack(axes, 1).unflatten(1, (3, 3))


def rotation_rows(frame: Tensor, recursion: Tensor, lmax: int) -> Tensor:
    """Return the rows of Wigner's matrices that give the `LOCAL_ORDERS` in the frames of `frame_along`.

    The row of order 0 holds the harmonics of the frame's z. Those of the orders ±1 hold their slopes along
    the other two axes. All three are linear in the product of an axis and the harmonics one degree below.

    Args:
        recursion: That linear map, from `rotation_recursion`.

    Returns:
        (rows, 3 · coefficients, width), by order and within that by coefficient.
    """
    below = [harmonic for degree in solid_harmonics(frame[:, 0], lmax - 1) for harmonic in degree]
    products = (frame.flatten(1, 2)[:, :, None] * torch.stack(below, 1)[:, None]).flatten(1, 2)
    terms = torch.cat([below[0][:, None], products], 1)
    return torch.bmm(recursion.expand(terms.shape[0], -1, -1), terms)


def rotation_recursion(lmax: int) -> Floats:
    """Return the matrix for `rotation_rows`. Its first column is the constant of degree 0."""
    n_coefficients = (lmax + 1) ** 2
    matrix = np.zeros((3, n_coefficients, 3, 3, lmax**2))
    for degree in range(1, lmax + 1):
        means = triple_means(degree, 1, degree - 1)[:, [2, 0, 1]]  # from (y, z, x) to (x, y, z)
        step = means / means[degree, 2, degree - 1]
        own = slice(degree**2, (degree + 1) ** 2)
        below = slice((degree - 1) ** 2, degree**2)
        slope = sqrt(2 * degree / (degree + 1))
        for order, scale in enumerate((1, slope, slope)):
            matrix[order, own, order, :, below] = scale * step
    constant = np.eye(3 * n_coefficients, 1)
    return np.hstack([constant, matrix.reshape(3 * n_coefficients, -1)])
