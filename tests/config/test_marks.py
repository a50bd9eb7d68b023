"""The marks and bounds on fields, and the comparison of inputs that reads them."""

from typing import get_args

import pytest
from pydantic import TypeAdapter, ValidationError
from small_inputs import DPA2, DPA3, D, complaint, parsed

from dptrain.config.differences import differences, differences_outside_model
from dptrain.config.limits import AtMost, MaxEntries
from dptrain.config.marks import Changeable, FreeOnResume, InitOnly, Mark, Untraced
from dptrain.config.section import all_sections

DATA = "training.training_data"


def changes(before, after):
    """Return the differences between the inputs with these two sets of edits."""
    stored = parsed(before).model_dump(mode="json")
    config = parsed(after)
    return differences(config.model, stored["model"]) + differences_outside_model(config, stored)


def test_a_mark_belongs_to_a_field_and_not_to_its_name():
    in_model, in_training = changes({}, {f"{D}.seed": 1, "training.seed": 1})
    assert str(in_model) == "model.descriptor.seed is 1, but was null"
    assert in_model.has_mark(InitOnly)
    assert (in_training.path, in_training.marks) == ("training.seed", frozenset())


def test_the_mark_of_a_section_holds_for_its_keys():
    before = {"training.validation_data.systems": "valid"}
    after = before | {f"{DATA}.batch_size": 2, "training.validation_data.batch_size": 2}
    assert {change.path: change.has_mark(FreeOnResume) for change in changes(before, after)} == {
        f"{DATA}.batch_size": False,
        "training.validation_data.batch_size": True,
    }


@pytest.mark.parametrize(
    ("before", "after", "lines"),
    [
        ({}, {D: DPA3}, [f'{D}.type is "dpa3", but was "se_e2_a"']),
        ({"model.lone_atom_energies": []}, {}, ["model.lone_atom_energies is null, but was []"]),
        (
            {"training.compile_options": {"a": 1}},
            {"training.compile_options": {"a": 2}},
            ['training.compile_options is {"a": 2}, but was {"a": 1}'],
        ),
        (
            {f"{DATA}.stress_unit": {"a": "GPa", "b": "GPa"}},
            {f"{DATA}.stress_unit": {"a": "GPa", "b": "bar"}},
            [f'{DATA}.stress_unit.b is "bar", but was "GPa"'],
        ),
        (
            {f"{DATA}.stress_unit": {"a": "GPa", "b": "GPa"}},
            {f"{DATA}.stress_unit": {"a": "GPa"}},
            [f'{DATA}.stress_unit.b is null, but was "GPa"'],
        ),
    ],
    ids=["another type", "a key that a dump leaves out", "a whole table", "an entry", "a removed entry"],
)
def test_lines_name_what_changed(before, after, lines):
    assert [str(change) for change in changes(before, after)] == lines


def test_a_section_that_an_older_release_did_not_store_is_unchanged():
    stored = parsed({}).model_dump(mode="json", exclude={"validating"})
    assert differences_outside_model(parsed({"validating.max_best_ckpt": 3}), stored) == []


def test_marked_keys_are_found_in_inner_sections():
    assert parsed({D: DPA2}).model.marked_keys(Changeable) == [
        "descriptor.trainable",
        "descriptor.repformer.trainable_ln",
        "fitting_net.trainable",
        "truncate_neighbors",
    ]


def test_a_dump_drops_only_the_marked_keys():
    def traced(edits):
        return parsed(edits).model.dump_without(Untraced)

    assert traced({f"{D}.seed": 1, "model.type_map": ["C", "N"]}) == traced({})
    assert traced({f"{D}.rcut": 5}) != traced({})


def test_no_mark_or_bound_is_lost_inside_a_union():
    def nested(annotation):
        for argument in get_args(annotation):
            yield argument
            yield from nested(argument)

    for section in all_sections():
        for key, field in section.model_fields.items():
            for item in nested(field.annotation):
                is_mark = isinstance(item, type) and issubclass(item, Mark)
                assert not is_mark and not isinstance(item, AtMost | MaxEntries), (section, key)


# The integers of a model that cannot make it large.
NOT_SIZES = {
    "sel_type",
    "seed",
    "data_stat_nbatch",
    "atom_exclude_types",
    "a_compress_rate",
    "a_compress_e_rate",
}


def test_every_size_of_a_model_has_a_bound():
    """A new descriptor's key needs a kind of value such as `Width`, or an `AtMost` of its own."""

    def takes(field, value):
        try:
            TypeAdapter(field.rebuild_annotation()).validate_python(value, strict=True)
        except ValidationError:
            return False
        return True

    unbounded = set()
    for section in all_sections():
        for key, field in section.model_fields.items():
            is_scalar_size = takes(field, 10**9) and not takes(field, 0.5)
            is_list_of_sizes = takes(field, [10**9]) and not takes(field, [0.5])
            has_bound = any(isinstance(item, AtMost) for item in field.metadata)
            if section.place.startswith("model") and (is_scalar_size or is_list_of_sizes) and not has_bound:
                unbounded.add(key)
    assert unbounded == NOT_SIZES


@pytest.mark.parametrize(
    ("edits", "words"),
    [
        ({f"{D}.sel": [4, 1_000_001]}, "exceeds the limit of 1,000,000"),
        ({D: DPA3, f"{D}.repflow.e_rcut": 1e5}, "exceeds the limit of 10,000"),
        ({"model.fitting_net.neuron": [10**6] * 257}, "has more than the limit of 256 entries"),
        ({"training.accumulate_batches": 10_001}, "exceeds the limit of 10,000"),
    ],
)
def test_a_value_past_a_bound_gets_one_line(edits, words):
    message = complaint(edits)
    assert message.endswith(words) and "\n" not in message
