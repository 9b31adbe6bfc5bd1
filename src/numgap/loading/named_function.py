"""Finds a function that the user names on the command line."""

from __future__ import annotations

import pkgutil
import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numgap.errors import InputError, summarize


def load_function(name: str) -> Callable[..., Any]:
    """`name` is `file.py:function` or `package.module:function`."""
    home, _, attribute = name.rpartition(":")
    advice = "Name a function as FILE.py:NAME or MODULE:NAME."
    if not home or not attribute.replace(".", "_").isidentifier():
        raise InputError(f"{name!r} names no function. {advice}")
    try:
        if home.lower().endswith(".py"):
            function = runpy.run_path(str(Path(home).expanduser())).get(attribute)
        else:
            function = pkgutil.resolve_name(name)
    except (Exception, SystemExit) as error:
        raise InputError(f"Loading {name} failed with {summarize(error)}\n{advice}") from error
    if not callable(function):
        raise InputError(f"{home} has no function {attribute}. {advice}")
    return function
