"""A `.pte` that is no plain build of the model, as a second implementation."""

from __future__ import annotations

import importlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from numgap.errors import InputError
from numgap.ir.raw_trace import RawTrace
from numgap.targets.base import Job
from numgap.targets.child import Child
from numgap.targets.executorch.prebuilt.given_file import GivenFile
from numgap.targets.executorch.probing.instrument import ProbePlan
from numgap.targets.open import OpenTarget

if TYPE_CHECKING:
    from numgap.ir.inputs import Inputs


class PteSide(OpenTarget):
    is_file = True
    packages = ("executorch",)

    def __init__(self, file: GivenFile, child: Child) -> None:
        """`child` has the file's back ends."""
        self.label, self._file, self._child = str(file.path), file, child

    def rest(self) -> None:
        self._child.stop()

    def build(self, job: Job) -> None:
        from numgap.targets.executorch.prebuilt.file_values import ProgramValues
        from numgap.targets.executorch.prebuilt.listing import named_data_keys, read_raw_graph

        file, self._job = self._file, job
        with file.read():
            self._graph = read_raw_graph(file.method)
        file.find_weights(named_data_keys(self._graph))
        with file.read():
            self._values = ProgramValues(self._graph, file.pte)
        file.copy_to(job.folder / "given.pte")
        if any(each.name.startswith("llama::") for each in file.method.instructions):
            # This loads the kernels of `export_llm`'s attention, and the runtime then does too.
            importlib.import_module("executorch.extension.llm.custom_ops.custom_ops")

    def observe(self, samples: Sequence[Inputs]) -> Iterator[RawTrace]:
        from numgap.targets.executorch.probing.observe import observe_pte

        graph, program = self._graph, self._job.folder / "given.pte"
        slots = {str(n): slot for n, slot in enumerate(graph.slots) if slot.probe and slot.varies}
        plan = ProbePlan({name: slot.probe for name, slot in slots.items()})
        flat = [self._inputs(sample) for sample in samples]
        for call in observe_pte(
            self._child, self._job, program, plan, flat, len(graph.outputs)
        ).calls:
            seen = {slots[name]: tensor for name, tensor in call.tensors.items()}
            returned = call.probed_outputs or call.outputs
            pairs = zip(graph.outputs, returned, strict=True)
            seen |= {slot: tensor for slot, tensor in pairs if slot and not slot.qparams}
            yield RawTrace(call.outputs, self._values.of(seen), call.probed_outputs)

    def _inputs(self, sample: Inputs) -> list[Any]:
        from torch.utils import _pytree as pytree

        from numgap.targets.executorch.prebuilt.static_checks import input_objections

        flat = pytree.tree_leaves((sample.args, sample.kwargs))
        if objection := next(input_objections(flat, self._graph, self._file.method), None):
            raise InputError(
                f"{self.label} does not take the model's inputs: {objection}. Give the "
                "example inputs that it was built from."
            )
        return flat
