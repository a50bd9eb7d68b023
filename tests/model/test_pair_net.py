"""DPA2's net on pairs of edges, whose fast forms must equal the plain embedding of every pair."""

import pytest
import torch

from dptrain.model.descriptors.embedding import TypedEmbedding


@pytest.mark.parametrize("is_trained", [True, False])
@pytest.mark.parametrize("neuron", [[2, 4, 8], [3, 3, 4], [2]])
def test_the_sum_over_pairs_is_that_of_the_plain_embedding(neuron, is_trained):
    torch.manual_seed(0)
    embedding = TypedEmbedding(neuron, 2, "concat", "tanh", resnet_dt=True, one_side=False, smooth=True)
    embedding.train(is_trained)
    type_vectors = torch.randn(3, 2, dtype=torch.float64)
    types = torch.randint(3, (6, 5))
    x = torch.randn(6, 5, 5, dtype=torch.float64, requires_grad=True)

    first = type_vectors[types][:, :, None].expand(6, 5, 5, 2)
    second = type_vectors[types][:, None].expand(6, 5, 5, 2)
    expected = (x[..., None] * embedding.net(torch.cat([x[..., None], first, second], -1))).sum((1, 2))
    actual = embedding.sum_over_pairs(x, torch.ones(6, 5), type_vectors, types)

    torch.testing.assert_close(actual, expected)
    slopes = [torch.autograd.grad(sums.square().sum(), x)[0] for sums in (actual, expected)]
    torch.testing.assert_close(*slopes)
