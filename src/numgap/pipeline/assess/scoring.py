"""Scores a capture's outputs: by SNR, by the task, and by the user's own metric."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from numgap.analysis.aggregate.accumulator import Accumulator
from numgap.analysis.aggregate.tasks import TaskSums, losses
from numgap.analysis.attribute.output_error import MetricError, OutputError
from numgap.analysis.padding import unpadded
from numgap.errors import InputError, summarize
from numgap.ir.graph import Ref, Role, as_output, traced_outputs
from numgap.numerics.closeness import BandSums, output_snr, output_sums, snr_of
from numgap.pipeline.capture import Capture
from numgap.pipeline.export.check import Sample

OutputsByCall = Sequence[Sequence[Tensor]]
SamplePlace = tuple[int, int]
"""A call's sample and step."""


def places_of(run: Capture) -> list[SamplePlace]:
    """A language model's calls are the steps of one sample."""
    is_decoding = run.spec.task == "generate"
    return [(0, s.number) if is_decoding else (s.number, 0) for s in run.samples]


def output_totals(run: Capture, places: Sequence[SamplePlace]) -> Accumulator:
    reference, results = [sample.reference for sample in run.samples], traced_outputs(run.trace)
    right, seen = unpadded(reference, run.masks), unpadded(results, run.masks)
    totals, task = Accumulator(is_faithful=run.trace.faithful), run.spec.task
    for number, group in itertools.groupby(range(len(places)), key=lambda call: places[call][0]):
        calls = list(group)
        outputs = output_sums([right[call] for call in calls], [seen[call] for call in calls])
        own = Accumulator(1, len(calls), outputs, worst=[(snr_of(outputs), number)])
        for call in calls if task else ():
            assert task is not None
            first = reference[call][0], results[call][0]
            own.task += TaskSums.of(task, *first, run.samples[call].mask, places[call])
        totals.add(own)
    totals.metric = (metric_of(run, reference, results) or 0.0) * totals.calls
    return totals


def unpadded_snr(samples: Sequence[Sample], results: OutputsByCall) -> float:
    masks = [sample.mask for sample in samples]
    return output_snr(unpadded([s.reference for s in samples], masks), unpadded(results, masks))


def probed_calls(run: Capture) -> tuple[OutputsByCall, OutputsByCall]:
    """The float model's outputs and the target's, in the runs that showed the inner tensors."""
    reference = [sample.probed_reference or sample.reference for sample in run.samples]
    return reference, [list(map(as_output, c.probed_outputs or c.outputs)) for c in run.trace.calls]


def output_error(run: Capture, of: str, ranking: Sequence[BandSums] = ()) -> OutputError:
    # Sites can explain only the run that showed them.
    reference, probed = probed_calls(run)
    error = OutputError(reference, probed, run.masks, ranking)
    if of == "output" or not (error.is_comparable and error.is_finite):
        return error

    def score(call: int, outputs: Sequence[Tensor]) -> Tensor:
        if run.spec.metric is not None:
            nested = (_nested(run, own) for own in (reference[call], outputs))
            return _called(run.spec.metric, "metric", *nested)
        assert run.spec.task is not None
        return losses(run.spec.task, reference[call][0], outputs[0], run.masks[call]).sum()

    return MetricError(reference, probed, run.masks, score)


def metric_of(run: Capture, reference: OutputsByCall, results: OutputsByCall) -> float | None:
    if run.spec.metric is None:
        return None
    score, nested = checked(run.spec.metric, "metric"), functools.partial(_nested, run)
    scores = [score(nested(a), nested(b)) for a, b in zip(reference, results, strict=True)]
    return sum(scores) / len(scores)


def checked(function: Callable[[Any, Any], Any], name: str) -> Callable[[Any, Any], float]:
    return lambda reference, target: _called(function, name, reference, target).item()


def _called(function: Callable[[Any, Any], Any], name: str, reference: Any, target: Any) -> Tensor:
    # The user's function gets copies, since it may write to them.
    copies = pytree.tree_map_only(Tensor, Tensor.clone, (reference, target))
    try:
        value = function(*copies)
        if isinstance(value, Tensor):
            return value.reshape(()).double()
        return torch.tensor(float(value), dtype=torch.float64)
    except Exception as error:
        if pytree.tree_any_only(Tensor, lambda tensor: tensor.requires_grad, target):
            # Such as a call of numpy(). The shares are then found without gradients.
            raise RuntimeError(f"the {name} has no gradient") from error
        raise InputError(
            f"The {name} failed with {summarize(error)}\n"
            "It takes the reference and the target's value, and must return one number."
        ) from error


def _nested(run: Capture, outputs: Sequence[Tensor]) -> Any:
    nesting = run.check.programs.exported.call_spec.out_spec if run.check else run.nesting
    assert nesting is not None
    fixed = [op.args[0] for op in run.program.graph.with_role(Role.OUTPUT)]
    leaves = zip(fixed[: run.own_outputs], outputs, strict=False)
    return pytree.tree_unflatten([t if isinstance(f, Ref) else f for f, t in leaves], nesting)
