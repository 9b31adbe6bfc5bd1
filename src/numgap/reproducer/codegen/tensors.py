"""Source text that fills a tensor: with random numbers of its kind, or with its own values."""

from __future__ import annotations

import math
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from numgap.numerics.metrics import identical

Style = Literal["normal", "wide", "tenths", "zeros", "own"]
RANDOM_STYLES: tuple[Style, ...] = ("normal", "tenths", "wide", "zeros")
"""`tenths` gives ties and bins' edges, `wide` passes thresholds, `zeros` bares a lost epsilon."""

_MOST_LITERALS = 16
_MASKED = 6e4


class Unwritable(Exception):
    """A tensor, an operator or an argument has no source text."""


class Filling(NamedTuple):
    code: str
    kept: int = 0
    """How many of the tensor's own values it gives away."""
    stored: Tensor | None = None
    """What `code` loads from the file, if anything."""


def fill(tensor: Tensor, style: Style, key: str) -> Filling:
    if type(tensor) is not Tensor or tensor.layout is not torch.strided or tensor.is_quantized:
        raise Unwritable(f"a tensor that is not a plain one ({type(tensor).__name__})")
    if not tensor.numel() or style == "zeros":
        return Filling(zeros(tensor))
    return _own(tensor, key) if style == "own" else Filling(_random(tensor, style))


def zeros(like: Tensor) -> str:
    return f"torch.zeros({_sizes(like)}{_dtype(like, torch.float32)})"


def laid_out(code: str, like: Tensor, *, any_strides: bool) -> str:
    """Returns the code with the memory layout of `like`.

    An exported program takes only contiguous and channels-last inputs.
    """
    if like.is_contiguous() or 0 in like.stride():
        return code
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    if like.dim() in formats and like.is_contiguous(memory_format=formats[like.dim()]):
        whole = f"({code})" if _is_compound(code) else code
        return f"{whole}.to(memory_format={formats[like.dim()]})"
    if not any_strides:
        return code
    given = f"{tuple(like.shape)}, {like.stride()}{_dtype(like, torch.float32)}"
    return f"torch.empty_strided({given}).copy_({code})"


def number(value: Any) -> str:
    return (
        f'float("{value}")'
        if isinstance(value, float) and not math.isfinite(value)
        else repr(value)
    )


def stand_in(value: float) -> float:
    """Returns another number with the same sign and order of magnitude."""
    if value == 0 or not math.isfinite(value):
        return value
    return math.copysign(float(f"3e{math.floor(math.log10(abs(value)))}"), value)


def _random(like: Tensor, style: Style) -> str:
    shape = tuple(like.shape)
    if like.dtype is torch.bool:
        return f"torch.rand({_sizes(like)}) < 0.5"
    if like.is_complex():
        return f"torch.randn({_sizes(like)}, dtype={like.dtype})"
    if not like.is_floating_point():
        # Powers of two inside its range: still valid as indices, and no value of its own.
        lowest, highest = int(like.min()), int(like.max())
        low = -_power_below(-lowest) if lowest < 0 else int(lowest > 0)
        high = max(_power_below(highest + 1) if highest >= 0 else 0, low + 1)
        return f"torch.randint({low}, {high}, {shape}{_dtype(like, torch.int64)})"
    values = like.double().flatten()
    is_masked = (values < -_MASKED).any() and (values.abs() < _MASKED / 100).any()
    ordinary = values[values.isfinite() & ~(is_masked & (values < -_MASKED))]
    code = _random_floats(like, ordinary if ordinary.numel() else values.new_ones(1), style)
    specials = [math.nan] * bool(values.isnan().any())
    specials += [end for end in (math.inf, -math.inf) if (values == end).any()]
    if is_masked and -math.inf not in specials:
        specials.append(-1e9 if like.dtype is not torch.float16 else -_MASKED)
    for special in specials:
        code = f"torch.where(torch.rand({_sizes(like)}) < 0.3, {number(special)}, {code})"
    if like.dtype is not torch.float32:
        code = f"{f'({code})' if _is_compound(code) else code}.to({like.dtype})"
    return code


def _random_floats(like: Tensor, values: Tensor, style: Style) -> str:
    """Returns code for random floats that share only the tensor's signs and order of magnitude."""
    lowest = values.min().item()
    if style == "tenths":
        low, high = (1, 10) if lowest > 0 else (0 if lowest == 0 else -30, 31)
        return f"torch.randint({low}, {high}, {tuple(like.shape)}) / 10"
    size = values.abs().max().item() if style == "wide" else values.square().mean().sqrt().item()
    exponent = math.log10(size) if 0 < size < math.inf else 0.0
    exponent = math.ceil(exponent) if style == "wide" else round(exponent)
    factor = "" if exponent == 0 else f"{10.0**exponent:g} * "
    if lowest > 0:
        code = f"torch.rand({_sizes(like)}) + 0.5"
        return f"{factor}({code})" if factor else code
    return f"{factor}torch.randn({_sizes(like)}){'.relu()' * bool(lowest == 0 and values.any())}"


def _own(tensor: Tensor, key: str) -> Filling:
    core = tensor
    for dim in range(tensor.dim()):
        if identical(core.narrow(dim, 0, 1).expand_as(core), core):
            core = core.narrow(dim, 0, 1)
    repeats = [whole // part for whole, part in zip(tensor.shape, core.shape, strict=True)]
    tiled = f".repeat({', '.join(map(str, repeats))})" if core.numel() < tensor.numel() else ""
    if core.numel() > _MOST_LITERALS or tensor.is_complex():
        stored = core.resolve_conj().clone(memory_format=torch.contiguous_format)
        return Filling(f'kept("{key}"){tiled}', core.numel(), stored)
    natural = torch.float32 if tensor.is_floating_point() else torch.tensor(core.tolist()).dtype
    if core.numel() == 1 and tensor.dim():
        value = _literal(core.reshape(()))
        return Filling(f"torch.full({tuple(tensor.shape)}, {value}{_dtype(tensor, natural)})", 1)
    return Filling(f"torch.tensor({_literal(core)}{_dtype(tensor, natural)}){tiled}", core.numel())


def _literal(tensor: Tensor) -> str:
    if tensor.dim():
        return f"[{', '.join(map(_literal, tensor))}]"
    # NumPy prints the fewest digits that give the same float32.
    return number(float(str(tensor.numpy())) if tensor.dtype is torch.float32 else tensor.item())


def _sizes(like: Tensor) -> str:
    return ", ".join(map(str, like.shape)) or "()"


def _dtype(like: Tensor, natural: torch.dtype) -> str:
    return "" if like.dtype is natural else f", dtype={like.dtype}"


def _power_below(value: int) -> int:
    return 1 << (value.bit_length() - 1)


def _is_compound(code: str) -> bool:
    return not (code.startswith(("torch.", "kept(")) and code.endswith(")"))
