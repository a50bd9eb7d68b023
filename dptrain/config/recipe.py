"""The input that `dptrain init` writes. `scripts/recipe_study.py` has the evidence for its settings."""

from dataclasses import dataclass
from typing import Any

import yaml

_BATCH_ATOMS = 200
_EPOCHS = 8
_MIN_STEPS = 2000
_MAX_STEPS = 1_000_000
_VALIDATION_FRACTION = 0.05
_MAX_VALIDATION_FRAMES = 1000
_MIN_FRAMES_TO_SPLIT = 10
_MAX_ELEMENTS_FOR_SE_E2_A = 3
# The best learning rate that the study found, and the length of its runs.
_STUDY_LR = 0.04
_STUDY_STEPS = 500


@dataclass(frozen=True)
class Outline:
    """What the recipe needs to know of the data.

    Attributes:
        data_keys: The keys of `training_data` that say where the data is and how to read it.
        n_atoms: The number of atoms in all frames together.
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
        """The length of the run: a few epochs, within bounds."""
        batches = min(self.n_frames, self.n_atoms / _BATCH_ATOMS)
        return int(min(max(_rounded(_EPOCHS * batches, 2), _MIN_STEPS), _MAX_STEPS))


def recipe(data: Outline) -> str:
    """Return an input for this data, as YAML with comments."""
    # Muon's steps add up, so a run that is longer than the study's takes smaller ones.
    rate = _rounded(_STUDY_LR * (_STUDY_STEPS / data.n_steps) ** 0.4, 1)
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
    if len(data.elements) > _MAX_ELEMENTS_FOR_SE_E2_A:
        descriptor_type = ["    type: se_atten_v2  # DPA1: one net for all elements", "    attn_layer: 0"]
    else:
        descriptor_type = [
            "    type: se_e2_a  # the cheapest, for up to three elements",
            "    type_one_side: true  # one net per neighbour type, not per pair",
        ]
    return [
        "model:",
        f"  type_map: {_quoted(data.elements)}",
        "  descriptor:",
        *descriptor_type,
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
        term = label[0]
        if label in data.labels:
            lines += [f"  start_pref_{term}: {start}", f"  limit_pref_{term}: 1"]
        elif label != "virial":  # which is off by default
            lines += [
                f"  start_pref_{term}: 0  # no {label} is trained on",
                f"  limit_pref_{term}: 0",
            ]
    return lines


def _training(data: Outline) -> list[str]:
    validation = []
    if data.n_frames >= _MIN_FRAMES_TO_SPLIT:
        fraction = _rounded(min(_VALIDATION_FRACTION, _MAX_VALIDATION_FRAMES / data.n_frames), 1)
        validation.append(f"  validation_fraction: {fraction}  # held out at random")
    return [
        "training:",
        "  training_data:",
        *(f"    {key}: {_quoted(value)}" for key, value in data.data_keys.items()),
        f"    batch_size: atoms:{_BATCH_ATOMS}  # as many frames as fit, or one",
        *validation,
        f"  numb_steps: {data.n_steps}",
        f"  disp_freq: {min(1000, data.n_steps // 20)}",
        "  seed: 1",
    ]


def _rounded(value: float, digits: int) -> float:
    """Round to this many significant digits."""
    return float(f"{value:.{digits}g}")


def _quoted(value: Any) -> str:
    """Return a value as YAML on one line, with all text in quotes."""
    return yaml.safe_dump(
        value, default_flow_style=True, default_style='"', allow_unicode=True, width=2**31
    ).strip()
