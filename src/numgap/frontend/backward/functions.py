"""Sees the calls of custom autograd Functions. Uses torch's private names."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch.autograd.function import Function, FunctionMeta

from numgap.results.source.provenance import Operator, SourceLine
from numgap.results.source.stack_frames import is_users_file

Intercept = Callable[[str, Any, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
"""Takes the method's name, the Function's class, the method and its arguments, and runs it."""

_OF_CUSTOM_OP = "GeneratedBackwardFor_"


@dataclass(eq=False)
class CustomCall:
    """One call of a user's Function. All names are those of traced operators."""

    kind: Any
    place: Operator
    """Where it was applied."""
    arguments: list[Any]
    """As `apply` got them, with a `Ref` for each tensor."""
    random_state: Any
    forward: list[str] = field(default_factory=list)
    outputs: list[str | None] = field(default_factory=list)
    incoming: list[str | None] = field(default_factory=list)
    """The gradient of each output."""
    backward: list[str] = field(default_factory=list)
    results: dict[int, str] = field(default_factory=dict)
    """By an argument's position, the operator that marks what the backward returned for it."""
    returned_none: set[int] = field(default_factory=set)

    @property
    def name(self) -> str:
        return function_name(self.kind)

    def argument_name(self, position: int) -> str:
        function = _users_method(self.kind, "forward")
        is_operator = self.kind.__name__.startswith(_OF_CUSTOM_OP)
        takes_context = not (is_operator or has_setup_context(self.kind))
        names = function.__code__.co_varnames[: function.__code__.co_argcount] if function else ()
        return next(iter(names[position + takes_context :]), f"argument {position}")


def function_name(kind: Any) -> str:
    return kind.__name__.removeprefix(_OF_CUSTOM_OP).removesuffix("_default")


def is_users_function(kind: Any) -> bool:
    return _users_method(kind, "backward") is not None


def has_setup_context(kind: Any) -> bool:
    return kind.setup_context is not Function.setup_context


def last_line_of_backward(kind: Any) -> SourceLine | None:
    if (function := _users_method(kind, "backward")) is None:
        return None
    code = function.__code__
    return SourceLine(code.co_filename, max(line or 0 for *_, line in code.co_lines()))


@contextlib.contextmanager
def intercepted(intercept: Intercept) -> Iterator[None]:
    """Sends every Function's forward and backward through `intercept`.

    `apply` is written in C, and is often bound ahead of time. But each call looks its method up in
    the class, and so passes through the metaclass.
    """

    def look_up(kind: Any, name: str) -> Any:
        found = type.__getattribute__(kind, name)
        is_method = name in ("forward", "backward", "vjp")
        if not is_method or found is type.__getattribute__(Function, name):
            return found

        @functools.wraps(found)
        def method(*args: Any, **kwargs: Any) -> Any:
            return intercept(name, kind, found, args, kwargs)

        return method

    meta: Any = FunctionMeta
    outer = vars(meta).get("__getattribute__")
    meta.__getattribute__ = look_up
    try:
        yield
    finally:
        del meta.__getattribute__
        if outer is not None:
            meta.__getattribute__ = outer


def _users_method(kind: Any, name: str) -> Any:
    """Returns the user's own code behind the method, if there is any."""
    is_vjp = name == "backward" and kind.backward is Function.backward
    function = inspect.unwrap(getattr(kind, "vjp" if is_vjp else name))
    if kind.__name__.startswith(_OF_CUSTOM_OP):
        # `register_autograd` makes a Function whose methods close over the operator's definition.
        known = inspect.getclosurevars(function).nonlocals
        if inner := known.get(f"orig_{name}"):
            known = inspect.getclosurevars(inspect.unwrap(inner)).nonlocals
        attribute = "_backward_fn" if name == "backward" else "_init_fn"
        function = getattr(known.get("info"), attribute, None)
        function = function and inspect.unwrap(function)
    code = getattr(function, "__code__", None)
    return function if code and is_users_file(code.co_filename) else None
