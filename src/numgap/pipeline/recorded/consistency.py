"""Logged tensors that a record rules out, whatever the run's inputs were."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from numgap.formats.executorch.xnnpack_blob import XNNPACK_BACKEND
from numgap.numerics.metrics import identical
from numgap.pipeline.recorded.logged_runs import RecordedRun

if TYPE_CHECKING:
    from numgap.targets.executorch.etrecord.programs import RebuiltGraph


def foreign_tensors(lowered: RebuiltGraph, run: RecordedRun) -> str | None:
    for value, weight in lowered.transposed_weights().items():
        logged = run.tensor(value)
        if logged is not None and value.producer and not identical(weight, logged):
            module = run.link.operators[value.producer].module or "the model"
            return f"the run's weights in {module} are not the record's"
    on_steps = []
    for value, step in lowered.steps().items():
        logged, spot = run.tensor(value), run.link.spots.of.get(value)
        is_exact = spot and spot.step and run.link.backend(spot.step) in (None, XNNPACK_BACKEND)
        if is_exact and logged is not None and value.dtype == "float32" and logged.any():
            on_steps.append(_is_multiple(logged, step))
    if on_steps and not any(on_steps):
        return "no dequantized tensor lies on the record's quantization steps"
    return None


def _is_multiple(tensor: torch.Tensor, step: float) -> bool:
    codes = tensor.double() / step
    return bool(((codes - codes.round()).abs() <= 0.01 + 1e-6 * codes.abs()).all())
