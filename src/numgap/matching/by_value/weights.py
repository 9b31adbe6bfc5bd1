"""Pairs the other side's quantized weights with the reference's float ones."""

from __future__ import annotations

import functools
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from numgap.ir import traits
from numgap.ir.graph import Op, ReferenceGraph, Role
from numgap.ir.qdq import QDQ
from numgap.ir.raw_trace import RawTrace, RawValue, Rounding
from numgap.ir.store import is_dense, keep
from numgap.matching.by_value.layouts import Layout, Wanted
from numgap.numerics.metrics import rms
from numgap.numerics.qparams import QParams

MOST_LOST = 0.5
"""No usable format loses more of a weight, by RMS."""
_RELATED, _MOST_GAIN, _MOST_TRIED, _SAMPLED = 0.6, 0.03, 16, 256

_Arrange = Callable[[Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class StoredQDQ(QDQ):
    """A weight as the other side stores it."""

    stored: Tensor
    _qparams: QParams

    def apply(self, tensor: Tensor) -> Tensor:
        return self.stored

    def qparams(self, tensor: Tensor) -> QParams:
        return self._qparams


_known = weakref.WeakKeyDictionary[RawValue, dict[str, StoredQDQ | None]]()
"""What each weight was found to be, by the reference's path. Every call asks again."""


def pair_weights(graph: ReferenceGraph, trace: RawTrace) -> dict[str, tuple[RawValue, StoredQDQ]]:
    """Pairs the weights that have one reader, where the other side has them in about that order."""
    free: dict[int, dict[RawValue, None]] = defaultdict(dict)
    for weight in (each.original for value in trace.values for each in value.inputs):
        if weight.is_constant and weight.rounding and weight.tensor is not None:
            free[weight.tensor.numel()][weight] = None
    pairs = {}
    for op in graph.with_role(Role.CONSTANT) if free else ():
        if is_dense(op.value) and len(graph.users[op.name]) == 1:
            same = free[op.value.numel()]
            for weight in list(same)[:_MOST_TRIED]:
                if qdq := stored_form(graph, op, weight):
                    pairs[op.name] = weight, qdq
                    del same[weight]
                    break
    return pairs


def stored_form(graph: ReferenceGraph, op: Op, weight: RawValue) -> StoredQDQ | None:
    """Returns the other side's weight in the layout of this constant, if it is that one rounded."""
    known = _known.setdefault(weight, {}) if op.attribute else {}
    if op.attribute not in known:
        forms = (
            _checked(op.value, gain, weight, arrange)
            for gain in _gains(graph, op)
            for arrange in _arrangements(op.value if gain is None else op.value * gain, weight)
        )
        known[op.attribute] = next(filter(None, forms), None)
    return known[op.attribute]


def largest_error(weight: Tensor, rounding: Rounding) -> float:
    """The RMS error that the format can give. Quantizers such as GPTQ go beyond half a step."""
    if rounding.qparams is not None:
        return rms(rounding.qparams.scale)
    return weight.abs().max().item() / (2**rounding.bits - 1)


def _gains(graph: ReferenceGraph, weight: Op) -> Iterator[Tensor | None]:
    """Yields None, and then the factors by which a batch norm would be folded into the weight."""
    yield None
    later = [user for layer in graph.users[weight.name] for user in graph.users[layer.name]]
    if len(later) == 1 and traits.short_name(later[0]) == "batch_norm":
        given = later[0].named_arguments()
        scale, variance = (
            ref and graph.ops[ref.name].value for ref in (given["weight"], given["running_var"])
        )
        if is_dense(variance) and len(variance) == len(weight.value):
            gain = (variance + given["eps"]).rsqrt() * (1 if scale is None else scale)
            yield gain.where(gain != 0, 1e-20).view(-1, *[1] * (weight.value.dim() - 1))


def _arrangements(own: Tensor, weight: RawValue) -> Iterator[_Arrange]:
    """Yields the likely ways from the other side's weight to the reference's."""
    given = weight.tensor
    assert given is not None
    if not (is_dense(own) and own.is_floating_point() and 0 < own.numel() <= given.numel()):
        return
    # Rotary pairs are reordered along the rows, and a layout does that in the last dimension.
    for turns in [(False, False), (True, True), (True, False)][
        : 3 if own.dim() == given.dim() == 2 else 1
    ]:
        wanted, form = Wanted(own.T if turns[0] else own), given.T if turns[1] else given
        is_whole = given.numel() == own.numel()
        fit = wanted.fit(form, _RELATED / 2) if is_whole else wanted.fit_block(form)
        is_unclear = is_whole and (wanted.chance < 0.1 or _is_coarse(own, weight))
        if fit.distance <= _RELATED * wanted.chance or is_unclear:
            yield functools.partial(_arranged, fit.layout, wanted.shape, turns)


def _is_coarse(own: Tensor, weight: RawValue) -> bool:
    """Whether an outlier makes the steps so wide that rounding leaves most values no likeness."""
    assert weight.rounding is not None and weight.tensor is not None
    some = own.flatten()[:: 1 + own.numel() // _SAMPLED]
    has_scales = weight.rounding.qparams is not None
    return has_scales and largest_error(weight.tensor, weight.rounding) > some.abs().median().item()


def _arranged(
    layout: Layout, shape: tuple[int, ...], turns: tuple[bool, bool], tensor: Tensor
) -> Tensor:
    arranged = layout.apply(tensor.T if turns[1] else tensor, shape)
    return arranged.T if turns[0] else arranged


def _checked(
    own: Tensor, folded: Tensor | None, weight: RawValue, arrange: _Arrange
) -> StoredQDQ | None:
    own = own if folded is None else own * folded
    rounding, given = weight.rounding, weight.tensor
    assert rounding is not None and given is not None
    rounded = arrange(given).to(own.dtype).contiguous()
    lost, size = _rms(rounded - own), _rms(own)
    if not lost <= largest_error(given, rounding) or lost > MOST_LOST * size > 0:
        return None
    gain = (rounded * own).mean().item() / size**2 if size else 1.0
    if abs(gain - 1) > max(_MOST_GAIN, 2 * (lost / (size or 1)) ** 2):
        return None
    if (qparams := rounding.qparams) is not None:
        both = (qparams.scale, qparams.zero_point)
        scale, zero = (_thinned(arrange(t.expand(given.shape))) if t.dim() else t for t in both)
        qparams = QParams(scale, zero, qparams.qmin, qparams.qmax)
    else:
        # Rounding to steps of this size would lose as much.
        step = max(lost * math.sqrt(12), size * 1e-9, 1e-30)
        reach = math.ceil(own.abs().max().item() / step)
        qparams = QParams(torch.tensor(step), torch.zeros(()), -reach, reach)
    if folded is not None:
        rounded = rounded / folded
        # A negative factor mirrors the range.
        zero = qparams.zero_point.where(
            folded > 0, qparams.qmin + qparams.qmax - qparams.zero_point
        )
        qparams = QParams(qparams.scale / folded.abs(), zero, qparams.qmin, qparams.qmax)
    return StoredQDQ("stored", False, keep(rounded), qparams, format=rounding.name)


def _rms(tensor: Tensor) -> float:
    return torch.linalg.vector_norm(tensor).item() / math.sqrt(tensor.numel())


def _thinned(tensor: Tensor) -> Tensor:
    """Drops the repeats along each dimension in which nothing changes."""
    for dim in range(tensor.dim()):
        first = tensor.narrow(dim, 0, 1)
        tensor = first if (tensor == first).all() else tensor
    return tensor.clone()
