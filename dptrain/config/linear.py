"""Rewriting DeePMD-kit's `linear_ener` model into the form that dptrain keeps, and back.

That form is an ordinary `model` section. Its descriptor is a hybrid with a part for each entry of `models`,
and its fitting has a net for each part. So all that works on a descriptor's lists works on these too.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from dptrain.config.descriptors.dpa4 import DPA4Config
from dptrain.config.descriptors.hybrid import HybridConfig
from dptrain.config.findings import Findings, one_of
from dptrain.config.fitting.linear import LinearFittingConfig
from dptrain.config.limits import MAX_PARTS
from dptrain.config.model import BRIDGING_KEYS, ModelConfig
from dptrain.errors import UserError

LINEAR = "linear_ener"

FrozenReader = Callable[[str], ModelConfig]
"""Returns the options of the model in a file."""

# The keys of `inner_potential`, and their names in a DPA4 model.
BRIDGE_KEYS = {"mode": "bridging_method", "r_inner": "bridging_r_inner", "r_outer": "bridging_r_outer"}
# DeePMD-kit's out.json repeats every key of a model in each entry, with its default.
_DEFAULTS = {name: field.default for name, field in ModelConfig.model_fields.items()} | {
    name: rule.default for name, rule in ModelConfig.foreign.items()
}
# What a frozen model may have beside its nets, and a part cannot.
_WHOLE_MODEL_KEYS = (
    "bridging_method",
    "repulsive_core",
    "use_srtab",
    "pair_exclude_types",
    "atom_exclude_types",
)


class Rewritten(NamedTuple):
    """A `model` section before its check.

    Attributes:
        places: For dotted paths in `keys`, the paths at which the user wrote them.
    """

    keys: Any
    places: dict[str, str]


def from_linear(
    model: Any, findings: Findings, read_frozen: FrozenReader | None = None, *, is_trained: bool = True
) -> Rewritten:
    """Rewrite a `linear_ener` section, and return any other as it is.

    Args:
        is_trained: False for a run of no steps, which only joins the parts. Nothing needs freezing then.
    """
    if not isinstance(model, dict) or model.get("type") != LINEAR:
        return Rewritten(model, {})
    keys = dict(model)
    del keys["type"]
    entries = keys.pop("models", None)
    weights = keys.pop("weights", None)
    if keys.get("shared_dict") == {}:
        del keys["shared_dict"]
    for key in keys.keys() & {"descriptor", "fitting_net"}:
        findings.refuse(f"model.{key}", keys[key], "goes into an entry of model.models")
    if not (isinstance(entries, list) and 0 < len(entries) <= MAX_PARTS and all(map(_is_table, entries))):
        findings.refuse("model.models", entries, f"must be a list of 1 to {MAX_PARTS} tables of keys")
        return Rewritten(keys, {})
    if any(entry.get("type") == "inner_potential" for entry in entries):
        return _bridged(keys, entries, weights, findings)

    parts = _Parts(keys, findings, read_frozen, is_trained)
    for index, entry in enumerate(entries):
        parts.add(index, dict(entry))
    named_weights = {"sum": [1.0] * len(entries), "mean": [1 / len(entries)] * len(entries)}
    if not isinstance(weights, list) and weights not in list(named_weights):
        findings.refuse("model.weights", weights, 'must be "sum", "mean" or a list of numbers')
    keys["descriptor"] = {"type": "hybrid", "list": parts.descriptors}
    keys["fitting_net"] = {
        "type": "linear",
        "nets": parts.nets,
        "weights": named_weights.get(weights) if isinstance(weights, str) else weights,
        "model_files": parts.files if any(parts.files) else [],
    }
    return Rewritten(keys, parts.places | {"model.fitting_net.weights": "model.weights"})


class _Parts:
    """Gathers the entries of `models`. It also adds to `keys` what those say of the whole model."""

    def __init__(
        self, keys: dict[str, Any], findings: Findings, read_frozen: FrozenReader | None, is_trained: bool
    ) -> None:
        self.descriptors: list[Any] = []
        self.nets: list[Any] = []
        self.files: list[str | None] = []
        self.places: dict[str, str] = {}
        self._keys = keys
        self._findings = findings
        self._read_frozen = read_frozen
        self._is_trained = is_trained

    def add(self, index: int, entry: dict[str, Any]) -> None:
        path = f"model.models.{index}"
        kind = entry.pop("type", "standard")
        self._take_type_map(entry.pop("type_map", None), f"{path}.type_map")
        self.places[f"model.descriptor.list.{index}"] = path if kind == "pairtab" else f"{path}.descriptor"
        self.places[f"model.fitting_net.nets.{index}"] = f"{path}.fitting_net"
        if kind == "pairtab":
            own = {key: entry.pop(key) for key in ("tab_file", "rcut", "sel") if key in entry}
            self._append({"type": kind} | own, None)
        elif kind == "frozen":
            self._add_frozen(entry.pop("model_file", None), f"{path}.model_file")
        elif kind in ("standard", *DPA4Config.type_names()):
            self._add_net(entry, path, is_dpa4=kind != "standard")
        else:
            kinds = ["standard", "dpa4", "pairtab", "frozen", "inner_potential"]
            self._findings.refuse(f"{path}.type", kind, one_of(kind, kinds))
            return
        for key, value in entry.items():
            if key not in _DEFAULTS:
                self._findings.refuse(f"{path}.{key}", value, "unknown key")
            elif not _is_default(key, value):
                self._findings.refuse(f"{path}.{key}", value, "acts on the whole model; move it to model")

    def _add_net(self, entry: dict[str, Any], path: str, *, is_dpa4: bool) -> None:
        descriptor = entry.pop("descriptor", None)
        net = entry.pop("fitting_net", None)
        if not (_is_table(descriptor) and _is_table(net)):
            self._findings.problems.append(f"{path} needs the tables descriptor and fitting_net")
            return
        if net.get("atom_ener"):
            reason = "give the energies of lone atoms in model.lone_atom_energies"
            self._findings.refuse(f"{path}.fitting_net.atom_ener", net["atom_ener"], reason)
        if is_dpa4:
            self._append({"type": "dpa4"} | descriptor, {"type": "dpa4_ener"} | net)
        else:
            self._append(descriptor, net)

    def _add_frozen(self, file: Any, path: str) -> None:
        if not isinstance(file, str) or self._read_frozen is None:
            self._findings.refuse(path, file, "must be the path of a model, in the input of a run")
            return
        try:
            frozen = self._read_frozen(file)
        except UserError as error:
            way_on = "If the run has begun already, it can go on with a copy of its out.json as the input"
            self._findings.refuse(path, file, f"{error} {way_on}")
            return
        if frozen.fitting_net.type not in ("ener", "dpa4_ener") or frozen.descriptor.type == "hybrid":
            self._findings.refuse(path, file, "must be an energy model with one descriptor")
            return
        for key in _WHOLE_MODEL_KEYS:
            if getattr(frozen, key):
                self._findings.refuse(path, file, f"has {key}, which a part of a linear model cannot keep")
        self._take_type_map(frozen.type_map, f"{path}: its type_map")
        if frozen.truncate_neighbors:
            is_cut = self._keys.setdefault("truncate_neighbors", True) is not False
            outcome = "so those of all parts are cut" if is_cut else "and now sees all neighbours"
            self._findings.notes.append(f"{path} was trained with lists cut at sel, {outcome}")
        dump = frozen.model_dump(mode="json")
        trainable = {"trainable": not self._is_trained}
        self._append(dump["descriptor"] | trainable, dump["fitting_net"] | trainable, file)

    def _append(self, descriptor: Any, net: Any, file: str | None = None) -> None:
        self.descriptors.append(descriptor)
        self.nets.append(net)
        self.files.append(file)

    def _take_type_map(self, type_map: Any, path: str) -> None:
        if type_map and self._keys.setdefault("type_map", type_map) != type_map:
            reason = "dptrain does not support parts with other types than those of model.type_map"
            self._findings.refuse(path, type_map, reason)


def _bridged(keys: dict[str, Any], entries: list[Any], weights: Any, findings: Findings) -> Rewritten:
    """Rewrite a net and an `inner_potential` as that net with `bridging_method`."""
    learned = [index for index, entry in enumerate(entries) if "descriptor" in entry]
    if len(entries) != 2 or len(learned) != 1 or weights != "sum":
        findings.refuse("model.weights", weights, 'an inner_potential needs "sum", and one net beside it')
        return Rewritten(keys, {})
    path = f"model.models.{learned[0]}"
    inner_path = f"model.models.{1 - learned[0]}"
    net = {key: value for key, value in entries[learned[0]].items() if not _is_default(key, value)}
    places = {f"model.{key}": f"{path}.{key}" for key in net}
    keys = keys | net | {"bridging_method": "ZBL"}
    for key, value in entries[1 - learned[0]].items():
        if key in BRIDGE_KEYS:
            keys[BRIDGE_KEYS[key]] = value
            places[f"model.{BRIDGE_KEYS[key]}"] = f"{inner_path}.{key}"
        elif key != "type" and not _is_default(key, value):
            findings.refuse(f"{inner_path}.{key}", value, "unknown key")
    return Rewritten(keys, places)


def _is_default(key: str, value: Any) -> bool:
    return bool(value == _DEFAULTS.get(key, ...) or (key, value) == ("bridging_method", "None"))


def _is_table(value: Any) -> bool:
    return isinstance(value, dict)


def deepmd_script(model: ModelConfig) -> dict[str, Any]:
    """Return the `model` section with which DeePMD-kit builds this model."""
    script = model.deepmd_script()
    if not (
        isinstance(model.fitting_net, LinearFittingConfig) and isinstance(model.descriptor, HybridConfig)
    ):
        return script
    entries = [
        part.deepmd_script()
        if net is None
        else {"descriptor": part.deepmd_script(), "fitting_net": net.deepmd_script()}
        for part, net in zip(model.descriptor.list, model.fitting_net.nets, strict=True)
    ]
    for key in ("descriptor", "fitting_net", "model_branch_alias", "info", *BRIDGING_KEYS):
        del script[key]
    return script | {"type": LINEAR, "models": entries, "weights": model.fitting_net.weights}
