"""A minimal input with edits, and what dptrain makes of it. No data is read."""

from typing import Any

import pytest
from inputs import parse_input, with_edits

from dptrain.errors import UserError

DPA1 = {"type": "se_atten"}
DPA2 = {
    "type": "dpa2",
    "repinit": {"rcut": 6, "rcut_smth": 0.5, "nsel": 40},
    "repformer": {"rcut": 4, "rcut_smth": 3.5, "nsel": 20},
}
DPA3 = {
    "type": "dpa3",
    "repflow": {"e_rcut": 6, "e_rcut_smth": 5, "e_sel": 40, "a_rcut": 4, "a_rcut_smth": 3, "a_sel": 20},
}
# Short, since it begins many of the paths in the tables of cases.
D = "model.descriptor"


def raw_input(edits: dict[str, Any]) -> dict[str, Any]:
    """Return a minimal input with values set at dotted paths; `...` removes a key."""
    raw: dict[str, Any] = {
        "model": {"type_map": ["O", "H"], "descriptor": {"type": "se_e2_a"}, "fitting_net": {}},
        "learning_rate": {"start_lr": 1e-3, "stop_lr": 1e-5},
        "training": {"training_data": {"systems": "data"}, "numb_steps": 100},
    }
    return with_edits(raw, edits)


def parsed(edits: dict[str, Any]) -> Any:
    return parse_input(raw_input(edits), "in.json")[0]


def complaint(edits: dict[str, Any]) -> str:
    with pytest.raises(UserError) as error:
        parsed(edits)
    return str(error.value)
