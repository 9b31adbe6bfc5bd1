"""Makes backward operators differentiable, since shares are gradients through the whole graph."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from numgap.ir.functional_ops import Wrapped

aten = torch.ops.aten

# Their derivatives treat these saved results as functions of the input, and refuse any other.
_SAVED_STATISTICS = ("mean", "rstd", "save_mean", "save_invstd", "total_weight")


@dataclass(frozen=True)
class Differentiable(Wrapped):
    """The operator itself, unless a gradient is wanted that it cannot give."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not (torch.is_grad_enabled() and pytree.tree_any(_is_tracked, (args, kwargs))):
            return self.function(*args, **kwargs)
        if self.function in _FORMULAS:
            return _FORMULAS[self.function](*args, **kwargs)
        from torch._decomp import decomposition_table

        spelled_out = decomposition_table.get(self.function, self.function)
        names = (parameter.name for parameter in self._schema.arguments)
        saved = {at for at, name in enumerate(names) if name in _SAVED_STATISTICS}
        saved = {at for at in saved if at < len(args) and _is_tracked(args[at])}
        result = self.function(*_detached(args, saved), **kwargs)
        if pytree.tree_any(_lacks_derivative, result):
            return spelled_out(*args, **kwargs)
        if not saved or spelled_out is self.function:
            return result
        # What the statistics were rounded by has an effect of its own.
        moved = spelled_out(*_detached(args, {*range(len(args))} - saved), **kwargs)
        return pytree.tree_map(_with_gradient_of, result, moved)


def _detached(args: Sequence[Any], positions: set[int]) -> list[Any]:
    return [x.detach() if at in positions and _is_tracked(x) else x for at, x in enumerate(args)]


def _with_gradient_of(result: Any, other: Any) -> Any:
    return (
        result + (other - other.detach()) if result is not None and _is_tracked(other) else result
    )


def _is_tracked(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _lacks_derivative(value: Any) -> bool:
    return _is_tracked(value) and "NotImplemented" in value.grad_fn.name()


def _attention_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    groups = query.shape[1] // key.shape[1]
    keys, values = (each.repeat_interleave(groups, 1) for each in (key, value))
    scores = query @ keys.mT * scale
    scores = scores if attn_mask is None else scores + attn_mask
    if is_causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
    weights = aten._safe_softmax(scores, -1)
    of_scores = weights * (gradient @ values.mT - (gradient * out).sum(-1, keepdim=True)) * scale
    shared = (of_scores.mT @ query, weights.mT @ gradient)
    return of_scores @ keys, *(each.unflatten(1, (-1, groups)).sum(2) for each in shared)


_FORMULAS: dict[Any, Callable[..., Any]] = {
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: _attention_backward,
    aten._weight_norm_interface_backward.default: aten._weight_norm_differentiable_backward,
}
