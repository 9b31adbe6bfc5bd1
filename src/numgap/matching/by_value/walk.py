"""Runs the reference graph, and goes on from the other side's tensor wherever it has the result."""

from __future__ import annotations

import heapq
import itertools
import math
from collections import ChainMap, Counter
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from numgap.ir import traits
from numgap.ir.graph import Op, ReferenceGraph, Role, Values
from numgap.ir.raw_trace import Counterpart, RawTrace, RawValue
from numgap.ir.store import keep
from numgap.matching.by_value.candidates import Candidates, Moments, is_comparable
from numgap.matching.by_value.layouts import LEAST_MASK, Layout, Wanted
from numgap.matching.by_value.weights import pair_weights
from numgap.numerics.closeness import MASK
from numgap.traversal import reachable

SAME = 1e-6
"""The distance that a few roundings in float32 make."""
# The distances up to which a tensor counts as an operator's result, and the same after operators
# that have no match: there a small error could be a large one of theirs.
_FLOAT32, _FLOAT16, _BFLOAT16 = (2e-3, 2e-5), (0.02, 4e-3), (0.05, 0.012)
_ROUNDED_OPERANDS, _INTEGERS = (0.4, 0.02), (0.5, 0.5)
_FEWEST_FOR_A_LOOSE_MATCH, _DILUTED = 8, 0.025
_LOOK_AHEAD, _LONGEST_COUNTERPART, _USUAL_LAYOUTS, _QUICKLY_TRIED = 3, 4096, 3, 3
_REFUSALS = (RuntimeError, IndexError, ValueError, TypeError, KeyError)


@dataclass(frozen=True)
class Match:
    value: RawValue
    layout: Layout
    distance: float
    rows: Tensor | None = None
    """If the other side has no padding: a mask of the positions that it has."""
    is_doubtful: bool = False

    def clip(self, result: Tensor) -> Tensor:
        """Cuts a result off as the other side's format does. A wrong one often leaves its range."""
        rounding = self.value.original.rounding
        qparams = rounding.qparams if rounding and result.is_floating_point() else None
        return qparams.clip(result) if qparams and qparams.scale.numel() == 1 else result

    def read(self, like: Tensor) -> Tensor:
        """The other side's tensor in the layout and the format of the reference's."""
        assert self.value.tensor is not None
        if self.rows is None:
            seen = self.layout.apply(self.value.tensor, like.shape)
            is_alike = seen.dtype == like.dtype and seen.stride() == like.stride()
            seen = seen if is_alike else torch.empty_like(like).copy_(seen)
            if like.is_floating_point() and like.min() <= MASK:
                # Each side has a value of its own for what is masked.
                return like.where(
                    (like <= MASK) & (seen <= LEAST_MASK) & ((like * 2 < seen) | (seen * 2 < like)),
                    seen,
                )
            return seen
        whole = like.clone()
        by_position = _by_position(whole, self.rows)
        assert by_position is not None
        seen = self.layout.apply(self.value.tensor, by_position[self.rows].shape)
        by_position[self.rows] = seen.to(like.dtype)
        return whole


class Walk:
    """One call. `values` has the other side's tensor for each matched operator."""

    def __init__(
        self,
        graph: ReferenceGraph,
        trace: RawTrace,
        sample: Sequence[Any],
        state: Values,
        mask: Tensor | None,
        excluded: Container[RawValue] = (),
    ) -> None:
        self.graph, self.candidates, self._mask = graph, Candidates(trace, excluded), mask
        # With the other side's own weights, a quantized result can be told from a wrong one.
        stored = pair_weights(graph, trace)
        self._paired = {weight for weight, _ in stored.values()}
        self.fixed = _fixed_values(
            graph, sample, {name: qdq.stored for name, (_, qdq) in stored.items()}
        )
        """The results that depend on no input's values. They are not looked for."""
        self._given = {op.name: sample[op.value] for op in graph.with_role(Role.INPUT)}
        for op in graph.with_role(Role.STATE_READ):
            self._given[op.name] = state.get(op.attribute, op.value)
        self.values = self.fixed | self._given
        self.matches: dict[str, Match] = {}
        self.taken: Counter[RawValue] = Counter()
        self.unexplained: dict[Op, None] = {}
        """The operators without a match, of which no later match shows that they are right."""
        self.sought: set[str] = set()
        """The operators whose result could tell their tensor from others."""
        self.layouts: dict[tuple[torch.Size, torch.Size], list[Layout]] = {}
        """The last few layouts that led from the second of these shapes to the first."""
        self._reached: dict[str, int] = {}
        """For each visited operator, the last place on the other side that its inputs came from."""
        self._after_gap: set[str] = set()
        steps = [step for value in trace.values for step in (value, *value.inputs)]
        self._loosest = self._tolerances([*steps, *(step.original for step in steps)])[0]
        self.has_blocks = not self.candidates.has_flow
        """A match has been a block of a larger tensor, or nothing shows a fused one's parts."""

    def be_exact(self) -> None:
        """From now on it takes only tensors that differ by no more than float32's rounding."""
        self._loosest = _FLOAT32[1]

    def visit(self, op: Op) -> None:
        self._release(op)
        self._reached[op.name] = self.start_of(op)
        self._after_gap.discard(op.name)
        if any(map(self._is_gap, op.inputs)):
            self._after_gap.add(op.name)
        self.values[op.name] = keep(self.compute(op, self.values))
        if (wanted := self.wanted(op, self.values)) is None:
            return
        self.sought.add(op.name)
        match = self.find(op, wanted, self.values, self._reached[op.name])
        if match and not self._belongs_to_later(op, match):
            if not self._may_hide_mistake(op, wanted, match):
                self._explain_all_before(op)
            self._take(op, match)
        elif not self.only_copies(op):
            self.unexplained[op] = None

    def assume(self, matches: Mapping[Op, Match]) -> list[Op]:
        """Takes wrong tensors as these operators' results. Returns all that it visited anew."""
        for op, match in matches.items():
            self._release(op)
            self.sought.add(op.name)
            self._take(op, match)
        changed, visited = {op.name for op in matches}, []
        for op in self.descendants(changed):
            before = self.matches.get(op.name)
            self.visit(op)
            visited.append(op)
            after = self.matches.get(op.name)
            if not (before and after and before.value is after.value):
                changed.add(op.name)
        for op in matches:
            self._explain_all_before(op)
        return visited

    def keep_only(self, names: Iterable[str]) -> None:
        for name in self.matches.keys() - set(names):
            self._release(self.graph.ops[name])

    def descendants(self, changed: set[str]) -> Iterator[Op]:
        """Yields the visited readers in order. Add a name to `changed` to go on past it."""
        graph, first = self.graph, set(changed)
        pending = [(graph.position[name], name) for name in changed]
        heapq.heapify(pending)
        seen = set(changed)
        while pending:
            name = heapq.heappop(pending)[1]
            if name not in first:
                yield graph.ops[name]
            for user in graph.users[name] if name in changed else ():
                if user.name in self._reached and user.name not in seen:
                    seen.add(user.name)
                    heapq.heappush(pending, (graph.position[user.name], user.name))

    def unmatched_before(self, op: Op) -> Iterator[Op]:
        """Yields the operator, and those without a match that lead to it, nearest first."""

        def sources(reader: Op) -> Iterator[Op]:
            ops = (self.graph.ops[name] for name in reader.inputs if name not in self.matches)
            return (source for source in ops if source.name not in self.fixed)

        return reachable([op], sources)

    def layers_before(self, op: Op) -> int:
        """Counts the products with a weight that lead to it since the last matches."""
        earlier = itertools.islice(self.unmatched_before(op), _LONGEST_COUNTERPART)
        return sum(
            traits.has_weights(o) and not self.fixed.keys().isdisjoint(o.inputs) for o in earlier
        )

    def only_copies(self, op: Op) -> bool:
        """Whether it picks from computed values. A look-up in a table does more."""
        if op.role is not Role.CALL or not traits.is_exact(op) or self._is_split(op):
            return op.role is not Role.CALL
        is_lookup = traits.short_name(op) in ("embedding", "gather", "index", "index_select")
        return not (is_lookup and op.inputs[0] in self.fixed)

    def is_refitted(self, weight: RawValue) -> bool:
        """Whether it is a quantized matrix or kernel, and no rounding of one of the model's."""
        is_matrix = weight.tensor is not None and weight.tensor.dim() > 1
        return is_matrix and weight.rounding is not None and weight not in self._paired

    def start_of(self, op: Op) -> int:
        return max((self._reached.get(name, -1) for name in op.inputs), default=-1)

    def compute(self, op: Op, values: Mapping[str, Any]) -> Any:
        """Returns None where PyTorch cannot go on from the other side's tensors."""
        if op.name in self._given:
            return self._given[op.name]
        try:
            return op.apply(values)
        except _REFUSALS:
            return None

    def wanted(self, op: Op, values: Mapping[str, Any]) -> Wanted | None:
        """Returns None if the result could not tell this operator's tensor from another."""
        result = values[op.name]
        if op.role not in (Role.CALL, Role.INPUT) or not is_comparable(result):
            return None
        if op.role is Role.CALL and traits.only_rearranges(op) and not self._shows_first(op):
            return None
        if not (result.is_floating_point() or self._is_choice(op)):
            return None
        wanted = Wanted(result)
        is_telling = wanted.chance > 0 and self._effect(op, wanted, values) > 0
        return wanted if is_telling else None

    def find(
        self,
        op: Op,
        wanted: Wanted,
        values: Mapping[str, Any],
        after: int,
        *,
        is_quick: bool = False,
    ) -> Match | None:
        """Returns the other side's tensor that is this result but for rounding."""
        for match in self._searches(op, wanted, after, is_quick):
            if match and is_quick and (clipped := match.clip(wanted.tensor)) is not wanted.tensor:
                # What follows a supposed mistake was not calibrated for.
                match = replace(match, distance=Wanted(clipped).distance(match.read(clipped)))
            if match and self._is_close(op, wanted, values, match):
                return match
        return None

    def nearest(self, wanted: Wanted, candidates: Iterable[RawValue]) -> Match | None:
        best = None
        for candidate in candidates:
            for form in self.candidates.forms(candidate):
                assert form.tensor is not None
                fit = wanted.fit(form.tensor, good_enough=_BFLOAT16[0])
                if best is None or fit.distance < best.distance:
                    best = Match(form, *fit)
                if fit.distance <= SAME:
                    return best
        return best

    def nearest_block(self, wanted: Wanted, after: int) -> Match | None:
        best = None
        for form in self.candidates.larger(wanted.tensor, after):
            assert form.tensor is not None
            fit = wanted.fit_block(form.tensor)
            best = Match(form, *fit) if fit.distance < (best.distance if best else 1) else best
            if fit.distance <= SAME:
                break
        return best

    def counterpart(self, end: RawValue) -> Counterpart:
        """Follows the other side's data flow back from a value to the matched ones before it."""
        steps: dict[RawValue, None] = {}
        starts: dict[RawValue, None] = {}
        pending, seen = [(end, False)], set()
        while pending:
            value, is_done = pending.pop()
            if is_done:
                steps[value] = None
            elif value not in seen:
                seen.add(value)
                is_own = value is end.original or (end.original.is_joined and value in _parts(end))
                if value in self.taken and not is_own:
                    starts[value] = None
                    continue
                pending.append((value, True))
                # A join's parts repeat one another, but for the first.
                inputs = (value.inputs[0], value.inputs[-1]) if value.is_joined else value.inputs
                if len(seen) < _LONGEST_COUNTERPART:
                    pending += [(source, False) for source in reversed(inputs)]
        return Counterpart(tuple(steps), tuple(starts))

    def _searches(
        self, op: Op, wanted: Wanted, after: int, is_quick: bool
    ) -> Iterator[Match | None]:
        """The best match of each way to search, the cheapest way first."""
        index, moments = self.candidates, Moments.of(wanted.tensor)

        following = list(index.following(wanted.tensor, after, self.taken))
        alike = index.alike(wanted.tensor, moments, self.taken)
        gaps = {each: moments.gap(index.moments(each)) for each in (*following, *alike)}
        plausible = [each for each in gaps if gaps[each] < min(2 * self._loosest, _INTEGERS[0])]
        # Most tensors lie as the reference's do, and trying every layout costs far more.
        forms = (form for each in plausible for form in index.forms(each))
        first = self._nearest_as_usual(wanted, forms)
        if first and (is_quick or first.distance < wanted.chance / 10):
            yield first
        plausible.sort(key=gaps.__getitem__)
        yield self.nearest(wanted, plausible[: _QUICKLY_TRIED if is_quick else None])
        if self.only_copies(op):
            return
        if self.has_blocks or not is_quick:
            yield self.nearest_block(wanted, after)
        yield self.nearest_unpadded(wanted, after)

    def nearest_unpadded(self, wanted: Wanted, after: int) -> Match | None:
        """Looks for the result's real positions alone, which single samples give."""
        rows = self._mask
        if rows is None or (by_position := _by_position(wanted.tensor, rows)) is None:
            return None
        real = Wanted(by_position[rows])
        found = self.nearest(real, self.candidates.following(real.tensor, after, self.taken))
        return found and replace(found, rows=rows)

    def _nearest_as_usual(self, wanted: Wanted, forms: Iterable[RawValue]) -> Match | None:
        best = None
        for form in forms:
            assert form.tensor is not None
            for layout in self.layouts.get((wanted.tensor.shape, form.tensor.shape), [Layout()]):
                distance = wanted.distance(form.tensor, layout)
                if best is None or distance < best.distance:
                    best = Match(form, layout, distance)
                if distance <= SAME:
                    return best
        return best

    def _is_close(self, op: Op, wanted: Wanted, values: Mapping[str, Any], match: Match) -> bool:
        distance = match.distance
        # A tensor that is nearly the operator's input, or nearly uniform, is near by chance.
        if distance > min(wanted.chance / 2, self._effect(op, wanted, values) / 3, self._loosest):
            return False
        if distance <= _FLOAT32[1]:
            return True
        if wanted.tensor.numel() < _FEWEST_FOR_A_LOOSE_MATCH:
            return False
        tolerances = self._tolerances(self.counterpart(match.value).steps)
        return distance <= tolerances[op.name in self._after_gap]

    def _tolerances(self, steps: Sequence[RawValue]) -> tuple[float, float]:
        if any(step.is_closed or (step.rounding and step not in self._paired) for step in steps):
            return _INTEGERS
        if any(step.operands for step in steps if not step.is_constant):
            return _ROUNDED_OPERANDS
        formats = {step.precision for step in steps}
        return (
            _BFLOAT16 if "bfloat16" in formats else _FLOAT16 if "float16" in formats else _FLOAT32
        )

    def _effect(self, op: Op, wanted: Wanted, values: Mapping[str, Any]) -> float:
        """How far the result is from the nearest of its inputs."""
        if op.role is Role.CALL and traits.only_rearranges(op):
            return math.inf
        given = (values[name] for name in op.inputs if name not in self.fixed)
        return min((wanted.distance(t) for t in given if is_comparable(t)), default=math.inf)

    def _may_hide_mistake(self, op: Op, wanted: Wanted, match: Match) -> bool:
        """After several layers, or in a sum with a far larger tensor, one looks like rounding."""
        if match.distance <= _FLOAT32[1] or op.name not in self._after_gap:
            return False
        effect = self._effect(op, wanted, self.values)
        is_sum = traits.can_cancel(op) and self.fixed.keys().isdisjoint(op.inputs)
        is_diluted = is_sum and match.distance > _DILUTED * effect
        # Values with a common offset, such as log-probabilities, are all relatively near.
        is_diluted |= match.distance > _DILUTED * wanted.chance
        is_recurrent = any(traits.is_recurrent(o) for o in self.unmatched_before(op) if o is not op)
        # Between two roundings, an operator in float must give its result exactly.
        steps = self.counterpart(match.value).computing
        is_diluted |= any(step.rounding for step in steps) and any(map(self._is_exact_step, steps))
        return is_diluted or (is_recurrent and not self._is_split(op)) or self.layers_before(op) > 2

    def _is_exact_step(self, step: RawValue) -> bool:
        """Whether the other side computes it in float, straight from matched tensors."""
        sources = [each.original for each in step.inputs if not each.is_constant]
        is_float = step.tensor is not None and not (step.rounding or step.operands)
        return is_float and bool(sources) and all(source in self.taken for source in sources)

    def _belongs_to_later(self, op: Op, match: Match) -> bool:
        """Whether the tensor is rather the result of a later operator that changes little."""
        values, is_turned, first = ChainMap({}, self.values), False, self.values[op.name]
        left = _LOOK_AHEAD if match.distance > SAME and match.rows is None else 0
        while left:
            users = self.graph.users[op.name]
            if len(users) != 1 or users[0].role is not Role.CALL or traits.is_product(users[0]):
                return False
            like, op = values[op.name], users[0]
            # It is nearly always folded into the layer, whose own result is then nowhere.
            if traits.short_name(op) == "batch_norm" and match.distance > _BFLOAT16[1]:
                return True
            values[op.name] = result = self.compute(op, values)
            # With gradients, a norm also returns its statistics.
            is_norm = isinstance(result, tuple) and traits.short_name(op).startswith("native_")
            result = result[0] if is_norm else result
            if not is_comparable(result):
                return False
            # A converter moves an activation ahead of a transpose, to fuse it with the layer.
            if traits.only_rearranges(op) and result.numel() == like.numel():
                is_turned = True
                continue
            if result.shape != like.shape:
                return False
            seen, later, left = match.value.tensor, Wanted(result), left - 1
            assert seen is not None
            distance = (
                later.fit(seen, good_enough=SAME).distance
                if is_turned
                else later.distance(seen, match.layout)
            )
            # Beneath coarse rounding, a small step shows only as its square being taken off.
            step = later.distance(like) if like is first else math.inf
            if distance < 0.7 * match.distance or distance**2 + step**2 / 2 < match.distance**2:
                return True
            if is_norm:
                return False
        return False

    def _explain_all_before(self, op: Op) -> None:
        for earlier in itertools.islice(self.unmatched_before(op), _LONGEST_COUNTERPART):
            self.unexplained.pop(earlier, None)

    def _take(self, op: Op, match: Match) -> None:
        self.matches[op.name] = match
        assert match.value.tensor is not None
        if match.rows is None:
            key = self.values[op.name].shape, match.value.tensor.shape
            usual = dict.fromkeys([match.layout, *self.layouts.get(key, ())])
            self.layouts[key] = list(usual)[:_USUAL_LAYOUTS]
        self.has_blocks |= match.layout.start is not None
        self.taken.update(_parts(match.value))
        self._reached[op.name] = self.candidates.place_of(match.value.original)
        self.values[op.name] = keep(match.read(self.values[op.name]))

    def _release(self, op: Op) -> None:
        self.unexplained.pop(op, None)
        self.sought.discard(op.name)
        for part in _parts(match.value) if (match := self.matches.pop(op.name, None)) else ():
            self.taken[part] -= 1
            if not self.taken[part]:
                del self.taken[part]

    def _is_gap(self, name: str) -> bool:
        op = self.graph.ops[name]
        return op in self.unexplained or (name in self._after_gap and name not in self.matches)

    def _shows_first(self, op: Op) -> bool:
        """Whether a rearranged tensor may be found where its source was not."""
        source = self.graph.ops[op.inputs[0]] if op.inputs else op
        if traits.short_name(op) == "getitem":
            return True
        splits = is_comparable(self.values.get(source.name)) and is_comparable(
            self.values.get(op.name)
        )
        return splits and self._is_gap(source.name) and self._dims(op) > self._dims(source)

    def _dims(self, op: Op) -> int:
        return sum(size > 1 for size in self.values[op.name].shape)

    def _is_split(self, op: Op) -> bool:
        """Whether it is one result of an operator that computes several."""
        source = self.graph.ops[op.inputs[0]] if op.inputs else op
        return traits.short_name(op) == "getitem" and not traits.is_exact(source)

    def _is_choice(self, op: Op) -> bool:
        return traits.chooses(self.graph.ops[op.inputs[0]] if self._is_split(op) else op)


def _fixed_values(graph: ReferenceGraph, sample: Sequence[Any], weights: Values) -> Values:
    """Sizes that differ between samples are inputs of the graph, and count as fixed too."""
    fixed: Values = {}
    for op in graph.ops.values():
        if op.role is Role.CONSTANT:
            fixed[op.name] = weights.get(op.name, op.value)
        elif op.role is Role.INPUT and not isinstance(sample[op.value], Tensor):
            fixed[op.name] = sample[op.value]
        elif op.role is Role.CALL and all(name in fixed for name in op.inputs):
            fixed[op.name] = keep(op.apply(fixed))
    return fixed


def _parts(value: RawValue) -> list[RawValue]:
    original = value.original
    return [original, *(part.original for part in original.inputs if original.is_joined)]


def _by_position(tensor: Tensor, mask: Tensor) -> Tensor | None:
    """A view whose first two dimensions are those of the mask, which heads may lie between."""
    for dim in range(1, min(tensor.dim() - 1, 3)):
        if (tensor.shape[0], tensor.shape[dim]) == mask.shape:
            return tensor.movedim(dim, 1)
    return None
