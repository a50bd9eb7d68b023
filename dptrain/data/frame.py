"""The one frame type that every reader yields."""

from dataclasses import dataclass, field

from dptrain.graph.structure import Floats, Structure


@dataclass(frozen=True)
class Frame:
    """A structure and the labels that it has.

    Attributes:
        labels: Any of `energy` () in eV, `force` (atoms, 3) in eV/Å, `virial` (3, 3) in eV,
            `atom_ener` (atoms,) in eV, `atom_pref` (atoms,) and `atom_ener_coeff` (atoms,).
        source: The folder or file that it comes from and its number there, as `exclude_frames` takes them.
        weights: The positive factor of a label's term in the loss, for the labels where that is not 1.
    """

    structure: Structure
    labels: dict[str, Floats] = field(default_factory=dict)
    source: tuple[str, int] = ("", 0)
    weights: dict[str, float] = field(default_factory=dict)
