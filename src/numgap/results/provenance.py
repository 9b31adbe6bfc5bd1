"""Where an operator came from in the user's model."""

from dataclasses import dataclass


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
