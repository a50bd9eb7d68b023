"""What a model asks of data, and what every reader offers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from dptrain.config.model import ModelConfig
from dptrain.data.frame import Frame


@dataclass(frozen=True)
class Needs:
    """What a model asks of data.

    Attributes:
        type_map: The model's elements. Atom types are remapped to index this list.
        numb_fparam: Parameters per frame; 0 if the model takes none.
        numb_aparam: Parameters per atom; 0 if the model takes none.
        charge_spin: Whether the model takes a total charge and spin.
        optional: Those of `fparam` and `charge_spin` for which the model has a default.
            Frames without them hold None.
    """

    type_map: list[str]
    numb_fparam: int = 0
    numb_aparam: int = 0
    charge_spin: bool = False
    optional: frozenset[str] = frozenset()

    @classmethod
    def of(cls, model: ModelConfig) -> "Needs":
        fitting = model.fitting_net
        defaults = {
            "fparam": fitting.default_fparam,
            "charge_spin": getattr(model.descriptor, "default_chg_spin", None),
        }
        return cls(
            model.type_map,
            fitting.numb_fparam,
            0 if fitting.use_aparam_as_mask else fitting.numb_aparam,
            getattr(model.descriptor, "add_chg_spin_ebd", False),
            frozenset(name for name, default in defaults.items() if default is not None),
        )


class System(Protocol):
    """Frames with the same number of atoms, read on demand.

    Attributes:
        name: Its path, as the user would recognise it.
        label_counts: The number of frames that carry each label. Absent labels have no entry.
    """

    name: str
    n_atoms: int
    n_frames: int
    periodic: bool
    label_counts: dict[str, int]

    def frames(self, indices: Sequence[int]) -> list[Frame]:
        """Return copies of these frames, with atoms in file order and the model's type indices."""
        ...
