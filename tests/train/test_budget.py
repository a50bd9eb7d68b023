"""A run of `numb_minutes` takes as many steps as fit, on a clock that only its start and steps advance."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from inputs import terminate, train, whole_input, with_edits

from dptrain import stop
from dptrain.formats.checkpoint import read_checkpoint
from dptrain.train import budget, datasets, trainer
from dptrain.train.run import Run


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, start=0.0, step=lambda number: 1.0)
    for module in (budget, stop):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    train_step = Run.train_step

    def timed_step(run, *arguments):
        clock.now += clock.step(run.step)
        return train_step(run, *arguments)

    def timed_compilation(run):
        clock.now += clock.start

    monkeypatch.setattr(Run, "train_step", timed_step)
    monkeypatch.setattr(trainer, "compile_run", timed_compilation)
    return clock


def timed_input(systems, minutes):
    config = whole_input(systems, numb_steps=None, numb_minutes=minutes, disp_freq=1, validation_data=None)
    config["training"]["save_freq"] = 1000
    config["learning_rate"] = {"type": "cosine", "start_lr": 1e-3, "stop_lr": 0, "warmup_ratio": 0.05}
    return config


def steps_done():
    return read_checkpoint(Path("model.ckpt.pt")).steps


def test_the_rate_reaches_its_end_with_the_time_although_the_steps_slow_down(clock, systems):
    clock.start = 20
    clock.step = lambda number: 1.0 if number < 30 else 1.5
    train(timed_input(systems, 2))
    assert 0.95 * 120 < clock.now <= 120
    rates = np.loadtxt("lcurve.out")[:, -1]
    assert rates[-1] < 0.01 * rates.max() and len(rates) == steps_done()


def test_a_long_compilation_leaves_the_steps_half_of_the_time(clock, systems):
    clock.start = 500
    assert "exceed training.numb_minutes by 470 s" in train(timed_input(systems, 1))
    assert steps_done() == 28


def test_a_run_of_steps_can_go_on_for_some_minutes(clock, systems, monkeypatch):
    monkeypatch.setattr(datasets, "_FIRST_GUESS_OF_STEPS", 10)
    config = timed_input(systems, 0.5)
    train(with_edits(config, {"training.numb_minutes": ..., "training.numb_steps": 12}))
    train(config, "--restart", "model.ckpt")
    assert steps_done() == 12 + 29


def test_the_jobs_of_a_run_share_its_time_and_more_time_extends_it(clock, systems):
    clock.step = lambda number: (number == 25 and terminate()) or 1.0
    train(timed_input(systems, 1), status=75)
    clock.now += 1000  # in the queue
    train(timed_input(systems, 1))
    assert steps_done() == 58
    assert "is finished" in train(timed_input(systems, 1))
    train(timed_input(systems, 1.5))
    assert steps_done() == 88
