"""The target `qnn`. Imports stay lazy: a cached build needs few of them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numgap.errors import InputError, TargetError
from numgap.results.recipe import REWRITING, WIDENING, Action
from numgap.targets.base import Job
from numgap.targets.child import Child
from numgap.targets.executorch.target import PROGRAM, PortableTarget
from numgap.targets.plan_file import load_plan, store_plan
from numgap.targets.qnn import sdk
from numgap.targets.qnn.stock_code import FORMATS, STOCK_CODE

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from numgap.ir.graph import ReferenceGraph
    from numgap.ir.trace import Trace


class QnnTarget(PortableTarget):
    name = "qnn"
    schemes = tuple(FORMATS)
    takes = ("lower",)
    remedies: tuple[Action, ...] = ("set_range", *WIDENING, "keep_float", *REWRITING, "undelegate")
    delegate, stock_code = "QnnBackend", STOCK_CODE
    emulation = "It ran on Qualcomm's x86 emulator of the HTP, and not on a phone."

    def __init__(self) -> None:
        super().__init__()
        if tuple(map(int, version("executorch").split(".")[:2])) < (1, 6):
            raise InputError('The target qnn needs ExecuTorch 1.6. Run: pip install ".[qnn]"')
        library = (sdk.find_libraries() / "libQnnHtp.so").resolve()
        # A build depends on the SDK, which need not be a package.
        self.sdk = str(library), library.stat().st_size, library.stat().st_mtime_ns
        self._child = Child("numgap.targets.qnn.runner")

    def quantizer(self, scheme: str) -> Any:
        sdk.load_libraries()
        from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype

        quantizer = QnnQuantizer()
        per_channel = {"is_conv_per_channel": True, "is_linear_per_channel": True}
        quantizer.set_default_quant_config(QuantDtype[FORMATS[scheme]], **per_channel)
        return quantizer

    @staticmethod
    def describe_kernels(graph: ReferenceGraph, trace: Trace, names: Sequence[str]) -> None:
        from numgap.targets.qnn.kernels import describe

        describe(graph, trace, names)

    def latency(self, job: Job, sample: Sequence[Any]) -> float | None:
        return None

    def profile(self, folder: Path, sample: Sequence[Any], timeout: float) -> Path:
        raise TargetError("The times of the HTP's emulator mean nothing.", "run")

    def _look_into_closed(
        self, job: Job, samples: Sequence[Sequence[Any]], plain: Trace, names: Sequence[str]
    ) -> Trace:
        """A second build turns on the back end's dump. The user's lowering has no such switch."""
        from numgap.targets.qnn.dump import DumpPlan, read_dump
        from numgap.targets.qnn.kernels import is_fused_away
        from numgap.targets.rebuilding import agreeing_with_plain

        if job.lower is None:
            graph = job.program.graph
            with job.variant("dump", functools.partial(self._build_dumping, job)) as folder:
                plan = load_plan(folder, DumpPlan)
                arguments = folder / PROGRAM, plan, samples, graph.output_count, job.timeout
                dumped = read_dump(self._child, *arguments)
            if trace := agreeing_with_plain(graph, samples, plain, dumped):
                return trace
        kept = [name for name in names if not is_fused_away(job.program.graph, name)]
        return super()._look_into_closed(job, samples, plain, kept)

    def _build_dumping(self, job: Job, folder: Path) -> None:
        from numgap.frontend.export.exporter import copy_program
        from numgap.targets.qnn.dump import plan_dump

        sdk.load_libraries()
        from numgap.targets.qnn.lowering import tensors_noted

        lower = functools.partial(self._lower, dumps=True)
        with tensors_noted() as noted:
            emitted = self._emit(job, copy_program(job.program.export()), folder, lower)
        assert emitted is not None
        store_plan(folder, plan_dump(emitted, noted, job.program.graph))

    def _build(self, job: Job, exported: ExportedProgram, folder: Path) -> None:
        from numgap.frontend.export.exporter import copy_program

        sdk.load_libraries()
        # The back end's passes write to the weights.
        super()._build(job, copy_program(exported), folder)

    def _lower(self, exported: ExportedProgram, dumps: bool = False) -> Any:
        from numgap.targets.qnn.lowering import lower_for_htp

        is_float = not any("quantize_per" in str(node.target) for node in exported.graph.nodes)
        return lower_for_htp(exported, is_float=is_float, dumps=dumps)
