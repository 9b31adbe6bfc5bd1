"""Chooses the calls that a fit learns from, and those on which its steps are simulated."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import NamedTuple

from numgap.ir.graph import Role
from numgap.ir.inputs import Inputs
from numgap.pipeline.capture import Capture
from numgap.pipeline.export.check import outputs_of
from numgap.repair.fitting.sensitivity import CallSequence
from numgap.results.recipe import Recipe

_MOST_CALLS, _MOST_TRIED = 128, 32
_MANY_PREDICTIONS, _KEPT_APART = 2048, 8


class Calibration(NamedTuple):
    learning: Sequence[CallSequence]
    trying: Sequence[CallSequence]
    """They have the float model's outputs."""
    sees_samples: bool
    """It took the samples that the builds run, but for those that are held out."""
    note: str


def calibration_for(run: Capture, recipe: Recipe) -> Calibration:
    spec, check = run.spec, run.check
    assert check is not None
    calls: list[Inputs] = []
    if data := spec.calibration:
        count = min(len(data), _MOST_CALLS)
        # Of a prompt only the prefill, since each decoded token would cost a call of its own.
        calls = [data.loaders[index * len(data) // count]() for index in range(count)]
        note = f"{count} samples of the calibration data"
    elif spec.own_texts:
        calls = spec.own_texts()
        note = f"{len(calls)} texts that the model sampled itself"
    samples = [check.sample(number, inputs) for number, inputs in enumerate(calls)]
    if not calls:
        seen = [s for s in run.samples if not recipe.is_held_out(s.number)] or run.samples
        samples = list(map(copy.copy, seen))
        note = f"{len(samples)} of the samples"
    graph = run.program.graph
    is_one_run = graph.with_role(Role.STATE_WRITE) and not (calls and spec.unroll)
    learning: list[CallSequence] = [samples] if is_one_run else [[sample] for sample in samples]
    trying = learning[:: -(-len(learning) // _MOST_TRIED)]
    # With many tokens, a few calls say enough, and can be spared from learning.
    first = outputs_of(graph, samples[:1])[0][0]
    is_sequence = spec.task in ("classify", "generate") and first.dim() == 3
    if is_sequence and len(learning) * first[..., 0].numel() >= _MANY_PREDICTIONS:
        trying = learning[_KEPT_APART - 1 :: _KEPT_APART] or trying
        learning = [each for each in learning if not any(each is own for own in trying)] or learning
    # A model with state gives other outputs once the held-out calls are missing.
    for own in trying:
        for sample, outputs in zip(own, outputs_of(graph, own), strict=True):
            sample.reference = outputs
    return Calibration(learning, trying, not calls, f"The search was calibrated on {note}.")
