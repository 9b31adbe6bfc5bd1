"""A class's settings, and the check of a config's values against their annotations."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import enum
import inspect
import sys
import types
import typing
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

from numgap.storage.yaml_document import ConfigError, Word, advice, choice, keyed, listed

T = TypeVar("T")
Entries = Mapping[str, tuple[Word, Any]]

_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


class Setting(NamedTuple):
    annotation: Any
    is_required: bool
    is_argument: bool
    """Whether the constructor takes it. If not, it is an annotated attribute."""


def settings_of(kind: type) -> dict[str, Setting]:
    settings = {}
    fields = {f.name for f in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else ()
    for each in reversed(kind.__mro__):
        for name, text in inspect.get_annotations(each).items():
            is_own = name.startswith("_") or name == "pooling" or "ClassVar" in str(text)
            if not is_own and name not in fields:
                settings[name] = Setting(_resolved(text, each), not hasattr(kind, name), False)
    for name, parameter in inspect.signature(kind).parameters.items():
        if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            annotation = _resolved(parameter.annotation, kind)
            settings[name] = Setting(annotation, parameter.default is parameter.empty, True)
    return settings


def construct(kind: type[T], arguments: Mapping[str, Any]) -> T:
    """Makes an instance.

    Attributes are set before `__init__` runs, and no two instances share a value.
    """
    given = dict(arguments)
    instance = object.__new__(kind)
    for name, setting in settings_of(kind).items():
        if not setting.is_argument:
            value = given.pop(name) if name in given else copy.deepcopy(getattr(kind, name))
            setattr(instance, name, value)
    kind.__init__(instance, **given)
    return instance


def arguments_for(
    kind: type, entries: Entries, owner: Word, other_keys: Iterable[str] = ()
) -> dict[str, Any]:
    """`other_keys` are valid too, but belong to the caller."""
    settings, others = settings_of(kind), list(other_keys)
    declared = inspect.signature(kind).parameters.values()
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in declared)
    arguments = {}
    for name, (key, value) in entries.items():
        if name not in settings and not takes_any:
            raise ConfigError(
                key, f"{owner} takes no {name!r}. {advice(name, [*settings, *others])}"
            )
        arguments[name] = typed(value, settings[name].annotation if name in settings else Any, key)
    for name, setting in settings.items():
        if name in others:
            raise ConfigError(
                owner, f"numgap reads {name!r} itself. Rename that setting of {owner}."
            )
        if setting.is_required and name not in arguments:
            raise ConfigError(owner, f"{owner} needs {name!r}. Add it.")
    return arguments


def typed(value: Any, annotation: Any, key: Word) -> Any:
    origin, options = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return _first_fitting(value, options, key)
    if origin is Literal:
        return _chosen(value, {str(option): option for option in options}, key)
    if isinstance(origin, enum.EnumMeta):
        members: Any = origin.__members__.values()
        return _chosen(value, {str(x): m for m in members for x in (m.value, m.name)}, key)
    if origin is tuple and options and options[-1] is not ...:
        if not isinstance(value, list) or len(value) != len(options):
            raise ConfigError(key, f"{key!r} must list {len(options)} values, not {value!r}.")
        return tuple(typed(item, kind, key) for item, kind in zip(value, options, strict=True))
    if origin in (list, tuple, Sequence):
        items = [typed(item, (*options, Any)[0], key) for item in listed(value, key)]
        return tuple(items) if origin is tuple else items
    if origin in (dict, Mapping):
        return {k: typed(v, (Any, *options)[-1], k) for k, v in keyed(value, key).values()}
    if annotation not in _KINDS:
        return value
    if annotation in (int, float) and isinstance(value, str):
        with contextlib.suppress(ValueError):
            return annotation(value)
    accepted = (int, float) if annotation is float else annotation
    if not isinstance(value, accepted) or isinstance(value, bool) != (annotation is bool):
        raise ConfigError(key, f"{key!r} must be {_KINDS[annotation]}, not {value!r}.")
    return float(value) if annotation is float else value


def _resolved(annotation: Any, owner: type) -> Any:
    """Returns the annotation as a type.

    A name that is imported only for a type checker checks nothing.
    """
    holder = types.SimpleNamespace(__annotations__={"value": annotation})
    names = getattr(sys.modules.get(owner.__module__), "__dict__", {})
    try:
        return typing.get_type_hints(holder, names)["value"]
    except (NameError, AttributeError, SyntaxError, TypeError):
        return Any


def _chosen(value: Any, options: Mapping[str, Any], key: Word) -> Any:
    if isinstance(value, enum.Enum):
        value = value.name
    return options[choice(value if isinstance(value, str) else str(value), options, key, key)]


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
