"""The input that `dptrain init` writes. docs/recipe.md has its rules, and the errors that it reaches."""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import yaml

from dptrain.config.elements import atomic_numbers, non_elements

Purpose = Literal["speed", "accuracy", "deepmd"]

_FEWEST_PASSES = 8
_MIN_STEPS = 2000
_MAX_STEPS = 1_000_000
_VALIDATION_FRACTION = 0.05
_MAX_VALIDATION_FRAMES = 1000
_MIN_FRAMES_TO_SPLIT = 10
_MAX_ELEMENTS_FOR_SE_E2_A = 3
# The energy's weight in the loss at the start and at the end, where the force's is 1. With the usual ones,
# DPA4C learns the energies of a few cells by heart.
_ENERGY_WEIGHTS = (2, 8)
_ENERGY_WEIGHTS_FOR_FEW_CELLS = (0.5, 0.7)
_FEW_CELLS = 500
# Muon's steps add up, so a run that is longer than this takes smaller ones, by this power of its length.
_STUDY_STEPS = 2000
_RATE_POWER = 0.3
# DPA4's compilation and steps cost more than DPA4C's, so a run of fewer minutes does without it. A molecule's
# atoms have few neighbours, which makes its steps cheap.
_FEWEST_MINUTES_FOR_DPA4 = 20
_FEWEST_MINUTES_FOR_DPA4_ON_MOLECULES = 5
# The bounds of the cutoff, in Å.
_SHORTEST_CUTOFF = 4.5
_LONGEST_CUTOFF = 6.5
# For slabs and clusters, whose density is not known.
_CUTOFF_WITHOUT_CELLS = 6.0
# The most radial functions for each Å, if all elements are from sodium on. More would fit the noise of small
# data.
_COARSE_RESOLUTION = 1.4
_FIRST_LARGE_ELEMENT = 11


def is_light(name: str) -> bool:
    """Return whether a type may have short bonds: it is lighter than sodium, or is no element."""
    return atomic_numbers().get(name, 1) < _FIRST_LARGE_ELEMENT


@dataclass(frozen=True)
class Outline:
    """What the recipe needs to know of the data.

    Attributes:
        data_keys: The keys of `training_data` that say where the data is and how to read it.
        validation_keys: The same for `validation_data`, if the user has named any.
        n_atoms: The number of atoms in all frames together.
        density: The median of the fully periodic frames, in atoms per Å³, or None if there are none.
        is_molecular: Whether nearly all of it is small molecules, with or without a box.
        labels: Those of energy, force and virial that any frame has.
        parameters: The widths of those of fparam and aparam that every frame has.
        unused: Other inputs that some frames have.
    """

    data_keys: dict[str, Any]
    validation_keys: dict[str, Any] | None
    elements: list[str]
    n_frames: int
    n_atoms: int
    density: float | None
    is_molecular: bool
    labels: list[str]
    parameters: dict[str, int]
    unused: list[str]


class _Family(NamedTuple):
    """A kind of model, with what the rest of the recipe needs to know of it.

    Attributes:
        descriptor, fitting: The lines of those two sections, apart from the cutoff and what all share.
        neighbors: How many an atom in the bulk is to have within the cutoff.
        rate: The best learning rate for `_STUDY_STEPS`.
        steps_per_minute: About how many steps two cores take.
        steps_per_root: The length of a run over the root of the batches in a pass. Small data so takes more
            passes than large data.
        molecular_cutoff: In Å, for molecules.
        resolution: The radial functions for each Å, for data with short bonds.
        output_scale: The size of the last layer's first weights, relative to the default.
        max_norm: The bound on the gradient, if any. Clipping ordinary steps would cost much accuracy.
    """

    descriptor: list[str]
    fitting: list[str]
    neighbors: int
    rate: float
    steps_per_minute: int
    steps_per_root: int = 800
    molecular_cutoff: float = 6.0
    batch_atoms: int = 128
    momentum: float = 0.97
    resolution: float = 2.0
    output_scale: float = 0.1
    max_norm: int | None = None


_SMALL_FITTING = ["neuron: [64, 64]", "resnet_dt: false", "activation_function: silu"]
_BALANCED = _Family(
    ["type: dpa4c", "channels: 32", "lmax: 4  # high degrees matter most in metals", "radial_modes: 2"],
    _SMALL_FITTING,
    neighbors=55,
    rate=0.007,
    steps_per_minute=4000,
)
_FAST = _BALANCED._replace(
    descriptor=["type: dpa4c", "channels: 16", "lmax: 3"], neighbors=40, steps_per_minute=6000
)
_ACCURATE = _Family(
    [
        "type: dpa4  # passes messages, and so sees beyond its cutoff",
        "channels: 16",
        "lmax: 2",
        "n_blocks: 3",
        "mixing_layers: 2",
        "ffn_neurons: 16",
        "edge_norm: false",
        "use_env_seed: false",
    ],
    ["type: dpa4_ener", "neuron: [0]  # as wide as the descriptor suggests"],
    neighbors=35,
    rate=0.0056,
    steps_per_minute=2500,
    steps_per_root=3000,
    molecular_cutoff=5.0,
    batch_atoms=64,
    momentum=0.98,
    resolution=1.2,
    output_scale=1.0,
    max_norm=30,
)
# On few frames of a molecule, DPA4C is less accurate, and lets bonds break just beyond the data.
_MOLECULAR = _ACCURATE._replace(steps_per_root=1000)
_EMBEDDING = [
    "rcut_smth: 0.5",
    "sel: auto  # from the neighbour counts of the data",
    "neuron: [16, 32, 64]",
    "axis_neuron: 8",
]
_SE_E2_A = _Family(
    [
        "type: se_e2_a  # the cheapest, for up to three elements",
        "type_one_side: true  # one net per neighbour type, not per pair",
        *_EMBEDDING,
    ],
    ["neuron: [96, 96, 96]"],
    neighbors=55,
    rate=0.01,
    steps_per_minute=4000,
)
_DPA1 = _SE_E2_A._replace(
    descriptor=["type: se_atten_v2  # DPA1: one net for all elements", "attn_layer: 0", *_EMBEDDING]
)


@dataclass(frozen=True)
class Recipe:
    """The input for some data.

    Attributes:
        purpose: What the model is for; None for a balance of speed and accuracy.
        minutes: The length of the run, or None for a number of steps that suits the data.
    """

    data: Outline
    purpose: Purpose | None = None
    minutes: float | None = None

    @property
    def n_steps(self) -> int:
        """The length of the run. With `minutes`, it is only a guess, for the choice of the rate."""
        if self.minutes is not None:
            steps = self.minutes * self._family.steps_per_minute
        else:
            batches = min(self.data.n_frames, self.data.n_atoms / self._family.batch_atoms)
            steps = max(self._family.steps_per_root * math.sqrt(batches), _FEWEST_PASSES * batches)
        return int(min(max(_rounded(steps, 2), _MIN_STEPS), _MAX_STEPS))

    @property
    def has_core(self) -> bool:
        return self.purpose != "deepmd" and not non_elements(self.data.elements)

    def text(self) -> str:
        """Return the input as YAML with comments."""
        sections = [self._model(), self._optimizer(), self._loss(), self._training()]
        title = f"# A model for {self.data.n_frames} frames with {', '.join(self.data.labels)}."
        return "\n".join([title, "\n\n".join("\n".join(section) for section in sections), ""])

    @property
    def _family(self) -> _Family:
        if self.purpose == "deepmd":
            return _SE_E2_A if len(self.data.elements) <= _MAX_ELEMENTS_FOR_SE_E2_A else _DPA1
        if self.purpose == "speed":
            return _FAST
        is_molecular = self.data.is_molecular
        fewest_minutes = _FEWEST_MINUTES_FOR_DPA4_ON_MOLECULES if is_molecular else _FEWEST_MINUTES_FOR_DPA4
        if (self.minutes or math.inf) < fewest_minutes:
            return _BALANCED
        if self.purpose == "accuracy":
            return _ACCURATE
        return _MOLECULAR if is_molecular else _BALANCED

    def _cutoff(self) -> float:
        """Return the cutoff, in steps of 0.5 Å so that like data shares a compiled program."""
        if self.data.is_molecular:
            return self._family.molecular_cutoff
        if self.data.density is None:
            return _CUTOFF_WITHOUT_CELLS
        radius = math.cbrt(self._family.neighbors / (4 / 3 * math.pi * self.data.density))
        return min(max(round(2 * radius) / 2, _SHORTEST_CUTOFF), _LONGEST_CUTOFF)

    def _model(self) -> list[str]:
        shared = ["precision: float32", "seed: 1"]
        cutoff = self._cutoff()
        descriptor = [*self._family.descriptor, f"rcut: {cutoff}  # Å"]
        if self.purpose != "deepmd":
            resolution = self._family.resolution
            if not any(map(is_light, self.data.elements)):
                resolution = min(resolution, _COARSE_RESOLUTION)
            descriptor.append(f"n_radial: {round(resolution * cutoff)}")
        fitting = [
            *self._family.fitting,
            *(f"numb_{name}: {n}  # every frame has {name}" for name, n in self.data.parameters.items()),
        ]
        core = ["repulsive_core: true  # ZBL where atoms come closer than in the data; LAMMPS takes a .pt2"]
        return _section(
            "model",
            [
                *(["type: dpa4"] if self._family in (_ACCURATE, _MOLECULAR) else []),
                f"type_map: {_quoted(self.data.elements)}",
                *(core if self.has_core else []),
                f"initial_output_scale: {self._family.output_scale}",
                *_section("descriptor", [*descriptor, *shared]),
                *_section("fitting_net", [*fitting, *shared]),
            ],
        )

    def _optimizer(self) -> list[str]:
        rate = _rounded(self._family.rate * (_STUDY_STEPS / self.n_steps) ** _RATE_POWER, 2)
        optimizer = [
            "type: HybridMuon  # reaches an error in far fewer steps than Adam",
            f"momentum: {self._family.momentum}",
            "lr_adjust_coeff: 0.36",
            "adam_beta1: 0.95",
            "adam_beta2: 0.99",
            "weight_decay: 0.01",
        ]
        learning_rate = [
            "type: wsd  # warm up, hold, decay",
            f"start_lr: {rate}  # halve it for ten times the steps",
            "stop_lr: 1.0e-6",
            "warmup_ratio: 0.02",
            "decay_phase_ratio: 0.7",
            "decay_type: linear",
        ]
        return [*_section("optimizer", optimizer), "", *_section("learning_rate", learning_rate)]

    def _loss(self) -> list[str]:
        lines = [
            "loss_func: mae  # so that quiet frames count beside hot ones",
            "f_use_norm: true",
            "# Each weight moves from its start to its limit as the learning rate falls.",
        ]
        is_bulk = self.data.density is not None and not self.data.is_molecular
        has_few_cells = is_bulk and self.data.n_frames < _FEW_CELLS
        overfits = has_few_cells and self._family is _BALANCED and "force" in self.data.labels
        energy = _ENERGY_WEIGHTS_FOR_FEW_CELLS if overfits else _ENERGY_WEIGHTS
        for label, (start, limit) in (("energy", energy), ("force", (1, 1)), ("virial", (0.5, 1))):
            term = label[0]
            if label in self.data.labels:
                lines += [f"start_pref_{term}: {start}", f"limit_pref_{term}: {limit}"]
            elif label != "virial":  # which is off by default
                lines += [f"start_pref_{term}: 0  # no {label} is trained on", f"limit_pref_{term}: 0"]
        return _section("loss", lines)

    def _training(self) -> list[str]:
        data = self.data
        batch_size = f"batch_size: atoms:{self._family.batch_atoms}  # as many frames as fit, or one"
        lines = _section("training_data", [*_keys(data.data_keys), batch_size])
        if data.validation_keys is not None:
            lines += _section("validation_data", _keys(data.validation_keys))
        elif data.n_frames >= _MIN_FRAMES_TO_SPLIT:
            fraction = _rounded(min(_VALIDATION_FRACTION, _MAX_VALIDATION_FRAMES / data.n_frames), 1)
            lines.append(f"validation_fraction: {fraction}  # held out at random, from every config_type")
        if self.minutes is None:
            lines.append(f"numb_steps: {self.n_steps}")
        else:
            lines.append(f"numb_minutes: {self.minutes:g}  # on any machine, with the compilation")
        if self._family.max_norm is not None:
            lines.append(f"gradient_max_norm: {self._family.max_norm}")
        lines += [
            f"disp_freq: {int(min(1000, _rounded(self.n_steps / 20, 1)))}",
            "disp_avg: true",
            "seed: 1",
        ]
        return _section("training", lines)


def _section(name: str, lines: list[str]) -> list[str]:
    return [f"{name}:", *(f"  {line}" for line in lines)]


def _keys(keys: dict[str, Any]) -> list[str]:
    return [f"{key}: {_quoted(value)}" for key, value in keys.items()]


def _rounded(value: float, digits: int) -> float:
    """Round to this many significant digits."""
    return float(f"{value:.{digits}g}")


def _quoted(value: Any) -> str:
    """Return a value as YAML on one line, with all text in quotes."""
    return yaml.safe_dump(
        value, default_flow_style=True, default_style='"', allow_unicode=True, width=2**31
    ).strip()
