"""The casts that torchao's `Float8Linear` really makes, by torchao's own code."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from numgap.numerics.casts.elements import E4M3, E5M2
from numgap.numerics.casts.scaled import Quantized

TORCHAO = "torchao's float8"
# By operand: the setting for its first GEMM, and for the one that sums down its columns.
_SETTINGS = {
    "activation": ("input", "input_for_grad_weight"),
    "weight": ("weight", "weight_for_grad_input"),
    "gradient": ("grad_output", "grad_output_for_grad_weight"),
}


def is_float8(module: object) -> bool:
    return hasattr(module, "linear_mm_config")


def casts(module: Any, role: str) -> bool:
    return is_float8(module) and role in _SETTINGS and _setting(module, role, False) is not None


def float8_cast(module: Any, role: str, matrix: Tensor, columnwise: bool) -> Quantized:
    """The GEMM sums along the matrix's rows."""
    from torchao.float8.float8_scaling_utils import (
        get_maybe_axiswise_dim,
        hp_tensor_to_float8_dynamic,
    )

    if (setting := _setting(module, role, columnwise)) is None:
        one = matrix.new_ones((), dtype=torch.float32)
        return Quantized(matrix.float(), one, E4M3, one)
    cast = hp_tensor_to_float8_dynamic(
        matrix,
        setting.target_dtype,
        module.linear_mm_config,
        scaling_granularity=setting.scaling_granularity,
        axiswise_dim=get_maybe_axiswise_dim(-1, setting.scaling_granularity),
        round_scales_to_power_of_2=module.config.round_scales_to_power_of_2,
    )
    scale_inv, element = cast._scale.reciprocal(), E5M2 if "e5m2" in str(cast._data.dtype) else E4M3
    return Quantized(cast._data.float(), scale_inv, element, scale_inv)


def _setting(module: Any, role: str, columnwise: bool) -> Any:
    setting = getattr(module.config, f"cast_config_{_SETTINGS[role][columnwise]}")
    return None if setting.scaling_type.name == "DISABLED" else setting
