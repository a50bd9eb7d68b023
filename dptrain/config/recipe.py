"""The input that `dptrain init` writes. `scripts/recipe_study.py` has the evidence for its settings."""

from dataclasses import dataclass
from typing import Any

import yaml

_BATCH_ATOMS, _PASSES, _FEWEST_STEPS, _MOST_STEPS = 200, 8, 2000, 1_000_000
_HELD_OUT, _MOST_HELD_OUT, _FEWEST_FRAMES = 0.05, 1000, 10
_MOST_FOR_SE_E2_A = 3


@dataclass(frozen=True)
class Outline:
    """What the recipe needs to know of the data.

    Attributes:
        data_keys: The keys of `training_data` that say where the data is and how to read it.
        n_atoms: In all frames together.
        labels: Those of energy, force and virial that any frame has.
        parameters: The widths of those of fparam and aparam that every frame has.
        unused: Other inputs that some frames have.
    """

    data_keys: dict[str, Any]
    elements: list[str]
    n_frames: int
    n_atoms: int
    labels: list[str]
    parameters: dict[str, int]
    unused: list[str]

    @property
    def n_steps(self) -> int:
        batches = min(self.n_frames, self.n_atoms / _BATCH_ATOMS)
        return int(min(max(_rounded(_PASSES * batches, 2), _FEWEST_STEPS), _MOST_STEPS))


def recipe(data: Outline) -> str:
    """Commented YAML."""
    # The study's best rate, for 500 steps. Muon's steps add up, so longer runs take smaller ones.
    rate = _rounded(0.04 * (500 / data.n_steps) ** 0.4, 1)
    return "\n".join(
        [
            f"# A quick first model for {data.n_frames} frames with {', '.join(data.labels)}.",
            "# For a better one, widen the nets and raise numb_steps. Halve start_lr for 6 times the steps.",
            *_model(data),
            "",
            "optimizer:",
            "  type: HybridMuon  # reaches an error in far fewer steps than Adam",
            "",
            "learning_rate:",
            "  type: wsd  # warm up, hold, decay",
            f"  start_lr: {rate}",
            "  stop_lr: 1.0e-5",
            "  warmup_ratio: 0.03",
            "  decay_phase_ratio: 0.5",
            "  decay_type: linear",
            "",
            *_loss(data),
            "",
            *_training(data),
            "",
        ]
    )


def _model(data: Outline) -> list[str]:
    kind = [
        "    type: se_e2_a  # the cheapest, for up to three elements",
        "    type_one_side: true  # one net per neighbour type, not per pair",
    ]
    if len(data.elements) > _MOST_FOR_SE_E2_A:
        kind = ["    type: se_atten_v2  # DPA1: one net for all elements", "    attn_layer: 0"]
    return [
        "model:",
        f"  type_map: {_quoted(data.elements)}",
        "  descriptor:",
        *kind,
        "    rcut: 6.0  # Å",
        "    rcut_smth: 0.5",
        "    sel: auto  # from the neighbour counts of the data",
        "    neuron: [16, 32, 64]",
        "    axis_neuron: 8",
        "    precision: float32",
        "    seed: 1",
        "  fitting_net:",
        "    neuron: [96, 96, 96]",
        *(f"    numb_{name}: {width}  # every frame has {name}" for name, width in data.parameters.items()),
        "    precision: float32",
        "    seed: 1",
    ]


def _loss(data: Outline) -> list[str]:
    lines = ["loss:  # each weight moves from its start to its limit as the learning rate falls"]
    for label, start in (("energy", 0.02), ("force", 1000), ("virial", 0.02)):
        if label in data.labels:
            lines += [f"  start_pref_{label[0]}: {start}", f"  limit_pref_{label[0]}: 1"]
        elif label != "virial":
            lines += [
                f"  start_pref_{label[0]}: 0  # no {label} is trained on",
                f"  limit_pref_{label[0]}: 0",
            ]
    return lines


def _training(data: Outline) -> list[str]:
    held_out = _rounded(min(_HELD_OUT, _MOST_HELD_OUT / data.n_frames), 1)
    return [
        "training:",
        "  training_data:",
        *(f"    {key}: {_quoted(value)}" for key, value in data.data_keys.items()),
        f"    batch_size: atoms:{_BATCH_ATOMS}  # as many frames as fit, or one",
        *[f"  validation_fraction: {held_out}  # held out at random"] * (data.n_frames >= _FEWEST_FRAMES),
        f"  numb_steps: {data.n_steps}",
        f"  disp_freq: {min(1000, data.n_steps // 20)}",
        "  seed: 1",
    ]


def _rounded(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}")


def _quoted(value: Any) -> str:
    """On one line, with all text in quotes."""
    return yaml.safe_dump(
        value, default_flow_style=True, default_style='"', allow_unicode=True, width=2**31
    ).strip()
