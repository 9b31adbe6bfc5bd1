"""Dataclasses as strict JSON.

JSON has no NaN or infinity, so they are written as the strings "NaN", "Infinity" and
"-Infinity", which Python's `float` and JavaScript's `Number` both read back.
"""

import json
import math
from typing import Any, TypeVar

import cattrs
from cattrs.gen import make_dict_unstructure_fn, override

from numgap.results.source.provenance import Operator

T = TypeVar("T")


def _encode_float(value: float) -> float | str:
    return value if math.isfinite(value) else json.dumps(value)


_converter = cattrs.Converter()
_converter.register_unstructure_hook(float, _encode_float)
_converter.register_unstructure_hook(
    Operator, make_dict_unstructure_fn(Operator, _converter, callers=override(omit=True))
)


def dumps(value: object, indent: int | None = 1) -> str:
    return json.dumps(_converter.unstructure(value), indent=indent, allow_nan=False)


def structure(document: Any, kind: type[T]) -> T:
    """Rebuild a dataclass from parsed JSON. Raises ValueError if it does not fit."""
    try:
        return _converter.structure(document, kind)
    except cattrs.BaseValidationError as error:
        raise ValueError(cattrs.transform_error(error)[0]) from error
