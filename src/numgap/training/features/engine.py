"""Runs a feature that was written for Transformer Engine."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from torch import Tensor

from numgap.results.training.rows import role_of
from numgap.training.features import engine_modules
from numgap.training.features.engine_modules import QuantizedTensor, Quantizer
from numgap.training.plan import Feature, FeatureContext

_HOOKS = {
    "inspect": ("inspect_tensor", "inspect_tensor_postquantize"),
    "modify": ("modify_tensor",),
    "_allows_quantization": ("fp8_gemm_enabled",),
}


def adapted(kind: type) -> type[Feature]:
    members = {"_shared": kind(), "__module__": __name__, "__doc__": kind.__doc__}
    return type(kind.__name__, (_EngineFeature,), members)


class _EngineFeature(Feature):
    _shared: ClassVar[Any]
    """The one instance that serves all layers."""
    _is_scheduled = False

    def __init__(self, **config: Any) -> None:
        self._config = config
        self._gates: dict[str, tuple[bool, int, float]] = {}
        """Each gate's answer, the step in which it gave it, and the step to ask again in."""

    @classmethod
    def _defines(cls, method: str) -> bool:
        return any(hasattr(cls._shared, hook) for hook in _HOOKS[method])

    def inspect(self, tensor: Tensor, context: FeatureContext) -> None:
        ranks = context._plan.run.ranks
        forms = functools.cache(lambda by_columns: _quantized(tensor, context, by_columns))
        if self._is_open("inspect_tensor_enabled", context):
            optional = {
                "rowwise_quantized_tensor": lambda: forms(False),
                "columnwise_quantized_tensor": lambda: forms(True),
                "quantizer": lambda: _quantizer(context),
                "tp_size": lambda: ranks.tp_size,
            }
            self._call("inspect_tensor", context, optional, tensor=tensor, tp_group=ranks.tp_group)
        if self._is_open("inspect_tensor_postquantize_enabled", context):
            hook = functools.partial(self._call, "inspect_tensor_postquantize", context, {})
            for by_columns in (False, True):
                form = forms(by_columns) or tensor
                hook(tensor=form, tp_group=ranks.tp_group, rowwise=not by_columns)

    def modify(self, tensor: Tensor, context: FeatureContext) -> Tensor:
        optional = {"out": lambda: None, "dtype": lambda: tensor.dtype}
        result = self._call(
            "modify_tensor", context, optional, tensor=tensor, default_quantizer=_quantizer(context)
        )
        return result.dequantize() if isinstance(result, QuantizedTensor) else result

    def _modifies_now(self, context: FeatureContext) -> bool:
        return self._is_open("modify_tensor_enabled", context)

    def _allows_quantization(self, context: FeatureContext) -> bool:
        return self._is_open("fp8_gemm_enabled", context, default=True)

    def _is_open(self, gate: str, context: FeatureContext, default: bool = False) -> bool:
        if not hasattr(self._shared, gate):
            return default
        is_open, asked_in, until = self._gates.get(gate, (default, 0, 0))
        if not asked_in <= context.step < until:
            answer = self._call(gate, context, {})
            is_open, next_step = answer if isinstance(answer, tuple) else (answer, 0)
            until = math.inf if next_step is None else max(next_step, context.step + 1)
            self._gates[gate] = is_open, asked_in, until = is_open, context.step, until
        return bool(is_open) if asked_in == context.step else default

    def _call(
        self,
        name: str,
        context: FeatureContext,
        optional: Mapping[str, Callable[[], Any]],
        **keywords: Any,
    ) -> Any:
        hook = getattr(self._shared, name)
        declared, takes_any = _keywords(hook)
        keywords |= {"iteration": context.step, "tensor_name": context.tensor, "gemm": context.gemm}
        given = {
            key: value
            for key, value in keywords.items()
            if key in declared or (takes_any and (value is not None or key != "gemm"))
        }
        given |= {key: make() for key, make in optional.items() if key in declared}
        selected = {"tensor": role_of(context.tensor), "gemm": context.gemm}
        config = self._config | {key: value for key, value in selected.items() if value}
        token = engine_modules.current.set(context)
        try:
            return hook(config, context.layer, **given)
        finally:
            engine_modules.current.reset(token)


@functools.cache
def _keywords(hook: Callable[..., Any]) -> tuple[set[str], bool]:
    parameters = inspect.signature(hook).parameters
    return set(parameters), any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def _quantizer(context: FeatureContext) -> Quantizer | None:
    plan, role = context._plan, role_of(context.tensor)
    if not (plan.is_quantized(context.gemm) if context.gemm else plan.recipe_of(role)):
        return None
    return Quantizer(functools.partial(plan.recipe_cast, context.gemm, role))


def _quantized(tensor: Tensor, context: FeatureContext, by_columns: bool) -> QuantizedTensor | None:
    plan, role = context._plan, role_of(context.tensor)
    if not (recipe := plan.recipe_of(role)):
        return None
    _, cast, restore = plan.shown_cast(role, tensor, recipe, columnwise=by_columns)
    return QuantizedTensor(restore(cast.dequantized()))
