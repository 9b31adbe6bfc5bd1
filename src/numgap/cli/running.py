"""Runs a command's work behind a spinner, and prints its result."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from numgap.errors import NumgapError, TargetError, summarize

if TYPE_CHECKING:
    from rich.console import RenderableType


@contextlib.contextmanager
def running(verbose: bool) -> Iterator[Callable[[str], None]]:
    """Hides other libraries' output, and yields a function that announces the work's steps."""
    from numgap.cli.streams import diverted, progress

    with diverted(verbose) as console, progress(console, animated=not verbose) as announce:
        try:
            yield announce
        except NumgapError:
            if verbose:
                traceback.print_exc()
            raise
        except Exception as error:
            traceback.print_exc()
            # Status 1 would claim a finding.
            raise TargetError(
                f"numgap itself failed with {summarize(error)}\n"
                "Run with --verbose for the traceback, and report it as a bug.",
                "numgap",
            ) from error


def show(*parts: RenderableType, has_paths: bool = False) -> None:
    from rich.console import Console

    from numgap.render.text import as_text

    print(as_text(Console(highlight=False), *parts, has_paths=has_paths))


def show_report(out: Path | None) -> None:
    if out is not None:
        from numgap.api.report import report_note
        from numgap.render.text import plain

        print(f"\n{plain(report_note(out))}")
