"""Hypotheses in which the other side has other weights."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from numgap.analysis.explain.explanation import Explanation
from numgap.analysis.explain.hypotheses import channels
from numgap.analysis.explain.hypotheses.simulation import FaultSimulator, Guess, Guesses
from numgap.ir import traits
from numgap.ir.graph import Op, Role
from numgap.ir.raw_trace import RawValue
from numgap.ir.store import is_dense
from numgap.numerics.metrics import rms
from numgap.traversal import reachable

_MOST_WEIGHTS, _MOST_OTHERS, _MOST_FUSED, _MOST_CHANNELS = 24, 96, 4, 8192
_FEW_LAYERS, _MOST_UNSEEN = 3, 12
_SAME, _QUANTIZED = 0.005, 0.5
"""The relative difference between two copies of a weight: in a 16-bit format, and in any."""
_ALIKE = 0.4
"""The cosine that unrelated weights stay below."""
_UNRELATED = "has nothing of {}. Check that it is loaded"


class _Other(NamedTuple):
    """What the other side may have in place of a weight."""

    kind: str
    text: str
    tensor: Tensor


def rearranged(site: FaultSimulator) -> Guesses:
    for op in _suspects(site):
        yield from (_blaming(site, op, other) for other in _rearrangements(site, op))


def exchanged(site: FaultSimulator) -> Guesses:
    """Tries each of the model's other weights of the same shape."""
    own = _suspects(site)
    for first, second in itertools.combinations(own, 2):
        one, other = site.actual[first.name], site.actual[second.name]
        if one.shape == other.shape:
            text = f"The other side has {_name(site, first)} and {_name(site, second)} swapped."
            explanation = _blaming(site, first, _Other("swapped", text, other))[0]
            yield explanation, site.guess(inputs={first.name: other, second.name: one})
    for op in own:
        offered = [_sampled(form) for _, form in _offered(site, site.actual[op.name])]
        for substitute in _substitutes(site, op):
            if not offered or any(_is_near(_sampled(substitute.tensor), form) for form in offered):
                yield _blaming(site, op, substitute)


def _rearrangements(site: FaultSimulator, op: Op) -> Iterator[_Other]:
    for how, tensor in _variants(site.actual[op.name]):
        yield _Other(how, f"On the other side, {_name(site, op)} {how}.", tensor)


def _substitutes(site: FaultSimulator, op: Op) -> Iterator[_Other]:
    graph, like = site.measurement.graph, site.actual[op.name]
    held = (o for o in graph.with_role(Role.CONSTANT) if o.attribute and is_dense(o.value))
    alike = [o for o in held if o.value.shape == like.shape and o.value.dtype == like.dtype]
    alike.sort(key=lambda other: abs(graph.position[other.name] - graph.position[op.name]))
    for other in (o for o in alike[:_MOST_OTHERS] if o.attribute != _name(site, op)):
        text = f"The other side uses {other.attribute} in place of {_name(site, op)}."
        yield _Other("another weight", text, other.value)


def replaced(site: FaultSimulator) -> Guesses:
    """Puts the other side's own weights in: each alone, and then all that are not the model's."""
    lacking: dict[str, Tensor] = {}
    for op in _suspects(site):
        like = site.actual[op.name]
        offered = sorted(_offered(site, like), key=lambda pair: not _is_whole(pair[0], like))
        # One that is nearly the same may differ in a few values.
        near = [pair for pair in offered if _is_same(like, pair[1])]
        for value, tensor in near or offered:
            how = _relation(like, tensor)
            other = _Other(
                how, f"The other side's {value.name} {how.format(_name(site, op))}.", tensor
            )
            if value.rounding and like.dim() > 1:
                # Once rounded, it fits better than the weight that it was made of.
                known = itertools.chain(_rearrangements(site, op), _substitutes(site, op))
                alike = (
                    each for each in known if _is_near(_sampled(each.tensor), _sampled(tensor))
                )
                other = next(alike, other)._replace(tensor=tensor)
            yield _blaming(site, op, other, value)
            is_used = any(tensor.data_ptr() == used.data_ptr() for used in lacking.values())
            lacking |= {} if op.name in lacking or is_used or near else {op.name: tensor}
    if len(lacking) > 1:
        first = site.measurement.graph.ops[next(iter(lacking))]
        *most, last = (_name(site, site.measurement.graph.ops[name]) for name in lacking)
        listed = f"{', '.join(most)} and {last}"
        text = f"The other side has other values for {listed}. Check that they are loaded."
        yield (
            _blaming(site, first, _Other(_UNRELATED, text, lacking[first.name]))[0],
            site.guess(inputs=lacking),
        )


def permuted_rows(site: FaultSimulator) -> Guesses:
    """Finds for each of the result's channels the one that it follows, whatever the biases."""
    layers = [op for op in site.computing if traits.has_weights(op)]
    if len(layers) != 1 or site.seen.shape != site.actual[layers[0].name].shape:
        return
    dim = 1 if "conv" in traits.short_name(layers[0]) else -1
    right, seen = (
        t.double().movedim(dim, -1).reshape(-1, t.shape[dim]) for t in (site.expected, site.seen)
    )
    if len(right) < 8 or right.shape[1] > _MOST_CHANNELS:
        return
    x, y = right - right.mean(0), seen - seen.mean(0)
    order = (F.normalize(y, dim=0).T @ F.normalize(x, dim=0)).abs().argmax(1)
    # A channel that never changes follows none.
    varies = x.any(0) & y.any(0)
    if (order != torch.arange(len(order)))[varies].sum() > 1:
        x = x[:, order]
        lines = x * ((x * y).sum(0) / x.square().sum(0)).nan_to_num() + seen.mean(0)
        guess = lines.view(site.seen.movedim(dim, -1).shape).movedim(-1, dim).to(site.seen.dtype)
        text = (
            f"On the other side, the rows of the {traits.short_name(layers[0])}'s weight are in "
            "another order."
        )
        yield Explanation("weights", text, culprit=layers[0]), lambda: guess


def other_channels(site: FaultSimulator) -> Guesses:
    for explanation, guess in channels.other_channels(site):
        yield dataclasses.replace(explanation, cause="weights"), guess


def missing(site: FaultSimulator) -> Explanation | None:
    """Blames the one layer whose weight the other side lacks, where it has all the others."""
    own = [op for op in _weights(site) if site.actual[op.name].dim() > 1]
    lacking = [op for op in own if not _holder(site, site.actual[op.name])]
    if len(own) < 2 or len(lacking) != 1:
        return None
    text = (
        f"The other side has the other weights of these operators, but none with the values of "
        f"{_name(site, lacking[0])}."
    )
    return Explanation("weights", text, culprit=_reader(site, lacking[0]))


def unrelated(site: FaultSimulator) -> Explanation | None:
    """Finds several layers whose weights the other side has in shape, but not in value."""
    own = [op for op in _weights(site) if site.actual[op.name].dim() > 1]
    for op in own:
        weight = _sampled(site.actual[op.name])
        forms = [_sampled(form) for _, form in _offered(site, site.actual[op.name])]
        if not forms or any(F.cosine_similarity(weight, form, 0).abs() > _ALIKE for form in forms):
            return None
    if len(own) < 2:
        return None
    graph = site.measurement.graph
    first = min(own, key=lambda op: graph.position[_reader(site, op).name])
    text = (
        f"From {_name(site, first)} on, none of the other side's weights resembles one of the "
        "model's. Check that they are loaded."
    )
    return Explanation("weights", text, culprit=_reader(site, first))


def _variants(weight: Tensor) -> Iterator[tuple[str, Tensor]]:
    for first, second in itertools.combinations(range(weight.dim()), 2):
        turned = weight.transpose(first, second)
        which = f" in its dimensions {first} and {second}" * (weight.dim() > 2)
        if turned.shape == weight.shape:
            yield f"is transposed{which}", turned
        elif min(weight.shape[first], weight.shape[second]) > 1:
            text = f"is reshaped where it should be transposed{which}"
            yield text, turned.reshape(weight.shape)
            yield text, weight.reshape(turned.shape).transpose(first, second)
    if weight.dim() > 2:
        yield "has its kernel flipped", weight.flip(list(range(2, weight.dim())))
        last = weight.movedim(1, -1)
        yield "is read as if its channels came last", last.reshape(weight.shape)
    yield "is all zeros, as if it were left out or never loaded", torch.zeros_like(weight)
    if weight.dim() == 1:
        yield "is all ones, as if it were left out or never loaded", torch.ones_like(weight)
        yield "is larger by 1", weight + 1
        yield "is smaller by 1", weight - 1


def _relation(own: Tensor, other: Tensor) -> str:
    """Returns a phrase with a gap for the weight's name."""
    if 0 < (count := int((own != other).sum())) < own.numel() / 4:
        return f"differs from {{}} in {count:,} of its {own.numel():,} values"
    if _is_same(own.flatten().sort()[0], other.flatten().sort()[0]):
        if own.dim() > 1 and _is_same(own.flatten(1).sort(0)[0], other.flatten(1).sort(0)[0]):
            return "is {} with its rows in another order"
        if own.dim() > 1 and _is_same(own.sort(1)[0], other.sort(1)[0]):
            return "is {} with its columns in another order"
        return "has the values of {} in another order"
    gain = (own * other).sum().item() / max(own.square().sum().item(), 1e-30)
    if _is_same(own * gain, other) and abs(gain - 1) > 1e-3:
        return f"is {{}} times {gain:.4g}"
    apart, cosine = rms(other - own) / (rms(own) or 1), gain * rms(own) / (rms(other) or 1)
    if apart < 0.5 or (cosine > _ALIKE and own.dim() > 1):
        return f"differs from {{}} by {apart:.2%}, as that of another checkpoint would"
    return _UNRELATED


def _weights(site: FaultSimulator) -> list[Op]:
    """The site's weights, the largest first."""
    ops = (site.measurement.graph.ops[name] for name in site.subgraph.inputs)
    held = [op for op in ops if op.is_weight_qdq or (op.role is Role.CONSTANT and op.attribute)]
    floats = [op for op in held if is_dense(t := site.actual[op.name]) and t.is_floating_point()]
    used = [op for op in floats if site.actual[op.name].dim() and not _reader(site, op).is_constant]
    return sorted(used, key=lambda op: -site.actual[op.name].numel())[:_MOST_WEIGHTS]


def _suspects(site: FaultSimulator) -> list[Op]:
    """In a site of many layers, those weights that the other side lacks, if it shows any."""
    own = _weights(site)
    if sum(map(traits.has_weights, site.computing)) <= _FEW_LAYERS:
        return own
    lacking = [op for op in own if not _holder(site, site.actual[op.name])]
    return lacking if len(lacking) < len(own) else own[:_MOST_UNSEEN]


def _reader(site: FaultSimulator, weight: Op) -> Op:
    """The first of the site's operators that computes with the weight."""
    users = site.measurement.graph.users
    members = set(site.subgraph.ops)
    later = reachable([weight], lambda op: (user for user in users[op.name] if user in members))
    return next((op for op in later if op is not weight and not _only_moves(op)), site.subgraph.end)


def _only_moves(op: Op) -> bool:
    return op.is_constant and (traits.is_exact(op) or not traits.is_product(op))


def _name(site: FaultSimulator, op: Op) -> str:
    return (site.measurement.graph.ops[op.inputs[0]] if op.qdq else op).attribute


def _offered(site: FaultSimulator, like: Tensor) -> Iterator[tuple[RawValue, Tensor]]:
    """Yields the other side's weights, or their blocks of rows, in this shape."""
    assert site.other is not None
    # The model may have one fused projection where the other side has several.
    parts = [w for w in site.other.weights if _is_part(w.tensor, like)]
    if 1 < len(parts) <= _MOST_FUSED:
        for order in itertools.permutations(parts):
            whole = torch.cat([part.tensor for part in order if part.tensor is not None]).to(
                like.dtype
            )
            yield from [(parts[0], whole)] if whole.shape == like.shape else ()
    for value in site.other.weights:
        assert value.tensor is not None
        given = value.tensor.to(like.dtype) if value.tensor.is_floating_point() else None
        if given is None or not given.dim():
            continue
        for form in [given, given.T] if given.dim() == like.dim() == 2 else [given]:
            if form.squeeze().shape == like.squeeze().shape:
                yield value, form.reshape(like.shape)
            elif form.dim() == like.dim() + 1 and form.shape[1:] == like.shape:
                yield from ((value, part) for part in form)
            elif form.shape[1:] == like.shape[1:] and len(form) > (rows := len(like)):
                starts = {*range(0, len(form) - rows + 1, rows), *range(len(form) - rows, 0, -rows)}
                yield from ((value, form[start : start + rows]) for start in sorted(starts)[:8])
        count, rest = divmod(given.numel(), like.numel())
        if not rest and count <= _MOST_FUSED and given.dim() > like.dim() and like.dim() <= 2:
            # The dimensions may be split by head.
            for part in given.reshape(count, -1):
                yield value, part.view(like.shape)
                yield from [(value, part.view(like.shape[::-1]).T)] if like.dim() == 2 else ()
        if like.dim() == 4 and given.dim() == 4 and given.shape != like.shape:
            orders = ((3, 2, 0, 1), (0, 3, 1, 2))
            forms = (given.permute(order) for order in orders)
            yield from ((value, form) for form in forms if form.shape == like.shape)


def _is_whole(value: RawValue, like: Tensor) -> bool:
    return value.tensor is not None and value.tensor.numel() == like.numel()


def _is_part(tensor: Tensor | None, like: Tensor) -> bool:
    if tensor is None or not tensor.is_floating_point() or not tensor.dim():
        return False
    return (
        tensor.dim() == like.dim()
        and tensor.shape[1:] == like.shape[1:]
        and len(tensor) < len(like)
    )


def _holder(site: FaultSimulator, weight: Tensor) -> RawValue | None:
    return next((value for value, form in _offered(site, weight) if _is_same(weight, form)), None)


def _is_same(one: Tensor, other: Tensor) -> bool:
    return _is_near(_sampled(one), _sampled(other), _SAME)


def _is_near(one: Tensor, other: Tensor, apart: float = _QUANTIZED) -> bool:
    return bool((one - other).norm() <= apart * one.norm())


def _sampled(tensor: Tensor) -> Tensor:
    return tensor.take(torch.arange(0, tensor.numel(), tensor.numel() // 512 | 1)).float()


def _blaming(
    site: FaultSimulator, weight: Op, other: _Other, value: RawValue | None = None
) -> tuple[Explanation, Guess]:
    culprit, value = _reader(site, weight), value or _holder(site, other.tensor)
    explanation = Explanation(
        "weights", other.text, culprit=culprit, mistake=(other.kind,), other_weight=value
    )
    return explanation, site.guess(inputs={weight.name: other.tensor})
