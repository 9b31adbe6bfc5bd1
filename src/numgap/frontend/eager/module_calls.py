"""Numbers the torch functions that a running module calls. That gives each its address."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from numgap.results.recipe import Address

_OPERATORS = {
    **{name: name for name in ("add", "sub", "mul", "div", "pow", "matmul")},
    **{name: f"bitwise_{name}" for name in ("and", "or", "xor")},
    "truediv": "div",
    "floordiv": "floor_divide",
    "mod": "remainder",
}
_SPELLINGS = {
    f"__{side}{name}__": plain for name, plain in _OPERATORS.items() for side in ("", "r", "i")
} | {"rsub": "sub", "true_divide": "div", "multiply": "mul", "subtract": "sub", "divide": "div"}
_ASSIGNMENTS = {"__setitem__", *(f"__i{name}__" for name in _OPERATORS)}


def plain_name(function: Any) -> str:
    """`add` for `torch.add`, `x + y`, `y + x`, `x += y` and `x.add_(y)`."""
    name = _own_name(function)
    return _SPELLINGS.get(name) or _SPELLINGS.get(name.strip("_"), name.strip("_"))


def writes_first_operand(function: Any, kwargs: dict[str, Any]) -> bool:
    name = _own_name(function)
    is_in_place = name.endswith("_") and not name.endswith("__")
    return is_in_place or name in _ASSIGNMENTS or bool(kwargs.get("inplace"))


def _own_name(function: Any) -> str:
    name = getattr(function, "__name__", type(function).__name__)
    if name == "__get__":
        return getattr(function.__self__, "__name__", name)
    # An operator's name ends in its overload.
    return name.partition(".")[0]


@dataclass(eq=False)
class ModuleFrame:
    """One call of a module."""

    module: str
    counts: Counter[str] = field(default_factory=Counter)


class _Current(threading.local):
    counter: CallCounter | None = None


_current = _Current()


class CallCounter(TorchFunctionMode):
    """Sees the calls of modules that are `followed`, on the thread that it was opened on."""

    def __init__(self) -> None:
        super().__init__()
        self.frames: list[ModuleFrame] = []

    @staticmethod
    def current() -> CallCounter | None:
        return _current.counter

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        outer, _current.counter = _current.counter, self
        try:
            with self:
                yield
        finally:
            _current.counter = outer

    def run_module(self, path: str, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self.frames.append(ModuleFrame(path))
        try:
            return forward(*args, **kwargs)
        finally:
            self.frames.pop()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self.frames:
            return func(*args, **(kwargs or {}))
        frame, op = self.frames[-1], plain_name(func)
        frame.counts[op] += 1
        return self.call(FunctionCall(frame, op, frame.counts[op]), func, args, kwargs or {})

    def call(self, call: FunctionCall, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return function(*args, **kwargs)


@dataclass(frozen=True)
class FunctionCall:
    frame: ModuleFrame
    op: str
    nth: int

    @property
    def place(self) -> tuple[str, str, int]:
        """The part of its address that is known while it runs."""
        return self.frame.module, self.op, self.nth

    @property
    def address(self) -> Address:
        """The address is valid only once the call's module has returned."""
        return Address(*self.place, self.frame.counts[self.op])


def wrap_forward(module: torch.nn.Module, wrapper: Callable[..., Any], *settings: Any) -> None:
    """The module then calls `wrapper(*settings, forward, *args, **kwargs)`.

    Unlike a closure, a partial follows its module into a deep copy or a pickle.
    """
    forward = module.forward
    module.forward = functools.update_wrapper(
        functools.partial(wrapper, *settings, forward), forward
    )


def wrappable_modules(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    named = model.named_modules()
    return {
        path: module for path, module in named if not isinstance(module, torch.jit.ScriptModule)
    }


def followed(path: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A wrapper for `wrap_forward`, which tells an open counter whose calls it sees."""
    if torch.compiler.is_dynamo_compiling() or _current.counter is None:
        return forward(*args, **kwargs)
    return _current.counter.run_module(path, forward, args, kwargs)
