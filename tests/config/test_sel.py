"""Fitting the capacities of the neighbour lists to the counts in the data."""

from typing import Any

import pytest
from small_inputs import DPA1, DPA2, DPA3, D, parsed

from dptrain.config.load import parse_model
from dptrain.config.sel import capacity, resolve_sel
from dptrain.errors import UserError


@pytest.mark.parametrize(
    ("edits", "largest", "expected"),
    [
        ({}, {"sel": [38, 72]}, [[44, 80]]),
        ({}, {"sel": [0, 5]}, [[0, 8]]),
        ({}, {"sel": [0, 0]}, [[4, 4]]),
        ({f"{D}.sel": "auto:0.5"}, {"sel": [38, 72]}, [[40, 72]]),
        ({f"{D}.sel": [38, 50]}, {"sel": [38, 72]}, [[38, 80]]),
        ({f"{D}.sel": [38, 50], "model.truncate_neighbors": True}, {"sel": [38, 72]}, [[38, 50]]),
        ({D: DPA1}, {"sel": [100]}, [112]),
        # A molecule that fits inside the inner cutoff gives both lists the same count.
        ({D: DPA2}, {"repinit.nsel": [38], "repformer.nsel": [38]}, [48, 44]),
        ({D: DPA3}, {"repflow.e_sel": [38], "repflow.a_sel": [38]}, [44, 44]),
        (
            {D: DPA2, f"{D}.repinit.use_three_body": True, f"{D}.repinit.three_body_rcut": 3}
            | {f"{D}.repinit.three_body_sel": "auto:6"},
            {"repinit.nsel": [10], "repformer.nsel": [10], "repinit.three_body_sel": [10]},
            [64, 60, 60],
        ),
    ],
)
def test_sel_fits_the_data(edits: dict[str, Any], largest: dict[str, list[int]], expected: list[Any]) -> None:
    model, notes = resolve_sel(parsed(edits).model, largest)
    assert [request.sel for request in model.descriptor.neighbor_lists().values()] == expected
    assert notes
    assert parse_model(model.model_dump(mode="json"), "out.json") == model


def test_sel_without_counts_must_be_numbers() -> None:
    given = parsed({f"{D}.sel": [4, 8]}).model
    assert resolve_sel(given, None) == resolve_sel(given, {"sel": [4, 8]}) == (given, [])
    assert capacity(given.descriptor.sel) == 12
    with pytest.raises(UserError, match="--skip-neighbor-stat"):
        resolve_sel(parsed({}).model, None)


def test_truncation_never_raises_a_given_sel() -> None:
    model = parsed({D: DPA3, f"{D}.repflow.a_sel": "auto", "model.truncate_neighbors": True}).model
    with pytest.raises(UserError, match="truncate_neighbors"):
        resolve_sel(model, {"repflow.e_sel": [90], "repflow.a_sel": [50]})
