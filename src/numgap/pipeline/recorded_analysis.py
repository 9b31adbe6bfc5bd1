"""Runs the analysis of `compare` on the tensors that a runtime logged."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch.export import ExportedProgram
from torch.fx import Node

from numgap.analysis.belonging import first_doubt, wrong_with_weights
from numgap.errors import InputError, require
from numgap.formats.coreml_blob import COREML_BACKEND
from numgap.formats.etrecord import EXPORTED, Record
from numgap.graph.reference import Op, Role
from numgap.loading.subject import Subject
from numgap.pipeline import recorded_runs
from numgap.pipeline.assessment import assess
from numgap.pipeline.export_check import ExportCheck
from numgap.pipeline.finished_run import FinishedRun
from numgap.pipeline.foreign_tensors import foreign_tensors
from numgap.pipeline.options import Options
from numgap.pipeline.recorded_runs import RecordedRun
from numgap.pipeline.versions import versions_with
from numgap.profiling.recording import Recording
from numgap.results.comparison import RECORDED, Comparison
from numgap.results.inputs import Inputs
from numgap.results.trace import Call, Trace

_MOST_TRIED, _MOST_KEPT = 32, 8

Paired = tuple[RecordedRun, list[Any]]
"""A run with its flattened inputs."""


class RecordedAnalysis:
    def __init__(self, recording: Recording, samples: Sequence[Sequence[Any]] | None) -> None:
        """`samples` are the flattened inputs of the runs, in order, if the user knows them."""
        runs = recorded_runs.runs_of(recording)
        assert recording.record is not None
        self.recording, self.record, self.link = recording, recording.record, runs[0].link
        self.notes: list[str] = []
        self._given = samples
        self.stored = recorded_runs.stored_inputs(self.record, self.link)
        example = self._example(runs)
        require("executorch", extra="executorch", purpose="Comparing a dump's tensors")
        from numgap.targets.executorch.record_programs import RebuiltGraph
        from numgap.targets.executorch.recorded_trace import RecordedNames

        self.lowered = RebuiltGraph(self.record, self.link.method.lowered_graph)
        if sign := foreign_tensors(self.lowered, runs[0]):
            self._foreign(sign)
        self.exported = self._exported_program(self.record)
        self.reference, self.origins = self.exported or self.lowered.as_aten(example)
        if self.exported is None:
            self.notes.append(
                "The reference is the record's Edge program, since no exported program is linked "
                "to it. A mistake in lowering to Edge does not show."
            )
        subject = Subject(self.record.name, self.reference, Inputs(tuple(example), {}))
        self._subject, self._check = subject, ExportCheck(subject, False, None)
        copied = zip(
            self.reference.graph.nodes, self._check.programs.exported.graph.nodes, strict=True
        )
        renamed = {node.name: copy.name for node, copy in copied}
        origins = {node: renamed[name] for node, name in self.origins.items()}
        self._names = RecordedNames(self.lowered, origins, self._check.graph)
        self.has_state = bool(self._check.graph.with_role(Role.STATE_READ))
        self.runs = self._confirmed(runs)
        self._check_weights()

    def compare(self) -> Comparison:
        check, trace = self._check, self._trace(self.runs)
        check.require_repeatable()
        inputs = (Inputs(tuple(flat), {}) for _, flat in self.runs)
        samples = check.restrict(list(itertools.starmap(check.sample, enumerate(inputs))))
        result = assess(
            FinishedRun(
                subject=self._subject,
                target=RECORDED,
                scheme=None,
                check=check,
                program=check.programs.float_program,
                samples=samples,
                trace=trace,
                cached=False,
                notes=[*self.recording.notes, *self.notes, *trace.notes],
                versions=versions_with("executorch"),
            ),
            Options(),
        )
        for (run, _), sample in zip(self.runs, samples, strict=True):
            result.notes += [
                f"NOT CHECKED against the model: export assumed {broken.condition}, and run "
                f"{run.number} has {broken.sizes}. The model may take a branch there that the "
                "record does not hold; numgap compare can tell."
                for broken in sample.broken[:1]
            ]
        if check.is_quantized:
            result.notes.append(
                "The record holds only quantized weights, so the reference is its graph without "
                "the rounding of activations. `numgap compare` also sees what the weights lost."
            )
        if any(
            f.fault and (f.cause == "unknown" or "weights" in f.explanation)
            for f in result.findings
        ):
            result.notes.append("A record with other weights in one layer would look like a fault.")
        backends = {call.backend for call in self.link.method.delegates.values()}
        if COREML_BACKEND in backends and result.verdict == "fault":
            result.notes.append(
                "Weights that Core ML's converter compressed would look like a fault, since the "
                "record does not show that. numgap compare --target coreml can tell."
            )
        return result

    def _example(self, runs: list[RecordedRun]) -> list[Any]:
        if self._given is not None:
            if len(self._given) != len(runs):
                raise InputError(
                    f"There are {len(self._given)} samples, and the dump has {len(runs)} runs of "
                    f"{self.link.method.name}. Give the inputs of each run, in order."
                )
            if not all(recorded_runs.fit_method(flat, self.link) for flat in self._given):
                raise InputError(
                    "A sample does not fit the record's inputs. Give those of the runs."
                )
        choices = self._choices(runs[0])
        if not choices:
            raise InputError(
                f"Neither {self.record.name} nor the dump holds the model's inputs. Call "
                "update_representative_inputs(inputs) on the record before saving it."
            )
        return choices[0][0]

    def _choices(self, run: RecordedRun) -> list[tuple[list[Any], set[int]]]:
        known = self.stored if self._given is None else [self._given[run.number]]
        return recorded_runs.input_choices(run, known)

    def _exported_program(self, record: Record) -> tuple[ExportedProgram, dict[Node, str]] | None:
        from numgap.targets.executorch.record_programs import RebuiltGraph

        if EXPORTED not in record.entries:
            return None
        exported = RebuiltGraph(record, EXPORTED)
        origins = self.lowered.origins_in(exported, record.export_graph_id)
        has_same_ends = all(
            len(getattr(record.graph(EXPORTED), ends)) == len(getattr(self.link.graph, ends))
            for ends in ("inputs", "outputs")
        )
        return (exported.program, origins) if origins and has_same_ends else None

    def _check_weights(self) -> None:
        first = self.runs[:1]
        wrong, total = wrong_with_weights(self._check.graph, [first[0][1]], self._trace(first))
        if wrong >= 2 and 2 * wrong >= total:
            self._foreign(f"{wrong} of the {total} places that use weights give other results")

    def _foreign(self, sign: str) -> None:
        self.recording.doubt(
            f"{self.record.name} and the debug buffer are not of the same model: {sign}.",
            "Give the record of the same build, and the buffer of the same run.",
        )

    def _confirmed(self, runs: list[RecordedRun]) -> list[Paired]:
        """The runs whose inputs are known, and agree with the first tensors made from them."""
        has_state = self.has_state
        tried = runs[:_MOST_KEPT] if has_state else recorded_runs.distinct(runs)
        kept: list[Paired] = []
        doubted: dict[int, Op | None] = {}
        for run in itertools.islice(tried, _MOST_TRIED):
            for flat, logged in self._choices(run):
                is_sound, reader = self._holds([*(kept if has_state else ()), (run, flat)], logged)
                if is_sound:
                    kept.append((run, flat))
                    doubted.pop(run.number, None)
                    break
                doubted.setdefault(run.number, reader)
            # Each call of a model with state depends on all before it.
            if len(kept) == _MOST_KEPT or (has_state and doubted):
                break
        if not kept:
            self.recording.doubt(
                f"No run of {self.recording.name} can be compared: "
                f"{_explain(next(iter(doubted.values()), None), has_state)}",
                "Store the run's inputs with update_representative_inputs, or use numgap compare.",
            )
            return [(runs[0], self._choices(runs[0])[0][0])]
        if doubted:
            reason = _explain(next(iter(doubted.values())), has_state)
            self.notes.append(f"Left out {_runs(sorted(doubted))}: {reason}")
        # Runs that only repeat another need no word.
        is_cut = len(kept) == _MOST_KEPT or len(kept) + len(doubted) == _MOST_TRIED
        if len(kept) < len(runs) and (doubted or is_cut):
            compared = _runs([run.number for run, _ in kept])
            self.notes.append(f"Compared {compared}, counting from 0, of {len(runs)}.")
        return kept

    def _holds(self, runs: list[Paired], logged: set[int]) -> tuple[bool, Op | None]:
        samples, trace = [flat for _, flat in runs], self._trace(runs)
        try:
            doubt = first_doubt(self._check.graph, samples, trace, logged)
        except (RuntimeError, IndexError):
            return False, None
        return doubt is None, doubt and doubt[1]

    def _trace(self, runs: list[Paired]) -> Trace:
        trace = Trace([], unmatched=list(runs[0][0].link.spots.unmatched))
        for run, _ in runs:
            call = Call(self._outputs(run))
            for value, name in self._names.of.items():
                if (tensor := run.tensor(value)) is not None:
                    call.tensors[name] = tensor
                    spot = run.link.spots.of[value]
                    step = spot.step
                    assert step is not None
                    kernel = step.kernel_name.partition(".")[0]
                    trace.kernels[name] = self._names.kernel(
                        value, kernel, run.link.backend(step), run.link.nodes(step), spot.identifier
                    )
            trace.calls.append(call)
        halves = (kernel for kernel in trace.kernels.values() if kernel.precision == "float16")
        if vague := sorted({k.name if k.opaque else f"{COREML_BACKEND} delegate" for k in halves}):
            trace.notes.append(
                f"The {' and the '.join(vague)} may compute in float16 without fault."
            )
        return trace

    def _outputs(self, run: RecordedRun) -> list[Any]:
        outputs: list[Any] = run.outputs()
        ends = zip(self._check.graph.with_role(Role.OUTPUT), self.link.graph.outputs, strict=True)
        for index, (op, value) in enumerate(ends):
            if value is None:
                outputs[index] = op.args[0]
            elif value.shape is None:
                outputs[index] = run.number_output(index)
            if outputs[index] is None and value is not None:
                raise InputError(
                    f"{self.recording.name} does not hold output {index} of run {run.number}. "
                    "Run again with the program's outputs logged."
                )
        return outputs


def _runs(numbers: list[int]) -> str:
    return f"run{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"


def _explain(reader: Op | None, has_state: bool) -> str:
    known = "inputs and buffers" if has_state else "inputs"
    if reader is None:
        return f"their tensors do not fit the known {known}."
    source = reader.operator.source
    place = f" at {Path(source.file).name}:{source.line}" if source else ""
    return (
        f"{reader.operator.op}{place} gave another result than the known {known} give. The run "
        f"had other {known} or weights, or that kernel is wrong; the files cannot tell."
    )
