"""Describes all of a target that its builds can depend on, for the cache's key.

That is its attributes, its classes, and whatever their code names: closures, defaults, globals and
other functions. A library counts by its version. Anything else makes the target uncachable.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import inspect
import os
import re
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from dis import get_instructions
from importlib import metadata
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType

import torch

from numgap.targets.base import Target
from numgap.targets.child import Child

_PLAIN = (bool, int, float, complex, bytes, torch.dtype, torch.device, re.Pattern)
# Code that uses one of these names may read what no key holds: a file, a variable, a program.
_READS_OUTSIDE = re.compile(
    r"open|(read|load)(_\w+|lines?|txt)?|\w+_load|from_?(file|pretrained)|i?r?glob|listdir|exists"
    r"|environb?|getenv|argv|system|popen|subprocess|ctypes|run|execute|exec|globals"
    r"|import_module|__import__"
)
# They only run what was built, and are in the key with the rest of their file.
_AFTER_THE_BUILD = ("execute", "run")
# Python's own entries in a class or a module.
_BOOKKEEPING = re.compile(r"__\w+__|_abc_impl")


class _Unknowable(Exception):
    """A build may depend on something that cannot be described."""


def target_key(target: Target) -> object | None:
    """Returns a key that is equal for targets that build the same, or None if unknown."""
    try:
        return _Description(type(target)).of_target(target)
    except (_Unknowable, RecursionError):
        return None


class _Description:
    def __init__(self, kind: type) -> None:
        # A target's own package is read even if it is installed.
        packages = {base.__module__.partition(".")[0] for base in kind.__mro__}
        self._own_packages = packages - sys.stdlib_module_names - {"numgap"}
        self._seen: list[object] = []

    def of_target(self, target: Target) -> object:
        self._seen.append(target)
        state = {k: v for k, v in _attributes(target).items() if not isinstance(v, Child)}
        return self._of(type(target)), self._of(state)

    def _of(self, value: object) -> object:
        if isinstance(value, str):
            if _names_a_file(value):
                raise _Unknowable
            return repr(value)
        if value is None or value is Ellipsis or type(value) in _PLAIN:
            return repr(value)
        if isinstance(value, torch._ops.OperatorBase | torch._ops.OpOverloadPacket):
            return repr(value)
        if isinstance(value, enum.Enum):
            return type(value).__qualname__, value.name, self._of(value.value)
        if isinstance(value, tuple | list):
            return type(value).__qualname__, [self._of(item) for item in value]
        if isinstance(value, set | frozenset):
            return "set", [self._of(item) for item in sorted(value, key=repr)]
        if isinstance(value, dict):
            return "dict", [self._of(item) for item in value.items()]
        if isinstance(value, CodeType):
            return value.co_code, value.co_names, self._of(value.co_consts)
        for number, earlier in enumerate(self._seen):
            if earlier is value:
                return "as", number
        self._seen.append(value)
        return self._of_object(value)

    def _of_object(self, value: object) -> object:
        if isinstance(value, type):
            return self._of_class(value)
        # It may have been imported under another name.
        if inspect.isroutine(value) and _READS_OUTSIDE.fullmatch(getattr(value, "__name__", "")):
            raise _Unknowable
        if isinstance(value, FunctionType):
            return self._of_function(value)
        if isinstance(value, ModuleType):
            return self._release(value.__name__) or self._of(_members(vars(value)))
        if isinstance(value, BuiltinFunctionType) and value.__module__:
            if release := self._release(value.__module__):
                return release, value.__qualname__
        elif isinstance(value, staticmethod | classmethod):
            return type(value).__name__, self._of(value.__func__)
        elif isinstance(value, property):
            return "property", self._of(value.fget)
        elif isinstance(value, functools.partial):
            return "partial", self._of((value.func, value.args, value.keywords))
        elif dataclasses.is_dataclass(value):
            return self._of(type(value)), self._of(_attributes(value))
        raise _Unknowable

    def _of_class(self, kind: type) -> object:
        if release := self._release(kind.__module__):
            return release, kind.__qualname__
        members = _members(vars(kind))
        if issubclass(kind, Target):
            members = {name: v for name, v in members.items() if name not in _AFTER_THE_BUILD}
        text = _text_of(getattr(sys.modules.get(kind.__module__), "__file__", None))
        return kind.__qualname__, text, self._of(kind.__bases__), self._of(members)

    def _of_function(self, function: FunctionType) -> object:
        try:
            cells = [cell.cell_contents for cell in function.__closure__ or ()]
        except ValueError as error:
            raise _Unknowable from error
        code, scope = function.__code__, function.__globals__
        if release := self._release(scope.get("__name__", "")):
            # A library's decorator holds the user's function.
            return release, code.co_qualname, self._of(cells)
        names = sorted({name for each in _nested(code) for name in each.co_names})
        imports = [self._release(module) for module in _imported_by(code)]
        if not all(imports) or any(map(_READS_OUTSIDE.fullmatch, names)):
            raise _Unknowable
        named = {name: scope[name] for name in names if name in scope}
        defaults = (function.__defaults__, function.__kwdefaults__)
        return imports, self._of((code, cells, defaults, named, vars(function)))

    def _release(self, module: str) -> str | None:
        """The module with its library's version. None for the user's own code."""
        package = module.partition(".")[0]
        if package in self._own_packages:
            return None
        if package == "numgap" or package in sys.stdlib_module_names:
            return module
        versions = _versions_of(package)
        return f"{module} {versions}" if versions else None


@functools.cache
def _versions_of(package: str) -> list[str]:
    """None are given for a package that is installed for editing, which changes without them."""
    places = {Path(sysconfig.get_path(name)) for name in ("purelib", "platlib")}
    is_copied = any((place / package).is_dir() for place in places)
    return sorted(map(metadata.version, _distributions().get(package, ()))) if is_copied else []


@functools.cache
def _distributions() -> Mapping[str, list[str]]:
    return metadata.packages_distributions()


def _attributes(instance: object) -> dict[str, object]:
    """Returns an object's attributes, including those in slots."""
    state = object.__getstate__(instance)
    parts = state if isinstance(state, tuple) else (state,)
    return {name: value for part in parts if isinstance(part, dict) for name, value in part.items()}


def _members(scope: Mapping[str, object]) -> dict[str, object]:
    def is_written(name: str, value: object) -> bool:
        if not _BOOKKEEPING.fullmatch(name):
            return True
        # The methods that a dataclass generates have no file.
        return isinstance(value, FunctionType) and _is_in_file(value)

    return {name: value for name, value in scope.items() if is_written(name, value)}


def _is_in_file(function: FunctionType) -> bool:
    inner = getattr(function, "__wrapped__", function)
    return isinstance(inner, FunctionType) and _names_a_file(inner.__code__.co_filename)


def _names_a_file(text: str) -> bool:
    """A single word is more likely a name than a folder."""
    try:
        return Path(text).is_file() or (os.sep in text.strip(os.sep) and Path(text).is_dir())
    except (OSError, ValueError):
        return False


def _text_of(file: str | None) -> bytes:
    try:
        return Path(file or "").read_bytes()
    except OSError as error:
        raise _Unknowable from error


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _imported_by(code: CodeType) -> Iterator[str]:
    steps = (step for each in _nested(code) for step in get_instructions(each))
    return (step.argval for step in steps if step.opname == "IMPORT_NAME")
