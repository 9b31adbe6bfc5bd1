"""A target whose build is the user's own `.pte`. Imports stay lazy, as for any target."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from numgap.errors import InputError
from numgap.targets.base import Job
from numgap.targets.executorch.prebuilt.given_file import GivenFile
from numgap.targets.executorch.probing.instrument import ProbePlan
from numgap.targets.executorch.probing.plan_file import store_plan
from numgap.targets.executorch.target import PortableTarget

if TYPE_CHECKING:
    from numgap.ir.graph import Op, Values
    from numgap.ir.trace import Trace
    from numgap.targets.executorch.prebuilt.by_value import ValueMatches

_MOST_SAMPLES_TO_TIE = 4


class PrebuiltTarget(PortableTarget):
    is_prebuilt = True
    remedies = ()

    def __init__(self, file: GivenFile, original: PortableTarget) -> None:
        super().__init__()
        self._file, self._original = file, original
        self.name, self.packages, self.schemes = original.name, original.packages, original.schemes
        self.folds_weights = original.folds_weights

    def quantizer(self, scheme: str) -> Any:
        return self._original.quantizer(scheme)

    def build(self, job: Job) -> None:
        from numgap.targets.executorch.prebuilt.listing import list_steps
        from numgap.targets.executorch.prebuilt.static_checks import objections

        file = self._file
        with file.read():
            self._listing = list_steps(file.pte, file.method, file.data)
        file.find_weights(self._listing.keys)
        if objection := next(objections(job.program, self._listing, file.method, file.data), None):
            raise InputError(f"{file.path} does not belong to this model: {objection}")
        file.copy_to(job.folder / self.ships_as[0])
        self._ties: ValueMatches | None = None

    def run(self, job: Job, samples: Sequence[Sequence[Any]]) -> Trace:
        from numgap.targets.executorch.prebuilt.plan import plan_of, untied

        if self._ties is None:
            self._ties = self._tie(job, samples[:_MOST_SAMPLES_TO_TIE])
            store_plan(job.folder, plan_of(job.program.graph, self._ties))
        trace = super().run(job, samples)
        trace.unmatched += untied(self._listing, self._ties)
        return trace

    def require_same(self, job: Job, ops: Sequence[Op], values: Values, observed: set[str]) -> None:
        """Refuse the file unless it asks for these operators, whose result looks wrong."""
        from numgap.targets.executorch.prebuilt.consistency import PteSite
        from numgap.targets.executorch.prebuilt.static_checks import where

        assert self._ties is not None
        site = PteSite(
            job.program.graph, self._listing, self._file.data, self._ties, ops, values, observed
        )
        if doubt := next(site.doubts(), None):
            raise InputError(
                f"{self._file.path} cannot be shown to belong to this model. At {where(ops[-1])} "
                f"it gives another result, and {doubt}. Give the model that it was built from. If "
                "this is that model, put its lowering in lower() and leave out --pte."
            )

    def _tie(self, job: Job, samples: Sequence[Sequence[Any]]) -> ValueMatches:
        from numgap.ir.store import keep
        from numgap.targets.executorch.prebuilt.by_value import tie

        listing = self._listing
        slots = [*listing.slots, *(buffer.written for buffer in listing.buffers)]
        probes = {str(number): slot.probe for number, slot in enumerate(slots) if slot.probe}
        store_plan(job.folder, ProbePlan(probes))
        calls = super().run(job, samples).calls
        seen = {
            slots[int(key)]: [keep(call.tensors.pop(key).contiguous()) for call in calls]
            for key in list(calls[0].tensors)
        }
        return tie(job.program.graph, listing, samples, seen)
