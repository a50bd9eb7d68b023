"""Describing a model file."""

import json
from collections.abc import Iterator
from pathlib import Path

from dptrain.formats.stored import StoredModel


def describe_model(path: Path, stored: StoredModel) -> Iterator[str]:
    model, config = stored.model, stored.model.config
    counts = [sum(each.numel() for each in part.parameters()) for part in (model.descriptor, model.fitting)]
    facts = {
        "file": str(path),
        "made by": stored.maker + ("" if stored.steps is None else f", in {stored.steps} steps"),
        "elements": " ".join(config.type_map),
        "cutoff": f"{model.graph_spec.rcut:g} Å",
        "descriptor": f"{config.descriptor.type}, {config.descriptor.precision}",
        "parameters": f"{sum(counts):,} ({counts[0]:,} in the descriptor, {counts[1]:,} in the fitting net)",
        "neighbours": "cut at sel" if config.truncate_neighbors else "all are kept",
    }
    for name, fact in facts.items():
        yield f"{name:<12}{fact}"
    yield "The input that builds it:"
    yield json.dumps({"model": config.model_dump(mode="json")}, indent=2, ensure_ascii=False)
