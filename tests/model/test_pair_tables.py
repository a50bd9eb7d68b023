"""Pair tables: alone, under the switch of `use_srtab`, and in linear models."""

from pathlib import Path

import numpy as np
import pytest
from models import (
    TYPE_MAP,
    linear_section,
    model_of,
    model_section,
    random_structure,
    switched_section,
    write_pair_table,
)

from dptrain.data.pair_table import read_splines
from dptrain.deploy.predictor import Predictor
from dptrain.errors import UserError
from dptrain.graph.edges import find_edges

pytestmark = pytest.mark.usefixtures("scratch")

CELL = random_structure(9, periodic=True)
# The factor of e^(−r) / r in `write_pair_table`, by the types of a pair.
STRENGTHS = np.array([[1, 2, 3], [2, 4, 5], [3, 5, 6]])


def run(model, structure=CELL):
    return Predictor(model).predict(structure.coord, structure.atype, structure.box)


def dimer_energy(model, distance):
    return Predictor(model).predict([[0, 0, 0], [distance, 0, 0]], [0, 2], None).energy


def test_a_table_adds_the_energy_of_each_pair():
    without, with_table = (model_of(linear_section("se_e2_a", weights=[1.0, each])) for each in (0.0, 0.5))
    edges = find_edges(CELL, 4.5)
    strength = STRENGTHS[CELL.atype[edges.center], CELL.atype[edges.neighbor]]
    pairs = strength * np.exp(-edges.distance) / edges.distance
    added = run(with_table).atom_energy - run(without).atom_energy
    np.testing.assert_allclose(added, 0.5 * np.bincount(edges.center, pairs) / 2, rtol=1e-6)


def test_the_switch_goes_from_the_table_to_the_net():
    switched = model_of(switched_section(srtab_add_bias=False))
    plain = model_of(model_section("dpa1_plain"))
    assert dimer_energy(switched, 1.4) == pytest.approx(3 * np.exp(-1.4) / 1.4, rel=1e-6)
    assert dimer_energy(switched, 2.2) == pytest.approx(dimer_energy(plain, 2.2), rel=1e-12)
    assert dimer_energy(switched, 1.8) != pytest.approx(dimer_energy(plain, 1.8), rel=1e-3)


@pytest.mark.parametrize(
    "make",
    [
        switched_section,
        lambda: switched_section("se_e2_a", smin_alpha=0.4),
        lambda: linear_section("dpa4c_plain", "se_e2_r", weights=[0.5, -1.0, 2.0]),
    ],
)
def test_forces_are_the_slope_of_the_energy(make):
    model = model_of(make())
    steps = 1e-5 * np.eye(CELL.coord.size).reshape(-1, *CELL.coord.shape)
    ahead, behind = (
        Predictor(model).predict(CELL.coord + sign * steps, CELL.atype, CELL.box).energy for sign in (1, -1)
    )
    np.testing.assert_allclose(run(model).force.ravel(), (behind - ahead) / 2e-5, rtol=0, atol=1e-6)


def test_a_table_that_ends_early_is_led_to_zero():
    write_pair_table("short.txt", end=3.0)
    splines = read_splines(Path("short.txt"), TYPE_MAP, 4.0)
    ends = splines.coefficients.sum(-1)
    np.testing.assert_allclose(ends[..., :-1], splines.coefficients[..., 1:, 3], rtol=0, atol=1e-12)
    assert splines.start + splines.step * ends.shape[-1] == pytest.approx(4.0, abs=0.03)
    assert np.abs(ends[..., -1]).max() < 1e-12 < ends[..., 139].min()


def test_a_pair_closer_than_the_table_is_an_error():
    with pytest.raises(UserError, match="no finite result"):
        dimer_energy(model_of(switched_section()), 0.1)


def test_a_table_as_an_editor_saves_it_is_the_same():
    clean = Path(write_pair_table())
    Path("saved.txt").write_bytes(
        b"\xef\xbb\xbf# r, E\r\n" + clean.read_bytes().replace(b"\n", b"\r\n") + b"\r\n"
    )
    np.testing.assert_equal(*(read_splines(path, TYPE_MAP, 4.0) for path in (clean, Path("saved.txt"))))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has 0 rows"),
        ("0.1 1 2\n0.2 1 2\n", "two rows or more of 2"),
        ("0.1 1\n0.2 one\n", "cannot be read as a pair table"),
        ("0.1 1\n0.2 nan\n", "row 2 holds NaN"),
        ("0.1 1\n0.2 1\n0.4 1\n", "row 3 has the distance 0.4"),
        ("0.2 1\n0.1 1\n", "must rise"),
        ("0 1\n1e-9 1\n", "too fine"),
    ],
)
def test_a_bad_table_is_refused(text, message):
    Path("table.txt").write_text(text)
    with pytest.raises(UserError, match=f"table.txt.*{message}"):
        read_splines(Path("table.txt"), ["H"], 4.0)
