"""Muon and the moving average."""

import math
from pathlib import Path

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
from models import model_section, random_model

from dptrain.train.muon import orthogonalised
from dptrain.train.optim import Optimizer, lerp_on_device

MUON = {"type": "HybridMuon"}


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


def test_a_matrix_of_low_rank_does_not_blow_up():
    generator = torch.Generator().manual_seed(0)
    thin = torch.randn(4, 600, 2, generator=generator) @ torch.randn(4, 2, 100, generator=generator)
    assert torch.linalg.matrix_norm(orthogonalised(thin, gram=True), 2).max() < 1.2


@pytest.mark.parametrize("options", [{}, {"lr_adjust": 10.0, "magma_muon": False, "weight_decay": 0.5}])
def test_matrices_follow_muon_and_the_rest_adam(options):
    """Against the definitions, with the SVD and torch's own Adam."""
    config = parse_input(whole_input(["x"]) | {"optimizer": MUON | {"enable_gram": False} | options}, "in")[0]
    model = random_model("se_e2_a")
    lr = 0.01
    generator = torch.Generator().manual_seed(0)
    optimizer = Optimizer({"": model}, config)
    named = dict(model.named_parameters())
    expected = {name: weight.detach().clone() for name, weight in named.items()}
    matrices = [name for name, weight in named.items() if name.endswith(".w") and min(weight.shape[-2:]) > 1]
    rest = [weight for name, weight in expected.items() if name not in matrices]
    adam = torch.optim.Adam(rest, lr / options.get("lr_adjust", 1), (0.9, 0.95), eps=1e-20)
    momentum = dict.fromkeys(matrices, 0)
    score = dict.fromkeys(matrices, 0.5)
    for _ in range(3):
        for name, weight in named.items():
            weight.grad = torch.randn(weight.shape, generator=generator, dtype=torch.float64)
            expected[name].grad = weight.grad.clone()
        optimizer.step(lr, torch.zeros(()))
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


def test_from_a_step_that_is_not_finite_on_nothing_changes():
    config = parse_input(whole_input(["x"], enable_ema=True, ema_decay=0.5) | {"optimizer": MUON}, "in")[0]
    model = random_model("dpa1_plain")
    optimizer = Optimizer({"": model}, config)

    def step(value):
        for weight in model.parameters():
            weight.grad = value * weight.detach().cos()
        refused = optimizer.step(0.01, torch.zeros(())).read()
        memory = [moment for state in optimizer.state_dict().values() for moment in state.values()]
        return refused, [
            tensor.clone() for tensor in (*model.parameters(), *memory, *optimizer.ema.state_dict().values())
        ]

    (first, before), *later = step(1.0), step(math.nan), step(1.0)
    assert not first
    for refused, after in later:
        assert refused
        torch.testing.assert_close(after, before, rtol=0, atol=0)


@pytest.mark.parametrize(("share", "tolerance"), [(0.3, 1e-6), (0.0, 0)])
def test_the_form_of_the_average_for_devices_is_a_lerp(share, tolerance):
    generator = torch.Generator().manual_seed(0)
    starts, ends = ([torch.randn(shape, generator=generator) for shape in (3, (2, 5))] for _ in range(2))
    expected = [start.lerp(end, share) for start, end in zip(starts, ends, strict=True)]
    lerp_on_device(starts, ends, torch.tensor(share))
    torch.testing.assert_close(starts, expected, rtol=0, atol=tolerance)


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
