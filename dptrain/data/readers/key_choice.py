"""Choosing the key that holds a label in each frame, and advising the user where a file leaves that open."""

import json
import re
import shlex
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import combinations
from pathlib import Path
from typing import Literal, NamedTuple

from dptrain.errors import UserError

# The names that ASE, MACE, GPUMD and dpdata use, as `_spelling` gives them, and what each holds.
_USUAL = {
    "energy": "energy",
    "ref_energy": "energy",
    "free_energy": "energy",
    "force": "force",
    "ref_force": "force",
    "virial": "virial",
    "ref_virial": "virial",
    "stress": "stress",
    "ref_stress": "stress",
}
# The labels that files keep under keys of their own choice, each with the kinds of key that can give it.
KEY_KINDS = {"energy": ("energy",), "force": ("force",), "virial": ("virial", "stress")}
_PLURAL_ENDING = re.compile(r"(?<=force)s$|(?<=virial)s$|(?<=stress)es$")
_DOUBTFUL_SIGN = (
    "Their sign is in doubt. To train on them too, give them a tensor of the same key and sign as the others."
)
_OTHER_UNIT = "If the stress only has another unit, list both keys and name that unit with stress_unit."
# These two differ in any calculation with smearing, so a difference does not make either a prediction.
_ENERGIES_OF_ONE_RUN = {"energy", "free_energy"}

Relation = Literal["equal", "opposite", "scaled", "different"]
"""How the values of two keys for one label compare in a frame.

A stress is "opposite" to a virial in any unit, and "scaled" if only its unit seems to be another.
"""


class Key(NamedTuple):
    """A key or column as the file spells it, and its kind: energy, force, virial or stress."""

    name: str
    kind: str


class _Conflict(NamedTuple):
    """A frame whose keys for one label disagree."""

    frame: int
    keys: tuple[Key, ...]
    opposite: bool


class KeyChoice:
    """Chooses the keys of one label in each frame of a file, and remembers what that left out.

    Args:
        chosen: The user's `label_keys`. A value may list keys with commas, the preferred one first.

    Attributes:
        label: energy, force or virial. Stresses count as virials.
        has_respelled: Whether a frame had a chosen key only in another case, or in the singular or plural.
    """

    def __init__(self, path: Path, label: str, chosen: Mapping[str, str]) -> None:
        self.label = label
        self.has_respelled = False
        self._path = path
        self._chosen: list[Key] = []
        for kind in chosen.keys() & KEY_KINDS[label]:
            first, *others = listed_keys(chosen[kind])
            self._chosen = [Key(first, kind), *(self._listed_key(name, kind) for name in others)]
        self._found = False
        self._conflict: _Conflict | None = None
        self._key_sets: Counter[tuple[Key, ...]] = Counter()  # of the frames that had no chosen key
        self._relations: dict[str, Relation] = {}  # of a key that is passed over, to the one that is read
        self._disputes: dict[frozenset[str], Relation] = {}  # of two keys that both could give the label
        self._frames_by_key: Counter[Key] = Counter()  # the frames that each chosen key gave their label

    @property
    def chosen_names(self) -> list[str]:
        """The keys that the user has listed for this label."""
        return [key.name for key in self._chosen]

    def divide(self, names: Collection[str]) -> tuple[list[Key], list[Key]]:
        """Return the keys of a frame that hold the label, and its other keys for it that are passed over."""
        usual = [key for name in names if (key := self._usual(name))]
        if not self._chosen:
            return sorted(usual, key=lambda key: key.kind == "stress"), []
        for wanted, kind in self._chosen:
            alike = (name for name in names if _spelling(name) == _spelling(wanted))
            if taken := ([wanted] if wanted in names else list(alike)):
                self._found = True
                self.has_respelled |= wanted not in names
                listed = [key for key in self._chosen if key.name in names and not self._usual(key.name)]
                passed_over = [key for key in (*usual, *listed) if key.name not in taken]
                return [Key(name, kind) for name in taken], passed_over
        return [], usual

    def note_agreement(self, frame: int, keys: Sequence[Key], relations: Sequence[Relation]) -> None:
        """Record the keys that give a frame its label, and how the others relate to the first."""
        if self._chosen:
            self._frames_by_key[keys[0]] += 1
        else:
            self._key_sets[tuple(keys)] += 1
        to_first: dict[Key, Relation] = {keys[0]: "equal", **dict(zip(keys[1:], relations, strict=True))}
        for one, other in combinations(keys, 2):
            relation = to_first[one] if to_first[other] == "equal" else to_first[other]
            pair = frozenset({_spelling(one.name), _spelling(other.name)})
            if relation != "equal" and pair != _ENERGIES_OF_ONE_RUN:
                self._disputes[pair] = _worse(self._disputes.get(pair), relation)
        if self._conflict is None and set(relations) - {"equal"}:
            opposite = "opposite" in relations and len({key.kind for key in keys}) > 1
            self._conflict = _Conflict(frame, tuple(keys), opposite)

    def note_beside(self, key: Key, relation: Relation) -> None:
        """Record how a key that is passed over relates to the chosen one of the same frame."""
        if relation != "equal":
            spelling = _spelling(key.name)
            self._relations[spelling] = _worse(self._relations.get(spelling), relation)

    def note_unlabelled(self, keys: Sequence[Key]) -> None:
        """Record the usual keys of a frame that has none of the chosen ones."""
        self._key_sets[tuple(keys)] += 1

    def conflict(self) -> tuple[str, list[Key]] | None:
        """Describe the first frame whose keys disagree, and return the keys that would settle the file."""
        if self._conflict is None:
            return None
        frame, keys, opposite = self._conflict
        names = " and ".join(key.name for key in keys)
        text = f"{self._path}: frame {frame} has {names}, which differ."
        best = _preferred(key for key in keys if not (opposite and key.kind == "stress"))
        if _spelling(best.name) == "free_energy":
            text += " Forces are the gradient of free_energy."
        if opposite:
            text += (
                " Their signs are opposite: the virial should be −stress · volume, and stress positive under "
                "tension. Usually it is the stress that has the other sign, as VASP prints it. "
                "If here it is the virial, name the stress instead."
            )

        advised, doubtful = self._keys_to_advise(best, doubt_stresses=opposite)
        for (key, relation), count in doubtful.items():
            if relation == "opposite" and key.kind == "stress":
                text += f" {_frames_have(count)} only a stress. {_DOUBTFUL_SIGN}"
                continue
            text += (
                f" {_frames_have(count)} only {key.name}, which is not the label in other frames. "
                f"They will count as having no {self.label}."
            )
            if relation == "scaled":
                text += f" {_OTHER_UNIT}"
        return text, advised

    def _keys_to_advise(
        self, best: Key, *, doubt_stresses: bool
    ) -> tuple[list[Key], Counter[tuple[Key, Relation]]]:
        """Return the keys that give the most frames a sound label, and count the frames that get none.

        A key that has disagreed with an advised one is never advised: it may hold a prediction, or a tensor
        of another sign or unit.
        """
        advised = [best, *self._chosen]
        doubtful: Counter[tuple[Key, Relation]] = Counter()

        def doubt(key: Key) -> Relation | None:
            if doubt_stresses and key.kind == "stress":
                return "opposite"
            pairs = (frozenset({_spelling(key.name), _spelling(other.name)}) for other in advised)
            return next((self._disputes[pair] for pair in pairs if pair in self._disputes), None)

        for keys, count in self._key_sets.items():
            if {_spelling(key.name) for key in keys} & {_spelling(key.name) for key in advised}:
                continue
            key = _preferred([key for key in keys if doubt(key) is None] or keys)
            if relation := doubt(key):
                doubtful[key, relation] += count
            else:
                advised.append(key)
        return advised, doubtful

    def mixed(self) -> list[str]:
        """Return warnings about the frames whose label is under a later key that elsewhere is no label."""
        warnings = []
        for key, count in self._frames_by_key.items():
            first = self._chosen[0]
            pair = {_spelling(key.name), _spelling(first.name)}
            relation = self._relations.get(_spelling(key.name))
            if relation in ("opposite", "different") and len(pair) == 2 and pair != _ENERGIES_OF_ONE_RUN:
                how = "has the opposite sign" if relation == "opposite" else "has other values"
                warnings.append(
                    f"{self._path}: {_frames_have(count)} {key.name} read as the {self.label}, but in frames "
                    f"with an earlier key of the list, {key.name} {how}. "
                    "Unless it is the label in those without, take it out of label_keys."
                )
        return warnings

    def left_out(self, chosen: Mapping[str, str]) -> list[str]:
        """Return warnings about the frames that have a usual key, but none of the chosen ones.

        Raises:
            UserError: If nothing in the file shows that this key holds something other than the label.
        """
        if not self._chosen:
            return []
        counts: Counter[Key] = Counter()
        for keys, count in self._key_sets.items():
            counts[_preferred(keys)] += count
        wanted = " or ".join(self.chosen_names)
        given_for = f"the key given for {self._chosen[0].kind}"
        warnings = []
        for key, count in counts.items():
            found = f"{self._path}: {_frames_have(count)} {key.name} but not {wanted}, {given_for}."
            if not self._found:
                found = f"No frame of {self._path} has {wanted}, {given_for}. It has {key.name}."
            both = advice(chosen, [[*self._chosen, key]])
            way = f"If {key.name} is the label there, give both keys: {both}."
            relation = self._relations.get(_spelling(key.name))
            if relation is None:
                raise UserError(f"{found} {way} If it is not, rename it in the file.")
            if relation == "opposite":
                way = _DOUBTFUL_SIGN
            elif relation == "scaled":
                way = _OTHER_UNIT
            elif key.kind != self._chosen[0].kind:
                way = "In the frames that have both, the two tensors disagree."
            warnings.append(f"{found} They count as having no {self.label}. {way}")
        return warnings

    def _listed_key(self, name: str, given_kind: str) -> Key:
        """Return a later key of a list. One for the virial may go on with a stress, and the reverse."""
        named_kinds = [kind for kind in KEY_KINDS[self.label] if kind in name.lower()]
        return Key(name, named_kinds[0] if len(named_kinds) == 1 else given_kind)

    def _usual(self, name: str) -> Key | None:
        """Return the key if its name is a usual one for this label."""
        kind = _USUAL.get(_spelling(name), "")
        return Key(name, kind) if kind in KEY_KINDS[self.label] else None


def listed_keys(value: str) -> list[str]:
    """Return the keys that a value of `label_keys` lists, with the preferred one first."""
    return [name.strip() for name in value.split(",")]


def advice(chosen: Mapping[str, str], changes: Iterable[Sequence[Key]]) -> str:
    """Write out all of `label_keys`, with the keys of some labels changed, as flags and for an input."""
    table = dict(chosen)
    for keys in changes:
        if keys[0].kind in KEY_KINDS["virial"]:
            table = {kind: names for kind, names in table.items() if kind not in KEY_KINDS["virial"]}
        table[keys[0].kind] = ",".join(dict.fromkeys(key.name for key in keys))
    flags = " ".join(f"--label-key {shlex.quote(f'{kind}={names}')}" for kind, names in table.items())
    return f'{flags} or, beside "systems", "label_keys": {json.dumps(table, ensure_ascii=False)}'


@lru_cache(1024)
def _spelling(name: str) -> str:
    """Return a key in lower case and in the singular, so that its spellings compare equal."""
    return _PLURAL_ENDING.sub("", name.lower()).replace("energies", "energy")


def _preferred(keys: Iterable[Key]) -> Key:
    """Return the key that is most likely the label.

    MACE's REF_ keys exist to tell labels from predictions. A virial has fewer conventions than a stress.
    """

    def rank(key: Key) -> tuple[bool, bool, bool]:
        spelling = _spelling(key.name)
        return spelling.startswith("ref_"), spelling == "free_energy", key.kind == "virial"

    return max(keys, key=rank)


def _worse(earlier: Relation | None, later: Relation) -> Relation:
    """Return the relation to remember of two frames. An opposite sign in any frame counts."""
    return later if earlier is None or later == "opposite" else earlier


def _frames_have(count: int) -> str:
    return "1 frame has" if count == 1 else f"{count} frames have"
