"""Plain twins of Transformer Engine's fused layers, whose kernels hide the tensors of their GEMMs.

A layer is known by its attributes. Its twin runs on detached tensors, so it changes no gradient.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from numgap.errors import InputError

Twin = Callable[..., tuple[Tensor, list[Tensor]]]
"""It takes the layer's arguments, and returns its result with the leaves that this depends on."""

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functools.partial(F.gelu, approximate="tanh"),
    "qgelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": F.relu,
    "srelu": lambda x: F.relu(x).square(),
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
}
_GATES = {"geglu": "gelu", "qgeglu": "qgelu", "reglu": "relu", "sreglu": "srelu"}
_GATES |= {"swiglu": "silu", "glu": "sigmoid"}


def twin_of(module: nn.Module) -> Twin | None:
    if "layer_norm_weight" in module._parameters:
        is_mlp = "fc1_weight" in module._parameters
        return functools.partial(_norm_mlp if is_mlp else _norm_linear, module)
    is_grouped = "weight0" in module._parameters and hasattr(module, "num_gemms")
    return functools.partial(_grouped_linear, module) if is_grouped else None


def _norm_linear(module: Any, inp: Tensor, *_: Any, **__: Any) -> tuple[Tensor, list[Tensor]]:
    x, leaves = _normalized(module, inp), list[Tensor]()
    names = getattr(module, "weight_names", ["weight"])
    return torch.cat([_linear(module, name, x, leaves) for name in names], -1), [x, *leaves]


def _norm_mlp(module: Any, inp: Tensor, *_: Any, **__: Any) -> tuple[Tensor, list[Tensor]]:
    x, leaves = _normalized(module, inp), list[Tensor]()
    hidden, name = _linear(module, "fc1_weight", x, leaves), getattr(module, "activation", "gelu")
    if name in _GATES:
        gate, linear = hidden.chunk(2, -1)
        hidden = _ACTIVATIONS[_GATES[name]](gate) * linear
    elif name in _ACTIVATIONS:
        hidden = _ACTIVATIONS[name](hidden)
    else:
        raise InputError(f"The activation {name!r} of a LayerNormMLP has no twin.")
    return _linear(module, "fc2_weight", hidden, leaves), [x, *leaves]


def _grouped_linear(
    module: Any, inp: Tensor, m_splits: Any, *_: Any, **__: Any
) -> tuple[Tensor, list[Tensor]]:
    x, leaves = inp.detach().requires_grad_(), list[Tensor]()
    parts = enumerate(x.flatten(0, -2).split([int(rows) for rows in m_splits]))
    result = torch.cat([_linear(module, f"weight{n}", part, leaves) for n, part in parts])
    return result.unflatten(0, inp.shape[:-1]), [x, *leaves]


def _normalized(module: Any, inp: Tensor) -> Tensor:
    if getattr(module, "tp_size", 1) > 1:
        raise InputError("The twin of a fused layer cannot follow its tensor parallelism.")
    with torch.no_grad():
        x, gamma = inp.float(), module.layer_norm_weight.float()
        gamma = gamma + 1 if getattr(module, "zero_centered_gamma", False) else gamma
        eps, beta = getattr(module, "eps", 1e-5), getattr(module, "layer_norm_bias", None)
        if getattr(module, "normalization", "LayerNorm") == "RMSNorm":
            x = F.rms_norm(x, gamma.shape, gamma, eps)
        else:
            x = F.layer_norm(x, gamma.shape, gamma, None if beta is None else beta.float(), eps)
    return x.to(inp.dtype).requires_grad_()


def _linear(module: Any, name: str, x: Tensor, leaves: list[Tensor]) -> Tensor:
    weight = getattr(module, name)
    if weight.requires_grad:
        leaves.append(weight := weight.detach().requires_grad_())
    bias = getattr(module, name.replace("weight", "bias"), None)
    # A layer may hand its last bias to the caller, and leave it out of the result.
    is_added = name == "fc1_weight" or getattr(module, "apply_bias", True)
    has_bias = is_added and isinstance(bias, Tensor) and bias.numel()
    return F.linear(x, weight, bias.detach() if bias is not None and has_bias else None)
