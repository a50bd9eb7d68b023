"""The compiled graph against eager mode. Each model is compiled once and shared by its tests."""

import os
import subprocess
from functools import cache
from typing import NamedTuple

import pytest
import torch
from models import awkward_batches, model_section, random_model, random_structure

from dptrain.compile import force_field, trace
from dptrain.compile.cache import program_path
from dptrain.compile.check import check_against_eager
from dptrain.compile.errors import CompileError
from dptrain.compile.example import example_graph
from dptrain.compile.force_field import CompiledForceField, check_options
from dptrain.compile.internals import program as compiling
from dptrain.compile.internals.program import Program
from dptrain.compile.internals.symbolic import inductor_options, trace_symbolically
from dptrain.compile.options import DEFAULT_OPTIONS, with_defaults
from dptrain.config.load import parse_model
from dptrain.errors import UserError
from dptrain.graph.build import build_batch
from dptrain.model import activations
from dptrain.model.forces import collect, eager
from dptrain.model.potential import Potential

pytestmark = pytest.mark.slow

THRESHOLD = 0.4
SILUT = f"silut:{THRESHOLD}"


class Case(NamedTuple):
    model: str
    activation: str
    threads: int  # Inductor writes other code for one thread than for several
    tabulated: bool = False


CASES = [
    Case("se_e2_a", "tanh", threads=2),
    Case("se_e2_a_one_side", "silu", threads=1, tabulated=True),
    Case("dpa1_attention", SILUT, threads=2),
    Case("dpa1_plain", "silu", threads=1),
    Case("dpa2", "tanh", threads=2, tabulated=True),
    Case("dpa3_dynamic", SILUT, threads=2),
]
if os.environ.get("DPTRAIN_TEST_ALL"):  # each takes minutes to compile
    CASES += [
        Case("dpa2_plain", "silu", threads=1),
        Case("dpa3", "silu", threads=1),
        Case("se_e2_r", "tanh", threads=1),
        Case("se_e2_r", "silu", threads=2, tabulated=True),
    ]
SHARES_FIRST = pytest.mark.xdist_group("first case")  # in one process, so that it is compiled once


@pytest.fixture(autouse=True)
def _restore_threads():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


@cache
def _compile(case):
    model = random_model(case.model, activation=case.activation)
    return CompiledForceField(model, tabulated=case.tabulated)


def compiled_case(case):
    torch.set_num_threads(case.threads)
    return _compile(case)


def results(run, model, batch):
    """Return the outputs, and for each weight the gradient of a force and virial loss, or None."""
    out = collect(run(batch.graph), batch)
    generator = torch.Generator().manual_seed(0)
    loss = sum(
        (value - torch.randn(value.shape, generator=generator).to(value)).square().sum()
        for value in (out.force, out.virial)
    )
    names, weights = zip(*model.named_parameters(), strict=True)
    grads = torch.autograd.grad(loss + out.energy.sum(), weights, allow_unused=True)
    return out._asdict() | dict(zip(names, grads, strict=True))


def assert_same_results(compiled, batch):
    model = compiled.model
    expected = results(eager(model, training=True), model, batch)
    torch.testing.assert_close(results(compiled, model, batch), expected, rtol=1e-9, atol=1e-10)
    return expected


@pytest.mark.parametrize(
    "case",
    [pytest.param(CASES[0], marks=SHARES_FIRST), *CASES[1:]],
    ids=lambda case: "-".join(map(str, case)),
)
def test_one_graph_gives_the_eager_gradient_for_every_batch(case):
    compiled = compiled_case(case)
    batches = [build_batch(structures, compiled.model.graph_spec) for structures in awkward_batches()]
    if compiled.tabulated:
        batches = [
            batch._replace(graph=batch.graph.with_table(16 + 8 * number, 0.8))
            for number, batch in enumerate(batches)
        ]
    for name in compiled.model.graph_spec.neighbor_lists:
        lists = [batch.graph.neighbor_lists[name] for batch in batches]
        heights = {len(rows.live) for rows in lists}
        widths = {rows.live.shape[1] if rows.first is None else len(rows.first) for rows in lists}
        assert len(heights) > 3 and len(widths) > 2

    expected = [assert_same_results(compiled, batch) for batch in batches]
    assert compiled.compilations == 1
    assert expected[0]["force"].abs().max() > 1e-3


@pytest.mark.parametrize(
    "case", [case for case in CASES if case.activation == SILUT], ids=lambda case: case.model
)
def test_silut_is_tried_on_both_sides_of_its_threshold(case, monkeypatch):
    seen = []
    original = activations.silut
    monkeypatch.setattr(
        activations, "silut", lambda x, **keys: seen.append(x.flatten()) or original(x, **keys)
    )
    model = random_model(case.model, activation=SILUT)
    model.descriptor(build_batch(awkward_batches()[0], model.graph_spec).graph)
    assert 0.1 < (torch.cat(seen) > THRESHOLD).double().mean() < 0.9


@SHARES_FIRST
def test_the_same_batch_gives_the_same_bits():
    compiled = compiled_case(CASES[0])
    batch = build_batch([random_structure(400, periodic=True)], compiled.model.graph_spec)
    first, *others = (results(compiled, compiled.model, batch) for _ in range(4))
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


@SHARES_FIRST
def test_the_graph_follows_the_models_own_tensors():
    compiled = compiled_case(CASES[0])
    model = compiled.model
    batch = build_batch(awkward_batches()[0], model.graph_spec)
    original = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    energies = [assert_same_results(compiled, batch)["energy"].item()]

    compiled(batch.graph).force.square().sum().backward()
    torch.optim.Adam(model.parameters(), lr=0.01).step()
    model.zero_grad()
    energies.append(assert_same_results(compiled, batch)["energy"].item())
    model.load_state_dict({name: 1.1 * tensor for name, tensor in original.items()})
    energies.append(assert_same_results(compiled, batch)["energy"].item())
    model.to(torch.float32).to(torch.float64)  # rounds everything, and replaces the buffers
    energies.append(assert_same_results(compiled, batch)["energy"].item())

    model.load_state_dict(original)
    assert len(set(energies)) == 4
    assert compiled.compilations == 1


@SHARES_FIRST
def test_a_later_start_loads_the_program_and_a_damaged_one_is_made_again(monkeypatch):
    compiled_case(CASES[0])
    other_weights = random_model(CASES[0].model, activation=CASES[0].activation)
    with torch.no_grad():
        next(other_weights.parameters()).mul_(1.5)
    with monkeypatch.context() as patch:
        patch.setattr(force_field, "trace", None)
        loaded = CompiledForceField(other_weights)
    assert_same_results(loaded, build_batch(awkward_batches()[1], other_weights.graph_spec))

    options = with_defaults({}, other_weights.device)
    path = program_path(other_weights, options, ahead=False, tabulated=False)
    path.write_bytes(path.read_bytes()[:1000])
    again = CompiledForceField(other_weights)
    assert loaded.was_cached and not again.was_cached
    assert_same_results(again, build_batch(awkward_batches()[1], other_weights.graph_spec))


def test_what_changes_a_program_changes_its_name():
    def name(model, options=None, **form):
        return program_path(model, options or {}, **({"ahead": False, "tabulated": False} | form))

    def model(**descriptor):
        return Potential(parse_model(model_section("dpa1_concat", descriptor=descriptor), "test"))

    names = [name(model()), name(model(rcut=3.9)), name(model(sel=77)), name(model(trainable=False))]
    names += [
        name(model(), {"max_fusion_size": 2}),
        name(model(), tabulated=True),
        name(model(), ahead=True),
    ]
    assert name(model(seed=123)) == names[0]
    torch.set_num_threads(3)
    assert len({*names, name(model())}) == 8


def test_a_program_refuses_sizes_that_it_was_not_made_for():
    inputs = [torch.ones(5), torch.ones(5)]
    varying = [(0,), (0,)]
    traced = trace_symbolically(lambda x, y: (x + y,), inputs, varying, {})
    program = Program.compile(traced, inputs, varying, {}, {})
    assert program.accepts([torch.ones(9), torch.ones(9)])
    assert not program.accepts([torch.ones(9), torch.ones(8)])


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
    model = random_model("dpa1_concat", precision="float32")
    compiled = CompiledForceField(model)
    for structures in [*awkward_batches(), [random_structure(5000, periodic=True)]]:
        assert check_against_eager(compiled, build_batch(structures, model.graph_spec).graph) < 1e-4
    assert compiled.compilations == 1


@SHARES_FIRST
def test_the_check_fails_when_the_second_derivative_is_cut(monkeypatch, tmp_path):
    compiled = compiled_case(CASES[0])
    graph = build_batch(awkward_batches()[0], compiled.model.graph_spec).graph
    assert check_against_eager(compiled, graph) < 1e-12

    monkeypatch.setattr(trace, "KEEP_SECOND_DERIVATIVE", {})
    monkeypatch.setattr(force_field, "program_path", lambda *_, **__: tmp_path / "program")
    cut = CompiledForceField(compiled.model)
    torch.testing.assert_close(cut(graph), compiled(graph))  # the fault does not show in the outputs
    with pytest.raises(CompileError, match="disagrees with eager mode in the gradient of"):
        check_against_eager(cut, graph)


def test_the_trace_does_not_depend_on_the_examples_sizes():
    model = random_model("dpa1_plain")
    graphs = example_graph(model), build_batch(awkward_batches()[1], model.graph_spec).graph
    assert all(a != b for a, b in zip(*(graph.main_list.live.shape for graph in graphs), strict=True))
    first, second = (trace.trace(model, graph).code for graph in graphs)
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
        CompiledForceField(random_model("dpa1_concat"), options=options)
    assert all(seen[name] == value for name, value in (defaults | options).items())
    assert (options, DEFAULT_OPTIONS) == ({"max_fusion_size": 16}, defaults)
