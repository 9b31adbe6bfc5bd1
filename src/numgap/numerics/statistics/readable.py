"""Which tensors have statistics, and which of them a compiled kernel may read."""

from __future__ import annotations

import torch
from torch import Tensor

from numgap.errors import InputError

_COMPILED_DTYPES = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})


def memory_holds_floats(tensor: Tensor) -> bool:
    """Returns whether the values are the 16- to 64-bit floats at the tensor's address and
    strides.
    """
    if tensor.dtype not in _COMPILED_DTYPES or _dispatches_itself(tensor):
        return False
    return _has_memory(tensor) and not (tensor.is_neg() or tensor.is_nested)


def require_readable(tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        kind, advice = f"a {type(tensor).__name__}", "Convert it with torch.as_tensor()"
    elif tensor.is_complex():
        kind, advice = "a complex tensor", "Pass tensor.abs() or torch.view_as_real(tensor)"
    elif tensor.is_nested:
        kind, advice = "a nested tensor", "Pass tensor.values()"
    elif tensor.layout != torch.strided:
        kind, advice = f"a tensor with layout {tensor.layout}", "Pass tensor.to_dense()"
    elif tensor.is_quantized:
        kind, advice = "a quantized tensor", "Pass tensor.dequantize()"
    elif torch.nn.parameter.is_lazy(tensor):
        kind, advice = "an uninitialized parameter", "Run its module once first"
    elif tensor.is_meta or isinstance(tensor, torch._subclasses.FakeTensor):
        kind, advice = "a meta or fake tensor, which has no values", "Pass one on a real device"
    elif hasattr(tensor, "device_mesh"):
        kind, advice = "a DTensor", "Pass tensor.to_local() or tensor.full_tensor()"
    elif torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        kind, advice = "a tensor inside a torch.func transform", "Return it from the transform"
    elif _is_freed(tensor):
        kind, advice = "one whose storage was freed", "Under FSDP, pass it while it is gathered"
    elif not _holds_one_number_each(tensor.dtype):
        kind, advice = f"a tensor of packed {tensor.dtype}", "Unpack it to a float dtype"
    else:
        return
    raise InputError(f"Statistics need a dense tensor of real numbers, not {kind}. {advice}.")


def _holds_one_number_each(dtype: torch.dtype) -> bool:
    if dtype.is_floating_point:
        return dtype != torch.float4_e2m1fn_x2
    return dtype == torch.bool or str(dtype).endswith(("int8", "int16", "int32", "int64"))


def _dispatches_itself(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def _has_memory(tensor: Tensor) -> bool:
    try:
        return tensor.data_ptr() > tensor.storage_offset() * tensor.itemsize
    except RuntimeError:
        return False


def _is_freed(tensor: Tensor) -> bool:
    if (
        _dispatches_itself(tensor)
        or tensor._is_zerotensor()
        or not (tensor.is_cpu or tensor.is_cuda)
    ):
        return False
    return tensor.numel() > 0 and not _has_memory(tensor)
