"""Hypotheses in which a layer's weights, scales, bias or output range are not the model's."""

from __future__ import annotations

import dataclasses
import functools

import torch
from torch import Tensor

from numgap.analysis.explain.explanation import Explanation
from numgap.analysis.explain.hypotheses.simulation import FaultSimulator, Guesses, Replacement
from numgap.analysis.explain.saturation import can_saturate, saturated
from numgap.ir import traits
from numgap.ir.graph import Op, Role, Values

_CLAMPS = ("clamp", "clamp_max", "clamp_min", "hardtanh", "relu", "relu6")
# A gain and an offset fit fewer values by chance.
_FEWEST_IN_A_CHANNEL = 8
_MOST_LISTED = 4


def saturated_products(site: FaultSimulator) -> Guesses:
    for op in site.suspects:
        if can_saturate(site.measurement, op):
            text = (
                f"{site.actor} adds int8 products in pairs in 16 bits, which saturate, as on "
                "x86 CPUs without VNNI. Give the weights 7 bits."
            )
            for pads in (True, False) if "conv" in traits.short_name(op) else (True,):
                imitated = functools.partial(saturated, site.measurement, op, site.call, pads)
                yield Explanation("kernel", text, culprit=op), site.guess(op, imitated)


def other_range(site: FaultSimulator) -> Guesses:
    if site.subgraph.end.qdq is None or not site.computing:
        return
    low, high = site.seen.aminmax()
    if site.seen.unique().numel() >= _FEWEST_IN_A_CHANNEL:
        text = (
            f"{site.actor} clips its result to [{low:.4g}, {high:.4g}]: the scale or the zero "
            "point of its output is not the quantized model's."
        )
        culprit = before_clamps(site) or site.computing[-1]
        yield Explanation("kernel", text, culprit=culprit), lambda: site.expected.clamp(low, high)


def other_channels(site: FaultSimulator) -> Guesses:
    """Fits an offset, or an offset and a gain, to each output channel."""
    last = before_clamps(site)
    if last is None or (dim := _channel_dim(site, last)) is None:
        return
    right = site.expected if last is site.subgraph.end else site.actual[last.name]
    if not _FEWEST_IN_A_CHANNEL * right.shape[dim] <= right.numel() == site.seen.numel():
        return
    pair = (right, site.seen.reshape(right.shape))
    x, y = (tensor.double().movedim(dim, -1).flatten(0, -2) for tensor in pair)
    # Values at a bound say nothing of what they were before it.
    usable = (y > y.min()) & (y < y.max()) if last is not site.subgraph.end else y.isfinite()
    for has_gain in (False, True):
        gain, offset = _lines(x, y, usable, has_gain)
        change = (x * (gain - 1) + offset).square().mean(0)
        wrong = (change > change.max() / 100).nonzero().flatten().tolist()
        if not wrong:
            continue
        worst = int(change.argmax())
        how = f"a gain of {gain[worst]:.7g}" if has_gain else f"an offset of {offset[worst]:.3g}"
        text = (
            f"{site.actor} gives {_listed(wrong, len(change))} of the "
            f"{' + '.join(map(traits.short_name, _layer(site, last)))} "
            f"{how}{' at worst' * (len(wrong) > 1)}: its "
            f"{'weights or their scales are' if has_gain else 'bias is'} not the model's."
        )
        fitted = functools.partial(_scaled, last, dim, gain, offset)
        yield site.blaming(last, text), Replacement(site, last, fitted)


def before_clamps(site: FaultSimulator) -> Op | None:
    """The last operator that does more than clamp, if the result keeps the clamps' bounds."""
    ops = list(site.computing)
    while len(ops) > 1 and traits.short_name(ops[-1]) in _CLAMPS:
        if not _keeps_bounds(site, ops.pop()):
            return None
    return ops[-1] if ops else None


def _keeps_bounds(site: FaultSimulator, clamp: Op) -> bool:
    if len(clamp.inputs) > 1:
        return False
    arguments = clamp.named_arguments() | {clamp.parameters[0].name: site.seen}
    clamped = dataclasses.replace(clamp, args=(), kwargs=arguments).apply({})
    # An integer kernel's bound lies on its grid.
    margin = site.tolerance.floor if site.subgraph.end.role is Role.QDQ else 0.0
    return bool(((clamped - site.seen).abs() <= margin).all())


def _layer(site: FaultSimulator, last: Op) -> list[Op]:
    """A batch norm is folded into the layer before it."""
    is_folded = site.is_fused and "batch_norm" in traits.short_name(last)
    return site.computing[: site.computing.index(last) + 1][-2 if is_folded else -1 :]


def _channel_dim(site: FaultSimulator, op: Op) -> int | None:
    name, result = traits.short_name(op), site.actual[op.name]
    if not isinstance(result, Tensor) or not result.is_floating_point() or result.dim() < 2:
        return None
    if not any(site.measurement.graph.ops[source].is_constant for source in op.inputs):
        return None
    if name.startswith("conv") or name in ("batch_norm", "group_norm", "instance_norm"):
        return 1
    return -1 if name in ("addmm", "layer_norm", "linear", "matmul", "mm", "rms_norm") else None


def _lines(x: Tensor, y: Tensor, usable: Tensor, has_gain: bool) -> tuple[Tensor, Tensor]:
    """Fits a line to each column by least squares."""
    count = usable.sum(0)

    def mean(values: Tensor) -> Tensor:
        return values.where(usable, 0).sum(0) / count.clamp(min=1)

    gain = torch.ones_like(x[0])
    if has_gain:
        centred = x - mean(x)
        slope = mean(centred * (y - mean(y))) / mean(centred.square())
        gain = slope.where(slope.isfinite() & (count >= _FEWEST_IN_A_CHANNEL // 2), 1)
    return gain, mean(y - gain * x)


def _scaled(op: Op, dim: int, gain: Tensor, offset: Tensor, values: Values) -> Tensor:
    result: Tensor = op.apply(values)
    return (result.movedim(dim, -1) * gain + offset).movedim(-1, dim).to(result.dtype)


def _listed(channels: list[int], count: int) -> str:
    if len(channels) == count:
        return "every channel"
    if len(channels) > _MOST_LISTED:
        return f"{len(channels)} of the {count} channels"
    return f"channel{'s' * (len(channels) > 1)} {', '.join(map(str, channels))}"
