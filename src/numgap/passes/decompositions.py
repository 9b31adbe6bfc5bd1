"""Other ways to write an operator, which reach other kernels. Uses torch's private table."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from numgap.numerics.closeness import worst_band_db
from numgap.numerics.levels import MATCH_DB

aten = torch.ops.aten


def decomposed(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Computes the operator by other ones. Returns NotImplemented if no other way is known."""
    own = _OWN.get(function)
    if own is not None and (result := own(*args, **kwargs)) is not NotImplemented:
        return result
    if function in _ARITHMETIC:
        return _with_plain_operands(function, *args, **kwargs)
    if function in decomposition_table:
        args, kwargs = _with_float_scalars(function, args, kwargs)
        return decomposition_table[function](*args, **kwargs)
    return function.decompose(*args, **kwargs)


def can_decompose(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Returns whether other operators that a target can lower give the same on these arguments."""
    if not isinstance(function, torch._ops.OpOverload):
        return False
    with OperatorLog() as before:
        expected = function(*args, **kwargs)
    try:
        with OperatorLog() as after:
            result = decomposed(function, *args, **kwargs)
        pairs = list(zip(pytree.tree_leaves(expected), pytree.tree_leaves(result), strict=True))
        is_same = all(a.dtype == b.dtype and worst_band_db([(a, b)]) >= MATCH_DB for a, b in pairs)
    except Exception:
        return False
    is_lowerable = all(called.namespace == "aten" for called in after.functions)
    return is_same and is_lowerable and after.functions != before.functions


class OperatorLog(TorchDispatchMode):
    """Lists the operators that run while it is open."""

    def __init__(self) -> None:
        super().__init__()
        self.functions: list[Any] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.functions.append(func)
        return func(*args, **(kwargs or {}))


def _with_float_scalars(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Turns integer scalars into floats.

    Not every converter can mix integers with floats. The defaults are filled in for that.
    """
    if not (isinstance(args[0], Tensor) and args[0].is_floating_point()):
        return args, kwargs
    args, kwargs = list(args), dict(kwargs)
    for position, parameter in enumerate(function._schema.arguments):
        is_listed = position < len(args)
        value = args[position] if is_listed else kwargs.get(parameter.name, parameter.default_value)
        if type(value) is int and isinstance(parameter.type, torch.NumberType):
            if is_listed or (position == len(args) and not parameter.kwarg_only):
                args[position : position + 1] = [float(value)]
                kwargs.pop(parameter.name, None)
            else:
                kwargs[parameter.name] = float(value)
    return args, kwargs


def _with_plain_operands(function: Any, first: Tensor, second: Any, **kwargs: Any) -> Any:
    """Computes it without `alpha` and without a lone number, which optimizers may take for
    0 or 1.
    """
    if (alpha := kwargs.pop("alpha", 1)) != 1:
        return function(first, second * alpha, **kwargs)
    if not isinstance(second, Tensor):
        dtype = torch.result_type(first, second)
        return function(first, torch.full_like(first, second, dtype=dtype), **kwargs)
    return function(first, second.expand_as(first)) if second.dim() == 0 else NotImplemented


def _scatter_mean(
    base: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True
) -> Any:
    if reduce not in ("sum", "mean") or not base.is_floating_point():
        return NotImplemented
    zeros = torch.zeros_like(base)
    total = zeros.scatter_add(dim, index, source)
    count = zeros.scatter_add(dim, index, torch.ones_like(source))
    if include_self:
        return (base + total) / (count + 1) if reduce == "mean" else base + total
    return torch.where(count > 0, total / count.clamp(min=1) if reduce == "mean" else total, base)


def _layer_norm(
    x: Tensor,
    shape: Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *_: Any,
) -> Tensor:
    dims = list(range(-len(shape), 0))
    centred = x - x.mean(dims, keepdim=True)
    x = centred * torch.rsqrt((centred * centred).mean(dims, keepdim=True) + eps)
    return _affine(x, weight, bias)


def _batch_norm(
    x: Tensor,
    weight: Any,
    bias: Any,
    mean: Any,
    var: Any,
    training: bool,
    _: Any,
    eps: float,
    *__: Any,
) -> Any:
    if training:
        return NotImplemented
    shape = [-1] + [1] * (x.dim() - 2)
    weight, bias = (None if t is None else t.view(shape) for t in (weight, bias))
    return _affine((x - mean.view(shape)) * torch.rsqrt(var.view(shape) + eps), weight, bias)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    x = x if dtype is None else x.to(dtype)
    powers = (x - x.amax(dim, keepdim=True)).exp()
    return powers / powers.sum(dim, keepdim=True)


def _log_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    x = x if dtype is None else x.to(dtype)
    shifted = x - x.amax(dim, keepdim=True)
    return shifted - shifted.exp().sum(dim, keepdim=True).log()


def _log_sigmoid(x: Tensor) -> Tensor:
    return x.clamp(max=0) - torch.log1p(torch.exp(-x.abs()))


def _flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    for dim in dims:
        x = x.index_select(dim, x.shape[dim] - 1 - torch.arange(x.shape[dim]))
    return x


_ARITHMETIC = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)
# For these, torch's table has nothing, has prims, or leads back to the same kernel.
_OWN: dict[Any, Callable[..., Any]] = {
    aten.batch_norm.default: _batch_norm,
    aten.flip.default: _flip,
    aten.layer_norm.default: _layer_norm,
    aten.log_sigmoid.default: _log_sigmoid,
    aten.log_softmax.int: _log_softmax,
    aten.scatter_reduce.two: _scatter_mean,
    aten.softmax.int: _softmax,
}
