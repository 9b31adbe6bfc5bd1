"""Reduces each site's tensors to a histogram, its error by channel and its worst elements."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from numgap.op_traits import PERMUTES
from numgap.results.comparison import Comparison, Site
from numgap.results.report.graph_summary import GraphSummary, Limits, SummaryNode
from numgap.results.report.pictures import Channels, Element, Histogram, Mark, Picture

_Floats = NDArray[np.floating]
_SiteArrays = tuple[_Floats, _Floats, _Floats]
"""The reference, the expected and the target's values."""

_BINS, _MOST_BARS, _MOST_ELEMENTS = 48, 48, 5
# Beyond this ratio of the largest value to a typical one, even bins would show a single spike.
_WIDEST_EVEN_SPREAD = 1e4
# After these, the channels are no longer in the second dimension.
_PRODUCTS = {"linear", "addmm", "mm", "bmm", "matmul", "einsum"}
_RESHAPES = {"view", "reshape", "unsqueeze", "unflatten"}
_CONVOLUTION = re.compile(r"_?conv(olution|_transpose|\dd)")


def pictures_of(result: Comparison, most: int) -> dict[str, Picture]:
    """Draws at most `most` sites: the findings', and then those with the most error."""
    samples: dict[str, list[int]] = defaultdict(list)
    for name, sample in result._tensors:
        samples[name].append(sample)
    outline = result._outline or GraphSummary()
    known, convolved = {node.name for node in outline.nodes}, _convolved(outline.nodes)
    found = {finding.site for finding in result.findings}
    ranked = sorted(
        result.sites, key=lambda s: (s.name not in found, -abs(s.share), s.local.snr_db)
    )
    pictures = {}
    for site in (site for site in ranked[:most] if site.name in samples):
        numbers = sorted(samples[site.name])[: 1 if site.kind == "weight" else None]
        calls = {n: tuple(map(_array, result.tensors(site.name, n))) for n in numbers}
        placement = outline.placements.get(site.name)
        # A kernel's tensor is that of its last operator, which need not be the blamed one.
        own = [op.name for op in site.operators if site.kind == "kernel" and op.name in known]
        is_convolved = placement is not None and (own or [placement.node])[-1] in convolved
        dim = 0 if site.kind == "weight" else 1 if is_convolved else -1
        with np.errstate(all="ignore"):
            pictures[site.name] = _picture(site, calls, dim, placement and placement.limits)  # type: ignore[arg-type]
    return pictures


def histogram(
    reference: Sequence[_Floats],
    target: Sequence[_Floats],
    limits: list[Mark],
    *,
    by_magnitude: bool,
) -> Histogram | None:
    """Both sides share their bins. None if neither has a finite value."""
    sides = [np.concatenate([a.reshape(-1) for a in side]) for side in (reference, target)]
    finite = [values[np.isfinite(values)] for values in sides]
    zeros = [int(values.size - np.count_nonzero(values)) for values in finite]
    if not any(values.size for values in finite):
        return None
    sizes = np.abs(finite[0][:: 1 + finite[0].size // 4096])
    sizes = sizes[sizes > 0]
    is_spread = bool(sizes.size) and _reach(finite) > _WIDEST_EVEN_SPREAD * float(np.median(sizes))
    has_nonzeros = sum(zeros) < sum(values.size for values in finite)
    is_logarithmic = has_nonzeros and (by_magnitude or (is_spread and not limits))
    marked = [mark.value for mark in limits if math.isfinite(mark.value)]
    if is_logarithmic:
        binned = [np.log2(np.abs(values[values != 0])) for values in finite]
        marked = [math.log2(value) for value in marked if value > 0]
    else:
        binned = finite
    ends = [float(end(values)) for values in binned if values.size for end in (np.min, np.max)]
    if is_logarithmic:
        # bfloat16's limits are so far out that they would squeeze the values into one bin.
        marked = [value for value in marked if min(ends) - 32 < value < max(ends) + 32]
    low, high = min(*ends, *marked), max(*ends, *marked)
    if low == high:
        low, high = low - max(abs(low) / 2, 0.5), high + max(abs(high) / 2, 0.5)
    counts = [_counts(values, low, high) for values in binned]
    return Histogram(
        low=2**low if is_logarithmic else low,
        high=2 ** min(high, 1023) if is_logarithmic else high,
        is_logarithmic=is_logarithmic,
        reference=counts[0],
        target=counts[1],
        zeros=(zeros[0], zeros[1]),
        nonfinite=(sides[0].size - finite[0].size, sides[1].size - finite[1].size),
        limits=limits,
    )


def _picture(site: Site, calls: dict[int, _SiteArrays], dim: int, limits: Limits | None) -> Picture:
    reference, expected, target = zip(*calls.values(), strict=True)
    errors = {
        sample: _error(right, seen)
        for sample, (_, right, seen) in calls.items()
        if right.shape == seen.shape and right.size
    }
    by_magnitude = limits is None and site.range is not None
    return Picture(
        shape=list(target[0].shape),
        samples=len(calls),
        floor_db=_floor_db(expected, site.noise_floor),
        histogram=histogram(reference, target, _marks(site, limits), by_magnitude=by_magnitude),
        channels=_channels(list(errors.values()), dim),
        worst=_worst(calls, errors),
    )


def _array(tensor: torch.Tensor) -> _Floats:
    is_low_precision = tensor.is_floating_point() and tensor.dtype != torch.float64
    tensor = tensor.detach().cpu()
    return (tensor.float() if is_low_precision else tensor.double()).numpy()


def _error(expected: _Floats, target: _Floats) -> _Floats:
    """The error is zero where the two are the same, and infinite where only one is finite."""
    error = np.abs(np.atleast_1d(target.astype(np.float64) - expected))
    if np.isnan(error.sum()):
        is_same = (expected == target) | (np.isnan(expected) & np.isnan(target))
        error = np.where(is_same, 0, np.where(np.isnan(error), np.inf, error))
    return error


def _floor_db(expected: Sequence[_Floats], floor: float) -> float | None:
    energy = sum(float(np.square(a[np.isfinite(a)], dtype=np.float64).sum()) for a in expected)
    if not (0 < floor < math.inf and 0 < energy < math.inf):
        return None
    return 10 * math.log10(energy / sum(a.size for a in expected)) - 20 * math.log10(floor)


def _marks(site: Site, limits: Limits | None) -> list[Mark]:
    if limits is not None:
        label = f"{'widest ' * limits.varies}{limits.format} range"
        return [Mark(label, limits.low), Mark(label, limits.high)]
    if site.range is None:
        return []
    name = site.range.format
    info = torch.finfo(getattr(torch, name))
    return [Mark(f"{name} smallest normal", info.tiny), Mark(f"{name} largest", info.max)]


def _reach(sides: list[_Floats]) -> float:
    return max(float(np.abs(values).max()) for values in sides if values.size)


def _counts(values: _Floats, low: float, high: float) -> list[int]:
    # Halved, so that the distance between the largest floats stays finite.
    places = (values.astype(np.float64) / 2 - low / 2) / (high / 2 - low / 2) * _BINS
    return np.bincount(places.astype(np.intp).clip(0, _BINS - 1), minlength=_BINS).tolist()


def _channels(errors: list[_Floats], dim: int) -> Channels | None:
    if not errors:
        return None
    dim = dim if 0 <= dim < errors[0].ndim else errors[0].ndim - 1
    count = errors[0].shape[dim]
    # With dynamic shapes, a channel of one sample may not be that of the next.
    if count < 2 or any(e.ndim != errors[0].ndim or e.shape[dim] != count for e in errors):
        return None
    others = tuple(axis for axis in range(errors[0].ndim) if axis != dim)
    energy = np.sum([np.square(error).sum(others) for error in errors], axis=0)
    if not energy.any():
        return None
    each = np.sqrt(energy / (sum(error.size for error in errors) / count))
    width = math.ceil(count / _MOST_BARS)
    bars = np.maximum.reduceat(each, np.arange(0, count, width))
    return Channels(dim, count, bars.tolist(), width, int(each.argmax()))


def _worst(calls: dict[int, _SiteArrays], errors: dict[int, _Floats]) -> list[Element]:
    found = []
    for sample, error in errors.items():
        flat = error.reshape(-1)
        first = max(flat.size - _MOST_ELEMENTS, 0)
        found += [
            (-flat[at], sample, at) for at in np.argpartition(flat, first)[first:] if flat[at]
        ]
    elements = []
    for _, sample, at in sorted(found)[:_MOST_ELEMENTS]:
        shape = calls[sample][2].shape
        position = [int(index) for index in np.unravel_index(at, shape or (1,))][: len(shape)]
        values = (float(a.flat[at]) if a.shape == shape else math.nan for a in calls[sample])
        elements.append(Element(sample, position, *values))
    return elements


def _convolved(nodes: list[SummaryNode]) -> set[str]:
    """The operators whose results have a convolution's layout: after one, or on the way to one."""
    ops = {node.name: node.op.rpartition(".")[2].removesuffix("_copy") for node in nodes}
    after: set[str] = set()
    for node in nodes:
        is_passed_on = ops[node.name] not in _PRODUCTS | PERMUTES and not after.isdisjoint(
            node.inputs
        )
        if is_passed_on or _CONVOLUTION.match(ops[node.name]):
            after.add(node.name)
    before: set[str] = set()
    for node in reversed(nodes):
        is_passed_on = node.name in before and ops[node.name] not in PERMUTES | _RESHAPES
        if is_passed_on or _CONVOLUTION.match(ops[node.name]):
            before.update(name for name in node.inputs if ops[name] not in _PRODUCTS)
    return after | before
