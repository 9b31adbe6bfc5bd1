"""Finds what a module remembers between calls, and the line that writes it."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch

from numgap.frontend.eager.line_tracing import watching
from numgap.frontend.eager.runner import call_model
from numgap.frontend.export.exporter import copy_model
from numgap.ir.inputs import Inputs
from numgap.results.source.provenance import SourceLine

_MODULE_OWN = frozenset(vars(torch.nn.Module()))
_PLAIN = (bool, int, float, str, type(None))
_DEEPEST = 4


class Attribute(NamedTuple):
    module: str
    name: str

    @property
    def path(self) -> str:
        return f"{self.module}.{self.name}" if self.module else self.name

    def value_in(self, model: torch.nn.Module) -> Any:
        return getattr(model.get_submodule(self.module), self.name, None)


def changed_attributes(model: torch.nn.Module, samples: Sequence[Inputs]) -> dict[Attribute, Any]:
    """The attributes and buffers that these calls assign or write to, with their last values."""
    private = copy_model(model, share_parameters=False)
    # Held, so that no new value takes the address of an old one.
    first = {each: each.value_in(private) for each in _attributes(private)}
    before = {each: _version(value) for each, value in first.items()}
    for index, sample in enumerate(samples):
        call_model(private, sample, index)
    last = {each: each.value_in(private) for each in _attributes(private)}
    return {each: value for each, value in last.items() if before.get(each) != _version(value)}


def outputs_after_reset(
    model: torch.nn.Module, samples: Sequence[Inputs], attribute: Attribute
) -> list[Any]:
    """The last sample's outputs, if the attribute gets its first value back just before it."""
    private = copy_model(model, share_parameters=False)
    for index, sample in enumerate(samples[:-1]):
        call_model(private, sample, index)
    owner = private.get_submodule(attribute.module)
    if hasattr(model.get_submodule(attribute.module), attribute.name):
        setattr(owner, attribute.name, copy.deepcopy(attribute.value_in(model)))
    else:
        vars(owner).pop(attribute.name, None)
    return call_model(private, samples[-1], len(samples) - 1)


def writing_line(
    model: torch.nn.Module, samples: Sequence[Inputs], attribute: Attribute
) -> SourceLine | None:
    """Returns the line in the last call that writes it, since the first may only set it up."""
    private, line = copy_model(model, share_parameters=False), None
    for index, sample in enumerate(samples):
        held = attribute.value_in(private)
        with watching(private, lambda: _version(attribute.value_in(private))) as watched:
            call_model(private, sample, index)
        del held
        line = watched.first_change[0] if watched.first_change else line
    return line


def _attributes(model: torch.nn.Module) -> Iterator[Attribute]:
    for path, module in model.named_modules():
        names = (*(name for name in vars(module) if name not in _MODULE_OWN), *module._buffers)
        yield from (Attribute(path, name) for name in names)


def _version(value: Any, depth: int = 0) -> object:
    """Returns a value that changes when this one, or anything in it, is replaced."""
    if isinstance(value, _PLAIN):
        return repr(value)
    if isinstance(value, torch.Tensor):
        return id(value), value.is_inference() or value._version
    parts: Iterable[Any] = ()
    if isinstance(value, Mapping):
        parts = value.values()
    elif isinstance(value, list | tuple | set | deque):
        parts = value
    elif not (callable(value) or isinstance(value, ModuleType)):
        parts = getattr(value, "__dict__", {}).values()
    return id(value), [_version(part, depth + 1) for part in parts if depth < _DEEPEST]
