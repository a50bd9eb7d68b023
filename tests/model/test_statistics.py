"""A fresh model's weights and statistics."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from models import RCUT, model_section, random_structure

from dptrain.config.load import parse_model
from dptrain.data.system import Frame
from dptrain.graph.structure import Structure
from dptrain.model.potential import Potential
from dptrain.model.statistics import set_statistics

CLUSTERS = [random_structure(n, periodic=False, seed=n) for n in (6, 9, 12, 14)]


def fitted(frames, name="se_e2_a", **options):
    model = Potential(parse_model(model_section(name, **options), name))
    set_statistics([(model, [frames[:1], frames[1:]] if len(frames) > 1 else [frames])])
    return model


def test_environment_statistics_count_empty_slots_as_zeros():
    environment = fitted([Frame(cluster) for cluster in CLUSTERS]).descriptor.environment
    for kind in range(3):
        slots = []
        for cluster in CLUSTERS:
            for center in cluster.coord[cluster.atype == kind]:
                d = cluster.coord - center
                r = np.linalg.norm(d, axis=1, keepdims=True)
                is_neighbor = r[:, 0] > 0
                d = d[is_neighbor]
                r = r[is_neighbor]
                u = np.clip((r - 1) / (RCUT - 1), 0, 1)
                rows = (1 - 10 * u**3 + 15 * u**4 - 6 * u**5) * np.hstack([1 / r, d / r**2])
                slots.append(np.pad(rows, ((0, 40 - len(rows)), (0, 0))))
        slots = np.concatenate(slots)
        assert environment.mean[kind].item() == pytest.approx(slots[:, 0].mean())
        assert environment.std[kind].tolist() == pytest.approx([slots[:, 0].std(), slots[:, 1:].std()])


def test_absent_and_lonely_types_get_fixed_scales():
    environment = fitted([Frame(Structure(np.zeros((1, 3)), np.array([1])))]).descriptor.environment
    assert environment.std[:, 0].tolist() == pytest.approx([0.1, 0.01, 0.1])
    assert fitted([Frame(CLUSTERS[0])], "dpa3").descriptor.environment.std.unique().tolist() == [0.3]


def test_the_bias_is_the_energy_of_each_type():
    frames = [
        Frame(cluster, {"energy": np.array([-3.0, -1.0, -7.0])[cluster.atype].sum()}) for cluster in CLUSTERS
    ]
    frames.append(Frame(CLUSTERS[0]))  # has no energy, which must not count as 0
    assert fitted(frames).bias.tolist() == pytest.approx([-3, -1, -7])
    bias = fitted(frames[:1], preset_out_bias={"energy": [None, 2.0, None]}).bias.numpy()
    assert bias[1] == 2
    assert bias[CLUSTERS[0].atype].sum() == pytest.approx(frames[0].labels["energy"])


def test_frame_parameters_are_standardised_over_frames():
    frames = [Frame(replace(cluster, fparam=np.array([k, 5.0]))) for k, cluster in enumerate(CLUSTERS)]
    fparam = fitted(frames, fitting={"numb_fparam": 2}).fitting.fparam
    assert fparam.mean.tolist() == [1.5, 5]
    assert fparam.inv_std.tolist() == pytest.approx([1 / np.std(range(4)), 100])


def test_weights_have_deepmds_distributions_and_leave_the_global_seed_alone():
    state = torch.get_rng_state()
    layer = fitted([Frame(CLUSTERS[0])], fitting={"neuron": [400, 400]}).fitting.net.layers[1]
    assert torch.equal(state, torch.get_rng_state())
    spreads = [weight.std().item() for weight in (layer.w, layer.b, layer.idt)]
    assert spreads == pytest.approx([800**-0.5, 1, 0.001], rel=0.1)
    assert layer.idt.mean().item() == pytest.approx(0.1, rel=0.01)
