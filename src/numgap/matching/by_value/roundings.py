"""Carries the other side's integer formats over to the reference graph, as Q/DQ pairs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from numgap.ir.graph import Op, Role
from numgap.ir.qdq import QDQ
from numgap.ir.raw_trace import Counterpart, RawValue, Rounding
from numgap.ir.store import is_dense, keep
from numgap.ir.trace import Kernel
from numgap.matching.by_value.graph_edits import NewQDQ
from numgap.matching.by_value.layouts import Wanted
from numgap.matching.by_value.walk import Walk
from numgap.numerics.metrics import rms
from numgap.numerics.qparams import QParams
from numgap.traversal import reachable

_RELATED, _MOST_LOST, _MOST_GAIN = 0.6, 0.5, 0.03


@dataclass(frozen=True)
class _ActivationQDQ(QDQ):
    fixed: QParams | None = None

    def apply(self, tensor: Tensor) -> Tensor:
        qparams = self.qparams(tensor) if tensor.numel() else None
        return qparams.dequantize(qparams.quantize(tensor.detach())) if qparams else tensor

    def qparams(self, tensor: Tensor) -> QParams:
        return self.fixed or QParams.from_min_max(tensor.detach(), tensor.dim(), 0, 255)


@dataclass(frozen=True, eq=False)
class _StoredQDQ(_ActivationQDQ):
    """A weight as the other side stores it."""

    stored: Tensor | None = None

    def apply(self, tensor: Tensor) -> Tensor:
        assert self.stored is not None
        return self.stored


class Roundings:
    """Collects the Q/DQ pairs that the matched sites of one call show."""

    def __init__(self, walk: Walk) -> None:
        self._walk = walk
        self._owners = {match.value.original: name for name, match in walk.matches.items()}
        self._added: dict[tuple[str, object], NewQDQ] = {}
        self._counts: dict[str, int] = {}
        self.results: dict[str, str] = {}
        """For an operator whose matched tensor is rounded already: the pair that stands for that."""
        self.places: dict[str, Counterpart] = {}
        """For each pair, the part of the other side that it belongs to."""

    @property
    def added(self) -> list[NewQDQ]:
        return list(self._added.values())

    def take_from(self, op: Op, part: Counterpart, kernel: Kernel) -> Kernel:
        """Adds a site's roundings. Returns its kernel, with an allowance for those that are left."""
        if not any(step.rounding for step in part.steps):
            return kernel
        site = list(self._site(op))
        for weight in (weight for weight in part.weights if weight.rounding):
            if not self._add_weight(site, weight, part):
                assert weight.rounding is not None and weight.tensor is not None
                error = _largest_error(weight.tensor, weight.rounding) / (rms(weight.tensor) or 1)
                error = max(min(error / 2, _MOST_LOST), kernel.weight_error)
                kernel = replace(kernel, weights=weight.rounding.name, weight_error=error)
        rounded = (step for step in part.steps if step.rounding and not step.is_constant)
        if inner := [step for step in rounded if not self._add_activation(op, site, step, part)]:
            assert inner[0].rounding is not None
            text = (
                f"The other side rounds to {inner[0].rounding.name} inside it, at {inner[0].name}"
                f"{f' and {len(inner) - 1} more' * (len(inner) > 1)}, so a fault here could not be "
                "told from that."
            )
            kernel = replace(kernel, is_trusted=True, caveat=text, rounds_inside=True)
        return kernel

    def _site(self, op: Op) -> Iterator[Op]:
        walk = self._walk

        def sources(reader: Op) -> Iterator[Op]:
            return (walk.graph.ops[name] for name in reader.inputs if name not in walk.matches)

        return reachable([op], sources)

    def _add_weight(self, site: list[Op], weight: RawValue, part: Counterpart) -> bool:
        is_found = False
        for leaf in (op for op in site if op.role is Role.CONSTANT):
            known = self._added.get((leaf.name, weight.name))
            if qdq := known.qdq if known else _stored_form(leaf.value, weight):
                self._add(leaf, weight.name, qdq, site, part)
                is_found = True
        return is_found

    def _add_activation(self, op: Op, site: list[Op], step: RawValue, part: Counterpart) -> bool:
        """Returns False for a rounding that lies inside one of the reference's operators."""
        walk, rounding = self._walk, step.rounding
        assert rounding is not None
        if rounding.qparams is not None and rounding.qparams.scale.numel() > 1:
            return False
        qdq = _ActivationQDQ("per_tensor", rounding.is_dynamic, fixed=rounding.qparams)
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
            # Its readers on the other side are what a quantizer would have to leave out.
            readers = self._walk.candidates.readers[part.steps[-1]]
            self.places[new.name] = Counterpart((*part.steps, *readers), part.starts)
        return new.name


def _copies_before(value: RawValue) -> Iterator[RawValue]:
    while value.inputs and value.only_rounds:
        value = value.inputs[0].original
        yield value


def _key(rounding: Rounding | None) -> object:
    qparams = rounding and rounding.qparams
    if qparams is None or qparams.scale.numel() > 1:
        return rounding and rounding.is_dynamic
    return qparams.scale.item(), qparams.low.item()


def _same(one: Rounding | None, other: Rounding) -> bool:
    return one is not None and _key(one) == _key(other)


def _stored_form(weight: Tensor, stored: RawValue) -> QDQ | None:
    """Returns the other side's weight in the layout of this one, if it is this one rounded."""
    rounding, given = stored.rounding, stored.tensor
    assert rounding is not None and given is not None
    if not (
        is_dense(weight) and weight.is_floating_point() and 0 < weight.numel() <= given.numel()
    ):
        return None
    for arrange in _arrangements(weight, given):
        rounded = arrange(given).to(weight.dtype)
        lost, size = _rms(rounded - weight), _rms(weight)
        if not lost <= _largest_error(given, rounding) or lost > _MOST_LOST * size > 0:
            continue
        gain = (rounded * weight).mean().item() / size**2 if size else 1.0
        if abs(gain - 1) > max(_MOST_GAIN, 2 * (lost / (size or 1)) ** 2):
            continue
        if (qparams := rounding.qparams) is not None:
            both = (qparams.scale, qparams.zero_point)
            scale, zero = (_thinned(arrange(t.expand(given.shape))) if t.dim() else t for t in both)
            qparams = QParams(scale, zero, qparams.qmin, qparams.qmax)
        else:
            # Rounding to steps of this size would lose as much.
            step = max(lost * math.sqrt(12), 1e-30)
            reach = math.ceil(weight.abs().max().item() / step)
            qparams = QParams(torch.tensor(step), torch.zeros(()), -reach, reach)
        return _StoredQDQ("stored", False, qparams, keep(rounded), format=rounding.name)
    return None


def _arrangements(weight: Tensor, given: Tensor) -> Iterator[Callable[[Tensor], Tensor]]:
    """Yields the likely ways from the other side's weight to this one."""
    for is_turned, is_given_turned in [(False, False), (True, True), (True, False)]:
        if is_turned and not weight.dim() == given.dim() == 2:
            return
        wanted = Wanted(weight.T if is_turned else weight)
        form = given.T if is_given_turned else given
        is_whole = given.numel() == weight.numel()
        fit = wanted.fit(form, _RELATED / 2) if is_whole else wanted.fit_block(form)
        if fit.distance <= _RELATED * wanted.chance or (is_whole and wanted.chance < 0.1):

            def arrange(tensor: Tensor) -> Tensor:
                arranged = fit.layout.apply(tensor.T if is_given_turned else tensor, wanted.shape)  # noqa: B023
                return arranged.T if is_turned else arranged  # noqa: B023

            yield arrange


def _largest_error(weight: Tensor, rounding: Rounding) -> float:
    """The RMS error that the format can give. Quantizers such as GPTQ go beyond half a step."""
    if rounding.qparams is not None:
        return rms(rounding.qparams.scale)
    return weight.abs().max().item() / (2**rounding.bits - 1)


def _rms(tensor: Tensor) -> float:
    return torch.linalg.vector_norm(tensor).item() / math.sqrt(tensor.numel())


def _thinned(tensor: Tensor) -> Tensor:
    """Drops the repeats along each dimension in which nothing changes."""
    for dim in range(tensor.dim()):
        first = tensor.narrow(dim, 0, 1)
        tensor = first if (tensor == first).all() else tensor
    return tensor.clone()
