"""Objectives of small models, and batches with random labels for them."""

import numpy as np
from models import VALUES
from pydantic import TypeAdapter

from dptrain.config.loss import LossConfig
from dptrain.config.value_loss import AnyLossConfig
from dptrain.data.system import Frame
from dptrain.model.gradients import GradientLayout
from dptrain.model.loss import Loss
from dptrain.model.objective import Objective
from dptrain.targets import FORCE, LABELS


def loss_of(terms, **options):
    """Return a loss in which the named terms, and no others, have the weight 1."""
    prefactors = {}
    for term in {"e", "f", *terms}:
        prefactors[f"start_pref_{term}"] = prefactors[f"limit_pref_{term}"] = float(term in terms)
    return Loss(LossConfig(**prefactors | options))


def objective_of(model, terms=("e", "f", "v"), **options):
    """Return an objective with `loss_of` or, for a value, with its loss in `VALUES`."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    fitting = model.config.fitting_net
    if fitting.observable is None:
        loss = loss_of(terms, **options)
    else:
        config = TypeAdapter(AnyLossConfig).validate_python(VALUES[fitting.type][1] | options)
        loss = Loss(config, fitting.observable)
    return Objective(model, loss, GradientLayout(weights))


def labelled(objective, structures, **keys):
    """Return the tensors of a batch with random labels and weights.

    The second frame has no forces, or no values of its atoms.
    """
    rng = np.random.default_rng(0)
    observable = objective.model.config.fitting_net.observable
    frames = []
    for index, structure in enumerate(structures):
        labels = {
            label.name: rng.uniform(
                0.1, 2, (len(structure.atype), *label.shape) if label.per_atom else label.shape
            )
            for label in (LABELS.values() if observable is None else objective.loss.labels)
            if (index, label) != (1, FORCE if observable is None else observable.of_atom)
        }
        frames.append(Frame(structure, labels, weights={"energy": rng.uniform(0.5, 2)}))
    _, inputs = objective.pack(frames, **keys)
    return inputs
