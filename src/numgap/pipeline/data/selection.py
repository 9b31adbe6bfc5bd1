"""Chooses the samples of a data set for work that needs all of its samples at once."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

from numgap.pipeline.options import Options
from numgap.targets.base import Target

if TYPE_CHECKING:
    from numgap.loading.data.dataset import Dataset
    from numgap.loading.model_spec import ModelSpec
    from numgap.results.comparison import Comparison


def held(spec: ModelSpec, numbers: Sequence[int] = ()) -> ModelSpec:
    """Replaces the data by these samples of it, by default by an even spread."""
    if (data := spec.data) is None:
        return spec
    numbers = numbers or _spread(data)
    note = f"{len(numbers)} of the data's {len(data)} samples were used."
    return dataclasses.replace(
        spec,
        samples=list(data.part(numbers)),
        data=None,
        drawn_from=data,
        notes=(*spec.notes, *[note] * (len(numbers) < len(data))),
    )


def compare_all(spec: ModelSpec, target: Target, options: Options) -> Comparison | None:
    """The result on the whole data set. None if there is none, or if a spread holds all of it."""
    from numgap.pipeline.run import examine

    if spec.data is None or len(_spread(spec.data)) == len(spec.data):
        return None
    return examine(spec, target, dataclasses.replace(options, out=None)).result


def with_wrong_samples(
    spec: ModelSpec,
    whole: Comparison | None,
    numbers: Sequence[int] = (),
    *,
    only_if_urgent: bool = False,
) -> list[int]:
    """The `numbers`, or a spread, and then the samples that are faulty or worst in `whole`.

    With `only_if_urgent`, a mere loss of precision adds none.
    """
    if (data := spec.data) is None or whole is None or whole.data is None:
        return list(numbers)
    # numgap's own samples follow the data's, and are made again.
    wrong = [number for number in whole.data.examined if number < len(data)]
    # One cache holds the calls of one prompt, and a model with state needs every sample in order.
    if data.unroll or len(wrong) == len(data):
        return wrong
    if only_if_urgent and not any(finding.is_urgent for finding in whole.findings):
        wrong = []
    return list(dict.fromkeys([*(numbers or data.spread()), *wrong]))


def _spread(data: Dataset) -> list[int]:
    return [0] if data.unroll else data.spread()
