"""The schedules of the learning rate, against their formulas."""

import pytest

from dptrain.config.optimizer import LearningRateConfig
from dptrain.train.optim import Schedule


@pytest.mark.parametrize(
    ("options", "n_steps", "rates"),
    [
        ({"decay_steps": 50}, 100, {0: 1, 49: 1, 50: 0.1, 99: 0.1}),
        ({"decay_steps": 50, "smooth": True}, 100, {25: 0.1**0.5}),
        ({"decay_steps": 10, "decay_rate": 0.5}, 100, {20: 0.25, 99: 0.01}),
        ({}, 2000, {99: 1, 100: 0.01**0.05}),
        ({}, 200, {2: 1, 3: 0.01 ** (3 / 200)}),
        (
            {"type": "cosine", "warmup_steps": 20, "warmup_start_factor": 0.2},
            120,
            {0: 0.2, 10: 0.6, 20: 1, 70: 0.505},
        ),
        ({"type": "cosine", "warmup_ratio": 0.25}, 10, {0: 0, 1: 0.5, 2: 1}),
        ({"type": "wsd"}, 100, {89: 1, 90: 1, 95: 1 / 50.5}),
        ({"type": "wsd", "decay_type": "linear", "decay_phase_ratio": 0.4}, 100, {70: 0.7525}),
        ({"type": "wsd", "decay_type": "cosine", "decay_phase_ratio": 0.3}, 100, {80: 0.7525}),
    ],
)
def test_schedules_follow_their_formulas(options, n_steps, rates):
    schedule = Schedule(LearningRateConfig(start_lr=2.0, stop_lr_ratio=0.01, **options), n_steps)
    assert {step: schedule(step) / 2 for step in rates} == pytest.approx(rates)
