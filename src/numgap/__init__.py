"""numgap: find the operator and source line where a PyTorch model's numbers go wrong."""

import ast as _ast
from importlib import import_module as _import_module
from pathlib import Path as _Path

from numgap.results.base import Displayed as _Displayed
from numgap.results.base import Printed as _Printed

# Each name is imported on its first use, so that `numgap --help` does not wait for torch.
_HOMES = {
    alias.name: statement.module
    for statement in _ast.parse(_Path(__file__).with_suffix(".pyi").read_bytes()).body
    for alias in statement.names
}
__all__ = sorted(name for name, home in _HOMES.items() if home != __name__)

_Displayed._render = lambda result: _import_module("numgap.api.report").notebook_frame(result)
_Printed._screen = lambda result: _import_module("numgap.render.screens").screen_text(result)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'numgap' has no attribute {name!r}")
    if _HOMES[name] == __name__:
        return _import_module(f"{__name__}.{name}")
    return getattr(_import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
