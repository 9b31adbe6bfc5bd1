"""Gives a sample other sizes, where the exported program allows them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from numgap.frontend.export.exporter import input_names, input_values
from numgap.frontend.export.guards import guards_of
from numgap.results.source.provenance import SourceLine

Sizes = dict[Any, int]
"""A value for each symbol of the program."""

_NEARBY, _DOUBLINGS, _FURTHER = 16, 12, (2, 4, 16)
# Beyond this, a guard is about the range of an index and no branch of the model.
_LARGEST_SIZE = 2**24


class DynamicSizes:
    def __init__(self, exported: ExportedProgram, sample: Sequence[Any], declared: Any) -> None:
        """`sample` is flattened, and `declared` is what the user gave as `dynamic_shapes`."""
        self._exported, self._sample = exported, sample
        self._dims = list(_dynamic_dims(exported))
        self.given = self.sizes_of(sample)
        environment = self._dims[0][2].node.shape_env if self._dims else None
        guards = guards_of(environment) if environment else []
        self._guards = {
            condition: line
            for condition, line in reversed(guards)
            if condition.free_symbols and condition.free_symbols <= self.given.keys()
        }
        dims = pytree.tree_leaves(declared)
        lowest, highest = ([getattr(dim, side, None) for dim in dims] for side in ("min", "max"))
        # Export gives a lower bound of 2 to a size that was declared without any.
        self._allows_one = 2 not in lowest
        self._declared_most = [most for most in highest if isinstance(most, int)]
        # torch.onnx.export narrows a declared range that a branch cuts, and says nothing.
        for symbol in self.given if dims else ():
            low, high = self._bounds(symbol)
            if low > 2 and low not in lowest:
                self._guards.setdefault(symbol >= low, None)
            if high < math.inf and high not in highest:
                self._guards.setdefault(symbol <= high, None)

    def sizes_of(self, sample: Sequence[Any]) -> Sizes:
        sizes: Sizes = {}
        for position, dim, size in self._dims:
            actual = sample[position] if dim is None else sample[position].shape[dim]
            if len(unknown := size.node.expr.free_symbols - sizes.keys()) == 1:
                [symbol], rest = unknown, size.node.expr.subs(sizes)
                roots = [actual] if rest.is_Symbol else sympy.solve(rest - actual, symbol)
                sizes |= dict(zip([symbol], map(int, roots), strict=False))
        return sizes

    def untaken_branches(self, taken: Sequence[Sizes]) -> Iterator[tuple[Sizes, SourceLine | None]]:
        """For each guard that all of `taken` meet, the nearest sizes that do not, and its line."""
        guards = sorted(self._guards.items(), key=lambda guard: guard[1] is None)
        for condition, line in guards:
            if not any(_breaks(condition, sizes) for sizes in taken):
                symbols = sorted(condition.free_symbols, key=str)
                alone = filter(None, (self._breaking(condition, symbol) for symbol in symbols))
                grown = (self._grown(self.given, symbols, 2**n) for n in range(1, _DOUBLINGS))
                found = itertools.chain(alone, (s for s in grown if _breaks(condition, s)))
                yield from ((sizes, line) for sizes in itertools.islice(found, 1))
        # A test such as `length > 1` leaves no guard, since export takes it to hold.
        for symbol in self.given:
            if self._bounds(symbol)[0] <= 1 and all(sizes.get(symbol) != 1 for sizes in taken):
                yield self.given | {symbol: 1}, None

    def beyond(self, sizes: Sizes) -> list[Sizes]:
        """Yields still larger sizes: first of those that have grown, and then of all."""
        grown = [symbol for symbol, value in sizes.items() if value > self.given[symbol]]
        if not grown:
            return []
        level = dict.fromkeys(sizes, max(sizes[symbol] for symbol in grown))
        found = [self._grown(sizes, grown, factor) for factor in _FURTHER]
        found += [self._grown(level, list(sizes), factor) for factor in (1, _FURTHER[1])]
        return [own for n, own in enumerate(found) if own not in (sizes, *found[:n])]

    def other(self, taken: Sequence[Sizes]) -> Sizes:
        """The given sizes, with another value for each that is the same in all of `taken`."""
        sizes = dict(self.given)
        for symbol, value in self.given.items():
            lowest, highest = self._bounds(symbol)
            # Smaller first: ExecuTorch takes the example's size as the limit if there is no other.
            values = [*range(value - 1, max(lowest, 1, value - _NEARBY) - 1, -1), value + 1]
            tried = (sizes | {symbol: each} for each in values if each <= highest)
            if all(own.get(symbol) == value for own in taken):
                sizes = next((own for own in tried if not self._breaks_any(own)), sizes)
        return sizes

    def resized(self, sizes: Sizes) -> list[Any]:
        """The sample, cut short or stretched to these sizes."""
        sample = list(self._sample)
        for position, dim, size in self._dims:
            if not (length := size.node.expr.subs(sizes)).is_Integer:
                continue
            if dim is None:
                sample[position] = int(length)
            elif old := sample[position].shape[dim]:
                # Repeating the whole would leave all its values in any part that is cut off.
                indices = torch.arange(int(length)) * old // max(int(length), old)
                if length > old and sample[position].is_floating_point():
                    # Pooling would not change runs of equal values.
                    indices = (indices + torch.arange(int(length)) % 3).clamp(max=old - 1)
                sample[position] = sample[position].index_select(dim, indices)
        return sample

    def elements(self, sizes: Sizes) -> list[int]:
        """About how many values each operator gives at these sizes."""
        calls = (node for node in self._exported.graph.nodes if node.op == "call_function")
        tensors = (value for node in calls if isinstance(value := node.meta.get("val"), Tensor))
        counts = (math.prod(_expression(n) for n in t.shape) for t in tensors)
        known = (sympy.sympify(count).xreplace(sizes) for count in counts)
        return [int(count) for count in known if isinstance(count, int | sympy.Integer)]

    def described(self, sizes: Sizes) -> str:
        names, parts = input_names(self._exported), {}
        for position, dim, size in reversed(self._dims):
            if (symbol := size.node.expr) in sizes and sizes[symbol] != self.given[symbol]:
                label = names[position] + ("" if dim is None else f".shape[{dim}]")
                parts[symbol] = f"{label} = {sizes[symbol]}"
        return ", ".join(sorted(parts.values())) or "other sizes"

    def _bounds(self, symbol: Any) -> tuple[int, float]:
        if (bounds := self._exported.range_constraints.get(symbol)) is None:
            return 2, math.inf
        lowest = 1 if bounds.lower == 2 and self._allows_one else int(bounds.lower)
        return lowest, int(bounds.upper) if bounds.upper.is_Integer else math.inf

    def _grown(self, sizes: Sizes, symbols: Sequence[Any], factor: int) -> Sizes:
        """Grows sizes within what the user declared, which may be more than a guard allows."""

        def limit(symbol: Any) -> int:
            declared = (most for most in self._declared_most if most >= self._bounds(symbol)[1])
            return int(min(declared, default=_LARGEST_SIZE))

        return sizes | {symbol: min(sizes[symbol] * factor, limit(symbol)) for symbol in symbols}

    def _breaks_any(self, sizes: Sizes) -> bool:
        return any(_breaks(condition, sizes) for condition in self._guards)

    def _breaking(self, condition: Any, symbol: Any) -> Sizes | None:
        def breaks(value: int) -> bool:
            return _breaks(condition, self.given | {symbol: value})

        start, (lowest, highest) = self.given[symbol], self._bounds(symbol)
        named = (int(number) for number in condition.atoms(sympy.Integer))
        values = {*range(start - _NEARBY, start + _NEARBY), *named, *self.given.values()}
        for good, bad in ((start, lowest - 1), (start, min(highest + 1, _LARGEST_SIZE))):
            bad = int(max(bad, 1))
            while breaks(bad) and abs(bad - good) > 1:
                middle = (good + bad) // 2
                good, bad = (good, middle) if breaks(middle) else (middle, bad)
            values.add(bad)
        # A guard narrows the bounds, so the first size that breaks it may lie just outside them.
        least = 1 if self._allows_one else 2
        near = (v for v in values if max(lowest - 1, least) <= v <= min(highest + 1, _LARGEST_SIZE))
        ranked = sorted(near, key=lambda v: (not lowest <= v <= highest, abs(v - start), v))
        return next((self.given | {symbol: value} for value in ranked if breaks(value)), None)


def _dynamic_dims(exported: ExportedProgram) -> Iterator[tuple[int, int | None, torch.SymInt]]:
    """An input's position, its dimension unless it is a number, and the symbolic size."""
    for position, assumed in enumerate(input_values(exported)):
        sizes = enumerate(assumed.shape) if isinstance(assumed, Tensor) else [(None, assumed)]
        for dim, size in sizes:
            if isinstance(size, torch.SymInt) and not size.node.expr.is_number:
                yield position, dim, size


def _expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else size


def _breaks(condition: Any, sizes: Sizes) -> bool:
    try:
        return condition.xreplace({s: sympy.Integer(n) for s, n in sizes.items()}) == sympy.false
    except ZeroDivisionError:
        return False
