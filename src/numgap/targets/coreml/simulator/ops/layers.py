"""Products, convolutions, pooling, normalization and recurrent layers."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from numgap.targets.coreml.simulator.ops import shapes
from numgap.targets.coreml.simulator.ops.elementwise import per_channel


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(x, weight, bias)


def matmul(x: Tensor, y: Tensor, transpose_x: bool = False, transpose_y: bool = False) -> Tensor:
    x = x.mT if transpose_x and x.dim() > 1 else x
    y = y.mT if transpose_y and y.dim() > 1 else y
    common = torch.result_type(x, y)
    return x.to(common) @ y.to(common)


def einsum(values: list[Tensor], equation: str) -> Tensor:
    return torch.einsum(equation, *values)


def softmax(x: Tensor, axis: int = -1) -> Tensor:
    return x.softmax(axis)


def scaled_dot_product_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None
) -> Tensor:
    # Not PyTorch's kernel: that gives zeros for a row that is all masked, and MIL's formula NaN.
    scores = query @ key.mT / math.sqrt(query.shape[-1])
    if attn_mask is not None:
        is_flags = attn_mask.dtype == torch.bool
        scores = torch.where(attn_mask, scores, -math.inf) if is_flags else scores + attn_mask
    return scores.softmax(-1) @ value


def conv(
    x: Tensor,
    weight: Tensor,
    strides: list[int],
    pad_type: str,
    dilations: list[int],
    groups: int = 1,
    pad: list[int] | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    reach = [(size - 1) * step + 1 for size, step in zip(weight.shape[2:], dilations, strict=True)]
    padded = shapes.pad(x, _padding(pad_type, pad, x.shape[2:], reach, strides))
    return getattr(F, f"conv{x.dim() - 2}d")(padded, weight, bias, strides, 0, dilations, groups)


def conv_transpose(
    x: Tensor,
    weight: Tensor,
    strides: list[int],
    pad_type: str,
    dilations: list[int],
    groups: int = 1,
    pad: list[int] | None = None,
    bias: Tensor | None = None,
    output_shape: list[int] | None = None,
) -> Tensor:
    if pad_type not in ("valid", "custom"):
        raise NotImplementedError(f"{pad_type} padding")
    function = getattr(F, f"conv_transpose{x.dim() - 2}d")
    full = function(x, weight, None, strides, 0, 0, groups, dilations)
    cut = [-size for size in _padding(pad_type, pad, x.shape[2:], strides, strides)]
    for dim, size in enumerate((output_shape or [])[2:]):
        cut[2 * dim + 1] = size - full.shape[2 + dim] - cut[2 * dim]
    return _affine(shapes.pad(full, cut), None, bias)


def max_pool(
    x: Tensor,
    kernel_sizes: list[int],
    strides: list[int],
    pad_type: str,
    pad: list[int] | None = None,
    ceil_mode: bool = False,
) -> Tensor:
    padding = _padding(pad_type, pad, x.shape[2:], kernel_sizes, strides)
    overhang = _overhang(x, padding, kernel_sizes, strides, ceil_mode)
    padded = shapes.pad(
        shapes.pad(x, padding, constant_val=-math.inf), overhang, "constant", -math.inf
    )
    return getattr(F, f"max_pool{x.dim() - 2}d")(padded, kernel_sizes, strides)


def avg_pool(
    x: Tensor,
    kernel_sizes: list[int],
    strides: list[int],
    pad_type: str,
    pad: list[int] | None = None,
    ceil_mode: bool = False,
    exclude_padding_from_average: bool = False,
) -> Tensor:
    padding = _padding(pad_type, pad, x.shape[2:], kernel_sizes, strides)
    overhang = _overhang(x, padding, kernel_sizes, strides, ceil_mode)

    def means(tensor: Tensor, border: float) -> Tensor:
        padded = shapes.pad(shapes.pad(tensor, padding, constant_val=border), overhang)
        return getattr(F, f"avg_pool{x.dim() - 2}d")(padded, kernel_sizes, strides)

    return means(x, 0) / means(torch.ones_like(x[:1, :1]), float(not exclude_padding_from_average))


def batch_norm(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    epsilon: float = 1e-5,
) -> Tensor:
    deviation = (per_channel(variance, x) + epsilon).sqrt()
    return _affine((x - per_channel(mean, x)) / deviation, gamma, beta)


def instance_norm(
    x: Tensor, gamma: Tensor | None = None, beta: Tensor | None = None, epsilon: float = 1e-5
) -> Tensor:
    return _affine(F.layer_norm(x, x.shape[2:], eps=epsilon), gamma, beta)


def layer_norm(
    x: Tensor,
    axes: list[int] | None = None,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    epsilon: float = 1e-5,
) -> Tensor:
    dims = list(range(x.dim())) if axes is None else sorted(axis % x.dim() for axis in axes)
    last = list(range(-len(dims), 0))
    moved = x.movedim(dims, last)
    return F.layer_norm(moved, moved.shape[-len(dims) :], gamma, beta, epsilon).movedim(last, dims)


def l2_norm(x: Tensor, epsilon: float = 1e-6) -> Tensor:
    return x / (x.square().sum((-3, -2, -1), keepdim=True) + epsilon).sqrt()


def local_response_norm(
    x: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Tensor:
    return F.local_response_norm(x, size, alpha, beta, k)


def lstm(
    x: Tensor,
    initial_h: Tensor,
    initial_c: Tensor,
    direction: str = "forward",
    output_sequence: bool = False,
    recurrent_activation: str = "sigmoid",
    cell_activation: str = "tanh",
    activation: str = "tanh",
    **weights: Tensor,
) -> list[Tensor]:
    if unknown := [name for name in weights if not name.startswith(("weight", "bias"))]:
        raise NotImplementedError(" and ".join(unknown))
    gate, candidate, squash = (
        getattr(torch, name) for name in (recurrent_activation, cell_activation, activation)
    )
    passes = {"forward": [1], "reverse": [-1], "bidirectional": [1, -1]}[direction]
    starts = zip(initial_h.chunk(len(passes), 1), initial_c.chunk(len(passes), 1), strict=True)
    results = []
    for order, suffix, (h, c) in zip(passes, ("", "_back"), starts, strict=False):
        given = F.linear(x, weights[f"weight_ih{suffix}"], weights.get(f"bias{suffix}"))
        steps = []
        for step in given.unbind()[::order]:
            i, f, o, z = (step + F.linear(h, weights[f"weight_hh{suffix}"])).chunk(4, 1)
            c = gate(f) * c + gate(i) * candidate(z)
            h = gate(o) * squash(c)
            steps.append(h)
        results.append((torch.stack(steps[::order] if output_sequence else [h]), h, c))
    return [torch.cat(parts, -1) for parts in zip(*results, strict=True)]


def _affine(x: Tensor, gamma: Tensor | None, beta: Tensor | None) -> Tensor:
    x = x if gamma is None else x * per_channel(gamma, x)
    return x if beta is None else x + per_channel(beta, x)


def _padding(
    kind: str, custom: list[int] | None, sizes: Sequence[int], reach: list[int], strides: list[int]
) -> list[int]:
    """Return the padding before and after each spatial dimension."""
    if kind in ("valid", "custom"):
        return custom if custom and kind == "custom" else [0, 0] * len(sizes)
    padding = []
    for size, window, stride in zip(sizes, reach, strides, strict=True):
        total = max((math.ceil(size / stride) - 1) * stride + window - size, 0)
        before = {"same": total // 2, "same_lower": total - total // 2}[kind]
        padding += [before, total - before]
    return padding


def _overhang(
    x: Tensor, padding: list[int], windows: list[int], strides: list[int], ceil_mode: bool
) -> list[int]:
    """Return how far the last window passes the padding, if the output's size is rounded up."""
    overhang = []
    for dim, (size, window, stride) in enumerate(zip(x.shape[2:], windows, strides, strict=True)):
        before, after = padding[2 * dim : 2 * dim + 2]
        last = math.ceil((before + size + after - window) / stride) * stride
        last -= stride if last >= before + size and before + after else 0
        overhang += [0, max(last + window - (before + size + after), 0) * ceil_mode]
    return overhang
