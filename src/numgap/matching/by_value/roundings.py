"""Carries the other side's integer formats over to the reference graph, as Q/DQ pairs."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import Tensor

from numgap.ir import traits
from numgap.ir.graph import Op, Role
from numgap.ir.qdq import QDQ
from numgap.ir.raw_trace import Counterpart, RawValue, Rounding
from numgap.ir.trace import Kernel
from numgap.matching.by_value.graph_edits import NewQDQ
from numgap.matching.by_value.unrounded import unrounded_error
from numgap.matching.by_value.walk import Walk
from numgap.matching.by_value.weights import MOST_LOST, largest_error, stored_form
from numgap.numerics.metrics import rms
from numgap.numerics.qparams import QParams
from numgap.traversal import reachable

_USUAL_ERROR = 0.02
"""What 8 bits take from an activation whose range is unknown."""


@dataclass(frozen=True)
class _ActivationQDQ(QDQ):
    fixed: QParams | None = None

    def apply(self, tensor: Tensor) -> Tensor:
        qparams = self.qparams(tensor) if tensor.numel() else None
        return qparams.dequantize(qparams.quantize(tensor.detach())) if qparams else tensor

    def qparams(self, tensor: Tensor) -> QParams:
        return self.fixed or QParams.from_min_max(tensor.detach(), tensor.dim(), 0, 255)


class Roundings:
    """Collects the Q/DQ pairs that the matched sites of one call show."""

    def __init__(self, walk: Walk) -> None:
        self._walk = walk
        self._owners = {match.value.original: name for name, match in walk.matches.items()}
        self._added: dict[tuple[str, object], NewQDQ] = {}
        self._counts: dict[str, int] = {}
        self.results: dict[str, str] = {}
        """For an operator whose matched tensor is rounded already: the pair that does so."""
        self.places: dict[str, Counterpart] = {}
        """For each pair, the part of the other side that it belongs to."""

    @property
    def added(self) -> list[NewQDQ]:
        return list(self._added.values())

    def take_from(self, op: Op, part: Counterpart, kernel: Kernel) -> Kernel:
        """Adds a site's roundings. Returns its kernel, with an allowance for those left."""
        if not any(step.rounding for step in part.steps):
            return kernel
        site = list(self._site(op))
        for weight in (weight for weight in part.weights if weight.rounding):
            if not self._add_weight(site, weight, part):
                assert weight.rounding is not None and weight.tensor is not None
                error = largest_error(weight.tensor, weight.rounding) / (rms(weight.tensor) or 1)
                error = max(min(error / 2, MOST_LOST), kernel.weight_error)
                name = weight.rounding.name if weight.tensor.dim() > 1 else kernel.weights
                kernel = replace(kernel, weights=name, weight_error=error)
        if kernel.operands and any(map(traits.is_recurrent, site)):
            text = (
                f"The other side takes {kernel.operands} at each of its steps, so a fault here "
                "could not be told from that."
            )
            kernel = replace(kernel, is_trusted=True, caveat=text, inner_error=_USUAL_ERROR)
        rounded = (step for step in part.steps if step.rounding and not step.is_constant)
        if inner := [step for step in rounded if not self._add_activation(op, site, step, part)]:
            # Constants that have no pair stay rounded in that run.
            error = unrounded_error(self._walk, site, part)
            if error > _USUAL_ERROR + 4 * kernel.weight_error:
                return kernel
            assert inner[0].rounding is not None
            doubt = ", so a fault here could not be told from that" * math.isnan(error)
            text = (
                f"The other side rounds to {inner[0].rounding.name} inside it, at {inner[0].name}"
                f"{f' and {len(inner) - 1} more' * (len(inner) > 1)}{doubt}."
            )
            kernel = replace(
                kernel,
                is_trusted=True,
                caveat=text,
                inner_error=math.hypot(*map(_relative_error, inner)),
            )
        return kernel

    def _site(self, op: Op) -> Iterator[Op]:
        walk = self._walk

        def sources(reader: Op) -> Iterator[Op]:
            return (walk.graph.ops[name] for name in reader.inputs if name not in walk.matches)

        return reachable([op], sources)

    def _add_weight(self, site: list[Op], weight: RawValue, part: Counterpart) -> bool:
        is_found = False
        for leaf in (op for op in site if op.role is Role.CONSTANT):
            if qdq := stored_form(self._walk.graph, leaf, weight):
                self._add(leaf, weight.name, qdq, site, part)
                is_found = True
        return is_found

    def _add_activation(self, op: Op, site: list[Op], step: RawValue, part: Counterpart) -> bool:
        """Returns False for a rounding that lies inside one of the reference's operators."""
        walk, rounding = self._walk, step.rounding
        assert rounding is not None
        if not (rounding.is_dynamic or (rounding.qparams and rounding.qparams.scale.numel() == 1)):
            return False
        qdq = _ActivationQDQ(
            "per_tensor", rounding.is_dynamic, rounding.qparams, format=rounding.name
        )
        source = step
        while source.inputs and source.only_rounds and _same(source.rounding, rounding):
            source = source.inputs[0].original
            if source.rounding and _same(source.rounding, rounding) and source in self._owners:
                return True
            if source in self._owners and self._owners[source] != op.name:
                owner = walk.graph.ops[self._owners[source]]
                self._add(owner, _key(rounding), qdq, site, Counterpart((step,), (source,)))
                return True
        if op.role is Role.OUTPUT or step is not part.steps[-1].original:
            last = part.steps[-1].original
            return _same(last.rounding, rounding) and step in _copies_before(last)
        self.results[op.name] = self._add(op, "result", qdq, walk.graph.users[op.name], part)
        return True

    def _add(self, source: Op, key: object, qdq: QDQ, site: list[Op], part: Counterpart) -> str:
        if (source.name, key) not in self._added:
            count = self._counts[source.name] = self._counts.get(source.name, 0) + 1
            name = f"{source.name}:qdq{count if count > 1 else ''}"
            self._added[source.name, key] = NewQDQ(name, source, qdq)
            self.places[name] = part
        new = self._added[source.name, key]
        new.readers.update(op.name for op in site if source.name in op.inputs)
        if key != "result" and not source.is_constant:
            # Its readers on the other side, and the maker of a static one, are what
            # a quantizer would have to leave out.
            readers = self._walk.candidates.readers[part.steps[-1]]
            makers = part.starts if not qdq.is_dynamic else ()
            self.places[new.name] = Counterpart((*makers, *part.steps, *readers))
        return new.name


def _relative_error(step: RawValue) -> float:
    qparams = step.rounding.qparams if step.rounding else None
    if qparams is None or step.tensor is None or not (size := rms(step.tensor)):
        return _USUAL_ERROR
    return rms(qparams.scale) / math.sqrt(12) / size


def _copies_before(value: RawValue) -> Iterator[RawValue]:
    while value.inputs and value.only_rounds:
        value = value.inputs[0].original
        yield value


def _key(rounding: Rounding | None) -> object:
    qparams = rounding.qparams if rounding else None
    if qparams is None or qparams.scale.numel() > 1:
        return rounding and rounding.is_dynamic
    return qparams.scale.item(), qparams.low.item()


def _same(one: Rounding | None, other: Rounding) -> bool:
    return one is not None and _key(one) == _key(other)
