"""The `training_data` and `validation_data` sections."""

import math
import re
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BeforeValidator, Field

from dptrain.config.findings import nearest
from dptrain.config.limits import AtMost
from dptrain.config.marks import ComparedWhole, FreeOnResume
from dptrain.config.section import ForeignKeys, Inert, Problems, Section, Unsupported
from dptrain.config.values import NUMBER, Count, Expect, Numbers, Size, Sizes, Text
from dptrain.config.virials import ShearOrder, StressUnit, VirialSign

PROBABILITY_TOLERANCE = 1e-6
KEYED_LABELS = ("energy", "force", "virial", "stress")


def _listed(systems: Any) -> Any:
    return [systems] if isinstance(systems, str) else systems


def _atoms_for_mix(size: Any) -> Any:
    """DeePMD-kit's "mix:N" fills a batch with up to N atoms, as "atoms:N" does."""
    return re.sub("^mix:", "atoms:", size) if isinstance(size, str) else size


def _one_tensor(keys: dict[str, str]) -> dict[str, str]:
    if keys.keys() >= {"virial", "stress"}:
        raise ValueError("virial and stress are one label; give the key of one")
    return keys


def _auto_prob(style: str) -> str:
    name, *blocks = "".join(style.split()).split(";")
    if name != "prob_sys_size" and (name != "prob_uniform" or blocks):
        guess = nearest(name, ["prob_sys_size", "prob_uniform"])
        hint = f'; did you mean "{guess}"?' if guess and guess != name else ""
        raise ValueError(
            f'must be "prob_uniform", "prob_sys_size" or "prob_sys_size;START:END:WEIGHT;…"{hint}'
        )
    weights = []
    for block in blocks:
        match = re.fullmatch(rf"([0-9]+):([0-9]+):({NUMBER})", block)
        if not match or int(match[1]) >= int(match[2]):
            raise ValueError(f'the block "{block}" must be START:END:WEIGHT, with START < END and WEIGHT ≥ 0')
        weights.append(float(match[3]))
    if blocks and not any(weights):
        raise ValueError("needs a block with a weight above 0")
    return ";".join([name, *blocks])


Systems = Annotated[
    list[Text], Field(min_length=1), BeforeValidator(_listed), Expect("a path or a list of one or more paths")
]
AnySystems = Annotated[list[Text], BeforeValidator(_listed), Expect("a path or a list of paths")]
Patterns = Annotated[list[Text], Field(min_length=1), Expect("a list of one or more glob patterns")]
BatchSize = Annotated[
    Size
    | Sizes
    | Annotated[str, Field(pattern=r"^(auto|(auto|max|filter|mixed|mix|atoms|edges):0*[1-9][0-9]{0,17})$")],
    BeforeValidator(_atoms_for_mix),
    Expect(
        'an integer ≥ 1, a list of them, "auto", "auto:N", "max:N", "filter:N", "mixed:N", "atoms:N" '
        'or "edges:N"'
    ),
]
LabelKeys = Annotated[
    dict[Annotated[str, Field(pattern=f"^({'|'.join(KEYED_LABELS)})$")], Text],
    Expect('a table such as {"energy": "REF_energy"}, for energy, force, virial or stress'),
    AfterValidator(_one_tensor),
]
FramesBySystem = Annotated[dict[str, list[Count]], Expect('a table such as {"data/water": [4, 17]}')]
AutoProb = Annotated[str, Expect("a string"), AfterValidator(_auto_prob)]

SET_PREFIX: ForeignKeys = {"set_prefix": Inert("every set.* folder is read")}


class DataConfig(Section):
    """Where frames come from, and how batches are drawn from them."""

    place: ClassVar[str] = "training.training_data"
    aliases: ClassVar[dict[str, str]] = {"auto_prob_style": "auto_prob", "sys_weights": "sys_probs"}
    foreign: ClassVar[ForeignKeys] = SET_PREFIX | {
        "min_pair_dist": Unsupported("dropping frames that have a close pair", 0.0)
    }

    systems: Annotated[Systems, FreeOnResume] = Field(
        description="Files, folders to search for systems, or globs of either."
    )
    rglob_patterns: Annotated[Patterns | None, FreeOnResume] = Field(
        None, description="Keep only systems that match one of these."
    )
    batch_size: BatchSize = Field(
        "auto",
        description="Frames in a batch; a list has one entry per system. auto:N is the fewest frames with at "
        "least N atoms (auto: 32), max:N the most with at most N, and filter:N also drops larger systems. "
        "mixed:N takes N frames from any systems; atoms:N (or mix:N) and edges:N (dptrain only) as many as "
        "fit in N.",
    )
    auto_prob: AutoProb = Field(
        "prob_sys_size",
        description="Draw systems by their number of batches (prob_sys_size) or equally (prob_uniform). "
        "prob_sys_size;0:2:0.7;2:5:0.3 gives systems 0 and 1 together 70%, and systems 2 to 4 the rest.",
    )
    sys_probs: Numbers | None = Field(
        None, description="Probability of each system, overriding auto_prob. Negative entries share the rest."
    )
    exclude_frames: Annotated[FramesBySystem, FreeOnResume, ComparedWhole] = Field(
        {}, description="dptrain only. Frames to leave out, by their folder or file; they count from 0."
    )
    label_keys: Annotated[LabelKeys, ComparedWhole] = Field(
        {},
        description="dptrain only. The keys that hold the labels in XYZ, .traj and VASP files. Of "
        "several keys with commas between them, the first that a frame has counts.",
    )
    stress_unit: Annotated[StressUnit | None, FreeOnResume] = Field(
        None,
        description="dptrain only. The unit of the stresses in XYZ and .traj files. Without it they are in "
        "eV/Å³, and very large ones stop the run.",
    )
    virial_sign: Annotated[VirialSign | None, FreeOnResume] = Field(
        None,
        description="dptrain only. opposite turns the sign of the stresses and virials. as_given confirms it "
        "against the forces.",
    )
    shear_order: Annotated[ShearOrder | None, FreeOnResume] = Field(
        None,
        description="dptrain only. The shear terms that the data holds in the places of yz, xz and xy. "
        '"yz xz xy" confirms the order against the forces.',
    )

    def problems(self) -> Problems:
        if self.sys_probs is None:
            return
        total = sum(share for share in self.sys_probs if share > 0)
        if any(share < 0 for share in self.sys_probs):
            if total > 1 + PROBABILITY_TOLERANCE:
                yield "sys_probs", f"the positive entries sum to {total:.9g}, which is more than 1"
        elif not math.isclose(total, 1, abs_tol=PROBABILITY_TOLERANCE):
            yield "sys_probs", f"must sum to 1, not {total:.9g}, or have negative entries to share the rest"


class ValidationDataConfig(DataConfig):
    """Frames that are not trained on, whose errors stand beside the training errors."""

    place: ClassVar[str] = "training.validation_data"
    aliases: ClassVar[dict[str, str]] = DataConfig.aliases | {"numb_batch": "numb_btch"}
    foreign: ClassVar[ForeignKeys] = SET_PREFIX

    systems: Annotated[AnySystems, FreeOnResume] = Field(
        [], description="As for training. Left out with validation_fraction."
    )
    numb_btch: Annotated[Size, AtMost(1_000_000)] = Field(
        1, description="Batches averaged for each row of the learning curve."
    )
