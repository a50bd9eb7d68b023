"""Batches that fail a guard of the compiled model.

No known model has a guard that a batch can fail, so the tests give its first program one.
"""

import os
from collections import Counter
from pathlib import Path

import pytest
import torch
from inputs import enter, train, weights, whole_input, write_labelled
from models import awkward_batches, model_section, random_model
from objectives import labelled, objective_of

from dptrain.compile import cache
from dptrain.compile import objective as compiled_objective
from dptrain.compile.errors import CompileError
from dptrain.compile.internals import building, repeats
from dptrain.compile.internals import program as compiling
from dptrain.compile.internals.program import Program
from dptrain.compile.objective import CompiledObjective

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("guards")]

TINY = {"descriptor": {"neuron": [2]}}


@pytest.fixture
def config(scratch):
    systems = [write_labelled(scratch / "data", 8, 6, periodic=True)]
    model = model_section("se_e2_r", **TINY)
    return whole_input(systems, model, numb_steps=6, enable_compile=None, enable_tabulation=False)


@pytest.fixture(autouse=True)
def variants(tmp_path, monkeypatch):
    """A folder in which this test's further programs are cached. First programs are in the usual cache."""
    folder = tmp_path / "variants"
    monkeypatch.setattr(
        compiled_objective, "variant_path", lambda path, guard: cache.variant_path(folder / path.name, guard)
    )
    monkeypatch.setattr(
        compiled_objective, "variant_paths", lambda path: cache.variant_paths(folder / path.name)
    )
    return folder


@pytest.fixture
def fail_guard(monkeypatch):
    """Return a function after which the program that was used last refuses every batch."""
    accepts = Program.accepts
    used = []
    refusing = []

    def guard(program, inputs):
        used.append(program)
        return program not in refusing and accepts(program, inputs)

    monkeypatch.setattr(Program, "accepts", guard)
    return lambda: refusing.append(used[-1])


class WrongGradient:
    """A program whose outputs are right, while its gradient is 1% too large if the batch has forces."""

    guard = "True"

    def __init__(self, program):
        self.program = program
        self.to_files = program.to_files

    def accepts(self, inputs):
        return True

    def __call__(self, inputs):
        loss, sums, energy, force, virial = self.program(inputs)
        return loss + 0.01 * force.any() * (loss - loss.detach()), sums, energy, force, virial


def compile_wrongly(compiled, graph):
    return WrongGradient(compiled._programs[0])


def eager_weights(config):
    enter("eager")
    train(config | {"training": config["training"] | {"enable_compile": False}})
    os.chdir("..")
    return weights("eager/model.ckpt.pt")


def test_the_new_program_is_logged_checked_and_loaded_by_the_next_job(
    config, in_step, fail_guard, monkeypatch
):
    expected = eager_weights(config)
    for job, verb in ("first", "Compiled"), ("second", "Loaded"):
        enter(job)
        in_step[3] = fail_guard
        output = train(config)
        assert output.count("fails a guard") == 1
        assert f"{verb} that program" in output and "its results match eager mode" in output
        torch.testing.assert_close(weights(), expected, rtol=1e-7, atol=1e-9)
        monkeypatch.setattr(building, "has_cpp_compiler", lambda: False)


@pytest.mark.parametrize(
    ("owner", "name", "fault", "reason"),
    [
        (building, "has_cpp_compiler", lambda: False, "no C++ compiler was found"),
        (compiling, "standalone_compile", None, "torch could not compile it"),
        (CompiledObjective, "_compile", compile_wrongly, "disagrees with eager mode in the gradient of"),
    ],
)
def test_without_a_sound_program_the_steps_so_far_are_saved(
    config, in_step, fail_guard, variants, monkeypatch, owner, name, fault, reason
):
    expected = eager_weights(config)
    in_step[4] = lambda: (fail_guard(), monkeypatch.setattr(owner, name, fault))
    output = train(config, status=1)
    assert reason in output and "enable_compile set to false" in output
    assert Path("model.ckpt-3.pt").exists() and not variants.exists()

    train(config | {"training": config["training"] | {"enable_compile": False}})
    torch.testing.assert_close(weights(), expected, rtol=1e-7, atol=1e-9)


def test_a_program_that_was_checked_only_on_lone_atoms_is_checked_again(fail_guard, monkeypatch):
    objective = objective_of(random_model("se_e2_r", **TINY), terms=("e", "f"))
    compiled = CompiledObjective(objective)
    factors = objective.loss.factors(1.0)
    cell, _, _, apart, *_ = (labelled(objective, structures) for structures in awkward_batches())
    compiled.differentiate(cell, factors)
    fail_guard()
    monkeypatch.setattr(CompiledObjective, "_compile", compile_wrongly)
    compiled.differentiate(apart, factors)
    with pytest.raises(CompileError, match="in the gradient of"):
        compiled.differentiate(cell, factors)


def test_repeats_in_a_loop_are_merged_unless_a_store_or_a_type_parts_them():
    graph = torch.fx.Graph()
    ops = graph.placeholder("ops")

    def call(name, *arguments):
        return graph.call_method(name, (ops, *arguments))

    def increased(step):
        return call("add", call("load", "buffer", 0), call("constant", step, torch.float32))

    product = call("mul", increased(0.0), increased(0.0))
    call("store", "buffer", 0, call("mul", product, increased(-0.0)))
    graph.output(increased(0.0))
    repeats._merge(graph)
    counts = Counter(node.target for node in graph.nodes)
    assert (counts["load"], counts["constant"], counts["add"]) == (2, 3, 3)
    assert product.args[1] is product.args[2]
