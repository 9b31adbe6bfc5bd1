"""Runs the analysis of `compare` on the tensors that a runtime logged."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from numgap.analysis.consistency import first_doubt, wrong_with_weights
from numgap.devtools.etdump.recording import Recording
from numgap.errors import InputError, require
from numgap.formats.coreml.blob import COREML_BACKEND
from numgap.formats.executorch.etrecord import EXPORTED, Record
from numgap.formats.executorch.xnnpack_blob import XNNPACK_BACKEND
from numgap.ir.graph import Op, Role
from numgap.ir.inputs import Inputs
from numgap.ir.store import keep
from numgap.ir.trace import Trace
from numgap.loading.model_spec import ModelSpec
from numgap.matching.result import Matching, RawCall
from numgap.numerics.metrics import identical
from numgap.pipeline.assess.assessment import assess
from numgap.pipeline.capture import Capture
from numgap.pipeline.data.renumbering import Numbering
from numgap.pipeline.export.check import ExportCheck, Sample
from numgap.pipeline.options import Options
from numgap.pipeline.recorded import logged_runs
from numgap.pipeline.recorded.logged_runs import RecordedRun
from numgap.pipeline.versions import versions_with
from numgap.results.comparison import RECORDED, Comparison

if TYPE_CHECKING:
    from numgap.targets.executorch.etrecord.programs import RebuiltGraph

_WINDOW, _MOST_NAMED = 8, 12

Paired = tuple[RecordedRun, list[Any]]
"""A run with its flattened inputs."""


class RecordedAnalysis:
    """The runs of one method."""

    def __init__(
        self,
        recording: Recording,
        samples: Sequence[Sequence[Any]] | None,
        runs: list[RecordedRun] | None = None,
    ) -> None:
        """`samples` are the flattened inputs of the runs, in order, if the user knows them."""
        runs = runs or logged_runs.runs_by_method(recording)[0]
        assert recording.record is not None
        self.recording, self.record, self.link = recording, recording.record, runs[0].link
        self.method, self._count = self.link.method.name, len(runs)
        self._given = samples
        self.stored = logged_runs.stored_inputs(self.record, self.link)
        example = self._example(runs)
        require("executorch", extra="executorch", purpose="Comparing a dump's tensors")
        from numgap.targets.executorch.etrecord.programs import RebuiltGraph
        from numgap.targets.executorch.etrecord.trace import RecordedNames

        self.lowered = RebuiltGraph(self.record, self.link.method.lowered_graph)
        if sign := _inconsistency(self.lowered, runs[0]):
            self._doubt_files(sign)
        self.exported = self._exported_program(self.record)
        self.reference, self.origins = self.exported or self.lowered.as_aten(example)
        spec = ModelSpec(self.record.name, self.reference, Inputs(tuple(example), {}))
        self._spec, self._check = spec, ExportCheck(spec, False, None)
        copied = zip(
            self.reference.graph.nodes, self._check.programs.exported.graph.nodes, strict=True
        )
        renamed = {node.name: copy.name for node, copy in copied}
        origins = {node: renamed[name] for node, name in self.origins.items()}
        self._names = RecordedNames(self.lowered, origins, self._check.graph)
        self.has_state = bool(self._check.graph.with_role(Role.STATE_READ))
        self._outside = ""
        self._doubted: dict[int, Op | None] = {}
        self._later = self._in_order(runs) if self.has_state else self._each_alone(runs)
        self.runs = self._next_window() or self._trusted(runs[0])
        """The first window."""
        self._check_weights()

    def windows(self) -> Iterator[list[Paired]]:
        """Yield the distinct runs whose inputs are known, a few at a time. This works once."""
        yield self.runs
        while window := self._next_window():
            yield window

    def left_out(self) -> list[str]:
        """Say why runs are in no window. Call it after all windows have been taken."""
        if not self._doubted:
            return []
        first, reader = next(iter(self._doubted.items()))
        # Each call of a model with state depends on all before it.
        numbers = list(range(first, self._count) if self.has_state else self._doubted)
        return [
            f"Left out {named_runs(numbers)} of {self.method}, counting from 0: "
            f"{_explain(reader, self.has_state)} Give each run's inputs to "
            "numgap.inspect(samples=...), or use numgap probe."
        ]

    def compare(
        self, runs: list[Paired], *, urgent_only: bool = False, by_run_number: bool = False
    ) -> Comparison:
        """The result counts the window's runs from 0, or else as the dump does."""
        check, trace = self._check, self._trace(runs)
        check.require_repeatable()
        inputs = (Inputs(tuple(flat), {}) for _, flat in runs)
        samples = check.restrict(list(itertools.starmap(check.sample, enumerate(inputs))))
        finished = Capture(
            spec=self._spec,
            target=RECORDED,
            scheme=None,
            check=check,
            program=check.programs.float_program,
            samples=samples,
            trace=trace,
            cached=False,
            notes=[*self.recording.notes, *trace.notes],
            versions=versions_with("executorch"),
            unchecked=list(self._unchecked(samples)),
        )
        result = assess(finished, Options(urgent_only=urgent_only))
        if by_run_number:
            names = [f"a run of {self.method}"] * self._count
            Numbering([(run.number, 0) for run, _ in runs], names).apply(result, finished)
        if check.is_quantized:
            result.notes.append(
                "The record holds only quantized weights, so the reference is its graph without "
                "the rounding of activations. `numgap compare` also sees what the weights lost."
            )
        if any(
            f.fault and (f.cause == "unknown" or "unobserved_weights" in f.evidence)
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

    def _unchecked(self, samples: Sequence[Sample]) -> Iterator[str]:
        if self.exported is None:
            yield (
                f"The record has no exported program of {self.method}, so the reference is its "
                "Edge program, and a mistake in lowering to Edge would not show. Make the record "
                "with generate_etrecord=True, or use numgap compare."
            )
        # The first is enough, since a dump may have runs of hundreds of sizes.
        for broken in [broken for sample in samples for broken in sample.broken][:1]:
            self._outside = self._outside or (
                f"Export assumed {broken.condition}, and a run has {broken.sizes}. The model may "
                "take a branch there that the record does not hold; numgap compare can tell."
            )
            yield self._outside

    def _example(self, runs: list[RecordedRun]) -> list[Any]:
        if self._given is not None:
            if len(self._given) != len(runs):
                raise InputError(
                    f"There are {len(self._given)} samples, and the dump has {len(runs)} runs of "
                    f"{self.link.method.name}. Give the inputs of each run, in order."
                )
            if not all(logged_runs.fit_method(flat, self.link) for flat in self._given):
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
        return logged_runs.input_choices(run, known)

    def _exported_program(self, record: Record) -> tuple[ExportedProgram, dict[Node, str]] | None:
        from numgap.targets.executorch.etrecord.programs import RebuiltGraph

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
            self._doubt_files(f"{wrong} of the {total} places that use weights give other results")

    def _doubt_files(self, sign: str) -> None:
        self.recording.doubt(
            f"{self.record.name} and the debug buffer are not of the same model: {sign}.",
            "Give the record of the same build, and the buffer of the same run.",
        )

    def _next_window(self) -> list[Paired]:
        return list(itertools.islice(self._later, None if self.has_state else _WINDOW))

    def _each_alone(self, runs: list[RecordedRun]) -> Iterator[Paired]:
        """Yield the runs whose inputs are known, and agree with the first tensors made of them."""
        for run in logged_runs.distinct(runs, self._given):
            if found := self._confirmed([], run):
                yield found[1]

    def _in_order(self, runs: list[RecordedRun]) -> Iterator[Paired]:
        """Yield such runs of a model with state, up to the first run in doubt.

        Each check replays all earlier runs. So it takes ever more runs at once, with the choice of
        inputs that was right for the last one, and goes back to single runs if that fails.
        """
        kept: list[Paired] = []
        size, choice = 1, 0
        while block := runs[len(kept) : len(kept) + size]:
            if size == 1:
                if not (found := self._confirmed(kept, block[0])):
                    break
                choice, size = found[0], 2
                kept.append(found[1])
                continue
            chosen = [own[min(choice, len(own) - 1)] for own in map(self._choices, block) if own]
            pairs = list(zip(block, (flat for flat, _ in chosen), strict=False))
            is_whole = len(chosen) == len(block) and all(c[1] == chosen[0][1] for c in chosen)
            is_sound = is_whole and self._holds([*kept, *pairs], chosen[0][1])[0]
            kept += pairs if is_sound else []
            size = 2 * size if is_sound else 1
        yield from kept

    def _confirmed(self, earlier: list[Paired], run: RecordedRun) -> tuple[int, Paired] | None:
        """Return the first choice of inputs that fits the run, with its index."""
        readers = []
        for index, (flat, logged) in enumerate(self._choices(run)):
            is_sound, reader = self._holds([*earlier, (run, flat)], logged)
            if is_sound:
                return index, (run, flat)
            readers.append(reader)
        self._doubted[run.number] = next(iter(readers), None)
        return None

    def _trusted(self, run: RecordedRun) -> list[Paired]:
        """Take a run although none was confirmed. This raises unless the user trusts the files."""
        self.recording.doubt(
            f"No run of {self.recording.name} can be compared: "
            f"{_explain(next(iter(self._doubted.values()), None), self.has_state)}",
            "Store the run's inputs with update_representative_inputs, or use numgap compare.",
        )
        return [(run, self._choices(run)[0][0])]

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
            # Runs that take other branches log other values.
            logged = {v: t for v in self._names.of if (t := keep(run.tensor(v))) is not None}
            matching = Matching({self._names.of[value]: value for value in logged})
            trace.calls += matching.trace([RawCall(self._outputs(run), logged)]).calls
            for name, value in matching.probes.items():
                spot = run.link.spots.of[value]
                step = spot.step
                assert step is not None
                kernel = step.kernel_name.partition(".")[0]
                trace.kernels[name] = self._names.kernel(
                    value, kernel, run.link.backend(step), run.link.nodes(step), spot.identifier
                )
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


def named_runs(numbers: list[int]) -> str:
    rest = f" and {len(numbers) - _MOST_NAMED} more" * (len(numbers) > _MOST_NAMED)
    return f"run{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:_MOST_NAMED]))}{rest}"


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


def _inconsistency(lowered: RebuiltGraph, run: RecordedRun) -> str | None:
    """Describe a logged tensor that the record rules out, whatever the run's inputs were."""
    for value, weight in lowered.transposed_weights().items():
        logged = run.tensor(value)
        if logged is not None and value.producer and not identical(weight, logged):
            module = run.link.operators[value.producer].module or "the model"
            return f"the run's weights in {module} are not the record's"
    are_multiples = []
    for value, scale in lowered.scales().items():
        logged, spot = run.tensor(value), run.link.spots.of.get(value)
        is_exact = spot and spot.step and run.link.backend(spot.step) in (None, XNNPACK_BACKEND)
        if is_exact and logged is not None and value.dtype == "float32" and logged.any():
            are_multiples.append(_is_multiple(logged, scale))
    if are_multiples and not any(are_multiples):
        return "no dequantized tensor lies on the record's quantization steps"
    return None


def _is_multiple(tensor: torch.Tensor, scale: float) -> bool:
    integers = tensor.double() / scale
    return bool(((integers - integers.round()).abs() <= 0.01 + 1e-6 * integers.abs()).all())
