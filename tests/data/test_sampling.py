"""Batch sizes, probabilities, the order of batches and the table that describes them."""

import json
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from systems import write_system

from dptrain.data.datasets import split
from dptrain.data.find import find_systems
from dptrain.data.sampling import Sampler, describe
from dptrain.data.system import Frame, Needs, System
from dptrain.errors import UserError


@pytest.fixture(scope="module")
def systems(tmp_path_factory: pytest.TempPathFactory) -> list[System]:
    """Three systems in which frame f of system s has the energy 100 s + f."""
    root = tmp_path_factory.mktemp("data")
    for number, (n_atoms, n_frames) in enumerate([(3, 10), (10, 7), (40, 3)]):
        coord = np.zeros((n_frames, n_atoms, 3))
        energy = 100 * number + np.arange(n_frames)
        write_system(root / f"s{number}", atype=[0] * n_atoms, coord=coord, energy=energy)
    return find_systems([str(root)], Needs(["H"]))


def identify(batch: list[Frame]) -> list[int]:
    return [int(frame.labels["energy"]) for frame in batch]


def draw(sampler: Sampler, count: int) -> list[list[int]]:
    return [identify(sampler.next_batch()) for _ in range(count)]


@pytest.mark.parametrize(
    ("batch_size", "expected"),
    [
        (2, [2, 2, 2]),
        ([3, 2, 1], [3, 2, 1]),
        ("auto", [11, 4, 1]),
        ("auto:20", [7, 2, 1]),
        ("max:20", [6, 2, 1]),
        ("filter:10", [3, 1]),
    ],
)
def test_batch_sizes(systems: list[System], batch_size: Any, expected: list[int]) -> None:
    sampler = Sampler(systems, batch_size, seed=0)
    assert sampler.batch_sizes == expected
    assert sampler.systems == systems[: len(expected)]


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [5, 4, 2]),  # batches of two, the short one included
        ({"auto_prob": "prob_uniform"}, [1, 1, 1]),
        ({"auto_prob": "prob_sys_size; 0:2:0.9; 2:3:0.3"}, [5, 4, 3]),
        ({"auto_prob": "prob_sys_size;1:3:1;3:3:1"}, [0, 4, 2]),
        ({"auto_prob": "prob_uniform", "sys_probs": [0.2, 0.8, 0]}, [1, 4, 0]),
        ({"sys_probs": [0.4, -1, -1]}, [4, 4, 2]),
    ],
)
def test_systems_are_drawn_by_probability(systems: list[System], options: Any, weights: list[int]) -> None:
    sampler = Sampler(systems, 2, seed=0, **options)
    expected = np.array(weights) / sum(weights)
    np.testing.assert_allclose(sampler.probabilities, expected)
    drawn = np.bincount([batch[0] // 100 for batch in draw(sampler, 1200)], minlength=3) / 1200
    np.testing.assert_allclose(drawn, expected, atol=0.05)
    assert not drawn[expected == 0].any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": [1, 2]}, "2 entries, but there are 3 systems"),
        ({"batch_size": "filter:2"}, "leaves no system.*s0, has 3 atoms"),
        ({"batch_size": "filter:10", "sys_probs": [0.5, 0.5, 0]}, "2 systems after batch_size filtered"),
        ({"sys_probs": [0.5, 0.2, 0.2]}, r"sum to 0\.9"),
        ({"sys_probs": [0.7, 0.7, -1]}, r"sum to 1\.4"),
        ({"auto_prob": "prob_sys_size;0:4:1"}, "there are 3 systems"),
        ({"auto_prob": "prob_sys_size;0:2:1;1:3:1"}, "overlaps"),
        ({"auto_prob": "prob_sys_size;0:3:0"}, "no system a probability"),
    ],
)
def test_settings_that_do_not_fit_are_refused(systems: list[System], options: Any, message: str) -> None:
    with pytest.raises(UserError, match=message):
        Sampler(systems, **{"batch_size": 1, **options}, seed=0)


def test_each_pass_takes_every_frame_once_in_a_new_order(systems: list[System]) -> None:
    batches = draw(Sampler(systems[:1], 4, seed=0), 6)
    assert [len(batch) for batch in batches] == [4, 4, 2, 4, 4, 2]
    first, second = np.concatenate(batches).reshape(2, 10).tolist()
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second


def test_the_seed_decides_the_order(systems: list[System]) -> None:
    first, again, other = (draw(Sampler(systems, 2, seed=seed), 20) for seed in (2**64, 2**64, 0))
    assert first == again != other


@pytest.mark.parametrize("stop", [0, 7, 1024])  # the last is where a block of random draws ends
def test_a_restart_continues_the_sequence(systems: list[System], stop: int) -> None:
    original = Sampler(systems, 2, seed=1)
    draw(original, stop)
    state = original.state_dict()
    expected = draw(original, 30)

    restarted = Sampler(systems, 2, seed=2)
    draw(restarted, 5)
    assert restarted.load_state_dict(json.loads(json.dumps(state)))
    assert draw(restarted, 30) == expected


def test_a_state_of_other_data_starts_a_fresh_order(systems: list[System]) -> None:
    original = Sampler(systems, 2, seed=1)
    draw(original, 7)
    for other, batch_size in ((systems[:2], 2), (systems[::-1], 2), (systems, 3)):
        sampler = Sampler(other, batch_size, seed=1)
        expected = draw(sampler, 10)
        assert not sampler.load_state_dict(original.state_dict())
        assert draw(sampler, 10) == expected


def test_the_statistics_sample_is_seeded_and_leaves_training_alone(systems: list[System]) -> None:
    sampler = Sampler(systems, 2, seed=0)
    start = draw(sampler, 5)
    sample = [identify(batch) for batch in sampler.statistics_sample(3)]
    assert [batch[0] // 100 for batch in sample] == [0, 0, 0, 1, 1, 1, 2, 2]
    assert len(set(np.concatenate(sample))) == 6 + 6 + 3
    assert sample == [identify(batch) for batch in Sampler(systems, 2, seed=0).statistics_sample(3)]
    assert start + draw(sampler, 20) == draw(Sampler(systems, 2, seed=0), 25)


def test_an_epoch_lasts_until_the_slowest_system_expects_a_pass(systems: list[System]) -> None:
    assert Sampler(systems, 1, seed=0).steps_for_epochs(3) == 60
    assert Sampler(systems, 1, "prob_uniform", seed=0).steps_for_epochs(0.25) == 8
    assert Sampler(systems, 1, sys_probs=[0, 0.9, 0.1], seed=0).steps_for_epochs(1.1) == 33


@pytest.mark.parametrize(("rule", "limit"), [("mixed", 6), ("atoms", 45), ("atoms", 12)])
def test_pooled_batches_are_full_and_take_each_frame_once_in_a_pass(systems, rule, limit) -> None:
    def cost(frames: list[int]) -> int:
        return sum(1 if rule == "mixed" else [3, 10, 40][frame // 100] for frame in frames)

    sampler = Sampler(systems, f"{rule}:{limit}", seed=0)
    passes = []
    for _ in range(5):
        batches: list[list[int]] = []
        while sum(map(len, batches)) < 20:
            batches += draw(sampler, 1)
        assert sorted(np.concatenate(batches)) == [*range(10), *range(100, 107), *range(200, 203)]
        assert all(cost(batch) <= limit or len(batch) == 1 for batch in batches)
        assert all(cost(first + second) > limit for first, second in pairwise(batches))
        passes.append(batches)
    assert passes[0] != passes[1]
    assert limit == 12 or any(batch[0] // 100 != batch[-1] // 100 for batch in passes[0])


@pytest.mark.parametrize(
    ("options", "weights"),
    [({"auto_prob": "prob_uniform"}, [1, 1, 1]), ({"sys_probs": [0.97, 0, 0.03]}, [97, 0, 3])],
)
def test_pooled_frames_are_drawn_by_probability(systems, options, weights) -> None:
    frames = np.concatenate(draw(Sampler(systems, "mixed:5", seed=0, **options), 400))
    shares = np.bincount(frames // 100) / len(frames)
    np.testing.assert_allclose(shares, np.array(weights) / sum(weights), atol=0.01)


def test_a_pooled_order_is_continued_far_into_a_run(systems) -> None:
    original = Sampler(systems, "atoms:45", seed=1)
    for _ in range(12_000):  # past the end of the first rounds
        original.draw()
    restarted = Sampler(systems, "atoms:45", seed=2)
    assert restarted.load_state_dict(json.loads(json.dumps(original.state_dict())))
    assert draw(restarted, 30) == draw(original, 30)
    assert not Sampler(systems, "atoms:46", seed=1).load_state_dict(original.state_dict())


def test_a_pooled_epoch_is_a_pass_over_the_frames(systems) -> None:
    assert Sampler(systems, "mixed:6", seed=0).steps_for_epochs(3) == 12
    assert Sampler(systems, "mixed:1", "prob_uniform", seed=0).steps_for_epochs(1) == 30


def test_a_split_is_exact_seeded_and_hardly_moved_by_more_systems(systems) -> None:
    def sides(some: list[System], seed: int = 0, fraction: float = 0.25, keep: bool = False) -> list[set]:
        parts = split(some, fraction, seed, keep_systems=keep)
        return [{(n, row) for n, system in enumerate(part) for row in system.rows} for part in parts]

    kept, held = sides(systems)
    assert (len(kept), len(held), len(kept | held)) == (15, 5, 20)
    assert held == sides(systems)[1] != sides(systems, seed=1)[1]
    assert len(sides(systems * 50)[1] & sides(systems * 60)[0]) < 15  # of 250
    assert {n for n, _ in sides(systems, fraction=0.85, keep=True)[0]} == {0, 1, 2}
    with pytest.raises(UserError, match="would leave none"):
        sides(systems, fraction=0.99)


def test_the_summary_counts_labels_that_some_frames_lack(tmp_path: Path) -> None:
    coord = np.zeros((2, 1, 3))
    write_system(tmp_path, atype=[0], coord=coord, box=np.eye(3), energy=[0, 0], force=coord)
    write_system(tmp_path, atype=[0], coord=coord, box=np.eye(3), energy=[0, 0], set_name="set.001")
    sampler = Sampler(find_systems([str(tmp_path)], Needs(["H"])), 3, seed=0)
    title, _, row, total = describe("Training data", sampler)
    assert title == "Training data: 1 system"
    assert row.split()[1:] == ["1", "4", "3", "1.00", "yes", "energy,", "force", "(2)"]
    assert total.split() == ["total", "4", "energy,", "force", "(2)"]


def test_a_long_summary_is_abbreviated(systems: list[System]) -> None:
    lines = describe("Training data", Sampler(systems * 100, 1, seed=0))
    assert len(lines) < 25
    assert "  ... 280 more" in lines
    assert lines[-1].split() == ["total", "2000", "energy"]
