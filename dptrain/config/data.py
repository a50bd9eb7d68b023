"""The `training_data` and `validation_data` sections."""

import math
import re
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BeforeValidator, Field

from dptrain.config.findings import nearest
from dptrain.config.limits import AtMost
from dptrain.config.marks import ComparedWhole, FreeOnResume
from dptrain.config.section import ForeignKeys, Inert, Problems, Section, Unsupported
from dptrain.config.values import NUMBER, Count, Expect, Numbers, Positive, Size, Sizes, Text
from dptrain.config.virials import ShearOrder, StressUnit, VirialSign
from dptrain.targets import VALUE_LABELS

PROBABILITY_TOLERANCE = 1e-6
KEYED_LABELS = ("energy", "force", "virial", "stress", *VALUE_LABELS)
"""The labels for which `label_keys` can name a key."""
SET_PREFIX: ForeignKeys = {"set_prefix": Inert("every set.* folder is read")}


def _listed(systems: Any) -> Any:
    """Turn a single path into a list of one."""
    return [systems] if isinstance(systems, str) else systems


def _atoms_for_mix(size: Any) -> Any:
    """Rewrite DeePMD-kit's "mix:N" as "atoms:N". Both fill a batch with up to N atoms."""
    return re.sub("^mix:", "atoms:", size) if isinstance(size, str) else size


def _one_tensor(keys: dict[str, str]) -> dict[str, str]:
    """Refuse label keys that name both a virial and a stress."""
    if keys.keys() >= {"virial", "stress"}:
        raise ValueError("virial and stress are one label; give the key of one")
    return keys


def _auto_prob(style: str) -> str:
    """Check the value of `auto_prob`, and return it without white space."""
    name, *blocks = "".join(style.split()).split(";")
    is_known = name == "prob_sys_size" or (name == "prob_uniform" and not blocks)
    if not is_known:
        guess = nearest(name, ["prob_sys_size", "prob_uniform"])
        hint = f'; did you mean "{guess}"?' if guess and guess != name else ""
        raise ValueError(
            f'must be "prob_uniform", "prob_sys_size" or "prob_sys_size;START:END:WEIGHT;…"{hint}'
        )
    weights = []
    for block in blocks:
        match = re.fullmatch(rf"(?P<start>[0-9]+):(?P<end>[0-9]+):(?P<weight>{NUMBER})", block)
        if not match or int(match["start"]) >= int(match["end"]):
            raise ValueError(f'the block "{block}" must be START:END:WEIGHT, with START < END and WEIGHT ≥ 0')
        weights.append(float(match["weight"]))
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
    Expect(f'a table such as {{"energy": "REF_energy"}}, for any of {", ".join(KEYED_LABELS)}'),
    AfterValidator(_one_tensor),
]
FramesBySystem = Annotated[dict[str, list[Count]], Expect('a table such as {"data/water": [4, 17]}')]
GroupWeights = Annotated[dict[str, Positive], Expect('a table of numbers > 0, such as {"Surface": 5}')]
AutoProb = Annotated[str, Expect("a string"), AfterValidator(_auto_prob)]


class DataConfig(Section):
    """Where frames come from, and how batches are drawn from them."""

    place: ClassVar[str] = "training.training_data"
    aliases: ClassVar[dict[str, str]] = {"auto_prob_style": "auto_prob", "sys_weights": "sys_probs"}
    foreign: ClassVar[ForeignKeys] = SET_PREFIX | {
        "min_pair_dist": Unsupported("dropping frames that have a close pair", 0.0)
    }

    systems: Annotated[Systems, FreeOnResume] = Field(
        description="The data: files, folders to search for systems, or glob patterns of either."
    )
    rglob_patterns: Annotated[Patterns | None, FreeOnResume] = Field(
        None, description="Keep only the systems that match one of these patterns."
    )
    batch_size: BatchSize = Field(
        "auto",
        description="Number of frames in a batch. A list has one entry for each system. auto:N takes the "
        "fewest frames that have at least N atoms, and auto means auto:32. max:N takes the most frames that "
        "have at most N atoms, and filter:N also drops the systems whose frames are larger. mixed:N takes N "
        "frames from any systems. atoms:N (or mix:N) takes as many frames from any systems as fit in N "
        "atoms, and edges:N (dptrain only) as many as fit in N edges.",
    )
    auto_prob: AutoProb = Field(
        "prob_sys_size",
        description="How often each system is drawn: in proportion to its number of batches (prob_sys_size), "
        "or equally (prob_uniform). prob_sys_size;0:2:0.7;2:5:0.3 gives 70% to systems 0 and 1 together, "
        "and 30% to systems 2 to 4.",
    )
    sys_probs: Numbers | None = Field(
        None,
        description="Probability of each system. It overrides auto_prob. Systems with a negative entry share "
        "the probability that is left.",
    )
    exclude_frames: Annotated[FramesBySystem, FreeOnResume, ComparedWhole] = Field(
        {},
        description="dptrain only. For each folder or file, the indices of the frames to leave out. Frames "
        "count from 0.",
    )
    label_keys: Annotated[LabelKeys, ComparedWhole] = Field(
        {},
        description="dptrain only. The keys that hold the labels in XYZ, .traj and VASP files. A label may "
        "have several keys, with commas between them; each frame then uses the first that it has.",
    )
    config_type_weights: Annotated[GroupWeights, ComparedWhole] = Field(
        {},
        description="dptrain only. A factor in the loss for the frames of each config_type, on top of their "
        "own weights. Frames without a config_type belong to Default.",
    )
    stress_unit: Annotated[StressUnit | None, FreeOnResume] = Field(
        None,
        description="dptrain only. The unit of the stresses in XYZ and .traj files. If it is not given, they "
        "are read as eV/Å³, and very large ones stop the run.",
    )
    virial_sign: Annotated[VirialSign | None, FreeOnResume] = Field(
        None,
        description="dptrain only. opposite flips the sign of the stresses and virials. as_given keeps their "
        "sign, even if the check against the forces doubts it.",
    )
    shear_order: Annotated[ShearOrder | None, FreeOnResume] = Field(
        None,
        description='dptrain only. The shear terms that the data holds in the places of yz, xz and xy. "yz '
        'xz xy" keeps their order, even if the check against the forces doubts it.',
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
    """Frames that are not trained on. The learning curve shows their errors beside the training errors."""

    place: ClassVar[str] = "training.validation_data"
    aliases: ClassVar[dict[str, str]] = DataConfig.aliases | {"numb_batch": "numb_btch"}
    foreign: ClassVar[ForeignKeys] = SET_PREFIX

    systems: Annotated[AnySystems, FreeOnResume] = Field(
        [], description="The data, given as in training_data. Leave it out if validation_fraction is set."
    )
    numb_btch: Annotated[Size | None, AtMost(1_000_000)] = Field(
        None,
        description="Number of batches whose errors are averaged for the learning curve. They are the same "
        "for each row. Null takes all frames or, beyond 4 atoms for each step of disp_freq or 10,000 in all, "
        "evenly spread ones.",
    )

    def notes(self) -> Iterator[str]:
        for key in ("sys_probs", "auto_prob"):
            if self.numb_btch is None and getattr(self, key) != type(self).model_fields[key].default:
                yield f"{self.place}.{key} has no effect: without numb_btch, all frames count alike"
