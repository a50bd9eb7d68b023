"""Objectives of small models, and batches with random labels for them."""

import numpy as np

from dptrain.config.loss import LossConfig
from dptrain.data.system import Frame
from dptrain.model.gradients import GradientLayout
from dptrain.model.loss import Loss
from dptrain.model.objective import Objective
from dptrain.targets import LABELS


def loss_of(terms, **options):
    """Return a loss in which the named terms, and no others, have the weight 1."""
    prefactors = {}
    for term in {"e", "f", *terms}:
        prefactors[f"start_pref_{term}"] = prefactors[f"limit_pref_{term}"] = float(term in terms)
    return Loss(LossConfig(**prefactors | options))


def objective_of(model, terms=("e", "f", "v"), **options):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    return Objective(model, loss_of(terms, **options), GradientLayout(weights))


def labelled(objective, structures, **keys):
    """Return the tensors of a batch whose frames have random labels and weights. The second has no forces."""
    rng = np.random.default_rng(0)
    frames = []
    for index, structure in enumerate(structures):
        labels = {
            name: rng.uniform(0.1, 2, (len(structure.atype), *label.shape) if label.per_atom else label.shape)
            for name, label in LABELS.items()
            if (index, name) != (1, "force")
        }
        frames.append(Frame(structure, labels, weights={"energy": rng.uniform(0.5, 2)}))
    _, inputs = objective.pack(frames, **keys)
    return inputs
