"""What the command line adds to an input."""

from dataclasses import dataclass
from pathlib import Path

from dptrain.config.model import ModelConfig
from dptrain.data.elements import with_type_map
from dptrain.train.beginning.inherit import with_stored_nets

# What `--finetune --use-pretrain-script` leaves to the input, beside a fitting net that is new.
_BESIDE_THE_NETS = ModelConfig.model_fields.keys() - {
    "type_map",
    "descriptor",
    "fitting_net",
    "truncate_neighbors",
}


@dataclass(frozen=True)
class Start:
    """The flags of `dptrain train`.

    Attributes:
        for_deepmd: Whether `--pt` came first, so that the model is meant to be frozen as a `.pth`.
    """

    restart: Path | None = None
    init_model: Path | None = None
    finetune: Path | None = None
    branch: str | None = None
    pretrain_script: bool = False
    skip_neighbor_stat: bool = False
    output: Path = Path("out.json")
    for_deepmd: bool = False

    @property
    def source(self) -> Path | None:
        """The model from which step 0 starts."""
        return self.init_model or self.finetune

    def completed(
        self, wanted: ModelConfig, stored: ModelConfig, *, new_fitting: bool = False
    ) -> ModelConfig:
        """Fill in what the input leaves to a model that has its types already."""
        if not self.pretrain_script:
            return with_type_map(wanted, stored.type_map)
        own = _BESIDE_THE_NETS | ({"fitting_net"} if new_fitting else set())
        return with_stored_nets(wanted, stored, set() if self.finetune is None else own)
