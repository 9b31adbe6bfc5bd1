"""The features that change how a GEMM is quantized."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from numgap.numerics.casts.elements import E4M3, E5M2, ElementFormat
from numgap.training.plan import Feature, FeatureContext
from numgap.training.recipes import BLOCK, CURRENT, DELAYED, stateless_cast
from numgap.training.vocabulary import OPERANDS, is_columnwise

_RECIPES = {"FP8": CURRENT, "MXFP8": "mxfp8", "BLOCKFP8": BLOCK}


@dataclass
class FakeQuant(Feature):
    """Quantizes and dequantizes tensors, and runs their GEMM without the recipe."""

    quant_format: Literal[
        "FP8E4M3",
        "FP8E5M2",
        "MXFP8E4M3",
        "MXFP8E5M2",
        "BLOCKFP8E4M3",
        "BLOCKFP8E5M2",
        "NVFP4",
        "INT8",
        "INT4",
    ]
    _is_scheduled = False

    def modify(self, tensor: Tensor, context: FeatureContext) -> Tensor:
        recipe = _RECIPES.get(self.quant_format[:-4], self.quant_format.lower())
        element = E5M2 if self.quant_format.endswith("E5M2") else E4M3
        return _round_trip(tensor, context, recipe, element)

    def _allows_quantization(self, context: FeatureContext) -> bool:
        return False


@dataclass
class PerTensorScaling(Feature):
    """Uses current scaling in place of delayed scaling."""

    _tensors = OPERANDS
    _stands_for = CURRENT
    _is_scheduled = False

    def modify(self, tensor: Tensor, context: FeatureContext) -> Tensor:
        assert context._plan.caster is not None
        element = context._plan.caster.recipe.element(context.tensor)
        return _round_trip(tensor, context, CURRENT, element)

    def _prepare(self, context: FeatureContext) -> None:
        caster = context._plan.caster
        advice = f"It takes the place of delayed scaling. Give `recipe='{DELAYED}'`."
        if caster is None:
            context._plan.run.warn(f"PerTensorScaling does nothing. {advice}")
        elif caster.recipe.name != DELAYED:
            raise ValueError(advice)

    def _modifies_now(self, context: FeatureContext) -> bool:
        return context._plan.is_quantized(str(context.gemm))


@dataclass
class DisableQuantizationGEMM(Feature):
    """Runs GEMMs without the recipe."""

    _is_scheduled = False

    def _prepare(self, context: FeatureContext) -> None:
        if context._plan.caster is None:
            context._plan.run.warn(
                f"{type(self).__name__} has nothing to disable. Give a `recipe` to simulate."
            )

    def _allows_quantization(self, context: FeatureContext) -> bool:
        return False


class DisableQuantizationLayer(DisableQuantizationGEMM):
    """Runs a layer without the recipe."""

    _takes_gemms = False


def _round_trip(
    tensor: Tensor, context: FeatureContext, recipe: str, element: ElementFormat
) -> Tensor:
    role = context.tensor
    matrix, restore = context._plan.oriented(role, tensor, is_columnwise(context.gemm, role))
    return restore(stateless_cast(recipe, matrix, element, square=role == "weight").dequantized())
