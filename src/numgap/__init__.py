"""numgap: find the operator and source line where a PyTorch model's numbers go wrong."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from numgap.errors import InputError, NumgapError, TargetError
from numgap.version import __version__

if _TYPE_CHECKING:
    from numgap import compat as compat
    from numgap import targets as targets
    from numgap import testing as testing
    from numgap.analysis.log_diff import diff_logs
    from numgap.graph.source_functions import provenance, source_fn_stack, source_partitions
    from numgap.numerics.statistics.public import tensor_stats
    from numgap.pipeline.compare import compare
    from numgap.pipeline.delegation import delegation
    from numgap.pipeline.inspection import inspect
    from numgap.pipeline.probing import probe
    from numgap.pipeline.report import report
    from numgap.pipeline.watching import watch
    from numgap.repair.applying import apply_recipe
    from numgap.repair.fix import fix
    from numgap.repair.reproducer.command import repro
    from numgap.results.comparison import Comparison, Finding, Site
    from numgap.results.delegation import Delegation
    from numgap.results.log_diff import LogDiff
    from numgap.results.probe_kit import ProbeKit
    from numgap.results.profile import Profile
    from numgap.results.repair import Repair
    from numgap.results.reproducer import Reproducer
    from numgap.results.run_folder import load
    from numgap.results.side_by_side import SideBySide
    from numgap.results.training_log import TrainingLog, load_log
    from numgap.results.training_rows import FirstNan, Row
    from numgap.training.features.base import Feature, FeatureContext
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
    "FirstNan": "numgap.results.training_rows",
    "LogDiff": "numgap.results.log_diff",
    "ProbeKit": "numgap.results.probe_kit",
    "Profile": "numgap.results.profile",
    "Repair": "numgap.results.repair",
    "Reproducer": "numgap.results.reproducer",
    "Row": "numgap.results.training_rows",
    "SideBySide": "numgap.results.side_by_side",
    "Site": "numgap.results.comparison",
    "TrainingLog": "numgap.results.training_log",
    "Watcher": "numgap.training.watcher",
    "apply_recipe": "numgap.repair.applying",
    "compare": "numgap.pipeline.compare",
    "delegation": "numgap.pipeline.delegation",
    "diff_logs": "numgap.analysis.log_diff",
    "fix": "numgap.repair.fix",
    "inspect": "numgap.pipeline.inspection",
    "load": "numgap.results.run_folder",
    "load_log": "numgap.results.training_log",
    "probe": "numgap.pipeline.probing",
    "provenance": "numgap.graph.source_functions",
    "report": "numgap.pipeline.report",
    "repro": "numgap.repair.reproducer.command",
    "source_fn_stack": "numgap.graph.source_functions",
    "source_partitions": "numgap.graph.source_functions",
    "tensor_stats": "numgap.numerics.statistics.public",
    "watch": "numgap.pipeline.watching",
}
_PACKAGES = ("compat", "targets", "testing")


def __getattr__(name: str) -> object:
    if name in _PACKAGES:
        return _import_module(f"numgap.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'numgap' has no attribute {name!r}")
    return getattr(_import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
