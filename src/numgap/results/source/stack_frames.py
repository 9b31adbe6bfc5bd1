"""Finds the user's own lines in the stack trace that export recorded. Needs no torch."""

import functools
import importlib.util
import re
from pathlib import Path

from numgap.results.source.provenance import SourceLine

_FRAME = re.compile(r'^\s*File "(.*)", line (\d{1,9})', re.MULTILINE)
# A stored graph names the folders of the machine that saved it.
_INSTALLED_TORCH = re.compile(r"-packages[/\\](torch|torchao|executorch(?![/\\]examples))[/\\]")
_GENERATED = ("<eval_with_key>", "<frozen ", "fx_generated", "torch/")


def is_users_file(file: str) -> bool:
    """Returns whether the file is outside torch.

    Libraries such as transformers, and ExecuTorch's example models, count as the user's.
    """
    return not (file.startswith((*_own_folders(), *_GENERATED)) or _INSTALLED_TORCH.search(file))


def innermost_line(stack_trace: str | None) -> SourceLine | None:
    return next(iter(users_lines(stack_trace)), None)


@functools.lru_cache(maxsize=4096)
def users_lines(stack_trace: str | None) -> tuple[SourceLine, ...]:
    """Returns the user's lines in the trace, innermost first."""
    frames = _FRAME.findall(stack_trace or "")
    return tuple(SourceLine(f, int(n)) for f, n in reversed(frames) if is_users_file(f))


@functools.cache
def _own_folders() -> tuple[str, ...]:
    torch = importlib.util.find_spec("torch")
    folders = [*((torch and torch.submodule_search_locations) or ())]
    tracers = (Path(__file__).parents[2] / name for name in ("frontend", "ir", "passes"))
    return tuple(str(Path(folder, "_"))[:-1] for folder in (*folders, *tracers))
