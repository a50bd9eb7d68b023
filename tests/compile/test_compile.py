"""The compiled graph against eager mode. Each model is compiled once and shared by its tests."""

import os
import subprocess
from contextlib import chdir
from functools import cache
from tempfile import TemporaryDirectory
from typing import NamedTuple

import pytest
import torch
from models import (
    TYPE_MAP,
    VALUES,
    awkward_batches,
    linear_section,
    model_of,
    model_section,
    random_model,
    random_structure,
    switched_section,
)
from objectives import labelled, objective_of

from dptrain.compile import objective as compiled_objective
from dptrain.compile import trace
from dptrain.compile.cache import program_path
from dptrain.compile.check import check_against_eager
from dptrain.compile.errors import CompileError
from dptrain.compile.internals import program as compiling
from dptrain.compile.internals.program import Program
from dptrain.compile.internals.symbolic import inductor_options, trace_symbolically
from dptrain.compile.objective import CompiledObjective, check_options, example_inputs
from dptrain.compile.options import DEFAULT_OPTIONS
from dptrain.config.load import parse_model
from dptrain.errors import UserError
from dptrain.graph.build import build_batch
from dptrain.model import activations
from dptrain.model.gradients import announcing_to
from dptrain.model.potential import Potential

pytestmark = pytest.mark.slow

THRESHOLD = 0.4
SILUT = f"silut:{THRESHOLD}"


class Case(NamedTuple):
    model: str
    activation: str
    threads: int  # Inductor writes other code for one thread than for several
    tabulated: bool = False
    loss: str = "squares"
    n_types: int = 3
    form: str = "energy"  # or one of `VALUES` or `WITH_TABLES`


# The keys of `objective_of` for each form of the loss.
LOSSES = {
    "squares": {},
    "huber": {"terms": ("e", "f", "ae"), "use_huber": True, "huber_delta": 1.0, "f_use_norm": True},
    "mae": {"terms": ("e", "v", "pf"), "loss_func": "mae", "enable_atom_ener_coeff": True},
    "relative": {"terms": ("f",), "relative_f": 0.5},
}
WITH_TABLES = {"switched": switched_section, "linear": lambda name: linear_section(name, "se_e2_r")}
CASES = [
    Case("se_e2_a", "tanh", threads=2),
    Case("se_e2_a_one_side", "silu", threads=1, tabulated=True, loss="huber"),
    Case("dpa1_attention", SILUT, threads=2, loss="mae"),
    Case("dpa1_plain", "silu", threads=1, loss="relative"),
    Case("dpa2", "tanh", threads=2, tabulated=True),
    Case("dpa3_dynamic", SILUT, threads=2),
    Case("dpa4_preset", "silu", threads=2),
    Case("dpa4c_plain", "silu", threads=1, tabulated=True),
    Case("dpa4c_plain", "silu", threads=2, tabulated=True, n_types=20),
    Case("se_e2_a", "tanh", threads=2, tabulated=True, form="polar"),
    Case("se_e3_tebd", "tanh", threads=1, form="property"),
    Case("se_e3", "tanh", threads=2, tabulated=True, form="linear"),
]
if os.environ.get("DPTRAIN_TEST_ALL"):  # each takes minutes to compile
    CASES += [
        Case("dpa2_plain", "silu", threads=1),
        Case("dpa3", "silu", threads=1),
        Case("dpa4_foci", "silu", threads=1),
        Case("dpa4c_modes", "silu", threads=2),
        Case("se_e2_r", "tanh", threads=1),
        Case("se_e2_r", "silu", threads=2, tabulated=True),
        Case("dpa3", "silu", threads=1, form="dipole"),
        Case("hybrid", "tanh", threads=2, tabulated=True, form="dos"),
        Case("se_e3", "tanh", threads=1, form="switched"),
    ]
SHARES_FIRST = pytest.mark.xdist_group("first case")  # in one process, so that it is compiled once


@pytest.fixture(autouse=True)
def _restore_threads():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


@cache
def _compile(case):
    held = [-3.0, None, 2.0] if case.loss == "huber" else None
    type_map = [*TYPE_MAP, *(f"X{number}" for number in range(len(TYPE_MAP), case.n_types))]
    if case.form in WITH_TABLES:
        with TemporaryDirectory() as folder, chdir(folder):
            model = model_of(WITH_TABLES[case.form](case.model))
    else:
        fitting = VALUES[case.form][0] if case.form in VALUES else None
        if case.form == "polar":
            fitting = fitting | {"sel_type": [0, 2]}
        model = random_model(
            case.model,
            activation=case.activation,
            fitting=fitting,
            lone_atom_energies=held,
            type_map=type_map,
        )
    return CompiledObjective(objective_of(model, **LOSSES[case.loss]), tabulated=case.tabulated)


def compiled_case(case):
    torch.set_num_threads(case.threads)
    return _compile(case)


def assert_same_results(compiled, inputs):
    objective = compiled.objective
    factors = objective.loss.factors(1.0) * 0.7
    expected = objective.differentiate(inputs, factors)
    actual = compiled.differentiate(inputs, factors)
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-10)
    return expected


@pytest.mark.parametrize(
    "case",
    [pytest.param(CASES[0], marks=SHARES_FIRST), *CASES[1:]],
    ids=lambda case: "-".join(map(str, case)),
)
def test_one_graph_gives_the_eager_gradient_for_every_batch(case):
    compiled = compiled_case(case)
    batches = [labelled(compiled.objective, structures) for structures in awkward_batches()]
    batches.append(labelled(compiled.objective, awkward_batches()[1], padded=True))
    if compiled.tabulated:
        batches = [
            batch._replace(graph=batch.graph.with_table(16 + 8 * number, 0.8))
            for number, batch in enumerate(batches)
        ]
    for name in compiled.objective.model.graph_spec.neighbor_lists:
        lists = [batch.graph.neighbor_lists[name] for batch in batches]
        heights = {len(rows.live) for rows in lists}
        widths = {rows.live.shape[1] if rows.first is None else len(rows.first) for rows in lists}
        assert len(heights) > 3 and len(widths) > 2

    expected = [assert_same_results(compiled, batch) for batch in batches]
    assert compiled.compilations == 1
    assert all(term.abs().max() > 1e-3 for term in expected[0].terms[:2])


@pytest.mark.parametrize(
    "case", [case for case in CASES if case.activation == SILUT], ids=lambda case: case.model
)
def test_silut_is_tried_on_both_sides_of_its_threshold(case, monkeypatch):
    seen = []
    original = activations.silut
    monkeypatch.setattr(activations, "silut", lambda x, *rest: seen.append(x.flatten()) or original(x, *rest))
    model = random_model(case.model, activation=SILUT)
    model.descriptor(build_batch(awkward_batches()[0], model.graph_spec).graph)
    assert 0.1 < (torch.cat(seen) > THRESHOLD).double().mean() < 0.9


@SHARES_FIRST
def test_the_same_batch_gives_the_same_bits():
    compiled = compiled_case(CASES[0])
    inputs = labelled(compiled.objective, [random_structure(400, periodic=True)])
    factors = compiled.objective.loss.factors(1.0)
    first, *others = (compiled.differentiate(inputs, factors) for _ in range(4))
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


@SHARES_FIRST
def test_the_graph_follows_the_models_own_tensors():
    compiled = compiled_case(CASES[0])
    model = compiled.objective.model
    inputs = labelled(compiled.objective, awkward_batches()[0])
    original = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    losses = [assert_same_results(compiled, inputs).sums[0].item()]

    model.load_state_dict({name: 1.1 * tensor for name, tensor in original.items()})
    losses.append(assert_same_results(compiled, inputs).sums[0].item())
    for weight in model.parameters():
        weight.data = 0.8 * weight.data
    losses.append(assert_same_results(compiled, inputs).sums[0].item())

    model.load_state_dict(original)
    assert len(set(losses)) == 3
    assert compiled.compilations == 1


@SHARES_FIRST
def test_a_later_start_loads_the_program_and_a_damaged_one_is_made_again(monkeypatch):
    compiled_case(CASES[0])
    model = random_model(CASES[0].model, activation=CASES[0].activation)
    with torch.no_grad():
        next(model.parameters()).mul_(1.5)
    other = objective_of(model, start_pref_f=3.0)
    with monkeypatch.context() as patch:
        patch.setattr(compiled_objective, "trace_objective", None)
        loaded = CompiledObjective(other)
    assert_same_results(loaded, labelled(other, awkward_batches()[1]))

    loaded._path.write_bytes(loaded._path.read_bytes()[:1000])
    again = CompiledObjective(other)
    assert loaded.was_cached and not again.was_cached
    assert_same_results(again, labelled(other, awkward_batches()[1]))


def test_buckets_are_announced_while_the_backward_pass_runs(monkeypatch):
    torch.set_num_threads(1)
    monkeypatch.setattr("dptrain.model.gradients._SMALLEST_FULL_BUCKET", 1)
    objective = objective_of(random_model("se_e2_r"))
    compiled = CompiledObjective(objective, announces=True)
    inputs = labelled(objective, awkward_batches()[0])
    announced = {}

    def listener(index, gradient):
        announced[index] = gradient.clone()
        with torch.profiler.record_function("announced"):
            pass

    with announcing_to(listener), torch.profiler.profile() as profile:
        gradients = assert_same_results(compiled, inputs).gradients
    assert len(gradients) > 2
    torch.testing.assert_close(announced, dict(enumerate(gradients)))
    names = [event.name for event in sorted(profile.events(), key=lambda event: event.time_range.start)]
    assert any("grouped" in name for name in names[names.index("announced") :])


def test_what_changes_a_program_changes_its_name():
    def name(model, options=None, **form):
        return program_path(model, options or {}, **form)

    def model(**descriptor):
        return Potential(parse_model(model_section("dpa1_concat", descriptor=descriptor), "test"))

    names = [name(model()), name(model(rcut=3.9)), name(model(sel=77)), name(model(trainable=False))]
    names += [
        name(model(), {"max_fusion_size": 2}),
        name(model(), tabulated=True),
        *(name(model(), loss=objective_of(model(), **keys).loss.form()) for keys in LOSSES.values()),
    ]
    assert name(model(seed=123)) == names[0]
    torch.set_num_threads(3)
    assert len({*names, name(model())}) == 11


def test_a_program_refuses_sizes_that_it_was_not_made_for():
    inputs = [torch.ones(5), torch.ones(5)]
    varying = [(0,), (0,)]
    traced = trace_symbolically(lambda x, y: (x + y,), inputs, varying, {})
    program = Program.compile(traced, inputs, varying, {}, {})
    assert program.accepts([torch.ones(9), torch.ones(9)])
    assert not program.accepts([torch.ones(9), torch.ones(8)])


def test_the_backward_pass_follows_a_layout_that_inductor_chooses_at_every_size():
    """Padding is a sure way to make Inductor keep a result with other strides than those of the trace."""

    def loss(weights, x):
        return ((x.sin().sum(3) @ weights).sin().sum(),)

    weights = torch.randn(3, 5, 4, dtype=torch.float64)
    inputs = [weights, torch.randn(3, 17, 5, 20, dtype=torch.float64)]
    varying = [(), (1,)]
    traced = trace_symbolically(loss, inputs, varying, {})
    weights.requires_grad_()
    padding = {"disable_padding_cpu": False, "pad_dynamic_shapes": True, "padding_stride_threshold": 0}
    program = Program.compile(traced, inputs, varying, padding, {})
    other = [weights, torch.randn(3, 29, 5, 20, dtype=torch.float64)]
    assert program.accepts(other)
    torch.testing.assert_close(
        torch.autograd.grad(program(other), weights), torch.autograd.grad(loss(*other), weights)
    )


def test_a_program_without_the_cpp_wrapper_is_loaded_without_a_compiler(monkeypatch):
    inputs = [torch.ones(5)]
    varying = [(0,)]
    options = dict(DEFAULT_OPTIONS)
    traced = trace_symbolically(lambda x: (x.exp() + 1,), inputs, varying, {})
    stored = Program.compile(traced, inputs, varying, options, {}).to_files()
    monkeypatch.setattr(subprocess, "Popen", None)
    (result,) = Program.from_files(stored, options)([torch.arange(9.0)])
    torch.testing.assert_close(result, torch.arange(9.0).exp() + 1)


def test_float32_needs_one_graph_too():
    """Inductor has other code for long float32 sums, and would choose it by a guard."""
    torch.set_num_threads(2)
    objective = objective_of(random_model("dpa1_concat", precision="float32"))
    compiled = CompiledObjective(objective)
    for structures in [*awkward_batches(), [random_structure(5000, periodic=True)]]:
        assert check_against_eager(compiled, objective, labelled(objective, structures)) < 1e-4
    assert compiled.compilations == 1


@SHARES_FIRST
def test_the_check_fails_when_the_second_derivative_is_cut(monkeypatch, tmp_path):
    compiled = compiled_case(CASES[0])
    objective = compiled.objective
    inputs = labelled(objective, awkward_batches()[0])
    assert check_against_eager(compiled, objective, inputs) < 1e-12

    monkeypatch.setattr(trace, "KEEP_SECOND_DERIVATIVE", {})
    monkeypatch.setattr(compiled_objective, "program_path", lambda *_, **__: tmp_path / "program")
    cut = CompiledObjective(objective)
    factors = objective.loss.factors(1.0)
    # The fault does not show in the outputs.
    torch.testing.assert_close(cut.evaluate(inputs, factors)[:2], compiled.evaluate(inputs, factors)[:2])
    with pytest.raises(CompileError, match="disagrees with eager mode in the gradient of"):
        check_against_eager(cut, objective, inputs)


def test_the_trace_does_not_depend_on_the_examples_sizes():
    objective = objective_of(random_model("dpa1_plain"))
    examples = example_inputs(objective, tabulated=False), labelled(objective, awkward_batches()[1])
    shapes = [example.graph.main_list.live.shape for example in examples]
    assert all(a != b for a, b in zip(*shapes, strict=True))
    first, second = (trace.trace_objective(objective, example, announces=False).code for example in examples)
    assert first == second


def test_a_trace_that_fixes_a_size_is_refused():
    with pytest.raises(RuntimeError, match="fixed a size"):
        trace_symbolically(lambda x: x / int(x.shape[0]), [torch.ones(5)], [(0,)], {})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_fusion_sise": 4}, 'Did you mean "max_fusion_size"'),
        ({"max_fusion_size": "big"}, "a value like"),
    ],
)
def test_wrong_options_are_refused(options, message):
    with pytest.raises(UserError, match=message):
        check_options(options)


def test_options_reach_inductor_and_are_not_changed(monkeypatch):
    def fail(*_, **__):
        seen.update(inductor_options())
        raise RuntimeError("no compiling here")

    seen = {}
    options = {"max_fusion_size": 16}
    defaults = dict(DEFAULT_OPTIONS)
    monkeypatch.setattr(compiling, "standalone_compile", fail)
    with pytest.raises(CompileError, match="no compiling here"):
        CompiledObjective(objective_of(random_model("dpa1_concat")), options=options)
    assert all(seen[name] == value for name, value in (defaults | options).items())
    assert (options, DEFAULT_OPTIONS) == ({"max_fusion_size": 16}, defaults)
