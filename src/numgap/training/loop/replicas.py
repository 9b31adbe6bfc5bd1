"""Notices parameters that several ranks should hold alike, and that have drifted apart."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import nn

from numgap.numerics.statistics.passes import Pending, start_summary
from numgap.numerics.statistics.summary import Summary
from numgap.results.training.rows import TrainingEvent
from numgap.training import shards
from numgap.training.loop.parameters import ModelParameters, NamedParameter, finished, local_values
from numgap.training.ranks import Ranks

_EVERY = 20
_FROM_WRAPPER = "wrapped"


class ReplicaCheck:
    """Parameters are replicas if DDP or their DTensors say so, or if they began equal."""

    def __init__(self, parameters: ModelParameters, ranks: Ranks) -> None:
        self._parameters, self._ranks = parameters, ranks
        self._first: dict[str, Pending] | None = None
        self._agreed_at: int | None = None
        self._is_on = len(ranks.members) > 1

    def before_update(self) -> None:
        if self._is_on and self._first is None:
            self._first = {key: pending for key, _, pending in self._summaries()}

    def message(self, step: int, is_logged: bool) -> list[Any] | None:
        """Returns each parameter's name, what it is a replica of, and its sums."""
        if not self._is_on or self._first is None or not (is_logged or step % _EVERY == 0):
            return None
        first, found = finished(self._first), list(self._summaries())
        now = finished({key: pending for key, _, pending in found})
        are_declared = any(
            isinstance(model, nn.parallel.DistributedDataParallel)
            for model in (getattr(m, "_orig_mod", m) for m in self._parameters.models)
        ) or any(shards.is_distributed(parameter.tensor) for _, parameter, _ in found)
        return [
            [p.layer, p.label("weight"), f"{key} {start}", _sums(now[key])]
            for key, p, _ in found
            if (start := _FROM_WRAPPER if are_declared else _start(first.get(key)))
            and math.isfinite(now[key].m2)
        ]

    def event(self, step: int, messages: Mapping[int, Sequence[Any]]) -> TrainingEvent | None:
        """Takes each rank's message."""
        held: dict[tuple[str, str, str], dict[str, int]] = defaultdict(dict)
        for rank, message in messages.items():
            for layer, tensor, key, sums in message:
                held[layer, tensor, key].setdefault(sums, rank)
        apart = {place: list(ranks.values()) for place, ranks in held.items() if len(ranks) > 1}
        if not apart:
            self._agreed_at = step if messages else self._agreed_at
            return None
        self._is_on = False
        (layer, tensor, key), (one, other, *_) = next(iter(apart.items()))
        count = len({place[:2] for place in apart}) - 1
        parts = [
            f"Ranks {one} and {other} hold different values of it"
            + (f", and of {count} more parameter{'s' * (count > 1)}." if count else "."),
            f"They agreed at step {self._agreed_at}." * (self._agreed_at is not None),
            "Look for a gradient that is not reduced, as under no_sync() or through `.module`, and "
            "for an update that one rank skips or clips differently.",
            "They began equal, so they are taken for replicas." * (not key.endswith(_FROM_WRAPPER)),
        ]
        return TrainingEvent("replicas_differ", step, layer, tensor, " ".join(filter(None, parts)))

    def _summaries(self) -> Iterator[tuple[str, NamedParameter, Pending]]:
        parameters = [p for p in self._parameters.current() if p.tensor.requires_grad]
        has_meshes = any(shards.is_distributed(p.tensor) for p in parameters)
        for parameter in parameters:
            tensor: Any = parameter.tensor
            # DDP's mark, and Megatron's, for the experts that each rank has of its own.
            is_own = getattr(tensor, "_ddp_ignored", False) or not getattr(
                tensor, "allreduce", True
            )
            if is_own or (values := local_values(tensor)) is None:
                continue
            shard = [] if has_meshes else [self._ranks.rank - self._ranks.first_peer]
            if shards.is_distributed(tensor):
                places = zip(tensor.placements, tensor.device_mesh.get_coordinate(), strict=True)
                shard = [index for placement, index in places if not placement.is_replicate()]
            yield f"{parameter.path} {shard}", parameter, start_summary(values, ())


def _sums(summary: Summary) -> str:
    return repr((summary.total, summary.m2))


def _start(summary: Summary | None) -> str | None:
    """Equal constants, such as biases of zero, say nothing about who shares them."""
    return _sums(summary) if summary and summary.m2 else None
