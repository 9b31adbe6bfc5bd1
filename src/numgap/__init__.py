"""numgap: find the operator and source line where a PyTorch model's numbers go wrong."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from numgap.errors import InputError, NumgapError, TargetError
from numgap.results.notebook import Displayed as _Displayed
from numgap.version import __version__

if _TYPE_CHECKING:
    from numgap import compat as compat
    from numgap import targets as targets
    from numgap import testing as testing
    from numgap.api.apply_recipe import apply_recipe
    from numgap.api.compare import compare
    from numgap.api.delegation import delegation
    from numgap.api.fix import fix
    from numgap.api.inspect import inspect
    from numgap.api.probe import probe
    from numgap.api.report import report
    from numgap.api.repro import repro
    from numgap.api.watch import watch
    from numgap.frontend.export.source_fn import provenance, source_fn_stack, source_partitions
    from numgap.numerics.statistics.public import tensor_stats
    from numgap.results.comparison import Comparison, Finding, Site
    from numgap.results.delegation import Delegation
    from numgap.results.probe_kit import ProbeKit
    from numgap.results.profile import Profile
    from numgap.results.repair import Repair
    from numgap.results.reproducer import Reproducer
    from numgap.results.side_by_side import SideBySide
    from numgap.results.stored.run_folder import load
    from numgap.results.training.log import TrainingLog, load_log
    from numgap.results.training.log_diff import LogDiff
    from numgap.results.training.rows import FirstNan, Row
    from numgap.training.features.base import Feature, FeatureContext
    from numgap.training.logs.diff import diff_logs
    from numgap.training.watcher import Watcher

__all__ = [
    "Comparison",
    "Delegation",
    "Feature",
    "FeatureContext",
    "Finding",
    "FirstNan",
    "InputError",
    "LogDiff",
    "NumgapError",
    "ProbeKit",
    "Profile",
    "Repair",
    "Reproducer",
    "Row",
    "SideBySide",
    "Site",
    "TargetError",
    "TrainingLog",
    "Watcher",
    "__version__",
    "apply_recipe",
    "compare",
    "delegation",
    "diff_logs",
    "fix",
    "inspect",
    "load",
    "load_log",
    "probe",
    "provenance",
    "report",
    "repro",
    "source_fn_stack",
    "source_partitions",
    "tensor_stats",
    "watch",
]

# Loaded on first use, so that `numgap --help` does not wait for torch.
_HOMES = {
    "Comparison": "numgap.results.comparison",
    "Delegation": "numgap.results.delegation",
    "Feature": "numgap.training.features.base",
    "FeatureContext": "numgap.training.features.base",
    "Finding": "numgap.results.comparison",
    "FirstNan": "numgap.results.training.rows",
    "LogDiff": "numgap.results.training.log_diff",
    "ProbeKit": "numgap.results.probe_kit",
    "Profile": "numgap.results.profile",
    "Repair": "numgap.results.repair",
    "Reproducer": "numgap.results.reproducer",
    "Row": "numgap.results.training.rows",
    "SideBySide": "numgap.results.side_by_side",
    "Site": "numgap.results.comparison",
    "TrainingLog": "numgap.results.training.log",
    "Watcher": "numgap.training.watcher",
    "apply_recipe": "numgap.api.apply_recipe",
    "compare": "numgap.api.compare",
    "delegation": "numgap.api.delegation",
    "diff_logs": "numgap.training.logs.diff",
    "fix": "numgap.api.fix",
    "inspect": "numgap.api.inspect",
    "load": "numgap.results.stored.run_folder",
    "load_log": "numgap.results.training.log",
    "probe": "numgap.api.probe",
    "provenance": "numgap.frontend.export.source_fn",
    "report": "numgap.api.report",
    "repro": "numgap.api.repro",
    "source_fn_stack": "numgap.frontend.export.source_fn",
    "source_partitions": "numgap.frontend.export.source_fn",
    "tensor_stats": "numgap.numerics.statistics.public",
    "watch": "numgap.api.watch",
}
_PACKAGES = ("compat", "targets", "testing")

_Displayed.render = lambda result: _import_module("numgap.api.report").notebook_frame(result)


def __getattr__(name: str) -> object:
    if name in _PACKAGES:
        return _import_module(f"numgap.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'numgap' has no attribute {name!r}")
    return getattr(_import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
