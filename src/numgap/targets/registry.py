"""Finds targets by name. Imports no runtime until one is asked for."""

import difflib
from importlib.metadata import EntryPoint, entry_points

from numgap.errors import InputError, summarize
from numgap.targets.base import Target


def find_target(name: str | Target | type[Target]) -> Target:
    if not isinstance(name, str):
        return _checked(name() if isinstance(name, type) else name)
    known = {entry.name: entry for entry in entry_points(group="numgap.targets")}
    if name not in known:
        close = difflib.get_close_matches(name.lower(), known, n=1)
        advice = f"Did you mean {close[0]}? " if close else ""
        raise InputError(
            f"There is no target named {name!r}. {advice}Choose from: {', '.join(sorted(known))}."
        )
    try:
        kind = known[name].load()
    except ImportError as error:
        raise InputError(
            f"The target {name} cannot be loaded ({summarize(error)}). Reinstall its package."
        ) from error
    return _checked(kind())


def target_names() -> list[str]:
    return sorted(entry_points(group="numgap.targets").names)


def delegate_targets() -> dict[str, type[Target]]:
    """Returns numgap's own targets by the ExecuTorch delegate that each lowers to."""
    own = (e for e in entry_points(group="numgap.targets") if e.module.startswith("numgap."))
    return {kind.delegate: kind for kind in (entry.load() for entry in own) if kind.delegate}


def file_readers() -> dict[str, EntryPoint]:
    """Returns by suffix the `OpenTarget` classes that run a given file. Each takes its path."""
    return {f".{entry.name}": entry for entry in entry_points(group="numgap.files")}


def _checked(target: object) -> Target:
    if not isinstance(target, Target) or not hasattr(target, "name"):
        raise InputError(
            f"A value of type {type(target).__name__} is no target. Give a target's name, or a "
            "subclass of numgap.targets.ClosedTarget that sets `name`."
        )
    return target
