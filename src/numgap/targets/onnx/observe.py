"""Runs a build's ONNX models as they ship and again with probes."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

import torch

from numgap.errors import TargetError
from numgap.ir.store import keep
from numgap.ir.trace import Call, Trace
from numgap.matching.result import Matching, RawCall
from numgap.results.source.provenance import Operator
from numgap.targets.base import Job
from numgap.targets.child import Child, NoAnswer
from numgap.targets.onnx.feeder import Feeder
from numgap.targets.onnx.integer_kernels import could_saturate, saturation_test
from numgap.targets.onnx.kernels import describe_kernels
from numgap.targets.onnx.model_graph import ModelGraph
from numgap.targets.onnx.plan import OnnxProbePlan
from numgap.targets.onnx.probes import OnnxProbe, folded_constants, named_probes, runtime_probes
from numgap.targets.onnx.state import frozen_state, state_notes
from numgap.targets.plan_file import load_plan
from numgap.targets.probe_check import observe_in_passes, split_into_passes
from numgap.traversal import reachable


class OnnxObserver:
    """Observes one of the models in a build's folder."""

    def __init__(self, child: Child, job: Job, file: str, samples: Sequence[Sequence[Any]]) -> None:
        self._graph, self._memory = job.program.graph, job.memory
        self._plan = load_plan(job.folder, OnnxProbePlan)
        self._model = ModelGraph(job.folder / file)
        self._feeder = Feeder(child, job, self._plan, self._model, samples)

    def evaluated(self) -> Trace:
        """Run the model by ONNX's own definitions. Nothing is fused, so probes are safe."""
        probes = named_probes(self._model, self._plan.names)
        calls = self._feeder.run(self._model, "evaluator", list(probes.values()))
        kernels = describe_kernels(self._model, probes, self._graph, "ONNX")
        return self._completed(Matching(probes, kernels).trace(calls))

    def latency(self) -> float | None:
        return self._feeder.latency(self._model)

    def on_runtime(self) -> Trace:
        try:
            plain = [call.outputs for call in self._feeder.run(self._model, "default")]
        except TargetError as error:
            raise TargetError(self._explained(error), error.stage, error.sample) from error
        try:
            trace = self._look_inside(plain)
        except TargetError as error:
            note = (
                "Only the outputs were seen, since the graph that ONNX Runtime optimized does not "
                f"run once it is saved. {str(error).splitlines()[0]}"
            )
            trace = Trace(list(map(Call, plain)), notes=[note])
        trace.notes[:0] = state_notes(self._graph)
        trace.unwritten_inputs = set(self._graph.input_writers)
        return self._completed(trace)

    def _look_inside(self, plain: list[list[Any]]) -> Trace:
        # Outputs added before ONNX Runtime has optimized the model would stop it from fusing.
        runtime = self._feeder.optimized_by_runtime(self._model)
        probes, unmatched = runtime_probes(runtime, self._model, self._plan.names)
        probes = {name: probes[name] for name in self._graph.ops if name in probes}
        matching = Matching(probes, unmatched=unmatched)
        if could_saturate(runtime) and self._saturates():
            matching.notes.append(
                "On this processor, ONNX Runtime's 8-bit kernels saturate when large codes meet "
                "large weights. To rule that out, keep the weights' codes between -64 and 64."
            )

        def run(chosen: list[OnnxProbe] | None) -> list[RawCall[OnnxProbe]]:
            if chosen is None:
                return self._feeder.run(self._model, "default")
            return self._feeder.run(runtime, "verbatim", chosen)

        sizes = {name: self._size(value) for value, name in self._plan.names.items()}
        passes = split_into_passes({p: sizes[name] for name, p in probes.items()}, self._memory)
        trace = observe_in_passes(matching, passes, plain, run, OnnxProbe.as_reference)
        kept = {name: probes[name] for name in trace.calls[0].tensors}
        trace.kernels = describe_kernels(runtime, kept, self._graph, "ONNX Runtime")
        return trace

    def _size(self, value: str) -> int:
        """Estimate its bytes in float32. An unknown size counts as the inputs' largest."""
        known = self._feeder.sizes
        largest = max(known.values(), default=1)
        dims = self._model.shape(value)
        return 4 * math.prod(d if isinstance(d, int) else known.get(d, largest) for d in dims)

    def _saturates(self) -> bool:
        model, right = saturation_test(self._model.path.with_name("saturation.onnx"))
        return bool((self._feeder.run(model, "verbatim")[0].outputs[0] != right).any())

    def _completed(self, trace: Trace) -> Trace:
        """Add the tensors that the model stores, and give the outputs PyTorch's form."""
        folded = folded_constants(self._model, self._plan.names)
        fixed = {name: keep(torch.tensor(array)) for name, array in folded.items()}
        fixed |= frozen_state(self._graph)
        for call in trace.calls:
            call.tensors, call.outputs = fixed | call.tensors, self._as_returned(call.outputs)
            call.probed_outputs = call.probed_outputs and self._as_returned(call.probed_outputs)
        return trace

    def _as_returned(self, outputs: list[torch.Tensor]) -> list[Any]:
        """Rebuild the PyTorch model's outputs from the ONNX model's."""
        remaining = iter(outputs)
        returned = []
        for kind in self._plan.outputs:
            output = None if kind == "none" else next(remaining)
            is_number = output is not None and kind == "number" and output.numel() == 1
            returned.append(output.item() if output is not None and is_number else output)
        return returned

    def _explained(self, error: TargetError) -> str:
        if isinstance(error, NoAnswer):
            return str(error)
        lines = [str(error)]
        if operator := self._operator_named_in(str(error)):
            place = f" at {operator.source.file}:{operator.source.line}" if operator.source else ""
            lines.append(f"That is part of {operator.op}{place}.")
        try:
            self._feeder.run(self._model, "verbatim")
        except TargetError:
            lines.append(
                "Write that step with other types or operators."
                if operator
                else "Check that ONNX Runtime runs what torch.onnx.export(model, inputs) gives."
            )
        else:
            lines.append(
                "The model runs with ONNX Runtime's graph optimizations off, so one of them breaks "
                "it. Lower graph_optimization_level, or write that step another way."
            )
        return "\n".join(lines)

    def _operator_named_in(self, message: str) -> Operator | None:
        """ONNX Runtime's errors have no field for the failing node, so its name is looked for."""
        words = set(re.findall(r"[\w.]+", message))
        quoted = set(re.findall(r"'([\w.]+)'", message))
        nodes = (
            n for n in self._model.graph if n.name in words or quoted & {v.name for v in n.outputs}
        )
        later = (each for node in nodes for each in reachable([node], lambda n: n.successors()))
        values = (value.name for node in later for value in node.outputs)
        names = (self._plan.names[value] for value in values if value in self._plan.names)
        return next((self._graph.ops[name].operator for name in names), None)
