"""The `training` and `validating` sections."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from dptrain.config.data import SET_PREFIX, DataConfig, ValidationDataConfig
from dptrain.config.findings import Findings
from dptrain.config.limits import AtMost
from dptrain.config.marks import ComparedWhole, FreeOnResume, PerTask
from dptrain.config.section import (
    NAME_THE_TASKS,
    ONLY_WITH_TASKS,
    ForeignKeys,
    Inert,
    Problems,
    Section,
    Unsupported,
    stop_at,
)
from dptrain.config.values import (
    BelowOne,
    Count,
    Expect,
    Integer,
    NonNegative,
    Positive,
    Seed,
    Share,
    Size,
    Text,
)

_EMA_DECAY = 0.999
_NO_PROFILE = "no profile is recorded; `dptrain bench` times the steps"
_NO_STAT_CACHE = "statistics are computed afresh for each new model"
_DPA4_ONLY = "it acts only on DPA4"
_FIXED_COMPILE_OPTIONS = {
    "backend": "cannot be set: the backend is always Inductor",
    "dynamic": "cannot be set: the graph is always compiled for any sizes",
}


def ema_path(name: str) -> Path:
    """Return the name of a file's counterpart for the moving average, such as `model_ema.ckpt`."""
    path = Path(name)
    return path.parent / f"{path.stem}_ema{path.suffix}"


def _flat_options(options: Any) -> Any:
    """Refuse the compile options that are fixed, and those whose values are not scalars."""
    if not isinstance(options, dict):
        return options  # the schema says what is wrong
    for name, value in options.items():
        if name in _FIXED_COMPILE_OPTIONS:
            stop_at(name, value, _FIXED_COMPILE_OPTIONS[name])
        if isinstance(value, dict):
            stop_at(name, value, f'tables cannot be nested; write "{name}.{next(iter(value), "OPTION")}"')
        is_finite_float = isinstance(value, float) and math.isfinite(value)
        if not (isinstance(value, int | str) or is_finite_float):
            stop_at(name, value, "must be true, false, a finite number or a string")
    return options


CompileOptions = Annotated[
    dict[str, bool | int | float | str], Expect("a flat table"), BeforeValidator(_flat_options)
]
ProperShare = Annotated[float, Field(gt=0, lt=1), Expect("a number > 0 and < 1")]
GradientNorm = Annotated[NonNegative, BeforeValidator(lambda norm: 0.0 if norm is None else norm)]
Metric = Annotated[
    Literal[
        "E:MAE",
        "E:RMSE",
        "F:MAE",
        "F:RMSE",
        "V:MAE",
        "V:RMSE",
        "S:MAE",
        "S:RMSE",
        "G:MAE",
        "G:RMSE",
        "A:MAE",
        "A:RMSE",
    ],
    BeforeValidator(lambda name: name.strip().upper() if isinstance(name, str) else name),
]


class TrainingConfig(Section):
    """The data, the length of the run, the files that it writes, and its compilation."""

    place: ClassVar[str] = "training"
    aliases: ClassVar[dict[str, str]] = {
        **dict.fromkeys(["stop_batch", "num_step", "num_steps", "numb_step"], "numb_steps"),
        **dict.fromkeys(["numb_epochs", "num_epoch", "num_epochs"], "numb_epoch"),
    }
    foreign: ClassVar[ForeignKeys] = SET_PREFIX | {
        "data_dict": Unsupported(ONLY_WITH_TASKS, advice=NAME_THE_TASKS, reshapes_section=True),
        "model_prob": Unsupported(ONLY_WITH_TASKS, {}, advice=NAME_THE_TASKS),
        "num_epoch_dict": Unsupported(ONLY_WITH_TASKS, {}, advice=NAME_THE_TASKS),
        "change_bias_after_training": Unsupported(
            "refitting the bias after training",
            False,
            advice="set it to false, and refit the last checkpoint with `dptrain change-bias -s DATA`",
        ),
        "profiling": Inert(_NO_PROFILE, False),
        "enable_profiler": Inert(_NO_PROFILE, False),
        "zero_stage": Inert(
            "each process keeps a whole model and optimiser, which takes only more memory", 0
        ),
        "profiling_file": Inert(_NO_PROFILE, "timeline.json"),
        "load_ckpt": Inert("--restart or --init-model names the checkpoint to start from"),
        "stat_file": Inert(_NO_STAT_CACHE),
        "stat_file_mode": Inert(_NO_STAT_CACHE, "update"),
        "mixed_precision": Inert("only DeePMD-kit's TensorFlow backend reads it"),
        "acc_freq": Inert("only DeePMD-kit's Paddle backend reads it; see accumulate_batches", 1),
        "neighbor_graph_method": Inert("every method finds the same neighbours", "auto"),
        "numb_test": Inert("validation_data.numb_btch sets how much is validated"),
    }

    training_data: Annotated[DataConfig, PerTask] = Field(description="The frames to train on.")
    validation_data: Annotated[ValidationDataConfig | None, PerTask, FreeOnResume] = Field(
        None, description="The frames to validate on."
    )
    validation_fraction: Annotated[ProperShare | None, PerTask] = Field(
        None, description="dptrain only. Share of the training frames to hold out and validate on."
    )
    validation_seed: Annotated[Count, PerTask] = Field(
        0, description="dptrain only. Seed with which validation_fraction picks its frames."
    )
    numb_steps: Count | None = Field(
        None, description="Length of the run in steps. Give this, numb_epoch or numb_minutes."
    )
    numb_epoch: Positive | None = Field(
        None, description="Length of the run in passes over the training data."
    )
    numb_minutes: Annotated[Positive | None, AtMost(1_000_000)] = Field(
        None,
        description="dptrain only. Length of the run in minutes, with the start and the compilation. The "
        "number of steps then follows from their measured speed, and so differs between runs.",
    )
    seed: Seed | None = Field(None, description="Seed of the order of the batches.")
    accumulate_batches: Annotated[Size, AtMost(10_000), FreeOnResume] = Field(
        1, description="dptrain only. Number of batches whose gradients each process adds up for one step."
    )
    disp_file: Annotated[Text, FreeOnResume] = Field("lcurve.out", description="File of the learning curve.")
    disp_freq: Annotated[Size, FreeOnResume] = Field(
        1000, description="Steps between the rows of the learning curve."
    )
    disp_training: Annotated[bool, FreeOnResume] = Field(
        True, description="False writes no rows to the learning curve."
    )
    time_training: Annotated[bool, FreeOnResume] = Field(True, description="Report the time that steps take.")
    disp_avg: Annotated[bool, FreeOnResume] = Field(
        False, description="Report the mean of the training errors since the last row of the learning curve."
    )
    save_ckpt: Annotated[Text, FreeOnResume] = Field(
        "model.ckpt", description="Prefix of the checkpoints' file names."
    )
    save_freq: Annotated[Size, FreeOnResume] = Field(1000, description="Steps between checkpoints.")
    save_minutes: Annotated[Positive, FreeOnResume] = Field(
        10.0, description="dptrain only. The longest time between checkpoints, in minutes."
    )
    save_dir: Annotated[Text | None, FreeOnResume] = Field(
        None, description="Folder for the numbered checkpoints."
    )
    max_ckpt_keep: Annotated[Integer, FreeOnResume] = Field(
        5, description="Number of checkpoints to keep. A number below 1 keeps all."
    )
    ckpt_keep_ratio: Annotated[Share | None, FreeOnResume] = Field(
        None, description="Share of the checkpoints to keep. It overrides max_ckpt_keep."
    )
    enable_ema: Annotated[bool, FreeOnResume] = Field(
        False, description="Keep an exponential moving average of the weights."
    )
    ema_decay: Annotated[BelowOne, FreeOnResume] = Field(
        _EMA_DECAY, description="The share of the moving average that each step keeps."
    )
    ema_ckpt_keep: Annotated[Integer | None, FreeOnResume] = Field(
        None,
        description="Number of the moving average's checkpoints to keep. Null keeps as many as of the "
        "model's.",
    )
    tensorboard: Annotated[bool, FreeOnResume] = Field(
        False, description="Write the errors for TensorBoard too."
    )
    tensorboard_log_dir: Annotated[Text, FreeOnResume] = Field(
        "log", description="Folder for TensorBoard's files."
    )
    tensorboard_freq: Annotated[Size, FreeOnResume] = Field(
        1, description="Steps between the training errors that are written for TensorBoard."
    )
    enable_tf32: bool = Field(False, description="Let CUDA round the factors of float32 products to TF32.")
    gradient_max_norm: GradientNorm = Field(
        0.0, description="Clip the gradient to this L2 norm. With 0 it is not clipped."
    )
    enable_compile: Annotated[bool | None, FreeOnResume] = Field(
        None,
        description="Whether to compile the model. With null, a run whose compilation fails says why and "
        "trains eagerly. With true, it stops. False does not compile.",
    )
    compile_options: Annotated[CompileOptions, FreeOnResume, ComparedWhole] = Field(
        {}, description="dptrain only. Options for Inductor, PyTorch's compiler."
    )
    enable_cuda_graphs: Annotated[bool, FreeOnResume] = Field(
        True,
        description="dptrain only. On a GPU, pad batches to a few sizes and replay the compiled step as a "
        "CUDA graph.",
    )
    enable_tabulation: Annotated[bool, FreeOnResume] = Field(
        True,
        description="dptrain only. Replace the embedding net by a table during training, as long as the "
        "table's error is negligible.",
    )

    @classmethod
    def prepare(cls, keys: dict[str, Any], findings: Findings) -> None:
        if keys.get("validation_fraction") is not None and keys.get("validation_data") is None:
            keys["validation_data"] = {}

    def notes(self) -> Iterator[str]:
        if self.validation_seed and self.validation_fraction is None:
            yield "training.validation_seed has no effect: it acts only with validation_fraction"
        for key, default in (("ema_decay", _EMA_DECAY), ("ema_ckpt_keep", None)):
            if getattr(self, key) != default and not self.enable_ema:
                yield f"training.{key} has no effect: it acts only with enable_ema"

    def problems(self) -> Problems:
        if (validation := self.validation_data) is not None:
            if self.validation_fraction is None and not validation.systems:
                yield "validation_data.systems", "give one or more paths, or training.validation_fraction"
            for key in ("systems", "rglob_patterns", "exclude_frames", "label_keys", "config_type_weights"):
                if self.validation_fraction is not None and getattr(validation, key):
                    yield f"validation_data.{key}", "validation_fraction takes its frames from training_data"
        if self.save_ckpt.endswith("/"):
            yield "save_ckpt", f'needs a name after the folder, such as "{self.save_ckpt}model.ckpt"'
        if [self.numb_steps, self.numb_epoch, self.numb_minutes].count(None) != 2:
            yield "numb_steps", "give exactly one of numb_steps, numb_epoch and numb_minutes"


class ValidatingConfig(Section):
    """Validation on the whole validation set, which picks the best checkpoints and can end a run early."""

    place: ClassVar[str] = "validating"
    foreign: ClassVar[ForeignKeys] = {
        key: Inert(_DPA4_ONLY, False) for key in ("compiled_infer", "tf32_infer", "amp_infer")
    }

    full_validation: Annotated[bool, FreeOnResume] = Field(
        False, description="Measure the model on every validation frame."
    )
    ema_full_validation: Annotated[bool, FreeOnResume] = Field(
        False, description="Measure the moving average of the weights on every validation frame."
    )
    validation_freq: Annotated[Size, FreeOnResume] = Field(
        5000, description="Steps between full validations."
    )
    full_val_start: Annotated[NonNegative, FreeOnResume] = Field(
        0.5,
        description="When full validations begin. A number below 1 is a share of the run, a number above 1 "
        "is a step, and 1 means never.",
    )
    validation_metric: Annotated[Metric, FreeOnResume] = Field(
        "E:MAE",
        description="The error that ranks checkpoints: of the energy per atom (E), the forces (F), the "
        "virial per atom (V) or the stress (S). A model of another value has that of the whole frame (G) "
        "and that of each atom (A), and the default G:MAE.",
    )
    full_val_file: Annotated[Text, FreeOnResume] = Field(
        "val.log", description="File for the results of full validations."
    )
    save_best: Annotated[bool, FreeOnResume] = Field(True, description="Keep the best checkpoints.")
    max_best_ckpt: Annotated[Size, FreeOnResume] = Field(1, description="Number of best checkpoints to keep.")
    save_best_dir: Annotated[Text | None, FreeOnResume] = Field(
        None, description="Folder for the best checkpoints. Null means the folder of save_ckpt."
    )
    patience: Annotated[Size | None, FreeOnResume] = Field(
        None, description="dptrain only. End the run after this many validations in a row without a gain."
    )
    min_gain: Annotated[BelowOne, FreeOnResume] = Field(
        0.0, description="dptrain only. The share by which the metric must fall to count as a gain."
    )

    @property
    def active(self) -> bool:
        """Whether the run ever validates on the whole set."""
        return (self.full_validation or self.ema_full_validation) and self.full_val_start != 1

    def log_file(self, *, of_average: bool) -> Path:
        """Return the file of the results for the model, or for its moving average."""
        return ema_path(self.full_val_file) if of_average else Path(self.full_val_file)

    def problems(self) -> Problems:
        if self.patience is not None and not self.active:
            reason = "needs full_validation or ema_full_validation, and a full_val_start other than 1"
            yield "patience", reason

    def notes(self) -> Iterator[str]:
        changed = [key for key, value in self if value != type(self).model_fields[key].default]
        if changed and not self.active:
            reason = "full_val_start is 1" if self.full_val_start == 1 else "full_validation is false"
            yield f"validating.{changed[0]} has no effect: {reason}"
        elif self.min_gain and self.patience is None:
            yield "validating.min_gain has no effect: it acts only with patience"
