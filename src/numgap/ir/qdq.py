"""A Q/DQ pair: a quantize node and its dequantize nodes, as one rounding of a float tensor."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from numgap.numerics.qparams import QParams

_KINDS = ("per_tensor", "per_channel", "per_token", "per_channel_group", "affine")


@dataclass(frozen=True)
class _Expression:
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


_TENSOR = object()
"""Stands for the rounded tensor in a `_Expression`."""


class _NotQDQ(Exception):
    pass


@dataclass(frozen=True)
class QDQ(abc.ABC):
    kind: str
    is_dynamic: bool
    """The qparams are chosen anew from each tensor."""
    _: KW_ONLY
    refitted: Tensor | None = None
    """What a quantizer such as GPTQ rounds in place of the user's weight."""
    format: str | None = None
    """Its name, if that is not `int` and the bits of its range."""

    @abc.abstractmethod
    def apply(self, tensor: Tensor) -> Tensor: ...

    @abc.abstractmethod
    def qparams(self, tensor: Tensor) -> QParams: ...

    def block(self, tensor: Tensor) -> list[int] | None:
        """The shape of the part of the tensor that one scale serves, if that is known."""
        return None

    def shares_range_with(self, other: QDQ) -> bool:
        return False

    def name_for(self, qparams: QParams) -> str:
        return self.format or f"int{math.ceil(math.log2(qparams.levels))}"


@dataclass(frozen=True)
class _ExportedQDQ(QDQ):
    _quantize: _Expression
    _dequantize: _Expression

    def apply(self, tensor: Tensor) -> Tensor:
        """Round with the graph's own operators, so that ties fall as they do there."""
        tensor = tensor if self.refitted is None else self.refitted
        return _evaluate(self._dequantize, tensor.detach(), {}) if tensor.numel() else tensor

    def qparams(self, tensor: Tensor) -> QParams:
        given = self._arguments(tensor)
        step = given.get("scale", given.get("scales"))
        zero_point = given.get("zero_point", given.get("zero_points"))
        codes = torch.iinfo(given.get("dtype") or given["output_dtype"])
        lowest, highest = given.get("quant_min"), given.get("quant_max")
        return QParams(
            self._spread(step, tensor, given),
            self._spread(0 if zero_point is None else zero_point, tensor, given),
            codes.min if lowest is None else int(lowest),
            codes.max if highest is None else int(highest),
        )

    def block(self, tensor: Tensor) -> list[int]:
        return self._block(tensor, self._arguments(tensor))

    def shares_range_with(self, other: QDQ) -> bool:
        if not isinstance(other, _ExportedQDQ):
            return False
        mine, theirs = self._quantize.args[1:], other._quantize.args[1:]
        is_plain = not any(isinstance(item, Tensor | _Expression) for item in (*mine, *theirs))
        return is_plain and mine == theirs

    def _arguments(self, tensor: Tensor) -> dict[str, Any]:
        args, kwargs = _evaluate((self._quantize.args, self._quantize.kwargs), tensor.detach(), {})
        names = [argument.name for argument in self._quantize.function._schema.arguments]
        return dict(zip(names, args, strict=False)) | dict(kwargs)

    def _block(self, tensor: Tensor, given: dict[str, Any]) -> list[int]:
        if self.kind == "affine":
            return list(given["block_size"])
        block = list(tensor.shape)
        if self.kind == "per_channel":
            block[given["axis"]] = 1
        elif self.kind != "per_tensor":
            block = [*[1] * (tensor.dim() - 1), min(given.get("group_size", block[-1]), block[-1])]
        return block

    def _spread(self, parameter: Any, tensor: Tensor, given: dict[str, Any]) -> Tensor:
        """Shapes a scale or zero point to broadcast against the tensor."""
        values = torch.as_tensor(parameter).float()
        if values.numel() == 1:
            return values.reshape(())
        block = self._block(tensor, given)
        values = values.reshape([size // n for size, n in zip(tensor.shape, block, strict=True)])
        for dim, size in enumerate(block):
            if 1 < size < tensor.shape[dim]:
                values = values.repeat_interleave(size, dim)
        return values


def qdq_at(node: Node, fetch: Callable[[Node], Any]) -> QDQ | None:
    """Returns the Q/DQ pair that starts at `node`, if all its users dequantize alike."""
    kind = _kind(node, "quantize_")
    users = list(node.users)
    if kind is None or not users:
        return None
    if any(_kind(user, "dequantize_") != kind or user.args != users[0].args for user in users):
        return None
    calls: dict[Node, Any] = {}

    def lift(item: Node) -> Any:
        if item is node.args[0]:
            return _TENSOR
        if item.op == "get_attr":
            return fetch(item)
        if item.op != "call_function":
            raise _NotQDQ
        if item not in calls:
            calls[item] = _Expression(item.target, *map_arg((item.args, dict(item.kwargs)), lift))
        return calls[item]

    try:
        dequantize = lift(users[0])
    except (_NotQDQ, RecursionError):
        return None
    is_dynamic = any(item is not node and node.args[0] in item.all_input_nodes for item in calls)
    return _ExportedQDQ(kind, is_dynamic, calls[node], dequantize)


def _kind(node: Node, prefix: str) -> str | None:
    namespace, _, name = str(node.target).partition(".")
    name = name.partition(".")[0]
    if namespace not in ("quantized_decomposed", "torchao") or not name.startswith(prefix):
        return None
    kind = name.removeprefix(prefix)
    return kind if kind in _KINDS else None


def _evaluate(expression: Any, tensor: Tensor, done: dict[int, Any]) -> Any:
    def leaf(item: Any) -> Any:
        if not isinstance(item, _Expression):
            return tensor if item is _TENSOR else item
        if id(item) not in done:
            args, kwargs = _evaluate((item.args, item.kwargs), tensor, done)
            done[id(item)] = item.function(*args, **kwargs)
        return done[id(item)]

    return map_aggregate(expression, leaf)
