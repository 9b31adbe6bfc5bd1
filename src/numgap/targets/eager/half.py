"""The targets `fp16` and `bf16`: the model cast to half precision, or run under autocast."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from numgap.targets.base import Job, StockCode, Target

if TYPE_CHECKING:
    from numgap.ir.trace import Trace


class Float16Target(Target):
    name = "fp16"
    stock_code = StockCode("float16")
    exports = False
    takes = ("autocast", "device")
    remedies = ("keep_fp32",)
    lowers_precision = True
    differentiates = traces_backward = True
    _format = "float16"

    def traces(self, job: Job) -> list[Trace]:
        from numgap.targets.eager.half_run import HalfRun

        return HalfRun(job, self._format).traces()

    def outputs(self, job: Job) -> list[list[Any]]:
        from numgap.targets.eager.half_run import HalfRun

        return HalfRun(job, self._format).outputs()

    def size(self, job: Job) -> int | None:
        from numgap.targets.eager.half_run import HalfRun

        return HalfRun(job, self._format).size()

    def latency(self, job: Job, sample: Sequence[Any]) -> float | None:
        from numgap.targets.eager.half_run import HalfRun

        return HalfRun(job, self._format).latency()


class BFloat16Target(Float16Target):
    name = "bf16"
    stock_code = StockCode("bfloat16")
    _format = "bfloat16"
