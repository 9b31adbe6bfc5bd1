"""The targets `portable` and `xnnpack`. Imports stay lazy: a cached build needs few of them."""

from __future__ import annotations

import abc
import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from numgap.errors import InputError, TargetError, require
from numgap.results.recipe import QUANTIZING, REWRITING, Action, Change
from numgap.targets.base import Job, Target
from numgap.targets.child import Child
from numgap.targets.executorch.probing.instrument import ProbePlan
from numgap.targets.executorch.stock_code import PORTABLE, XNNPACK
from numgap.targets.plan_file import load_plan, store_plan

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from numgap.ir.trace import Trace
    from numgap.results.delegation import Lowered

PROGRAM = "model.pte"
_RUNNER = "numgap.targets.executorch.runner"
BUILT_ELSEWHERE = "lower() gave bytes built elsewhere: only outputs were seen."
QUANTIZED_IN_LOWER = (
    "lower() quantizes the model, where numgap cannot tell rounding from a fault. "
    "Return the quantizer from quantizer(), and only lower in lower()."
)


class PteTarget(Target):
    """The part that all targets which build a `.pte` share."""

    takes: tuple[str, ...] = ("lower",)
    ships_as = (PROGRAM,)
    _child: Child

    def rest(self) -> None:
        self._child.stop()

    def build(self, job: Job) -> None:
        from numgap.frontend.export.exporter import copy_program

        exported = job.program.export()
        # The program shares its weights with the model, and the user's passes may write to them.
        self._build(job, copy_program(exported) if job.lower else exported, job.folder)

    def lowering(self, changes: Sequence[Change]) -> contextlib.AbstractContextManager[None]:
        if not any(change.action == "undelegate" for change in changes):
            return contextlib.nullcontext()
        from numgap.targets.executorch.delegation.undelegation import marked_nodes_undelegated

        return marked_nodes_undelegated()

    def artefact(self, folder: Path) -> dict[str, Path]:
        return {path.name: path for path in (folder / PROGRAM, *sorted(folder.glob("*.ptd")))}

    def delegated(self, job: Job) -> Lowered:
        from numgap.formats.files import map_own_file
        from numgap.targets.executorch.delegation.built_nodes import load_nodes
        from numgap.targets.executorch.delegation.pte_nodes import list_pte_nodes

        with contextlib.suppress(FileNotFoundError):
            return load_nodes(job.folder, job.program.module)
        data = map_own_file(job.folder / PROGRAM)
        return list_pte_nodes("What lower() returned", data, for_xnnpack=self.name == "xnnpack")

    @abc.abstractmethod
    def _build(self, job: Job, exported: ExportedProgram, folder: Path) -> None:
        """Emit the program into the folder, and store its plan of probes there."""

    def _emit(
        self, job: Job, exported: ExportedProgram, folder: Path, default: Callable[..., Any]
    ) -> ExportedProgram | None:
        """Lower with the user's function or else `default`. Returns the emitted graph, if seen."""
        from numgap.targets.executorch.delegation.built_nodes import store_nodes
        from numgap.targets.executorch.delegation.partition_watch import partitioners_watched
        from numgap.targets.executorch.lowering import lower_into

        with self.lowering(job.changes), partitioners_watched() as partitioners:
            emitted = lower_into(folder / PROGRAM, exported, job.lower or default)
        if emitted is not None:
            store_nodes(folder, emitted, bool(partitioners))
        return emitted


class PortableTarget(PteTarget):
    name = "portable"
    packages: tuple[str, ...] = ("executorch", "torchao")
    takes: tuple[str, ...] = ("lower", "arm_core")
    schemes: tuple[str, ...] = ("int8", "int8-dynamic")
    stock_code = PORTABLE
    # The user's lower() may delegate.
    remedies: tuple[Action, ...] = (*QUANTIZING, *REWRITING, "undelegate")

    def __init__(self) -> None:
        require("executorch", extra="executorch", purpose=f"The target {self.name}")
        self._child = Child(_RUNNER)
        self._core: str | None = None

    def __enter__(self) -> Self:
        # OpenVINO, which any lower() may use, reports each import unless this module is missing.
        sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
        self._child.start()
        return self

    def quantizer(self, scheme: str) -> Any:
        if scheme == "int4":
            from numgap.passes.quantization.int4_weights import Int4Weights

            return Int4Weights()
        from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack

        config = xnnpack.get_symmetric_quantization_config(
            is_per_channel=True, is_dynamic=scheme == "int8-dynamic"
        )
        return xnnpack.XNNPACKQuantizer().set_global(config)

    def run(self, job: Job, samples: Sequence[Sequence[Any]]) -> Trace:
        from numgap.targets.executorch.closed_delegates import describe_delegates

        self._follow_core(job)
        plan = load_plan(job.folder, ProbePlan)
        plain = self.observe(job, samples, job.folder, job.program.graph.output_count)
        if self._core:
            plain.simulated = True
            plain.notes.append(
                f"ExecuTorch's aarch64 libraries ran on an emulated {self._core}, and "
                "not on a device."
            )
        trace = self._look_into_closed(job, samples, plain, plan.closed) if plan.closed else plain
        describe_delegates(job.program.graph, trace, ran_here=True)
        return trace

    def observe(
        self, job: Job, samples: Sequence[Sequence[Any]], folder: Path, count: int
    ) -> Trace:
        """Run the build in `folder`, which has `count` outputs, with its own probes."""
        from numgap.targets.executorch.probing.observe import observe_pte

        plan = load_plan(folder, ProbePlan)
        if plan.quantizes_unseen:
            raise InputError(QUANTIZED_IN_LOWER)
        return observe_pte(self._child, job, folder / PROGRAM, plan, samples, count)

    def build_exposing(self, job: Job, names: Sequence[str], folder: Path) -> None:
        """Build a program that also returns these operators' results."""
        from numgap.passes.extra_outputs import with_outputs

        self._build(job, with_outputs(job.program.export(), job.program.graph, names), folder)

    def _look_into_closed(
        self, job: Job, samples: Sequence[Sequence[Any]], plain: Trace, names: Sequence[str]
    ) -> Trace:
        from numgap.targets.rebuilding import observe_with_outputs

        build, run = (
            functools.partial(self._build, job),
            functools.partial(self.observe, job, samples),
        )
        return observe_with_outputs(job, samples, plain, names, build, run)

    def _follow_core(self, job: Job) -> None:
        """Swaps the child for one that runs on the job's core."""
        if (core := job.settings.arm_core) != self._core:
            from numgap.targets.executorch.arm.emulator import EmulatedChild

            self._child.stop()
            self._child, self._core = EmulatedChild(core) if core else Child(_RUNNER), core

    def build(self, job: Job) -> None:
        # What is missing for the emulation shows before the build.
        self._follow_core(job)
        super().build(job)

    def _build(self, job: Job, exported: ExportedProgram, folder: Path) -> None:
        from numgap.formats.executorch.pte import PteFile
        from numgap.passes.extra_outputs import exposable
        from numgap.targets.executorch.probing.dataflow import Dataflow
        from numgap.targets.executorch.probing.planning import plan_probes

        graph = job.program.graph
        cuts = exposable(exported, graph)
        if (emitted := self._emit(job, exported, folder, self._lower)) is None:
            plan = ProbePlan(notes=[BUILT_ELSEWHERE])
        elif (dataflow := Dataflow(emitted, graph)).quantizes_beyond(graph):
            plan = ProbePlan(quantizes_unseen=True)
        else:
            plan = plan_probes(PteFile.open(folder / PROGRAM), emitted, dataflow, graph, cuts)
        store_plan(folder, plan)

    def latency(self, job: Job, sample: Sequence[Any]) -> float | None:
        from numgap.targets.executorch.probing.observe import request_for

        return self._child.latency(request_for(job.folder / PROGRAM, [sample]), job.timeout)

    def profile(self, folder: Path, sample: Sequence[Any], timeout: float) -> Path:
        from numgap.targets.executorch.probing.observe import request_for

        if self._core:
            raise TargetError("The times of an emulated core mean nothing.", "run")
        etdump = folder / "runs.etdump"
        self._child.request(
            request_for(folder / PROGRAM, [sample]) | {"etdump": str(etdump)}, timeout
        )
        return etdump

    def _lower(self, exported: ExportedProgram) -> Any:
        from executorch.exir import to_edge_transform_and_lower

        return to_edge_transform_and_lower(exported, partitioner=self._partitioners())

    def _partitioners(self) -> list[Any]:
        return []


class XnnpackTarget(PortableTarget):
    name = "xnnpack"
    delegate, stock_code = "XnnpackBackend", XNNPACK
    schemes = (*PortableTarget.schemes, "int4")

    def _partitioners(self) -> list[Any]:
        from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

        return [XnnpackPartitioner()]
