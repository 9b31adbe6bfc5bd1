"""numgap: find the operator and source line where a PyTorch model's numbers go wrong."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from numgap.errors import InputError, NumgapError, TargetError
from numgap.version import __version__

if _TYPE_CHECKING:
    from numgap.graph.source_functions import provenance, source_fn_stack, source_partitions
    from numgap.pipeline.compare import compare
    from numgap.pipeline.delegation import delegation
    from numgap.pipeline.inspection import inspect
    from numgap.results.comparison import Comparison, Finding, Site
    from numgap.results.delegation import Delegation
    from numgap.results.profile import Profile
    from numgap.results.run_folder import load
    from numgap.results.side_by_side import SideBySide

__all__ = [
    "Comparison",
    "Delegation",
    "Finding",
    "InputError",
    "NumgapError",
    "Profile",
    "SideBySide",
    "Site",
    "TargetError",
    "__version__",
    "compare",
    "delegation",
    "inspect",
    "load",
    "provenance",
    "source_fn_stack",
    "source_partitions",
]

# Loaded on first use, so that `numgap --help` does not wait for torch.
_HOMES = {
    "Comparison": "numgap.results.comparison",
    "Delegation": "numgap.results.delegation",
    "Finding": "numgap.results.comparison",
    "Profile": "numgap.results.profile",
    "SideBySide": "numgap.results.side_by_side",
    "Site": "numgap.results.comparison",
    "compare": "numgap.pipeline.compare",
    "delegation": "numgap.pipeline.delegation",
    "inspect": "numgap.pipeline.inspection",
    "load": "numgap.results.run_folder",
    "provenance": "numgap.graph.source_functions",
    "source_fn_stack": "numgap.graph.source_functions",
    "source_partitions": "numgap.graph.source_functions",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'numgap' has no attribute {name!r}")
    return getattr(_import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
