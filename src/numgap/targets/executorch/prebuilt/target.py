"""A target whose build is the user's own `.pte`. Imports stay lazy, as for any target."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from numgap.errors import InputError
from numgap.targets.base import Job
from numgap.targets.executorch.prebuilt.given_file import GivenFile
from numgap.targets.executorch.prebuilt.other_side import PteSide
from numgap.targets.executorch.probing.instrument import ProbePlan
from numgap.targets.executorch.target import PortableTarget
from numgap.targets.plan_file import store_plan

if TYPE_CHECKING:
    from numgap.ir.graph import Op, Values
    from numgap.ir.trace import Trace
    from numgap.matching.raw_graph import RawTensor

_MOST_SAMPLES_TO_MATCH = 4


class PrebuiltTarget(PortableTarget):
    is_prebuilt = True
    remedies = ()

    def __init__(self, file: GivenFile, original: PortableTarget) -> None:
        super().__init__()
        self.file, self._original = file, original
        self.name, self.packages, self.schemes = original.name, original.packages, original.schemes
        self.folds_weights, self.takes = original.folds_weights, original.takes
        self.stock_code, self._child = original.stock_code, original._child

    def quantizer(self, scheme: str) -> Any:
        return self._original.quantizer(scheme)

    def build(self, job: Job) -> None:
        from numgap.targets.executorch.prebuilt.listing import named_data_keys, read_raw_graph
        from numgap.targets.executorch.prebuilt.static_checks import objections

        file = self.file
        with file.read():
            self._raw_graph = read_raw_graph(file.method)
        file.find_weights(named_data_keys(self._raw_graph))
        if objection := next(objections(job.program, self._raw_graph, file.method), None):
            raise InputError(f"{file.path} does not belong to this model: {objection}")
        file.copy_to(job.folder / self.ships_as[0])
        self._matched: dict[str, RawTensor] | None = None

    def run(self, job: Job, samples: Sequence[Sequence[Any]]) -> Trace:
        if self._matched is None:
            self._match(job, samples[:_MOST_SAMPLES_TO_MATCH])
        return super().run(job, samples)

    def as_other_side(self) -> PteSide:
        return PteSide(self.file, self._child)

    def require_same(self, job: Job, ops: Sequence[Op], values: Values, observed: set[str]) -> None:
        """Refuse the file unless it asks for these operators, whose result looks wrong."""
        from numgap.targets.executorch.prebuilt.consistency import PteSite
        from numgap.targets.executorch.prebuilt.static_checks import where

        assert self._matched is not None
        site = PteSite(
            job.program.graph, self._raw_graph, self.file.pte, self._matched, ops, values, observed
        )
        if doubt := next(site.doubts(), None):
            raise InputError(
                f"{self.file.path} cannot be shown to belong to this model. At {where(ops[-1])} "
                f"it gives another result, and {doubt}. Give the model that it was built from. If "
                "this is that model, put its lowering in lower() and leave out --pte."
            )

    def _match(self, job: Job, samples: Sequence[Sequence[Any]]) -> None:
        """Run once with every probe, and store the plan of those that match an operator."""
        from numgap.ir.store import keep
        from numgap.matching.by_data_flow import match_by_data_flow

        raw_graph = self._raw_graph
        slots = [*raw_graph.slots, *(buffer.written for buffer in raw_graph.buffers)]
        probes = {str(number): slot.probe for number, slot in enumerate(slots) if slot.probe}
        store_plan(job.folder, ProbePlan(probes))
        calls = super().run(job, samples).calls
        seen = {
            slots[int(key)]: [keep(call.tensors.pop(key).contiguous()) for call in calls]
            for key in list(calls[0].tensors)
        }
        found = match_by_data_flow(job.program.graph, raw_graph, samples, seen)
        self._matched = {name: reading.slot for name, reading in found.probes.items()}
        probes = {name: reading.probe for name, reading in found.probes.items()}
        plan = ProbePlan(probes, found.kernels, found.range_dims, unmatched=found.unmatched)
        store_plan(job.folder, plan)
