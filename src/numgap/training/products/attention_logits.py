"""Shows the features an attention's logits: the scaled scores that its mask lets through."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from numgap.training.inspection import inspect
from numgap.training.plan import LayerPlan
from numgap.training.products.interception import Forward, opened_attention
from numgap.training.taps.autograd_graph import is_in_backward
from numgap.training.vocabulary import ATTENTION_LOGITS

# The weakest mask in use is -10,000.
_MASKED_BELOW = -9e3
_MOST_AT_ONCE = 1 << 24
_PRODUCTS = ("matmul", "__matmul__", "bmm", "baddbmm", "einsum")
_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


class _Innermost(threading.local):
    mode: _Logits | None = None


_innermost = _Innermost()


class LogitsForward(Forward):
    def __init__(self, plan: LayerPlan) -> None:
        super().__init__(plan.layer.module)
        self._plan = plan

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        plan = self._plan
        if torch.compiler.is_compiling() or ATTENTION_LOGITS not in plan.due or plan.run.is_paused:
            return self.original(*args, **kwargs)
        outer, _innermost.mode = _innermost.mode, (mode := _Logits(plan))
        try:
            with mode:
                return self.original(*args, **kwargs)
        finally:
            _innermost.mode = outer


class _Logits(TorchFunctionMode):
    def __init__(self, plan: LayerPlan) -> None:
        super().__init__()
        self._plan, self._has_scores = plan, False

    def __torch_function__(
        self, func: Any, _: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or _innermost.mode is not self or is_in_backward():
            return func(*args, **kwargs)
        if func is F.multi_head_attention_forward:
            with self:
                return opened_attention(*args, **kwargs)
        name = getattr(func, "__name__", "")
        self._has_scores |= name in _PRODUCTS
        if func is F.scaled_dot_product_attention:
            given = dict(zip(_ARGUMENTS, args, strict=False)) | kwargs
            self._plan.run.shielded(self._show)(_scores(**given))
        elif name == "softmax" and self._has_scores and args and args[0].dim() > 2:
            self._has_scores = False
            self._plan.run.shielded(self._show)(_unmasked(x) for x in args[:1])
        return func(*args, **kwargs)

    def _show(self, parts: Iterator[Tensor]) -> None:
        with torch.no_grad():
            for part in parts:
                inspect(self._plan, ATTENTION_LOGITS, part)


def _scores(
    query: Tensor,
    key: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    **_: Any,
) -> Iterator[Tensor]:
    """The fused kernel never holds them, so they are computed for a few queries at a time."""
    if enable_gqa:
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
    (queries, width), keys = query.shape[-2:], key.shape[-2]
    scale = 1 / math.sqrt(width) if scale is None else scale
    count = max(1, _MOST_AT_ONCE // max(1, math.prod(query.shape[:-2]) * keys))
    transposed = key.float().mT
    for start in range(0, queries, count):
        rows = slice(start, start + count)
        with torch.autocast(query.device.type, enabled=False):
            scores = query[..., rows, :].float() @ transposed * scale
        if is_causal:
            later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device)
            scores.masked_fill_(later.triu(start + 1), -math.inf)
        if attn_mask is not None:
            mask = attn_mask.expand(*attn_mask.shape[:-2], queries, keys)[..., rows, :]
            scores = scores.where(mask, -math.inf) if mask.dtype is torch.bool else scores + mask
        yield _unmasked(scores)


def _unmasked(scores: Tensor) -> Tensor:
    """With a mask, the scores come as one row. Picking them waits for the device."""
    is_masked = scores < _MASKED_BELOW
    return scores[~is_masked] if is_masked.any() else scores.detach()
