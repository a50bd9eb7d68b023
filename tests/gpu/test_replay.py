"""When a `Replay` trusts a CUDA graph, and when it goes on without."""

import pytest
import torch

from dptrain.train import replay as replay_module
from dptrain.train.replay import Replay

CUDA = torch.device("cuda")


@pytest.fixture
def replay():
    return Replay(CUDA, "the test")


def results(replay, function, key="a", n_calls=6):
    """Call a function with 0, 1, 2 and so on, and return its first output each time."""
    return [
        replay(key, function, torch.full([3], float(n), device=CUDA))[0][0].item() for n in range(n_calls)
    ]


def test_a_form_is_replayed_from_its_fourth_call(replay):
    assert results(replay, lambda x: [2 * x]) == [0, 2, 4, 6, 8, 10]
    assert replay.replays == 3


def test_state_changes_once_in_each_call(replay):
    total = torch.zeros(3, device=CUDA)
    for _ in range(6):
        replay("a", lambda x: [total.add_(x).sum()], torch.ones(3, device=CUDA), state=[total])
    assert total.tolist() == [6, 6, 6] and replay.replays == 3


def test_a_value_that_the_capture_has_frozen_is_noticed(replay):
    outputs = []
    for factor in range(6):
        function = lambda x, factor=factor: [factor * x]  # noqa: E731
        outputs.append(replay("a", function, torch.ones(1, device=CUDA))[0].item())
    assert outputs == list(range(6))
    assert not replay.is_on and replay.replays == 0


def test_without_room_new_forms_run_plainly_and_old_ones_are_replayed(replay, monkeypatch):
    results(replay, lambda x: [2 * x])
    monkeypatch.setattr(replay_module, "_MEMORY_SHARE", 0)
    assert results(replay, lambda x: [3 * x], key="b") == [0, 3, 6, 9, 12, 15]
    assert replay.replays == 3
    assert results(replay, lambda x: [2 * x], n_calls=2) == [0, 2]
    assert replay.replays == 5


def test_clearing_gives_the_memory_back(replay):
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    results(replay, lambda x: [x + x.new_zeros(2**23).sum()])
    assert torch.cuda.memory_reserved() >= before + 2**25
    replay.clear()
    assert torch.cuda.memory_reserved() < before + 2**25
