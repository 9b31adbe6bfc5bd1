"""Hypotheses about attention: its mask, its scale, its heads and its rotary positions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from numgap.analysis.explain.explanation import Explanation
from numgap.analysis.explain.hypotheses.arguments import fitted, with_arguments
from numgap.analysis.explain.hypotheses.simulation import FaultSimulator, Guess, Guesses
from numgap.ir import traits
from numgap.ir.graph import Op, Role, Values
from numgap.ir.store import is_dense
from numgap.numerics.closeness import MASK

_SDPA = "scaled_dot_product_attention"
_ATTENTION = (_SDPA, "softmax", "masked_fill", "where")
_BASES = (1e2, 1e3, 5e3, 1e4, 2e4, 5e4, 1e5, 5e5, 1e6, 5e6, 1e7, 1e8)

_Masking = Callable[[Tensor], Tensor]
"""From the positions that the model attends to, to those that the other side does."""


def other_mask(site: FaultSimulator) -> Guesses:
    masks: dict[str, _Masking] = {
        "has no mask here, so every position sees all others": torch.ones_like,
        "lets each position see later ones: it has no causal mask": lambda m: _keys(m),
        "has a causal mask, and the model has none": lambda m: m & _causal(m, 0),
        "lets each position see the next one too": lambda m: _keys(m) & _causal(m, 1),
        "has the causal mask alone, without the padding or the window": lambda m: _causal(m, 0),
        "masks the earlier positions, and not the later ones": lambda m: _causal(m, 0).mT,
        "has the mask inverted": lambda m: ~m,
    }
    for op in site.subgraph.calls:
        if op.is_constant or not _is_masked_here(site, op):
            continue
        for text, masking in masks.items():
            explanation = _blaming(op, f"The other side {text}.", _ATTENTION)
            yield explanation, site.guess(op, functools.partial(_masked, site, op, masking))


def other_scale(site: FaultSimulator) -> Guesses:
    for op in (op for op in site.suspects if traits.short_name(op) == _SDPA):
        width = site.values[op.inputs[0]].shape[-1]
        own = op.named_arguments().get("scale") or width**-0.5

        def guess(scale: float, op: Op = op) -> Guess:
            return site.guess(op, with_arguments(op, {"scale": scale}).apply)

        if (scale := fitted(site, guess, own, (1.0, 1 / width))) is not None:
            text = f"The other side scales the attention's scores by {scale:.4g}, not {own:.4g}."
            yield _blaming(op, text, (_SDPA, "mul", "div"), scale), guess(scale)


def other_heads(site: FaultSimulator) -> Guesses:
    """Grouped-query attention repeats each key head in place, or all of them in turn."""
    changes = {op: how for op in site.subgraph.calls if (how := _other_repetition(site, op))}
    if changes:
        text = (
            "The other side repeats the key and value heads in another order: one tiles them all, "
            "where the other repeats each in place."
        )
        named = ("repeat", "repeat_interleave", "expand", "tile", "cat")
        yield _blaming(next(iter(changes)), text, named), site.guess_with(changes)


def other_base(site: FaultSimulator) -> Guesses:
    """The frequencies of rotary or sinusoidal positions fall by a constant factor."""
    for op, own in _frequencies(site):
        speeds = site.values[op.name]

        def guess(exponent: float, op: Op = op, own: float = own, speeds: Any = speeds) -> Guess:
            other = speeds.double().pow(exponent / math.log(own)).to(speeds.dtype)
            return site.guess_value(op, other)

        def with_base(base: float, guess: Callable[[float], Guess] = guess) -> Guess:
            return guess(math.log(max(base, 1.01)))

        if (base := fitted(site, with_base, own, _BASES)) is not None:
            text = f"The rotary angles are those of the base {base:.10g}, not {own:.10g}."
            if traits.short_name(_rotation(site)) != "mul":
                text = text.replace("rotary angles", "positions' frequencies")
            yield _blaming(_rotation(site), text, (), base), with_base(base)


def other_pairs(site: FaultSimulator) -> Guesses:
    """Rotary positions pair each channel with its neighbour, or with one half a head away."""
    if not any(_frequencies(site)):
        return
    graph = site.measurement.graph
    rotated = [name for name in site.subgraph.inputs if _rotation_of(site, graph.ops[name])]
    text = (
        "The other side pairs other channels in its rotary positions: one takes neighbours, and "
        "the other the two halves of a head. Reorder the rows of the query's and the key's "
        "weights to suit."
    )
    for head in _head_sizes(site):
        for pairs in ((head // 2, 2), (2, head // 2)):
            if any(site.values[name].shape[-1] % head for name in rotated):
                continue
            inputs = {name: _reordered(site.values[name], pairs) for name in rotated}
            guess = site.guess(inputs=inputs)
            yield _blaming(_rotation(site), text, ("stack", "cat"), cause="layout"), guess
            if site.seen.shape[-1] % head == 0:
                back = functools.partial(_back, guess, pairs[::-1])
                yield _blaming(_rotation(site), text, ("stack", "cat"), cause="layout"), back


def _back(guess: Guess, pairs: tuple[int, int]) -> Tensor:
    return _reordered(guess(), pairs)


def _reordered(tensor: Tensor, pairs: tuple[int, int]) -> Tensor:
    return tensor.reshape(-1, *pairs).transpose(1, 2).reshape(tensor.shape)


def _frequencies(site: FaultSimulator) -> Iterator[tuple[Op, float]]:
    """Yields the first constant that is a geometric series from 1, with its base."""
    ops = site.measurement.graph.ops
    for op in (*map(ops.__getitem__, site.subgraph.inputs), *site.subgraph.ops):
        value = site.values[op.name]
        if op.is_constant and is_dense(value) and value.is_floating_point() and value.numel() > 1:
            if value.numel() != max(value.shape) or not (value > 0).all():
                continue
            logs = value.flatten().double().log()
            steps = logs.diff()
            if abs(logs[0]) < 1e-3 and abs(steps[0]) > 1e-3 and steps.allclose(steps[0], rtol=0.02):
                base = math.exp(abs(steps.mean().item()) * len(logs))
                yield op, float(f"{base:.4g}")
                return


def _head_sizes(site: FaultSimulator) -> list[int]:
    return [2 * site.values[op.name].numel() for op, _ in _frequencies(site)]


def _rotation_of(site: FaultSimulator, source: Op) -> Op | None:
    """The product by a cosine or a sine that an observed tensor reaches unchanged."""
    graph, members = site.measurement.graph, set(site.subgraph.ops)
    pending = [source] if source.name in site.measurement.observed else []
    for each in pending:
        for user in (user for user in graph.users[each.name] if user in members):
            if traits.short_name(user) == "mul" and len(user.inputs) == 2:
                return user
            pending += [user] if traits.is_exact(user) else []
    return None


def _rotation(site: FaultSimulator) -> Op:
    sources = (site.measurement.graph.ops[name] for name in site.subgraph.inputs)
    products = filter(None, (_rotation_of(site, source) for source in sources))
    last = site.computing[-1] if site.computing else site.subgraph.end
    return min(products, key=site.subgraph.ops.index, default=last)


def _other_repetition(site: FaultSimulator, op: Op) -> Callable[[Values], Any] | None:
    name, given = traits.short_name(op), op.named_arguments()
    if name == _SDPA and given.get("enable_gqa"):

        def tiled(values: Values) -> Any:
            query, *others = (values[given[key].name] for key in ("query", "key", "value"))
            count = query.shape[-3] // others[0].shape[-3]
            key, value = (torch.cat([tensor] * count, -3) for tensor in others)
            return with_arguments(op, {"key": key, "value": value}).apply(values)

        return tiled
    if name not in ("expand", "repeat", "repeat_interleave") or op.is_constant:
        return None
    before, after = site.values[op.inputs[0]].shape, site.values[op.name].shape
    dims = [
        dim for dim, size in enumerate(before) if len(before) == len(after) and size != after[dim]
    ]
    if len(dims) != 1 or (name == "expand" and not dims[0]):
        return None
    dim, count = dims[0], after[dims[0]] // before[dims[0]]
    if name == "expand":
        return lambda values: op.apply(values).transpose(dim - 1, dim).reshape(after)
    if name == "repeat":
        return lambda values: values[op.inputs[0]].repeat_interleave(count, dim)
    return lambda values: torch.cat([values[op.inputs[0]]] * count, dim)


def _is_masked_here(site: FaultSimulator, op: Op) -> bool:
    """Whether it is attention in one operator, applies a mask, or is a softmax without one."""
    name, result = traits.short_name(op), site.values[op.name]
    if name == _SDPA:
        return True
    if not is_dense(result) or result.dim() < 3 or not result.is_floating_point():
        return False
    if name in ("softmax", "_softmax"):
        scores = site.values[op.inputs[0]]
        return result.shape[-1] == result.shape[-2] and bool(scores.min() > MASK)
    return name in ("add", "masked_fill", "where") and _scores(site, op) is not None


def _scores(site: FaultSimulator, op: Op) -> str | None:
    """The input of a masking operator that holds the scores without the mask."""
    result = site.values[op.name]
    given = ((name, site.values[name]) for name in op.inputs if result.min() <= MASK)
    alike = ((name, t) for name, t in given if is_dense(t) and t.dtype == result.dtype)
    return next((n for n, t in alike if t.shape == result.shape and t.min() > MASK), None)


def _masked(site: FaultSimulator, op: Op, masking: _Masking, values: Values) -> Any:
    name = traits.short_name(op)
    if name in ("softmax", "_softmax"):
        scores = values[op.inputs[0]]
        hidden = ~masking(torch.ones_like(scores, dtype=torch.bool))
        return op.apply(values | {op.inputs[0]: scores.masked_fill(hidden, -math.inf)})
    if name != _SDPA:
        result = op.apply(values)
        return values[_scores(site, op) or ""].where(masking(result > MASK), result.min())
    given = op.named_arguments()
    query, key = (values[given[each].name] for each in ("query", "key"))
    seen = torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool)
    if given.get("is_causal"):
        seen = seen.tril()
    elif given.get("attn_mask") is not None:
        mask = values[given["attn_mask"].name]
        seen = seen & (mask if mask.dtype is torch.bool else mask > MASK)
    return with_arguments(op, {"attn_mask": masking(seen), "is_causal": False}).apply(values)


def _keys(seen: Tensor) -> Tensor:
    """Only the keys that no position sees stay hidden."""
    return seen.any(-2, keepdim=True).expand_as(seen)


def _causal(like: Tensor, ahead: int) -> Tensor:
    return torch.ones_like(like).tril(ahead + like.shape[-1] - like.shape[-2])


def _blaming(
    op: Op, text: str, named: tuple[str, ...], number: float | None = None, cause: Any = "kernel"
) -> Explanation:
    culprit = op if op.role is Role.CALL else None
    return Explanation(cause, text, culprit=culprit, number=number, other_operators=named)
