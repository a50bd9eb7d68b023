"""Write docs/input.schema.json, for editors, from dptrain/config. Run it after changing a key.

The schema knows keys, aliases and kinds of value, and leaves the rules between keys to dptrain. It must pass
every input that dptrain takes, apart from those of DeePMD-kit 0, which have no sections.
"""

import inspect
import json
from pathlib import Path
from typing import Any, get_args

from pydantic import TypeAdapter
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from dptrain.config import legacy, linear, multi_task
from dptrain.config.descriptors import DescriptorConfig
from dptrain.config.descriptors.hybrid import HybridConfig, PairTableConfig, PartConfig
from dptrain.config.fitting import FittingConfig
from dptrain.config.fitting.linear import EnergyNetConfig, LinearFittingConfig
from dptrain.config.input import Input
from dptrain.config.section import NO_DEFAULT, Inert, Section, Unsupported
from dptrain.config.value_loss import AnyLossConfig

FILE = Path(__file__).resolve().parents[1] / "docs" / "input.schema.json"

Schema = dict[str, Any]

IMPLIED_TYPES = ("ener", "dpa4", "dpa4_ener")
NULL = {"type": "null"}
COMMENTS: Schema = {r"^(_|\$schema$)": {}}

# The further values that a key takes because a validator converts them. pydantic's schema lacks these.
CONVERTED_VALUES: dict[str, Schema] = {
    "systems": {"type": "string"},
    "precision": {"const": "default"},
    "ln_eps": NULL,
    "seed": {"type": "integer"},
    "type_map": {"const": []},
    "gradient_max_norm": NULL,
    "validation_metric": {"type": "string"},
    "preset_out_bias": {"type": "object"},
    "grid_branch": {"type": "integer"},
    **{
        name: {"type": "string"}
        for name in ("basis_type", "radial_so2_mode", "so3_readout", "bridging_method")
    },
    "sel": {"type": "array", "items": {"type": "integer"}},
}


def table(properties: Schema, **rest: Any) -> Schema:
    """Return the schema of a table that has only these keys, and comments."""
    closed = {"patternProperties": COMMENTS, "additionalProperties": False}
    return {"type": "object", **rest, "properties": properties, **closed}


def by_name(value: Schema, description: str) -> Schema:
    """Return the schema of a table whose keys are the user's, such as the names of tasks."""
    named = {"patternProperties": COMMENTS, "additionalProperties": value}
    return {"description": description, "type": ["object", "null"], **named}


def reference(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}


class SectionSchemaGenerator:
    """Makes the schemas of sections, and collects them in `sections` by the names of their classes."""

    def __init__(self) -> None:
        self.sections: dict[str, Schema] = {}

    def section(self, section: type[Section]) -> Schema:
        """Add a section with all the keys that it takes, and return a reference to it."""
        if section.__name__ not in self.sections:
            keys = {name: self.field(name, field) for name, field in section.model_fields.items()}
            if "type" in keys:
                keys["type"] |= {"enum": section.type_names()}
                keys["type"].pop("const", None)
            keys |= {alias: keys[main] for alias, main in section.aliases.items() if main in keys}
            keys |= {
                name: {"type": ["boolean", "null"], "description": text}
                for name, text in section.folded.items()
            }
            foreign = {name: self.foreign(rule) for name, rule in section.foreign.items()}
            foreign |= {alias: foreign[main] for alias, main in section.aliases.items() if main in foreign}
            summary = inspect.cleandoc(section.__doc__ or "")
            self.sections[section.__name__] = table(keys | foreign, description=summary)
        return reference(section.__name__)

    def field(self, name: str, field: FieldInfo) -> Schema:
        """Return the schema of one key, with its description."""
        members = get_args(field.annotation) or (field.annotation,)
        if field.annotation in (DescriptorConfig, FittingConfig, AnyLossConfig):
            schema = self.by_type(members)
        elif field is HybridConfig.model_fields["list"]:
            schema = {"type": "array", "items": self.by_type(get_args(PartConfig))}
        elif field is LinearFittingConfig.model_fields["nets"]:
            schema = {"type": "array", "items": {"if": NULL, "else": self.by_type(get_args(EnergyNetConfig))}}
        elif inspect.isclass(members[0]) and issubclass(members[0], Section):
            inner = self.section(members[0])
            schema = {"if": NULL, "else": inner} if type(None) in members else {"allOf": [inner]}
        else:
            schema = TypeAdapter(field.rebuild_annotation()).json_schema(
                schema_generator=ValueSchemaGenerator
            )
            if name in CONVERTED_VALUES:
                schema = {"anyOf": [schema, CONVERTED_VALUES[name]]}
            if not field.is_required() and field.default_factory is None:
                schema["default"] = field.default
        return {"description": field.description, **schema}

    def by_type(self, kinds: tuple[type[Section], ...]) -> Schema:
        """Return a schema in which `type` picks the keys. A union would complain once for each kind."""
        choices = [
            {
                "if": {"required": ["type"], "properties": {"type": {"enum": kind.type_names()}}},
                "then": self.section(kind),
            }
            for kind in kinds
        ]
        names = [name for kind in kinds for name in kind.type_names()]
        # Without a type, a section is of the kind that the model's type implies.
        implied = [self.section(kind) for kind in kinds if kind.model_fields["type"].default in IMPLIED_TYPES]
        choices.append({"if": {"required": ["type"]}, "else": {"anyOf": implied}})
        return {"type": "object", "properties": {"type": {"enum": names}}, "allOf": choices}

    @staticmethod
    def foreign(rule: Inert | Unsupported) -> Schema:
        """Return the schema of a key of DeePMD-kit that dptrain does not use."""
        if isinstance(rule, Inert):
            return {"description": f"No effect: {rule.reason}.", "doNotSuggest": True}
        refusal = f"dptrain does not support {rule.feature}."
        if rule.is_off is not None or rule.default is None:
            return {"description": refusal, "doNotSuggest": True}
        off = [None] if rule.default in (NO_DEFAULT, None) else [None, rule.default]
        return {"description": refusal, "enum": off, "doNotSuggest": True}


class ValueSchemaGenerator(GenerateJsonSchema):
    """Makes the schema of a key that is not a section."""

    def generate_inner(self, schema: Any) -> Schema:
        """Give JSON Schema's names to the bounds that follow a validator, where pydantic leaves its own."""
        result = super().generate_inner(schema)
        for theirs, standard in self.ValidationsMapping.numeric.items():
            if theirs in result:
                result[standard] = result.pop(theirs)
        # The bounds of 64-bit integers would only be noise.
        return {key: value for key, value in result.items() if value not in (2**63, -(2**63))}

    def dict_schema(self, schema: Any) -> Schema:
        """Let a table of values hold comments too."""
        result = super().dict_schema(schema)
        return result | {"patternProperties": result.get("patternProperties", {}) | COMMENTS}


def add_old_layouts(keys: dict[str, Schema]) -> None:
    """Add the keys that `legacy.modernise` moves out of `training`."""
    moved = {name: keys["DataConfig"][name] for name in legacy.V1_DATA_KEYS}
    moved |= {name: keys["LearningRateConfig"][name] for name in legacy.WARMUP_KEYS}
    moved |= {name: keys["OptimizerConfig"].get(name, {}) for name in legacy.OPTIMIZER_KEYS}
    moved["opt_type"] = keys["OptimizerConfig"]["type"]
    keys["TrainingConfig"] |= {name: schema | {"doNotSuggest": True} for name, schema in moved.items()}


def add_linear_model(keys: dict[str, Schema]) -> None:
    """Add the keys of a `linear_ener` model, which `linear.from_linear` reads."""
    model = keys["ModelConfig"]
    model["models"] = {
        "description": "The parts of a linear_ener model.",
        "type": "array",
        "items": reference("ModelConfig"),
    }
    model["weights"] = {
        "description": "The factor of each part of a linear_ener model.",
        "anyOf": [{"enum": ["sum", "mean"]}, {"type": "array", "items": {"type": "number"}}],
    }
    model |= {name: schema for name, schema in keys[PairTableConfig.__name__].items() if name != "type"}
    model["model_file"] = {"description": "The file of a frozen part.", "type": "string"}
    model |= {
        name: {"description": f"{key}, in an inner_potential."} for name, key in linear.BRIDGE_KEYS.items()
    }


def add_tasks(keys: dict[str, Schema]) -> None:
    """Add the keys of a multi-task input, which `multi_task.split_tasks` reads."""
    model = keys["ModelConfig"]
    training = keys["TrainingConfig"]
    number = {"type": "number", "minimum": 0}
    for name in multi_task.SHAREABLE_PARTS:  # a string names an entry of shared_dict
        own = dict(model[name])
        model[name] = {"description": own.pop("description"), "if": {"type": "string"}, "else": own}
    model["model_dict"] = by_name(reference("ModelConfig"), "A model section for each of several tasks.")
    model["shared_dict"] = by_name({"type": ["object", "array"]}, "Parts that several tasks name.")
    keys["Input"]["loss_dict"] = by_name(keys["Input"]["loss"], "A loss section for each task.")
    data = table({name: training[name] for name in multi_task.DATA_DICT_KEYS})
    training["data_dict"] = by_name(data, "The data of each task.")
    training["model_prob"] = by_name(number, "The weight with which a step draws each task.")
    training["num_epoch_dict"] = by_name(number, "Epochs for each task.")


def render() -> str:
    """Return the text of the whole file."""
    generator = SectionSchemaGenerator()
    generator.section(Input)
    keys = {name: schema["properties"] for name, schema in generator.sections.items()}
    add_old_layouts(keys)
    add_linear_model(keys)
    add_tasks(keys)
    top = generator.sections.pop("Input") | {"required": ["model", "learning_rate", "training"]}
    heading = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "dptrain input"}
    heading["$comment"] = "Generated by scripts/input_schema.py from dptrain/config."
    return (
        json.dumps(heading | top | {"definitions": generator.sections}, indent=1, ensure_ascii=False) + "\n"
    )


if __name__ == "__main__":
    FILE.write_text(render(), encoding="utf-8")
