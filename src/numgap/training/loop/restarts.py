"""Tells a resumed run from a script that starts again, by how its weights relate to the log's."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping

import torch

from numgap.results.training.log_folder import WeightSketch
from numgap.training.loop.parameters import ModelParameters, local_values, sample_of

Sketches = Mapping[str, WeightSketch]

_MOST_PARAMETERS, _MOST_BITS = 32, 128
_DEVIATIONS = 3
_RMS_SLACK = 1.1


def sketches_of(parameters: ModelParameters) -> dict[str, WeightSketch]:
    """Returns none for weights that are not finite, which no run would resume from."""
    trained = [p for p in parameters.current() if p.tensor.requires_grad]
    sketches = {}
    for parameter in trained[:: math.ceil(len(trained) / _MOST_PARAMETERS) or 1]:
        if (values := local_values(parameter.tensor)) is None:
            continue
        sample = sample_of(values).cpu().double()
        if not math.isfinite(rms := float(sample.square().mean().sqrt())):
            return {}
        some = sample[:: math.ceil(len(sample) / _MOST_BITS)]
        order = "".join(map(str, (some > some.median()).to(torch.uint8).tolist()))
        key = f"{parameter.path} {list(values.shape)} {values.dtype}"
        sketches[key] = WeightSketch(zlib.crc32(sample.numpy().tobytes()), order, rms)
    return sketches


def is_resumed(now: Sketches, first: Sketches, last: Sketches, is_same_model: bool) -> bool:
    """Returns whether the logged run can have trained these weights.

    `is_same_model` says that this very object was the last to be watched into the folder.
    """
    if not now or not last:
        return True
    if now == last and (now != first or is_same_model):
        return True
    changed = [key for key in now if key in last and now[key] != first.get(key)]
    if any(now[key] == last[key] for key in changed):
        return True
    # A checkpoint from the middle resembles one end of the run, as no fresh random weights do.
    ends = {key: (first.get(key, last[key]), last[key]) for key in changed}
    near = [key for key in changed if _is_between(now[key].rms, *(end.rms for end in ends[key]))]
    return 2 * len(near) >= len(changed) and any(
        _resembles([(now[key], ends[key][end]) for key in near]) for end in (0, 1)
    )


def _is_between(value: float, one: float, other: float) -> bool:
    return min(one, other) / _RMS_SLACK <= value <= max(one, other) * _RMS_SLACK


def _resembles(pairs: list[tuple[WeightSketch, WeightSketch]]) -> bool:
    """Returns whether their elements' orders agree far more often than by chance."""
    varied = [(a.order, b.order) for a, b in pairs if "1" in a.order and "1" in b.order]
    bits = [x == y for one, other in varied for x, y in zip(one, other, strict=False)]
    return 2 * sum(bits) - len(bits) > _DEVIATIONS * math.sqrt(len(bits))
