"""Checks a config's values against the annotations of a class's constructor."""

from __future__ import annotations

import inspect
import types
import typing
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from numgap.training.config.document import ConfigError, Word, advice, choice, listed

Entries = Mapping[str, tuple[Word, Any]]

_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


def arguments_for(
    kind: type, entries: Entries, owner: Word, other_keys: Iterable[str] = ()
) -> dict[str, Any]:
    """`other_keys` are valid too but belong to the caller; they are only suggested."""
    declared = inspect.signature(kind, eval_str=True).parameters
    named = {n: p for n, p in declared.items() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in declared.values())
    arguments = {}
    for name, (key, value) in entries.items():
        if name not in named and not takes_any:
            hint = advice(name, [*named, *other_keys])
            raise ConfigError(key, f"{owner} takes no {name!r}. {hint}")
        arguments[name] = typed(value, named[name].annotation if name in named else Any, key)
    for name, parameter in named.items():
        if parameter.default is parameter.empty and name not in arguments:
            raise ConfigError(owner, f"{owner} needs {name!r}. Add it.")
    return arguments


def typed(value: Any, annotation: Any, key: Word) -> Any:
    origin, options = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return _first_fitting(value, options, key)
    if origin is Literal:
        return options[
            [*map(str, options)].index(choice(_text(value), map(str, options), key, key))
        ]
    if origin in (list, Sequence):
        return [typed(item, options[0], key) for item in listed(value, key)]
    if annotation not in _KINDS:
        return value
    accepted = (int, float) if annotation is float else annotation
    if not isinstance(value, accepted) or isinstance(value, bool) != (annotation is bool):
        raise ConfigError(key, f"{key!r} must be {_KINDS[annotation]}, not {value!r}.")
    return float(value) if annotation is float else value


def _text(value: Any) -> str:
    return value if isinstance(value, str) else str(value)


def _first_fitting(value: Any, options: tuple[Any, ...], key: Word) -> Any:
    if value is None and type(None) in options:
        return None
    errors = []
    for option in (option for option in options if option is not type(None)):
        try:
            return typed(value, option, key)
        except ConfigError as error:
            errors.append(error)
    raise errors[0]
