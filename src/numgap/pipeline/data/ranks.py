"""Divides a data set among the processes of a `torch.distributed` group."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, TypeVar

from numgap.analysis.aggregate.accumulator import Accumulator
from numgap.results import strict_json

T = TypeVar("T")


def own_part(work: Sequence[T], group: Any) -> tuple[Sequence[T], tuple[int, int]]:
    """This rank's work, and its rank among how many."""
    rank, count = (0, 1) if group is None else (group.rank(), group.size())
    return work[rank::count], (rank, count)


def gathered(own: Accumulator, group: Any) -> list[Accumulator]:
    if group is None:
        return [own]
    import torch.distributed

    texts: list[Any] = [None] * group.size()
    torch.distributed.all_gather_object(texts, strict_json.dumps(own, indent=None), group)
    return [strict_json.structure(json.loads(text), Accumulator) for text in texts]
