"""Dataclasses as strict JSON.

JSON has no NaN or infinity, so they are written as the strings "NaN", "Infinity" and
"-Infinity", which Python's `float` and JavaScript's `Number` both read back.
"""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import cattrs
from cattrs.gen import make_dict_unstructure_fn, override

from numgap.errors import InputError, summarize
from numgap.results.source.provenance import Operator
from numgap.storage.limits import read_json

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


def read(path: Path, formats: Mapping[str, int], foreign: str, advice: str) -> dict[str, Any]:
    """Returns a stored document whose `kind` is in `formats`, and has that kind's format.

    `foreign` ends the message for any other file, and `advice` that for an unreadable one.
    """
    try:
        document = read_json(path)
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {path} ({summarize(error)}). {advice}") from error
    if not isinstance(document, dict) or str(document.get("kind")) not in formats:
        raise InputError(f"{path} {foreign}")
    if document.get("format") != (known := formats[document["kind"]]):
        raise other_format(path, document.get("format"), known)
    return document


def structure_stored(document: Any, kind: type[T], path: Path, advice: str) -> T:
    try:
        return structure(document, kind)
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}. {advice}") from error


def other_format(path: Path, found: object, known: int) -> InputError:
    return InputError(
        f"{path} has format {found!r}, and this numgap reads format {known}. Upgrade numgap."
    )
