"""The targets `portable` and `xnnpack`. Imports stay lazy: a cached build needs few of them."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from numgap.errors import InputError, require
from numgap.results.recipe import QUANTIZING, REWRITING, Action, Change
from numgap.targets.base import Job, Target
from numgap.targets.child import Child
from numgap.targets.executorch.probing.instrument import ProbePlan
from numgap.targets.executorch.probing.plan_file import load_plan, store_plan

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from numgap.ir.trace import Trace
    from numgap.results.delegation import Lowered

_PROGRAM, _NODES = "model.pte", "nodes.json"
QUANTIZED_IN_LOWER = (
    "lower() quantizes the model, where numgap cannot tell rounding from a fault. "
    "Return the quantizer from quantizer(), and only lower in lower()."
)


class PortableTarget(Target):
    name = "portable"
    packages: tuple[str, ...] = ("executorch", "torchao")
    schemes: tuple[str, ...] = ("int8", "int8-dynamic")
    takes: tuple[str, ...] = ("lower",)
    # The user's lower() may delegate.
    remedies: tuple[Action, ...] = (*QUANTIZING, *REWRITING, "undelegate")
    ships_as = (_PROGRAM,)

    def __init__(self) -> None:
        require("executorch", extra="executorch", purpose=f"The target {self.name}")
        self._child = Child("numgap.targets.executorch.runner")

    def __enter__(self) -> Self:
        # OpenVINO, which any lower() may use, reports each import unless this module is missing.
        sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
        self._child.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._child.stop()

    def quantizer(self, scheme: str) -> Any:
        if scheme == "int4":
            from numgap.passes.quantization.int4_weights import Int4Weights

            return Int4Weights()
        from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack

        config = xnnpack.get_symmetric_quantization_config(
            is_per_channel=True, is_dynamic=scheme == "int8-dynamic"
        )
        return xnnpack.XNNPACKQuantizer().set_global(config)

    def build(self, job: Job) -> None:
        from numgap.frontend.export.exporter import copy_program

        exported = job.program.export()
        # The program shares its weights with the model, and the user's passes may write to them.
        self._build(job, copy_program(exported) if job.lower else exported, job.folder)

    def run(self, job: Job, samples: Sequence[Sequence[Any]]) -> Trace:
        from numgap.targets.executorch.probing.observe import observe_pte
        from numgap.targets.rebuilding import observe_with_outputs

        def run(folder: Path, count: int) -> Trace:
            return observe_pte(
                self._child, job, folder / _PROGRAM, load_plan(folder), samples, count
            )

        plan = load_plan(job.folder)
        if plan.quantizes_unseen:
            raise InputError(QUANTIZED_IN_LOWER)
        plain = run(job.folder, job.program.graph.output_count)
        if not plan.closed:
            return plain
        build = functools.partial(self._build, job)
        return observe_with_outputs(job, samples, plain, plan.closed, build, run)

    def _build(self, job: Job, exported: ExportedProgram, folder: Path) -> None:
        from numgap.formats.executorch.pte import PteFile
        from numgap.passes.extra_outputs import exposable
        from numgap.targets.executorch.delegation.built_nodes import store_nodes
        from numgap.targets.executorch.delegation.partition_watch import partitioners_watched
        from numgap.targets.executorch.lowering import lower_into
        from numgap.targets.executorch.probing.dataflow import Dataflow
        from numgap.targets.executorch.probing.planning import plan_probes

        graph, path = job.program.graph, folder / _PROGRAM
        cuts = exposable(exported, graph)
        with self.lowering(job.changes), partitioners_watched() as partitioners:
            emitted = lower_into(path, exported, job.lower or self._lower)
        if emitted is None:
            plan = ProbePlan(notes=["lower() gave bytes built elsewhere: only outputs were seen."])
        else:
            dataflow = Dataflow(emitted, graph)
            if dataflow.quantizes_beyond(graph):
                plan = ProbePlan(quantizes_unseen=True)
            else:
                plan = plan_probes(PteFile.open(path), emitted, dataflow, graph, cuts)
            store_nodes(folder / _NODES, emitted, bool(partitioners))
        store_plan(folder, plan)

    def lowering(self, changes: Sequence[Change]) -> contextlib.AbstractContextManager[None]:
        return undelegating(changes)

    def artefact(self, folder: Path) -> dict[str, Path]:
        return program_files(folder / _PROGRAM)

    def latency(self, job: Job, sample: Sequence[Any]) -> float | None:
        from numgap.targets.executorch.probing.observe import request_for

        return self._child.latency(request_for(job.folder / _PROGRAM, [sample]), job.timeout)

    def delegated(self, job: Job) -> Lowered:
        from numgap.targets.executorch.delegation.built_nodes import load_nodes
        from numgap.targets.executorch.delegation.pte_nodes import list_pte_nodes

        if (job.folder / _NODES).exists():
            return load_nodes(job.folder / _NODES, job.program.module)
        data = (job.folder / _PROGRAM).read_bytes()
        return list_pte_nodes("What lower() returned", data, for_xnnpack=self.name == "xnnpack")

    def profile(self, folder: Path, sample: Sequence[Any], timeout: float) -> Path:
        from numgap.targets.executorch.probing.observe import request_for

        etdump = folder / "runs.etdump"
        self._child.request(
            request_for(folder / _PROGRAM, [sample]) | {"etdump": str(etdump)}, timeout
        )
        return etdump

    def _lower(self, exported: ExportedProgram) -> Any:
        from executorch.exir import to_edge_transform_and_lower

        return to_edge_transform_and_lower(exported, partitioner=self._partitioners())

    def _partitioners(self) -> list[Any]:
        return []


def undelegating(changes: Sequence[Change]) -> contextlib.AbstractContextManager[None]:
    if not any(change.action == "undelegate" for change in changes):
        return contextlib.nullcontext()
    from numgap.targets.executorch.delegation.undelegation import marked_nodes_undelegated

    return marked_nodes_undelegated()


def program_files(program: Path) -> dict[str, Path]:
    """A `.pte` and the files of weights beside it."""
    return {path.name: path for path in (program, *sorted(program.parent.glob("*.ptd")))}


class XnnpackTarget(PortableTarget):
    name = "xnnpack"
    schemes = (*PortableTarget.schemes, "int4")

    def _partitioners(self) -> list[Any]:
        from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

        return [XnnpackPartitioner()]
