"""Where an operator came from in the user's model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class SourceLine:
    file: str
    line: int


@dataclass(frozen=True)
class Operator:
    name: str
    """The node's name in the exported graph."""
    op: str
    """For example `aten.linear`."""
    module: str
    """The path in `named_modules()`; empty for the root."""
    function: str
    """The torch function or layer that the model called."""
    source: SourceLine | None
    """The innermost frame outside torch."""
    callers: tuple[SourceLine, ...] = field(default=(), repr=False, compare=False)
    """The other such frames, from the inside out. JSON leaves them out."""


def module_path(module_stack: Mapping[str, tuple[str, Any]]) -> str:
    """Returns the innermost module of an `nn_module_stack`, as `named_modules()` names it."""
    path = next((path for path, _ in reversed(list(module_stack.values()))), "")
    # Strict export names the root anew inside a branch.
    path = path.removeprefix("_export_root").removeprefix(".")
    return "" if path == "_empty_nn_module_stack_from_metadata_hook" else path
