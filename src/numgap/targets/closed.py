"""A target for a runtime that shows only its outputs. numgap does the probing."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numgap.errors import NumgapError, TargetError, summarize
from numgap.results.trace import Call, Kernel, Trace
from numgap.targets.base import Job, Target

if TYPE_CHECKING:
    from torch.export import ExportedProgram


class ClosedTarget(Target):
    """Subclass it, set `name`, and write `compile` and `execute`."""

    precision: str | None = None
    """`"float16"` or `"bfloat16"`, if the runtime works in that format."""
    simulated = False
    """Set it if `execute` only imitates the runtime."""

    @abc.abstractmethod
    def compile(self, exported: ExportedProgram, folder: Path) -> None:
        """Write all that `execute` needs into the empty folder, which may be moved afterwards."""

    @abc.abstractmethod
    def execute(self, folder: Path, samples: Sequence[Sequence[Any]]) -> Sequence[Any]:
        """Feed the flattened samples in order to one loaded program. Returns each one's outputs."""

    def build(self, job: Job) -> None:
        from numgap.graph.export import copy_program

        exported = copy_program(job.program.export())
        with self._failing("build"):
            self.compile(exported, job.folder)

    def run(self, job: Job, samples: Sequence[Sequence[Any]]) -> Trace:
        from numgap.graph.exposing import exposable
        from numgap.targets.rebuilding import observe_with_outputs

        graph = job.program.graph
        kernel = Kernel(self.name, opaque=True, precision=self.precision)

        def compile(exported: ExportedProgram, folder: Path) -> None:
            with self._failing("build"):
                self.compile(exported, folder)

        def trace(folder: Path, count: int) -> Trace:
            calls = [Call(outputs) for outputs in self._outputs(folder, samples, count)]
            return Trace(calls, simulated=self.simulated, kernels=dict.fromkeys(graph.ops, kernel))

        plain, names = trace(job.folder, graph.output_count), exposable(job.program.export(), graph)
        return observe_with_outputs(job, samples, plain, names, compile, trace)

    def _outputs(
        self, folder: Path, samples: Sequence[Sequence[Any]], count: int
    ) -> list[list[Any]]:
        import numpy
        import torch
        from torch.utils import _pytree as pytree

        def own(value: Any) -> Any:
            is_array = isinstance(value, numpy.ndarray | numpy.generic)
            value = torch.tensor(numpy.asarray(value)) if is_array else value
            return value.detach().cpu() if isinstance(value, torch.Tensor) else value

        # The runtime may write to its inputs.
        copies = pytree.tree_map_only(torch.Tensor, torch.Tensor.clone, list(map(list, samples)))
        with self._failing("run"), torch.no_grad():
            calls = [list(map(own, pytree.tree_leaves(c))) for c in self.execute(folder, copies)]
        if (counts := [len(outputs) for outputs in calls]) != [count] * len(samples):
            raise TargetError(
                f"The target {self.name} gave {counts} outputs for {len(samples)} samples, and the "
                f"program has {count}. Make execute() return all outputs of each sample.",
                "run",
            )
        return calls

    @contextlib.contextmanager
    def _failing(self, stage: str) -> Iterator[None]:
        try:
            yield
        except NumgapError:
            raise
        except Exception as error:
            raise TargetError(
                f"The target {self.name} could not {stage} the model: {summarize(error)}\n"
                "Run with --verbose for the traceback.",
                stage,
            ) from error
