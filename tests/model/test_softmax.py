"""The smooth softmax where a plain evaluation of its formula would fail."""

import pytest
import torch

from dptrain.model.descriptors.messages import attend

LIVE = torch.tensor([True, True, False])


@pytest.mark.parametrize("offset", [-5000.0, 5000.0])
def test_a_full_list_takes_logits_of_any_size(offset):
    weights = attend(torch.tensor([0.0, 1.0, 7.0]) + offset, LIVE, LIVE.float(), capacity=2)
    torch.testing.assert_close(weights, torch.tensor([0.0, 1.0, -torch.inf]).softmax(0))


def test_unused_slots_take_the_weight_of_very_low_logits():
    assert attend(torch.full((3,), -5000.0), LIVE, LIVE.float(), capacity=3).tolist() == [0, 0, 0]
