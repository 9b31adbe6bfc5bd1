"""What the file's simpler operators compute without any rounding."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from numgap.targets.litert.model_file import TfliteModel

_AS_IN_TORCH = "abs add div maximum minimum mul neg relu rsqrt sqrt square sub tanh exp"
# The fused activations, by their codes.
_RANGES = [(-torch.inf, torch.inf), (0, torch.inf), (-1, 1), (0, 6)]


def float_function(model: TfliteModel, op: Any, shape: torch.Size) -> Callable[..., Tensor] | None:
    """It takes the inputs' tensors, and gives one of this shape."""
    options, kind = op.builtinOptions, model.kind(op)

    def dims() -> Any:
        stored: Any = model.stored(op.inputs[1])
        return stored.flatten().tolist()

    functions: dict[str, Callable[..., Tensor]] = {
        **{name.upper(): getattr(torch, name) for name in _AS_IN_TORCH.split()},
        **dict.fromkeys(["DEQUANTIZE", "EXPAND_DIMS", "RESHAPE", "SQUEEZE"], torch.clone),
        "CONCATENATION": lambda *given: torch.cat(given, options.axis),
        "FULLY_CONNECTED": lambda x, w, *bias: F.linear(x.reshape(-1, w.shape[1]), w, *bias),
        "GELU": lambda x: F.gelu(x, approximate="tanh" if options.approximate else "none"),
        "HARD_SWISH": F.hardswish,
        "LEAKY_RELU": lambda x: F.leaky_relu(x, options.alpha),
        "LOGISTIC": torch.sigmoid,
        "MEAN": lambda x, _: x.mean(dims()),
        "SOFTMAX": lambda x: (x * options.beta).softmax(-1),
        "SQUARED_DIFFERENCE": lambda x, y: (x - y).square(),
        "SUM": lambda x, _: x.sum(dims()),
        "TRANSPOSE": lambda x: x.permute(dims()),
    }
    code = getattr(options, "fusedActivationFunction", 0)
    if (function := functions.get(kind)) is None or code >= len(_RANGES):
        return None
    return lambda *given: function(*given).clamp(*_RANGES[code]).reshape(shape)
