"""Measures a language model's error by decode step and by layer."""

from __future__ import annotations

import re
from collections.abc import Sequence

from torch import Tensor

from numgap.analysis.aggregate.tasks import TaskSums
from numgap.analysis.padding import Masks, unpadded
from numgap.numerics.closeness import output_snr
from numgap.numerics.metrics import measure
from numgap.results.comparison import Comparison
from numgap.results.workload import DecodeStep

_LAYER = re.compile(r"(?:.*?\.)??\d+(?=\.|$)")
"""A module's path, up to its first number."""


def steps_of(
    result: Comparison,
    reference: Sequence[Sequence[Tensor]],
    target: Sequence[Sequence[Tensor]],
    masks: Masks,
    numbers: Sequence[int],
) -> list[DecodeStep]:
    flowing = (site for site in result.sites if site.kind in ("kernel", "activation"))
    ends = {layer[0]: site for site in flowing if (layer := _LAYER.match(site.module))}
    steps = []
    calls = zip(numbers, reference, target, masks, strict=True)
    for call, (step, right, seen, mask) in enumerate(calls):
        tensors = {layer: result.tensors(site, call) for layer, site in ends.items()}
        layers = {name: measure([(t.reference, t.target)]).snr_db for name, t in tensors.items()}
        sums = TaskSums.of("generate", right[0], seen[0], mask, (0, step))
        snr_db = output_snr(unpadded([right], [mask]), unpadded([seen], [mask]))
        divergence = sums.loss / max(sums.predictions, 1)
        steps.append(DecodeStep(step, snr_db, divergence, sums.first_difference is None, layers))
    return steps
