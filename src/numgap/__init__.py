"""numgap: find the operator and source line where a PyTorch model's numbers go wrong."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from numgap.errors import InputError, NumgapError, TargetError
from numgap.version import __version__

if _TYPE_CHECKING:
    from numgap.pipeline.compare import compare
    from numgap.results.comparison import Comparison, Finding, Site
    from numgap.results.run_folder import load

__all__ = [
    "Comparison",
    "Finding",
    "InputError",
    "NumgapError",
    "Site",
    "TargetError",
    "__version__",
    "compare",
    "load",
]

# Loaded on first use, so that `numgap --help` does not wait for torch.
_HOMES = {
    "Comparison": "numgap.results.comparison",
    "Finding": "numgap.results.comparison",
    "Site": "numgap.results.comparison",
    "compare": "numgap.pipeline.compare",
    "load": "numgap.results.run_folder",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'numgap' has no attribute {name!r}")
    return getattr(_import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
