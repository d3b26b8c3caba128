"""Converts what entries log and return into strict JSON."""

import dataclasses
import enum
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pydantic


def to_json(value: Any) -> Any:
    """Plain data. NaN and the infinities, which JSON lacks, become text that `float` reads."""
    if isinstance(value, enum.Enum):
        return to_json(value.value)
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else json.dumps(float(value))
    if isinstance(value, Mapping):
        return {str(key): to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(to_json, value), key=str)
    if isinstance(value, pydantic.BaseModel):
        return to_json(value.model_dump())
    if isinstance(value, type):
        return str(value)
    if dataclasses.is_dataclass(value):
        return {f.name: to_json(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if hasattr(value, "__array__"):
        try:
            return to_json(np.asarray(value).tolist())
        except TypeError:  # A typed random key has no NumPy form.
            pass
    return str(value)


def to_number(value: Any) -> float | None:
    """The number that `to_json` wrote, or None for anything else."""
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return float(value) if is_number or value in ("NaN", "Infinity", "-Infinity") else None


def flat(value: Any, prefix: str) -> dict[str, Any]:
    """Nested mappings as one, under dotted keys."""
    if not isinstance(value, dict):
        return {prefix: value}
    pairs = (flat(item, f"{prefix}.{key}" if prefix else key) for key, item in value.items())
    return {key: item for pair in pairs for key, item in pair.items()}
