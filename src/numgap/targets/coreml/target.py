"""The target `coreml`. Imports stay lazy: simulating a cached build needs no coremltools."""

from __future__ import annotations

import contextlib
import functools
import importlib.machinery
import importlib.util
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numgap.errors import InputError, TargetError, require
from numgap.results.recipe import LOWERING, REWRITING, Change
from numgap.targets.base import Job, Settings
from numgap.targets.child import Child
from numgap.targets.coreml.plan import Plans
from numgap.targets.executorch.stock_code import COREML
from numgap.targets.executorch.target import PROGRAM, QUANTIZED_IN_LOWER, PteTarget
from numgap.targets.plan_file import load_plan, store_plan

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from numgap.ir.trace import Trace
    from numgap.results.comparison import StageName
    from numgap.targets.coreml.built import Built

_UNITS = {"all": "ALL", "cpu": "CPU_ONLY", "cpu-gpu": "CPU_AND_GPU", "cpu-ne": "CPU_AND_NE"}


class CoreMLTarget(PteTarget):
    name = "coreml"
    stock_code = COREML
    packages = ("executorch", "coremltools", "torchao")
    schemes = ("int8",)
    takes = ("lower", "compute_units")
    remedies = ("keep_float", *REWRITING, *LOWERING)

    def __init__(self) -> None:
        for package in ("executorch", "coremltools"):
            require(package, extra="coreml", purpose="The target coreml")
        if not _has_native_libraries():
            raise InputError(
                "This coremltools has no native libraries, and so cannot write a model. It has "
                "them on macOS and x86-64 Linux, up to Python 3.13. Use such a machine."
            )
        self._child = Child("numgap.targets.coreml.device.runner")

    def quantizer(self, scheme: str) -> Any:
        import torch
        from coremltools.optimize.torch import quantization
        from executorch.backends.apple.coreml.quantizer import CoreMLQuantizer

        layers = quantization.ModuleLinearQuantizerConfig(
            quantization_scheme="symmetric",
            activation_dtype=torch.quint8,
            weight_dtype=torch.qint8,
            weight_per_channel=True,
        )
        return CoreMLQuantizer(quantization.LinearQuantizerConfig(global_config=layers))

    def _build(self, job: Job, exported: ExportedProgram, folder: Path) -> None:
        _compute_units(job.settings)
        from numgap.ir.graph import Role
        from numgap.targets.coreml.conversion_watch import conversions_watched
        from numgap.targets.coreml.planning import make_plans

        has_state = bool(job.program.graph.with_role(Role.STATE_WRITE))
        with conversions_watched(folder):
            emitted = self._emit(
                job, exported, folder, functools.partial(_lower, has_state=has_state)
            )
        store_plan(folder, make_plans(folder / PROGRAM, emitted, job.program.graph))

    def run(self, job: Job, samples: Sequence[Sequence[Any]]) -> Trace:
        units, built = _compute_units(job.settings), _built(job, samples)
        if sys.platform != "darwin":
            return built.simulate()
        from numgap.targets.coreml.device.prediction import child_loader

        return built.run_packages(child_loader(self._child, units, job.timeout))

    @contextlib.contextmanager
    def lowering(self, changes: Sequence[Change]) -> Iterator[None]:
        with contextlib.ExitStack() as patches:
            patches.enter_context(super().lowering(changes))
            if any(change.action == "keep_fp32" for change in changes):
                from numgap.targets.coreml.fp32_spans import marked_nodes_in_float32

                patches.enter_context(marked_nodes_in_float32())
            yield

    def earlier_runs(
        self, job: Job, samples: Sequence[Sequence[Any]]
    ) -> Iterator[tuple[StageName, Trace]]:
        yield "converted", _built(job, samples).simulate_in_float32()

    def profile(self, folder: Path, sample: Sequence[Any], timeout: float) -> Path:
        raise TargetError("Core ML's times need a device's dump, given with --etdump.", "run")


def _compute_units(settings: Settings) -> str | None:
    if settings.compute_units is None:
        return None
    if settings.compute_units not in _UNITS:
        raise InputError(
            f"There are no compute units named {settings.compute_units!r}. "
            f"Choose from: {', '.join(_UNITS)}."
        )
    if sys.platform != "darwin":
        raise InputError(
            "Choosing compute units needs macOS; here Core ML is simulated. "
            "Leave out --compute-units."
        )
    return _UNITS[settings.compute_units]


def _built(job: Job, samples: Sequence[Sequence[Any]]) -> Built:
    from numgap.targets.coreml.built import Built

    plans = load_plan(job.folder, Plans)
    if plans.quantizes_unseen:
        raise InputError(QUANTIZED_IN_LOWER)
    return Built(job.folder / PROGRAM, plans, job.program.graph, samples)


def _lower(exported: ExportedProgram, *, has_state: bool) -> Any:
    import coremltools
    from executorch.backends.apple.coreml.compiler import CoreMLBackend
    from executorch.backends.apple.coreml.partition import CoreMLPartitioner
    from executorch.exir import to_edge_transform_and_lower

    # The converter takes state from iOS 18 on, and quantized activations from iOS 17.
    targets = {str(node.target) for node in exported.graph.nodes}
    version = None
    if any(target.startswith("quantized_decomposed.") for target in targets):
        version = coremltools.target.iOS17
    if any(target.startswith("torchao.") for target in targets) or has_state:
        version = coremltools.target.iOS18
    specs = version and CoreMLBackend.generate_compile_specs(minimum_deployment_target=version)
    partitioner = CoreMLPartitioner(compile_specs=specs)
    return to_edge_transform_and_lower(exported, partitioner=[partitioner])


def _has_native_libraries() -> bool:
    """Where it has no wheel, it installs from source without them."""
    spec = importlib.util.find_spec("coremltools")
    folders = (spec and spec.submodule_search_locations) or []
    return importlib.machinery.PathFinder.find_spec("libmilstoragepython", folders) is not None
