"""What the inputs for DPA4 and DPA4C mean, and which of DPA4's options are refused."""

import pytest
from inputs import parse_input
from small_inputs import D, complaint, parsed, raw_input

DPA4 = {"model.type": "dpa4", D: {}}


def test_the_type_of_the_model_chooses_its_parts():
    model = parsed(DPA4).model
    assert (model.descriptor.type, model.fitting_net.type) == ("dpa4", "dpa4_ener")
    assert parsed(DPA4 | {"model.type": "SeZM"}).model == model


def test_the_descriptor_alone_is_another_model_in_deepmd_kit():
    assert 'set model.type to "dpa4"' in complaint({D: {"type": "dpa4"}})


def test_a_schedule_of_equal_degrees_sets_the_degree_and_the_depth():
    descriptor = parsed(DPA4 | {f"{D}.l_schedule": [1, 1, 1, 1]}).model.descriptor
    assert (descriptor.lmax, descriptor.n_blocks) == (1, 4)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        (f"{D}.l_schedule", [3, 2]),
        (f"{D}.mmax", 2),
        (f"{D}.n_atten_head", 4),
        (f"{D}.full_attn_res", "dependent"),
        (f"{D}.grid_mlp", [False, False, True]),
        (f"{D}.grid_branch", 2),
        (f"{D}.radial_so2_rank", 0),
        ("model.lora", {"rank": 4}),
    ],
)
def test_an_exotic_option_is_refused_by_name(key, value):
    message = complaint(DPA4 | {key: value})
    assert key in message
    assert "does not support" in message


@pytest.mark.parametrize(
    ("edits", "expected"),
    [
        ({}, False),
        (DPA4, True),
        (DPA4 | {"training.enable_tf32": False}, False),
        (DPA4 | {"model.enable_tf32": False}, False),
    ],
)
def test_dpa4_has_tf32_unless_either_key_says_otherwise(edits, expected):
    assert parsed(edits).training.enable_tf32 is expected


def test_of_two_keys_for_tf32_that_of_the_model_decides():
    raw = raw_input(DPA4 | {"model.enable_tf32": True, "training.enable_tf32": False})
    config, notes = parse_input(raw, "out.json")
    assert config.training.enable_tf32
    assert notes == ["training.enable_tf32 has no effect: model.enable_tf32 decides"]


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ({"model.type_map": ["OW", "H"]}, "needs the symbols of elements in type_map, and OW is none"),
        ({"model.bridging_r_inner": 0.9}, "must be less than bridging_r_outer"),
    ],
)
def test_zbl_needs_elements_and_a_bridge(edits, message):
    assert message in complaint(DPA4 | {"model.bridging_method": "zbl"} | edits)
