"""Keeps the terminal for numgap's own output while models and libraries run."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import io
import os
import sys
from collections.abc import Callable, Iterator
from typing import TextIO

from rich.console import Console
from rich.text import Text


@contextlib.contextmanager
def diverted(verbose: bool) -> Iterator[Console]:
    """Send all other output to stderr, or nowhere. Yields a console on the real stderr.

    It moves the file descriptors, since much of the noise comes from C++.
    """
    _flush()
    saved = {number: os.dup(number) for number in (1, 2)}
    sink = os.dup(2) if verbose else os.open(os.devnull, os.O_WRONLY)
    reports_crashes = not faulthandler.is_enabled()
    try:
        with _text_file(saved[2]) as stderr:
            for number in saved:
                os.dup2(sink, number)
            # A back end's compiler runs in this process, and its crash would leave no word.
            if reports_crashes:
                faulthandler.enable(saved[2], all_threads=False)
            # On Windows, Python's own streams fail once their descriptors leave the console.
            with (
                contextlib.redirect_stdout(_text_file(1)),
                contextlib.redirect_stderr(_text_file(2)),
            ):
                yield Console(file=stderr, highlight=False)
    finally:
        if reports_crashes:
            faulthandler.disable()
        _flush()
        for number, copy in saved.items():
            os.dup2(copy, number)
            os.close(copy)
        os.close(sink)


@contextlib.contextmanager
def progress(console: Console, animated: bool) -> Iterator[Callable[[str], None]]:
    """Yields a function that shows a step: by a spinner on a terminal, and by a line elsewhere."""
    if not (animated and console.is_terminal):
        yield lambda step: console.print(Text(f"{step} ...", "dim"))
        return
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    with Progress(
        *columns,
        console=console,
        transient=True,
        refresh_per_second=4,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as display:
        task = display.add_task("", total=None)
        yield lambda step: display.update(task, description=step, refresh=True)


def _text_file(descriptor: int) -> TextIO:
    """It keeps nothing back, and may stay open, as for a library's log handler."""
    raw = open(descriptor, "wb", buffering=0, closefd=False)  # noqa: SIM115
    return io.TextIOWrapper(raw, errors="backslashreplace", write_through=True)


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    if os.name == "posix":
        ctypes.CDLL(None).fflush(None)
