"""Moving keys from where older versions of DeePMD-kit had them."""

import math
from contextlib import suppress
from typing import Any

from dptrain.config.report import Findings
from dptrain.config.training import TrainingConfig

_V1_DATA_KEYS = ("systems", "batch_size", "auto_prob", "auto_prob_style", "sys_probs", "sys_weights")
_WARMUP_KEYS = ("warmup_steps", "warmup_ratio", "warmup_start_factor")
_OPTIMIZER_KEYS = (
    *("adam_beta1", "adam_beta2", "weight_decay", "momentum", "lr_adjust", "lr_adjust_coeff"),
    *("kf_blocksize", "kf_start_pref_e", "kf_limit_pref_e", "kf_start_pref_f", "kf_limit_pref_f"),
)


def modernise(keys: dict[str, Any], findings: Findings) -> None:
    """Rewrite the top level of an input in place. The tables below it are copied before they change."""
    for name in ("training", "learning_rate", "optimizer"):
        if not isinstance(keys.get(name, {}), dict):
            return  # the schema says what is wrong
        if name in keys:
            keys[name] = dict(keys[name])
    training = keys.get("training", {})

    if "systems" in training and "training_data" not in training:
        training["training_data"] = {key: training.pop(key) for key in _V1_DATA_KEYS if key in training}
        _decay_rate_to_stop_lr(keys.get("learning_rate", {}), training, findings)

    for key in _WARMUP_KEYS:
        if key in training:
            value = training.pop(key)
            if (other := keys.setdefault("learning_rate", {}).setdefault(key, value)) != value:
                findings.refuse(
                    f"training.{key}", value, f"differs from learning_rate.{key} ({other}); keep one"
                )

    for old in ("opt_type", *_OPTIMIZER_KEYS):
        if old in training:
            key, value = old.removeprefix("opt_"), training.pop(old)
            optimizer = keys.setdefault("optimizer", {})
            if optimizer.get(key, value) != value:
                findings.notes.append(f"optimizer.{key} has no effect: training.{old} overrides it")
            optimizer[key] = value


def _decay_rate_to_stop_lr(rate: dict[str, Any], training: dict[str, Any], findings: Findings) -> None:
    """Version 1 had no final rate: it followed from the decay."""
    steps = [value for key, value in training.items() if TrainingConfig.aliases.get(key, key) == "numb_steps"]
    with suppress(LookupError, TypeError, ValueError, ArithmeticError):  # left for the schema to report
        stop = rate["start_lr"] * math.pow(rate["decay_rate"], steps[0] / rate.get("decay_steps", 5000))
        del rate["decay_rate"]
        rate["stop_lr"] = stop
        findings.notes.append(f"learning_rate.decay_rate of a version 1 input sets stop_lr to {stop:.3g}")
