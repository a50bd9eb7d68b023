"""Moving keys from where older versions of DeePMD-kit had them."""

import math
from contextlib import suppress
from typing import Any

from dptrain.config.findings import Findings
from dptrain.config.optimizer import DEFAULT_DECAY_STEPS
from dptrain.config.training import TrainingConfig

# Keys that older versions had directly under `training`.
V1_DATA_KEYS = ("systems", "batch_size", "auto_prob", "auto_prob_style", "sys_probs", "sys_weights")
WARMUP_KEYS = ("warmup_steps", "warmup_ratio", "warmup_start_factor")
OPTIMIZER_KEYS = (
    *("adam_beta1", "adam_beta2", "weight_decay", "momentum", "muon_momentum"),
    *("lr_adjust", "lr_adjust_coeff"),
    *("kf_blocksize", "kf_start_pref_e", "kf_limit_pref_e", "kf_start_pref_f", "kf_limit_pref_f"),
)
# Version 0 had no sections. These are the sections and names that its keys have since version 1.
_V0_PLACES = {
    "sel_a": ("descriptor", "sel"),
    "filter_neuron": ("descriptor", "neuron"),
    "filter_resnet_dt": ("descriptor", "resnet_dt"),
    **{key: ("descriptor", key) for key in ("rcut", "rcut_smth", "axis_neuron", "n_axis_neuron")},
    "fitting_neuron": ("fitting_net", "neuron"),
    "fitting_resnet_dt": ("fitting_net", "resnet_dt"),
    **{key: ("fitting_net", key) for key in ("n_neuron", "coord_norm", "type_fitting_net")},
    **{key: ("learning_rate", key) for key in ("start_lr", "decay_steps", "decay_rate")},
    **{
        f"{when}_pref_{term}": ("loss", f"{when}_pref_{term}")
        for when in ("start", "limit")
        for term in ("e", "f", "v", "ae")
    },
}


def modernise(keys: dict[str, Any], findings: Findings) -> None:
    """Move the keys that older versions had under `training` to today's sections.

    `keys` is the top level of an input, and changes in place. The tables in it are copied before they change.
    """
    for name in ("training", "learning_rate", "optimizer"):
        if not isinstance(keys.get(name, {}), dict):
            return  # the schema says what is wrong
        if name in keys:
            keys[name] = dict(keys[name])
    training = keys.get("training", {})

    is_version_1 = "systems" in training and "training_data" not in training
    if is_version_1:
        training["training_data"] = {key: training.pop(key) for key in V1_DATA_KEYS if key in training}
        _decay_rate_to_stop_lr(keys.get("learning_rate", {}), training, findings)
    _move_warmup_keys(training, keys, findings)
    _move_optimizer_keys(training, keys, findings)


def _move_warmup_keys(training: dict[str, Any], top_level: dict[str, Any], findings: Findings) -> None:
    """Move the warm-up from `training` to `learning_rate`. A key that is in both must have one value."""
    for key in WARMUP_KEYS:
        if key in training:
            value = training.pop(key)
            learning_rate = top_level.setdefault("learning_rate", {})
            other = learning_rate.setdefault(key, value)
            if other != value:
                reason = f"differs from learning_rate.{key} ({other}); keep one"
                findings.refuse(f"training.{key}", value, reason)


def _move_optimizer_keys(training: dict[str, Any], top_level: dict[str, Any], findings: Findings) -> None:
    """Move the optimiser's keys from `training` to `optimizer`, where they override those already there."""
    for old_key in ("opt_type", *OPTIMIZER_KEYS):
        if old_key in training:
            key = old_key.removeprefix("opt_")
            value = training.pop(old_key)
            optimizer = top_level.setdefault("optimizer", {})
            if optimizer.get(key, value) != value:
                findings.notes.append(f"optimizer.{key} has no effect: training.{old_key} overrides it")
            optimizer[key] = value


def from_version_0(raw: Any, findings: Findings) -> Any:
    """Return an input of version 0 in the layout of version 1, and any other input as it is."""
    if not isinstance(raw, dict) or "model" in raw or "use_smooth" not in raw:
        return raw
    flat = dict(raw)
    is_smooth = flat.pop("use_smooth")
    sections: dict[str, dict[str, Any]] = {
        "descriptor": {"type": "se_e2_a" if is_smooth else "loc_frame"},
        "fitting_net": {"resnet_dt": flat.pop("resnet_dt", True)},
        "learning_rate": {},
        "loss": {},
        "training": {},
    }
    flat.pop("sel_r", None)  # only the descriptor that is not smooth read these
    flat.pop("axis_rule", None)
    for key, value in flat.items():
        section, name = _V0_PLACES.get(key, ("training", key))
        sections[section][name] = value
    model = {name: sections.pop(name) for name in ("descriptor", "fitting_net")}
    if "seed" in flat:
        for part in model.values():
            part["seed"] = flat["seed"]
    findings.notes.append("The input has the layout of DeePMD-kit 0, and out.json has it in today's")
    return {"model": model, **sections}


def _decay_rate_to_stop_lr(rate: dict[str, Any], training: dict[str, Any], findings: Findings) -> None:
    """Replace `decay_rate` by the final rate that it leads to, since version 1 had no `stop_lr`."""
    steps = [value for key, value in training.items() if TrainingConfig.aliases.get(key, key) == "numb_steps"]
    with suppress(LookupError, TypeError, ValueError, ArithmeticError):  # left for the schema to report
        n_drops = steps[0] / rate.get("decay_steps", DEFAULT_DECAY_STEPS)
        stop_lr = rate["start_lr"] * math.pow(rate["decay_rate"], n_drops)
        del rate["decay_rate"]
        rate["stop_lr"] = stop_lr
        findings.notes.append(f"learning_rate.decay_rate of a version 1 input sets stop_lr to {stop_lr:.3g}")
