"""The low-precision float formats."""

import torch
from torch import Tensor

from numgap.numerics.metrics import same_elements

LOW_PRECISION = (torch.float16, torch.bfloat16)


def format_name(dtype: torch.dtype | None) -> str:
    return str(dtype).removeprefix("torch.")


def rounded_to(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype).to(tensor.dtype)


def fits(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns which elements the format holds exactly."""
    return same_elements(tensor, rounded_to(tensor, dtype))
