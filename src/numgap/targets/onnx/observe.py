"""Runs a build's models with probes, and checks that the probes changed nothing."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from numgap.errors import TargetError
from numgap.ir.trace import Call, Trace
from numgap.numerics.closeness import output_snr
from numgap.results.source.provenance import Operator
from numgap.targets.base import Job
from numgap.targets.bisection import harmless_probes, same_outputs
from numgap.targets.child import Child
from numgap.targets.onnx.feeder import Feeder, Results
from numgap.targets.onnx.integer_kernels import could_saturate, saturation_test
from numgap.targets.onnx.kernels import describe_kernels
from numgap.targets.onnx.model_graph import ModelGraph
from numgap.targets.onnx.plan import OnnxProbePlan
from numgap.targets.onnx.probes import OnnxProbe, folded_constants, named_probes, runtime_probes
from numgap.targets.onnx.state import frozen_state, state_notes

_MOST_PROBED_RUNS = 40


class OnnxObserver:
    """Observes one of the models in a build's folder."""

    def __init__(self, child: Child, job: Job, file: str, samples: Sequence[Sequence[Any]]) -> None:
        self._graph = job.program.graph
        self._plan = OnnxProbePlan.load(job.folder)
        self._model = ModelGraph(job.folder / file)
        self._feeder = Feeder(child, job, self._plan, self._model, samples)

    def evaluated(self) -> Trace:
        """What the model computes by ONNX's definitions. Nothing is fused, so probes are safe."""
        probes = named_probes(self._model, self._plan.names)
        results = self._feeder.run(self._model, "evaluator", list(probes.values()))
        kernels = describe_kernels(self._model, probes, self._graph, "ONNX")
        return Trace(self._calls(results, results, probes), kernels=kernels)

    def on_runtime(self) -> Trace:
        try:
            plain = self._feeder.run(self._model, "default")
        except TargetError as error:
            raise TargetError(self._explained(error), error.stage, error.sample) from error
        trace = Trace([], notes=state_notes(self._graph))
        trace.unwritten_inputs = set(self._graph.input_writers)
        try:
            probes, probed = self._look_inside(plain, trace)
        except TargetError as error:
            probes, probed = {}, plain
            trace.notes.append(
                "Only the outputs were seen, since the graph that ONNX Runtime optimized does not "
                f"run once it is saved. {str(error).splitlines()[0]}"
            )
        trace.calls = self._calls(plain, probed, probes)
        if not trace.faithful:
            for call, results in zip(trace.calls, probed, strict=True):
                call.probed_outputs = self._as_returned(results)
        return trace

    def _look_inside(self, plain: Results, trace: Trace) -> tuple[dict[str, OnnxProbe], Results]:
        # Outputs added before ONNX Runtime has optimized the model would stop it from fusing.
        runtime = self._feeder.optimized_by_runtime(self._model)
        probes, trace.unmatched = runtime_probes(runtime, self._model, self._plan.names)
        if could_saturate(runtime) and self._saturates():
            trace.notes.append(
                "On this processor, ONNX Runtime's 8-bit kernels saturate when large codes meet "
                "large weights. To rule that out, keep the weights' codes between -64 and 64."
            )

        def run(names: Sequence[str]) -> Results | None:
            try:
                return self._feeder.run(runtime, "verbatim", [probes[name] for name in names])
            except TargetError:
                return None

        def harmless(names: Sequence[str]) -> Results | None:
            results = run(names)
            return results if results is not None and same_outputs(plain, results) else None

        kept, probed = list(probes), run(list(probes))
        if probed is None or not same_outputs(plain, probed):
            if probed is not None and not self._repeats(plain):
                trace.probe_snr_db = output_snr(plain, [r[: len(runtime.outputs)] for r in probed])
                trace.mark_unrepeatable(trace.probe_snr_db)
            elif same_outputs(plain, self._feeder.run(runtime, "verbatim")):
                kept, probed = harmless_probes(kept, harmless, _MOST_PROBED_RUNS)
            else:
                kept, probed = [], None
        trace.unmatched += [
            f"{name}: not observed, since its probe could not be shown harmless"
            for name in sorted(probes.keys() - set(kept), key=self._graph.position.__getitem__)
        ]
        probes = {name: probes[name] for name in kept}
        trace.kernels = describe_kernels(runtime, probes, self._graph, "ONNX Runtime")
        return probes, probed or plain

    def _saturates(self) -> bool:
        model, right = saturation_test(self._model.path.with_name("saturation.onnx"))
        return bool((self._feeder.run(model, "verbatim")[0][0] != right).any())

    def _repeats(self, plain: Results) -> bool:
        return same_outputs(plain, self._feeder.run(self._model, "default"))

    def _calls(
        self, plain: Results, probed: Results, probes: Mapping[str, OnnxProbe]
    ) -> list[Call]:
        folded = folded_constants(self._model, self._plan.names)
        fixed = {name: torch.tensor(self._model.constant(value)) for name, value in folded.items()}
        fixed |= frozen_state(self._graph)
        count = len(self._model.outputs)
        calls = []
        for outputs, everything in zip(plain, probed, strict=True):
            found = zip(probes.items(), everything[count:], strict=True)
            inner = {name: t.movedim(-1, 1) if p.channels_last else t for (name, p), t in found}
            calls.append(Call(self._as_returned(outputs), fixed | inner))
        return calls

    def _as_returned(self, outputs: list[torch.Tensor]) -> list[Any]:
        """The PyTorch model's outputs, from the first of the ONNX model's."""
        remaining = iter(outputs)
        returned = []
        for kind in self._plan.outputs:
            output = None if kind == "none" else next(remaining)
            is_number = output is not None and kind == "number" and output.numel() == 1
            returned.append(output.item() if output is not None and is_number else output)
        return returned

    def _explained(self, error: TargetError) -> str:
        if "--timeout" in str(error):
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
        words = set(re.findall(r"[\w.]+", message))
        quoted = set(re.findall(r"'([\w.]+)'", message))
        nodes = (n for n in self._model.nodes if n.name in words or quoted.intersection(n.output))
        values = (value for node in nodes for value in self._model.downstream(node))
        names = (self._plan.names[value] for value in values if value in self._plan.names)
        return next((self._graph.ops[name].operator for name in names), None)
