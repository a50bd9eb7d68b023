"""The columns and keys of XYZ and .traj files that were put to no use, among which labels may hide."""

import re
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from dptrain.data.readers.converted import Converted
from dptrain.data.source import Source, listed

_LIKE_FORCES = re.compile("force|frc", re.IGNORECASE)
_LIKE_GRADIENTS = re.compile("grad", re.IGNORECASE)


class Unread(NamedTuple):
    """The names of the unread values per atom and per frame."""

    columns: list[str]
    keys: list[str]

    @classmethod
    def of(cls, sources: Sequence[Source]) -> "Unread":
        findings = [source.findings for source in sources if isinstance(source, Converted)]
        columns = dict.fromkeys(name for each in findings for name in each.unread_columns)
        keys = dict.fromkeys(name for each in findings for name in each.unread_keys)
        return cls(list(columns), list(keys))

    @property
    def may_hold_forces(self) -> bool:
        return any(_LIKE_FORCES.search(name) or _LIKE_GRADIENTS.search(name) for name in self.columns)

    def describe(self) -> str:
        """Return sentences that name what was not read and say how to read it, or "" if all was read."""
        parts = [
            f"the {noun}{'s' if len(names) > 1 else ''} {listed(names)}"
            for noun, names in (("column", self.columns), ("key", self.keys))
            if names
        ]
        if not parts:
            return ""
        sentences = [f"Not read: {', and '.join(parts)}."]
        gradients = [name for name in self.columns if _LIKE_GRADIENTS.search(name)]
        forces = [name for name in self.columns if _LIKE_FORCES.search(name) and name not in gradients]
        if len(forces) == 1:
            flag = shlex.quote(f"force={forces[0]}")
            sentences.append(f"If {listed(forces)} holds the reference forces, add --label-key {flag}")
        elif self.columns:
            sentences.append("A column of reference forces is read with --label-key force=COLUMN.")
        if gradients:  # naming it as the force would flip every label
            sentences.append(
                "A gradient of the energy is minus the force: change its sign in the file first."
            )
        if self.keys:
            sentences.append(
                "A key is read with --label-key energy=KEY, virial=KEY (in eV) or stress=KEY (per volume)."
            )
        return "\n".join(sentences)
