"""Runs chosen calls of a low-precision model in float32, with no rounding from one to the next.

The model's code gets each result in the format that it always did. The next call in the region
reads the float32 value behind it instead.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from numgap.frontend.eager.module_calls import (
    CallCounter,
    FunctionCall,
    plain_name,
    writes_first_operand,
)
from numgap.frontend.eager.tracer import aside
from numgap.numerics.float_formats import LOW_PRECISION
from numgap.passes.keep_fp32.unrounded_values import (
    OriginalWeight,
    WideValues,
    storage_of,
    tensors_among,
)

_NAMED_CASTS = {"half": torch.float16, "bfloat16": torch.bfloat16}
_CASTS = ("to", "type", "type_as", "float", "double", *_NAMED_CASTS)
# These read a tensor's bits or its layout, and compute nothing.
_LITERAL = ("view", "as_strided", "data", "requires_grad")
# Code that only a float16 model runs, such as T5's, calls these to replace infinities.
_GUARDS = ("clamp", "clamp_max", "clamp_min", "clip", "nan_to_num")
_NEAR_LIMIT = 0.9 * torch.finfo(torch.float16).max


@dataclass(frozen=True)
class Scope:
    """A module within whose call some float32 values are made and used."""

    path: str
    places: frozenset[tuple[str, str, int]]
    weights: tuple[OriginalWeight, ...]


@torch.compiler.disable
def in_scope(scope: Scope, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Runs a module's `forward` inside the region. Dynamo cannot trace the table of values."""
    with contextlib.ExitStack() as stack:
        region = CallCounter.current()
        if not isinstance(region, _Region) or region.places is not scope.places:
            region = _Region(scope.places)
            stack.enter_context(region.opened())
        region.take_in(scope.weights)
        return region.run_module(scope.path, forward, args, kwargs)


class _Region(CallCounter):
    def __init__(self, places: frozenset[tuple[str, str, int]]) -> None:
        super().__init__()
        self.places = places
        self._values = WideValues()

    def take_in(self, weights: Sequence[OriginalWeight]) -> None:
        # These calls are no module's.
        frames, self.frames = self.frames, []
        try:
            with aside():
                for weight in weights:
                    if (value := weight.value()) is not None:
                        self._values.remember(weight.current, value)
        finally:
            self.frames = frames

    def call(self, call: FunctionCall, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        written = written_operands(function, args, kwargs)
        if call.place in self.places and call.op not in _LITERAL:
            operands = list(tensors_among((args, kwargs)))
            device = operands[0].device.type if operands else "cpu"
            if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
                with torch.autocast(device, enabled=False):
                    return self._widened(call.op, function, args, kwargs, written, None)
            low = _usual_format(call.op, operands, [*args, *kwargs.values()])
            return self._widened(call.op, function, args, kwargs, written, low)
        is_half = bool(args) and isinstance(args[0], Tensor) and args[0].dtype is torch.float16
        if call.op in _GUARDS and is_half:
            return self._guarded(function, args, kwargs)
        for tensor in written:
            self._values.forget(tensor)
        return function(*args, **kwargs)

    def _guarded(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs a clamp against float16's infinities, and leaves the float32 values behind them
        alone.
        """
        with aside():
            before, wide = args[0].clone(), self._values.widened(args[0])
        result = function(*args, **kwargs)
        with aside():
            is_at_limit = torch.minimum(before.abs(), result.abs()) >= _NEAR_LIMIT
            is_kept = ((result == before) | is_at_limit) & wide.isfinite()
            self._values.remember(result, wide.where(is_kept, result.float()))
        return result

    def _widened(
        self,
        op: str,
        function: Any,
        args: Any,
        kwargs: dict[str, Any],
        written: list[Tensor],
        low: torch.dtype | None,
    ) -> Any:
        """Runs the call in float32. Its float32 results are rounded to `low`, if that is given."""
        wide: dict[int, Tensor] = {}

        def widen(argument: Any) -> Any:
            if isinstance(argument, Tensor) and argument.dtype in LOW_PRECISION:
                if id(argument) not in wide:
                    value = self._values.widened(argument)
                    is_written = any(argument is tensor for tensor in written)
                    wide[id(argument)] = value.clone() if is_written else value
                return wide[id(argument)]
            return torch.float32 if _is_low_precision(argument) else argument

        with aside():
            wide_args, wide_kwargs = pytree.tree_map(widen, (args, kwargs))
        result = (Tensor.float if op in _NAMED_CASTS else function)(*wide_args, **wide_kwargs)
        given = {id(wide.get(id(tensor), tensor)): tensor for tensor in written}
        with aside():
            for tensor in (tensor for tensor in written if id(tensor) in wide):
                tensor.copy_(wide[id(tensor)])
                self._values.remember(tensor, wide[id(tensor)])
            if not written and _aliases(result, [*wide.values(), *tensors_among((args, kwargs))]):
                return self._like_view(function(*args, **kwargs), result, args)
            return pytree.tree_map_only(
                Tensor,
                lambda t: given[id(t)] if id(t) in given else self._rounded(t, low),
                result,
            )

    def _like_view(self, usual: Any, wide: Any, args: Any) -> Any:
        """Returns the result of a call that aliases an operand.

        A view must share the rounded tensor's memory, and a cast must have its own.
        """
        if not isinstance(usual, Tensor) or _aliases(usual, list(tensors_among(args))):
            return usual
        if usual.dtype in LOW_PRECISION:
            self._values.remember(usual, wide.clone())
            return usual
        return wide.clone()

    def _rounded(self, result: Tensor, low: torch.dtype | None) -> Tensor:
        if low is None or result.dtype is not torch.float32:
            return result
        rounded = result.to(low)
        self._values.remember(rounded, result)
        return rounded


def written_operands(function: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    first = args[:1] if writes_first_operand(function, kwargs) else ()
    statistics: Any = ()
    is_training = kwargs.get("training") or kwargs.get("use_input_stats")
    if is_training and plain_name(function).endswith("_norm"):
        # A norm in training updates its running mean and variance.
        statistics = (args[1:3], kwargs.get("running_mean"), kwargs.get("running_var"))
    return list(tensors_among((first, kwargs.get("out"), statistics)))


def _usual_format(op: str, operands: list[Tensor], arguments: list[Any]) -> torch.dtype | None:
    """Returns the low precision of the unchanged call's results, by torch's rules for promoting
    types.
    """
    named = [argument for argument in arguments if isinstance(argument, torch.dtype)]
    floats = [tensor for tensor in operands if tensor.is_floating_point()]
    if named:
        formats = {named[0]}
    elif op in _CASTS:
        is_like_other = len(operands) > 1 or op in ("to", "type")
        formats = {operands[-1].dtype if is_like_other else _NAMED_CASTS.get(op, torch.float32)}
    elif op.endswith(("_norm", "_attention")):
        # Their weights and masks may be in float32, whatever the input is.
        formats = {tensor.dtype for tensor in floats[:1]}
    else:
        formats = {tensor.dtype for tensor in [t for t in floats if t.dim()] or floats}
    return next(iter(formats)) if len(formats) == 1 and formats <= set(LOW_PRECISION) else None


def _is_low_precision(argument: Any) -> bool:
    return isinstance(argument, torch.dtype) and argument in LOW_PRECISION


def _aliases(result: Any, operands: list[Tensor]) -> bool:
    own = [storage for storage in map(storage_of, tensors_among(result)) if storage is not None]
    return any(storage_of(operand) is storage for operand in operands for storage in own)
