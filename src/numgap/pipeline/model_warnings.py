"""Warns of what makes a model's comparison mean less than it seems to."""

from __future__ import annotations

import math

import torch

from numgap.errors import InputError, TargetError
from numgap.loading.model_spec import ModelSpec
from numgap.pipeline.options import Options
from numgap.pipeline.run import examine
from numgap.results.comparison import Comparison
from numgap.results.verdict import add_unchecked, unchecked_by_bar
from numgap.targets.base import Target


def examine_with_warnings(spec: ModelSpec, target: Target, options: Options) -> Comparison:
    training = [] if options.backward else _training_note(spec.model)
    try:
        examined = examine(spec, target, options)
    except TargetError as error:
        error.args = ("\n".join([str(error), *training]),)
        raise
    result = examined.result
    result.notes += training
    add_unchecked(result, unchecked_by_bar(result, options.min_snr))
    outputs = [
        each
        for run in examined.runs
        for sample in run.samples
        for each in sample.reference[: run.own_outputs]
    ]
    nans = sum(int(output.isnan().sum()) for output in outputs)
    count = sum(output.numel() for output in outputs)
    if nans == count and not result.findings and result.snr_db == math.inf:
        raise InputError(
            f"The float model returns {'only NaN' if nans else 'no numbers'}, so there is nothing "
            "to compare. Check its inputs and its weights."
        )
    if nans:
        result.notes.append(
            f"The float model itself gives NaN, in {nans:,} of the {count:,} output values that "
            "were examined. A NaN on both sides counts as equal."
        )
    return result


def _training_note(model: object) -> list[str]:
    """Warns of a layer that learns from each call. Dropout is refused elsewhere."""
    modules = model.named_modules() if isinstance(model, torch.nn.Module) else ()
    return [
        f"The layer {path or type(module).__name__} is in training mode, so each call changes its "
        "statistics. Call model.eval(), unless that is meant."
        for path, module in modules
        if module.training and getattr(module, "track_running_stats", False)
    ][:1]
