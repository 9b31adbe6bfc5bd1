"""Follows the lines of the user's code while a model runs."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch

from numgap.frontend.eager.module_calls import wrappable_modules
from numgap.results.source.provenance import SourceLine
from numgap.results.source.stack_frames import is_users_file

LinePlace = tuple[SourceLine | None, str]
"""A line, and the path of the module that was running."""


@dataclass
class Watched:
    lines: list[LinePlace] = field(default_factory=list)
    """Each line that ran outside torch."""
    first_change: LinePlace | None = None
    """Where the watched value first changed."""


@contextlib.contextmanager
def watching(
    model: torch.nn.Module, value: Callable[[], object] = lambda: None
) -> Iterator[Watched]:
    """Records the lines that the model and its later copies run. It changes the model."""
    watched, first = Watched(), value()
    # For each running module: its path, and the user's line that it is on.
    running: list[LinePlace] = []

    def look() -> None:
        if running and watched.first_change is None and value() != first:
            watched.first_change = running[-1]

    def enter(path: str) -> None:
        look()
        running.append((running[-1][0] if running else None, path))

    def leave(*_: object) -> None:
        look()
        running.pop()

    def trace(frame: FrameType, event: str, argument: Any) -> Any:
        if not running or not is_users_file(frame.f_code.co_filename):
            return None
        look()
        if event == "line":
            running[-1] = SourceLine(frame.f_code.co_filename, frame.f_lineno), running[-1][1]
            watched.lines.append(running[-1])
        elif event == "return" and (caller := _users_line(frame.f_back)):
            running[-1] = caller, running[-1][1]
        return trace

    with contextlib.ExitStack() as stack:
        for path, module in wrappable_modules(model).items():
            stack.enter_context(module.register_forward_pre_hook(lambda *_, p=path: enter(p)))
            stack.enter_context(module.register_forward_hook(leave, always_call=True))
        stack.callback(sys.settrace, sys.gettrace())
        sys.settrace(trace)
        yield watched


def _users_line(frame: FrameType | None) -> SourceLine | None:
    if frame is None or not is_users_file(frame.f_code.co_filename):
        return None
    return SourceLine(frame.f_code.co_filename, frame.f_lineno)
