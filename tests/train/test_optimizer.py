"""The update: Adam, Muon and the moving average, in the forms for a CPU and for a device."""

import math
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from inputs import (
    assert_same_run,
    dptrain_command,
    enter,
    parse_input,
    terminate,
    train,
    weights,
    whole_input,
)
from models import DESCRIPTORS, model_section, random_model, random_structure

from dptrain.compile.errors import CompileError
from dptrain.graph.build import build_batch
from dptrain.model.forces import differentiate
from dptrain.model.gradients import GradientLayout
from dptrain.train.muon import orthogonalised, orthogonalised_together
from dptrain.train.optim import Optimizer

MUON = {"type": "HybridMuon"}


@pytest.fixture(params=["cpu", "device"])
def form(request, monkeypatch):
    """Both forms of the update run on the CPU here. The buckets are small, so that a model has several."""
    monkeypatch.setattr("dptrain.train.update.takes_device_form", lambda _: request.param == "device")
    monkeypatch.setattr("dptrain.model.gradients._SMALLEST_FULL_BUCKET", 1)


def optimizer_of(models, options, **training):
    """Return an optimiser, and a function that gives it a gradient for each weight of one model."""
    config = parse_input(whole_input(["x"], **training) | {"optimizer": options}, "in")[0]
    tasks = {}
    for name, model in models.items():
        trained = list(model.parameters())
        tasks[name] = SimpleNamespace(
            model=model, view=model, weights=trained, layout=GradientLayout(trained)
        )
    optimizer = Optimizer(tasks, config)

    def step(grads, task="", lr=0.01):
        loss = torch.zeros((), dtype=torch.float64)
        return optimizer.step(task, tasks[task].layout.flatten(grads), lr, loss).read()

    return optimizer, step


def random_grads(model, seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(w.shape, generator=generator, dtype=w.dtype) for w in model.parameters()]


def copies(model):
    return {name: weight.detach().clone() for name, weight in model.named_parameters()}


def polar(matrix):
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    return left @ right


@pytest.mark.parametrize("shape", [(40, 7), (7, 40), (9, 9)])
@pytest.mark.parametrize(("gram", "tolerance"), [(False, 1e-3), (True, 0.2)])
def test_a_step_is_the_orthogonal_factor_of_each_matrix(shape, gram, tolerance):
    matrices = torch.randn(3, *shape, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
    matrices[1] *= 1e-4
    matrices[2] = 0
    steps = orthogonalised(matrices, gram=gram).double()
    assert torch.linalg.matrix_norm(steps[:2] - polar(matrices[:2]), 2).max() < tolerance
    assert not steps[2].any()


@pytest.mark.parametrize("gram", [False, True])
def test_stacks_that_are_padded_and_joined_take_the_same_steps(gram):
    generator = torch.Generator().manual_seed(2)
    shapes = [(3, 40, 7), (1, 9, 9), (2, 5, 30), (200, 2, 3), (2, 20, 20), (1, 150, 400), (1, 8, 40)]
    stacks = [torch.randn(shape, generator=generator) for shape in shapes]
    expected = [orthogonalised(stack, gram=gram) for stack in stacks]
    torch.testing.assert_close(orthogonalised_together(stacks, gram=gram), expected, rtol=0, atol=1e-4)


def test_a_matrix_of_low_rank_does_not_blow_up():
    generator = torch.Generator().manual_seed(0)
    thin = torch.randn(4, 600, 2, generator=generator) @ torch.randn(4, 2, 100, generator=generator)
    assert torch.linalg.matrix_norm(orthogonalised(thin, gram=True), 2).max() < 1.2


@pytest.mark.parametrize("options", [{}, {"lr_adjust": 10.0, "magma_muon": False, "weight_decay": 0.5}])
def test_matrices_follow_muon_and_the_rest_adam(form, options):
    """Against the definitions, with the SVD and torch's own Adam."""
    model = random_model("se_e2_a")
    lr = 0.01
    expected = copies(model)
    _, step = optimizer_of({"": model}, MUON | {"enable_gram": False} | options)
    named = dict(model.named_parameters())
    matrices = [name for name, weight in named.items() if name.endswith(".w") and min(weight.shape[-2:]) > 1]
    rest = [weight for name, weight in expected.items() if name not in matrices]
    adam = torch.optim.Adam(rest, lr / options.get("lr_adjust", 1), (0.9, 0.95), eps=1e-20)
    momentum = dict.fromkeys(matrices, 0)
    score = dict.fromkeys(matrices, 0.5)
    for seed in range(3):
        grads = random_grads(model, seed)
        for weight, grad in zip(expected.values(), grads, strict=True):
            weight.grad = grad.clone()
        step(grads, lr=lr)
        adam.step()
        for name in matrices:
            grad = expected[name].grad
            (m, n) = expected[name].shape[-2:]
            mean = momentum[name] = 0.95 * momentum[name] + 0.05 * grad
            cosine = (mean * grad).sum((1, 2)) / mean.norm(dim=(1, 2)) / grad.norm(dim=(1, 2))
            low, high = torch.tensor([-0.5, 0.5]).sigmoid()
            score[name] = 0.9 * score[name] + 0.1 * ((cosine / 2).sigmoid() - low) / (high - low)
            scale = 0.18 * math.sqrt(max(m, n)) * (0.1 + 0.9 * score[name])[:, None, None]
            expected[name] *= 1 - lr * options.get("weight_decay", 0.001)
            scale = math.sqrt(max(1, m / n)) if options else scale
            expected[name] -= lr * scale * polar(0.95 * mean + 0.05 * grad)
    assert len(matrices) == 3
    torch.testing.assert_close(named, expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"type": "Adam", "adam_beta1": 0.0},
        {"type": "Adam", "weight_decay": 0.3},
        {"type": "AdamW", "weight_decay": 0.3, "adam_beta1": 0.8},
    ],
)
@pytest.mark.parametrize("max_norm", [None, 2.0, 1e6])
def test_adam_with_clipping_equals_torchs_in_a_model_of_two_precisions(form, options, max_norm):
    model = random_model("dpa1_plain")
    model.fitting.float()
    expected = copies(model)
    _, step = optimizer_of({"": model}, options, **({"gradient_max_norm": max_norm} if max_norm else {}))
    adam = getattr(torch.optim, options["type"])(
        expected.values(),
        betas=(options.get("adam_beta1", 0.9), 0.999),
        weight_decay=options.get("weight_decay", 0),
    )
    for seed, lr in enumerate([0.01, 0.03, 0.002]):
        grads = [(seed + 1) * grad for grad in random_grads(model, seed)]
        for weight, grad in zip(expected.values(), grads, strict=True):
            weight.grad = grad.clone()
        assert not step(grads, lr=lr)
        torch.nn.utils.clip_grad_norm_(expected.values(), max_norm or math.inf)
        adam.param_groups[0]["lr"] = lr
        adam.step()
    torch.testing.assert_close(copies(model), expected)


def test_a_weight_that_a_restart_adds_counts_its_own_steps(form):
    model = random_model("se_e2_a")
    before, step = optimizer_of({"": model}, MUON)
    step(random_grads(model, 0))
    after, step = optimizer_of({"": model}, {"type": "Adam"})
    after.load_state_dict(before.state_dict())
    start = copies(model)
    grads = dict(zip(start, random_grads(model, 1), strict=True))
    step(list(grads.values()))
    for name, weight in copies(model).items():
        is_new = "momentum" in before.state_dict()[name]
        assert after.state_dict()[name]["step"] == (1 if is_new else 2)
        # Adam's first step has the length of the rate.
        assert torch.allclose(start[name] - weight, 0.01 * grads[name].sign(), atol=1e-5) == is_new


@pytest.mark.parametrize("options", [MUON, {"type": "AdamW"}, {"type": "Adam", "weight_decay": 0.1}])
@pytest.mark.parametrize("sound_steps", [0, 1])
def test_from_a_step_that_is_not_finite_on_nothing_changes(form, options, sound_steps):
    model = random_model("dpa1_plain")
    optimizer, step = optimizer_of({"": model}, options, enable_ema=True, ema_decay=0.5, gradient_max_norm=1)

    def state():
        memory = [moment for state in optimizer._moments.values() for moment in state.values()]
        averages = optimizer.ema.state_dict().values()
        return [tensor.clone() for tensor in (*model.parameters(), *memory, *averages)]

    for _ in range(sound_steps):
        assert not step(random_grads(model, 0))
    before = state()
    for factor in (math.nan, 1.0):
        assert step([factor * grad for grad in random_grads(model, 1)])
        torch.testing.assert_close(state(), before, rtol=0, atol=0)


def test_a_step_leaves_the_weights_of_other_tasks_but_moves_their_average(form):
    models = {name: random_model("dpa1_plain") for name in "ab"}
    models["b"].descriptor = models["a"].descriptor
    optimizer, step = optimizer_of(models, MUON, enable_ema=True, ema_decay=0.5)
    first = copies(models["b"])
    step(random_grads(models["b"], 0), "b")
    assert not any(name.startswith("a/fitting") for name in optimizer.state_dict())
    second = copies(models["b"])
    step(random_grads(models["a"], 1), "a")
    for name, weight in copies(models["b"]).items():
        assert torch.equal(weight, second[name]) == name.startswith("fitting")
        if name.startswith("fitting"):
            assert optimizer.state_dict()[f"b/{name}"].get("step", 1) == 1
            average = optimizer.ema.state_dict()[f"b/{name}"]
            torch.testing.assert_close(average, 0.25 * first[name] + 0.75 * weight)


@pytest.mark.parametrize("name", DESCRIPTORS)
def test_the_weights_that_change_are_those_that_have_a_gradient(name):
    model = random_model(name)
    graph = build_batch([random_structure(12, periodic=True)], model.graph_spec).graph
    loss = sum(term.square().sum() for term in differentiate(model, graph, training=True))
    grads = torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)
    before = copies(model)
    _, step = optimizer_of({"": model}, {"type": "AdamW"})
    step(random_grads(model, 0))
    has_changed = [not torch.equal(weight, before[name]) for name, weight in copies(model).items()]
    assert has_changed == [grad is not None for grad in grads]


def test_the_weights_are_aligned_and_stay_in_place_under_their_average():
    model = random_model("dpa2", precision="float32")
    first = copies(model)
    optimizer, step = optimizer_of({"": model}, MUON, enable_ema=True, ema_decay=0.5)
    addresses = [weight.data_ptr() for weight in model.parameters()]
    assert all(address % 16 == 0 for address in addresses)
    step(random_grads(model, 0))
    second = copies(model)
    with optimizer.ema.applied():
        assert [weight.data_ptr() for weight in model.parameters()] == addresses
        torch.testing.assert_close(copies(model), {name: (first[name] + second[name]) / 2 for name in first})
    torch.testing.assert_close(copies(model), second, rtol=0, atol=0)


@pytest.mark.parametrize("fault", [None, "weights", "exp_avg_sq", "trust", "average", "halted"])
def test_a_compiled_update_is_refused_if_any_of_its_results_is_wrong(monkeypatch, fault):
    class LosingAWrite:
        """Stands in for the compiler, and leaves the tensors that are named `fault` as they were."""

        def __init__(self, module, *_):
            self.module = module

        def call_with_state(self, state, *arguments):
            lost = {name: tensor.clone() for name, tensor in state.items() if name.split(".")[-1] == fault}
            torch.func.functional_call(self.module, state | lost, arguments)

    monkeypatch.setattr("dptrain.train.update.takes_device_form", lambda _: True)
    monkeypatch.setattr("dptrain.train.update.CompiledModule", LosingAWrite)
    model = random_model("se_e2_a")
    before = copies(model)
    optimizer, _ = optimizer_of({"": model}, MUON, enable_ema=True)
    with pytest.raises(CompileError, match="differs from eager") if fault else nullcontext():
        optimizer.compile({}, replays=False)
    torch.testing.assert_close(copies(model), before, rtol=0, atol=0)
    assert not any(moments.get("step") for moments in optimizer._moments.values())


def test_the_average_follows_its_definition_and_has_files_of_its_own(systems):
    train(whole_input(systems, numb_steps=0))
    expected = weights()
    enter("run")
    output = train(
        whole_input(systems, numb_steps=4, save_freq=1, enable_ema=True, ema_decay=0.7, ema_ckpt_keep=2)
    )
    for step in range(1, 5):
        now = weights(f"model.ckpt-{step}.pt")
        expected = {name: 0.7 * average + 0.3 * now[name] for name, average in expected.items()}
    assert sorted(map(str, Path().glob("*_ema*"))) == [f"model_ema.ckpt{end}.pt" for end in ("-3", "-4", "")]
    assert Path("checkpoint").read_text() == "model.ckpt-4.pt" and "validation, moving average" in output
    dptrain_command("freeze", "-c", "model_ema.ckpt")
    torch.testing.assert_close(weights("frozen_model.dp"), expected, rtol=1e-12, atol=1e-14)

    enter("other")
    assert "only weights" in train(whole_input(systems), "--restart", "../model_ema.ckpt", status=1)
    Path("model_ema.ckpt-4.pt").write_text("an earlier run's")
    assert "earlier run" in train(whole_input(systems, enable_ema=True), status=1)


def test_a_stopped_run_goes_on_as_if_unbroken(systems, scratch, in_step):
    config = whole_input(systems, model_section("se_e2_a", "silut"), enable_ema=True) | {"optimizer": MUON}
    enter("unbroken")
    train(config)
    enter(scratch / "stopped")
    in_step[6] = terminate
    train(config, status=75)
    train(config)
    Path("model_ema.ckpt-12.pt").unlink()  # as after a kill just behind the last checkpoint
    assert "is finished" in train(config)
    assert_same_run(".", "../unbroken")
    torch.testing.assert_close(
        weights("model_ema.ckpt"), weights("../unbroken/model_ema.ckpt"), rtol=0, atol=0
    )
