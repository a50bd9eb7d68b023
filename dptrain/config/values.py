"""The kinds of value that keys take. Each says in words what it accepts, for errors and for the docs."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, GetCoreSchemaHandler, ValidationError
from pydantic_core import core_schema

from dptrain.config.findings import one_of, shown
from dptrain.config.limits import (
    MAX_CAPACITY,
    MAX_CUTOFF,
    MAX_LAYERS,
    MAX_RATIO,
    MAX_WIDTH,
    AtMost,
    MaxEntries,
)

NUMBER = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]{1,2})?"
"""An unsigned number inside a string, such as the ratio of "auto:1.2"."""

ACTIVATIONS = ["tanh", "sigmoid", "relu", "relu6", "silu", "gelu", "gelu_tf", "softplus", "linear", "none"]
THRESHOLD_ACTIVATIONS = ["silut", "custom_silu"]
AUTO_RATIO = 1.1


@dataclass(frozen=True)
class Expect:
    """The words for a kind of value. A wrong value is told that it "must be" these.

    They replace pydantic's complaints, of which a union gives one for each member.
    """

    words: str

    def __get_pydantic_core_schema__(
        self, source: Any, handler: GetCoreSchemaHandler
    ) -> core_schema.CoreSchema:
        return core_schema.no_info_wrap_validator_function(self._validate, handler(source))

    def _validate(self, value: Any, handler: core_schema.ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError as error:
            reason = f"must be {self.words}"
            indices = [step for item in error.errors() for step in item["loc"] if isinstance(step, int)]
            if indices and isinstance(value, list):
                reason += f" (item {indices[0]} is {shown(value[indices[0]])})"
            elif isinstance(value, str) and value.startswith("auto:") and "RATIO" in self.words:
                reason += f", with a RATIO above 0 and up to {MAX_RATIO}"
            raise ValueError(reason) from None


def _whole(value: Any) -> Any:
    """Turn a whole float into an integer, since JSON and YAML read 1e6 as a float."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _unsigned(seed: Any) -> Any:
    """Map a negative seed to an unsigned one. DeePMD-kit takes a negative seed, and NumPy does not."""
    return seed % 2**32 if type(seed) is int and seed < 0 else seed


def lower_case(name: Any) -> Any:
    """Return a name in lower case, for keys in which DeePMD-kit ignores the case."""
    return name.lower() if isinstance(name, str) else name


def _activation(name: str) -> str:
    """Return the name of an activation in lower case, or refuse an unknown one."""
    name = name.lower()
    if name in ACTIVATIONS or re.fullmatch(rf"({'|'.join(THRESHOLD_ACTIVATIONS)})(:-?{NUMBER})?", name):
        return name
    if name.partition(":")[0] in THRESHOLD_ACTIVATIONS:
        raise ValueError('the threshold must be a number, as in "silut:3.0"')
    raise ValueError(one_of(name, ACTIVATIONS + THRESHOLD_ACTIVATIONS))


def _precision(name: Any) -> Any:
    """Spell out DeePMD-kit's "default" precision, and refuse half precision."""
    if name in ("float16", "bfloat16"):
        raise ValueError("dptrain does not support half precision; use float32 or float64")
    return "float64" if name == "default" else name


def auto_ratio(sel: str) -> float:
    """Return the factor by which "auto" or "auto:RATIO" multiplies the largest neighbour count."""
    match = re.fullmatch(rf"auto(?::({NUMBER}))?", sel)
    if not match:
        raise ValueError("not an automatic sel")
    ratio = float(match[1] or AUTO_RATIO)
    if not 0 < ratio <= MAX_RATIO:
        raise ValueError("the ratio is out of range")
    return ratio


def _checked_auto(sel: str) -> str:
    auto_ratio(sel)
    return sel


# Larger integers overflow in torch and NumPy.
_Integer = Annotated[int, Field(gt=-(2**63), lt=2**63), BeforeValidator(_whole)]

Integer = Annotated[_Integer, Expect("an integer")]
Count = Annotated[_Integer, Field(ge=0), Expect("an integer ≥ 0")]
Size = Annotated[_Integer, Field(ge=1), Expect("an integer ≥ 1")]
Seed = Annotated[_Integer, Field(ge=0), BeforeValidator(_unsigned), Expect("an integer")]
Number = Annotated[float, Expect("a finite number")]
NonNegative = Annotated[float, Field(ge=0), Expect("a finite number ≥ 0")]
Positive = Annotated[float, Field(gt=0), Expect("a finite number > 0")]
Fraction = Annotated[float, Field(ge=0, le=1), Expect("a number from 0 to 1")]
BelowOne = Annotated[float, Field(ge=0, lt=1), Expect("a number ≥ 0 and < 1")]
Share = Annotated[float, Field(gt=0, le=1), Expect("a number > 0 and ≤ 1")]
Text = Annotated[str, Field(pattern=r"^[^\x00]+$"), Expect("a string that is not empty")]

Numbers = Annotated[list[float], Expect("a list of finite numbers")]
Sizes = Annotated[list[Size], Field(min_length=1), Expect("a list of one or more integers ≥ 1")]
TypeIndices = Annotated[list[Count], Expect("a list of type indices")]
TypePairs = Annotated[
    list[Annotated[list[Count], Field(min_length=2, max_length=2)]], Expect("a list of pairs of type indices")
]

# The sizes of a model, each with its upper bound.
Width = Annotated[Size, AtMost(MAX_WIDTH)]
WidthOrZero = Annotated[Count, AtMost(MAX_WIDTH)]
Widths = Annotated[Sizes, MaxEntries(MAX_LAYERS), AtMost(MAX_WIDTH)]
Cutoff = Annotated[Positive, AtMost(MAX_CUTOFF)]

Activation = Annotated[str, Expect("the name of an activation"), AfterValidator(_activation)]
Precision = Annotated[Literal["float32", "float64"], BeforeValidator(_precision)]
AutoSel = Annotated[str, AfterValidator(_checked_auto)]
Capacity = Annotated[Size | AutoSel, Expect('an integer ≥ 1, "auto" or "auto:RATIO"'), AtMost(MAX_CAPACITY)]
