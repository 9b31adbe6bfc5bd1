"""A target for a runtime that shows only its outputs. numgap does the probing."""

from __future__ import annotations

import abc
import contextlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numgap.errors import NumgapError, TargetError, summarize
from numgap.ir.trace import Call, Kernel, Trace
from numgap.results.recipe import REWRITING, Action
from numgap.targets.base import Job, Target
from numgap.targets.stopwatch import marginal_seconds

if TYPE_CHECKING:
    from torch.export import ExportedProgram

_COMPILED, _LISTING = "compiled", "compiled.json"


class ClosedTarget(Target, abc.ABC):
    """Subclass it, set `name`, and write `compile` and `execute`."""

    precision: str | None = None
    """`"float16"` or `"bfloat16"`, if the runtime works in that format."""
    simulated = False
    """Set it if `execute` only imitates the runtime."""
    remedies: tuple[Action, ...] = ("keep_float", *REWRITING)

    @abc.abstractmethod
    def compile(self, exported: ExportedProgram, folder: Path) -> None:
        """Write all that `execute` needs into the empty folder, which may be moved afterwards."""

    @abc.abstractmethod
    def execute(self, folder: Path, samples: Sequence[Sequence[Any]]) -> Sequence[Any]:
        """Feed the flattened samples in order to one loaded program. Returns each one's outputs."""

    def build(self, job: Job) -> None:
        from numgap.frontend.export.exporter import copy_program

        self._build(copy_program(job.program.export()), job.folder)

    def run(self, job: Job, samples: Sequence[Sequence[Any]]) -> Trace:
        from numgap.numerics.metrics import identical
        from numgap.passes.extra_outputs import exposable
        from numgap.targets.rebuilding import name_rounded_results, observe_with_outputs

        graph = job.program.graph
        kernel = Kernel(self.name, opaque=True, precision=self.precision)

        def trace(folder: Path, count: int) -> Trace:
            given = _copies(samples)
            calls = [Call(outputs) for outputs in self._outputs(folder, given, count)]
            pairs = list(zip(samples, given, strict=True))
            return Trace(
                calls,
                simulated=self.simulated,
                kernels=dict.fromkeys(graph.ops, kernel),
                unwritten_inputs={
                    at
                    for at in graph.input_writers
                    if all(identical(a[at], b[at]) for a, b in pairs)
                },
            )

        plain, names = trace(job.folder, graph.output_count), exposable(job.program.export(), graph)
        observed = observe_with_outputs(job, samples, plain, names, self._build, trace)
        name_rounded_results(graph, observed)
        return observed

    def artefact(self, folder: Path) -> dict[str, Path]:
        names = json.loads((folder / _LISTING).read_bytes())
        return {name: folder / _COMPILED / name for name in names}

    def latency(self, job: Job, sample: Sequence[Any]) -> float | None:
        import torch

        def execute(samples: list[list[Any]]) -> None:
            with self._failing("run"), torch.no_grad():
                list(self.execute(job.folder / _COMPILED, samples))

        if self.simulated:
            return None
        try:
            return marginal_seconds(execute, lambda count: _copies([sample] * count))
        except TargetError:
            # Repeating one sample may fill the model's cache.
            return None

    def _build(self, exported: ExportedProgram, folder: Path) -> None:
        compiled = folder / _COMPILED
        compiled.mkdir()
        with self._failing("build"):
            self.compile(exported, compiled)
        # Listed now, since `execute` may leave files of its own there.
        files = sorted(path for path in compiled.rglob("*") if path.is_file())
        names = [path.relative_to(compiled).as_posix() for path in files]
        (folder / _LISTING).write_text(json.dumps(names), encoding="utf-8")

    def _outputs(
        self, folder: Path, samples: Sequence[Sequence[Any]], count: int
    ) -> list[list[Any]]:
        import numpy
        import torch
        from torch.utils import _pytree as pytree

        from numgap.ir.store import keep

        def own(value: Any) -> Any:
            is_array = isinstance(value, numpy.ndarray | numpy.generic)
            value = torch.tensor(numpy.asarray(value)) if is_array else value
            return keep(value.detach().cpu()) if isinstance(value, torch.Tensor) else value

        with self._failing("run"), torch.no_grad():
            results = self.execute(folder / _COMPILED, samples)
            calls = [list(map(own, pytree.tree_leaves(result))) for result in results]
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


def _copies(samples: Sequence[Sequence[Any]]) -> list[list[Any]]:
    """Copy the samples, since the runtime may write to its inputs."""
    import torch
    from torch.utils import _pytree as pytree

    return pytree.tree_map_only(torch.Tensor, torch.Tensor.clone, list(map(list, samples)))
