"""Finds the other side's wrong tensors, so that the walk can go on past a mistake.

A tensor is supposed to be an operator's wrong result. That stands if a later operator, run on it,
gives another of their tensors. Nothing is supposed until the walk has been lost for a while, since
two right implementations also part for a few steps.
"""

from __future__ import annotations

import itertools
from collections import ChainMap, Counter
from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from numgap.ir import traits
from numgap.ir.graph import Op, Role
from numgap.ir.raw_trace import RawValue
from numgap.ir.store import is_dense
from numgap.matching.by_value.candidates import Moments
from numgap.matching.by_value.layouts import Wanted, layouts_by_shape
from numgap.matching.by_value.walk import Match, Walk
from numgap.op_traits import CLAMPS
from numgap.traversal import reachable

_SHORTEST_PATIENCE, _MOST_EARLIER, _MOST_UNRELATED, _MOST_TOGETHER = 32, 12, 6, 4
_MOST_EXTRA_STEPS, _MOST_LAYOUTS, _LAST_FEW = 2, 3, 6
_CLEARLY_OFF, _CLOSE, _UNRELATED = 2e-5, 0.02, 1.0
_NEAR, _CLEARLY_NEAR = 0.8, 0.6
"""Fractions of the distance that an unrelated tensor has."""


class Resync:
    def __init__(self, walk: Walk, fruitless: set[Hashable]) -> None:
        """`fruitless` has the lines that lay inside a mistake's site in an earlier layer."""
        self._walk, self._fruitless = walk, fruitless
        # Where the other side shows few tensors, many operators lie between two matches.
        gap = len(walk.graph.ops) // max(len(walk.candidates), 1)
        self._patience = max(_SHORTEST_PATIENCE, 2 * gap)
        self._near: dict[Op, Match | None] = {}
        """The operators that were examined, with the tensor that resembles each one's result."""
        self._tried: list[Op] = []
        self._assumed: Counter[Op] = Counter()
        self._is_unconfirmed = False

    def catch_up(self) -> None:
        """Examines the operators that have been unexplained for long."""
        while len(waiting := self._waiting(self._patience)) >= self._patience:
            self._examine(waiting[0])
            if self._is_unconfirmed and len(self._walk.unexplained) > 3 * self._patience:
                self._is_unconfirmed = self._accept_near(list(self._walk.unexplained))

    def finish(self) -> None:
        """Examines the rest. What still leads to an output is matched by resemblance alone."""
        walk = self._walk
        while True:
            while waiting := self._waiting(1):
                self._examine(waiting[0])
            outputs = walk.graph.with_role(Role.OUTPUT)
            lost = {op for output in outputs for op in walk.unmatched_before(output)}
            lost &= walk.unexplained.keys()
            if (walk.candidates.has_flow and len(lost) <= _LAST_FEW) or not self._accept_near(lost):
                return
            self._is_unconfirmed = True

    def _waiting(self, count: int) -> list[Op]:
        """The unexplained operators that were not examined, in order. Empty if they are fewer."""
        unexplained = self._walk.unexplained
        fresh = list(itertools.takewhile(lambda op: op not in self._near, reversed(unexplained)))
        return fresh[::-1] if len(fresh) >= count else []

    def _examine(self, op: Op) -> None:
        walk = self._walk
        earlier = itertools.islice(walk.unmatched_before(op), 4 * _MOST_EARLIER)
        suspects = [o for o in earlier if o not in self._near and self._may_be_wrong(o)]
        suspects = sorted({op, *suspects[:_MOST_EARLIER]}, key=self._position)
        for suspect in suspects:
            self._near[suspect] = self._resembling(suspect)
            for matches in self._suppositions(suspect):
                if self._is_confirmed(matches):
                    self._fruitless.update(map(_line_of, self._leading_to(matches)))
                    matches = self._in_addend(self._earliest(self._fewest(matches)))
                    matches = dict(itertools.starmap(self._past_clamp, matches.items()))
                    self._accept(self._doubtful_before(matches) | matches)
                    return
            self._tried.append(suspect)

    def _may_be_wrong(self, op: Op) -> bool:
        return op.name in self._walk.sought and op.role is Role.CALL

    def _resembling(self, op: Op) -> Match | None:
        walk, index = self._walk, self._walk.candidates
        wanted, after = Wanted(walk.values[op.name]), walk.start_of(op)
        free = [
            *index.following(wanted.tensor, after, walk.taken),
            *index.alike(wanted.tensor, Moments.of(wanted.tensor), walk.taken),
        ]
        searches = (
            lambda: walk.nearest(wanted, dict.fromkeys(free)),
            lambda: walk.nearest_unpadded(wanted, after),
            lambda: self._nearest_block(op, wanted, after),
        )
        found = filter(None, (search() for search in searches))
        return next((match for match in found if match.distance < _NEAR * wanted.chance), None)

    def _nearest_block(self, op: Op, wanted: Wanted, after: int) -> Match | None:
        """Most operators would confirm any rows, so they must be those of its input."""
        walk = self._walk
        starts = (walk.matches[source.name].layout.start for source in self._matched_sources(op))
        rows = {start[0] for start in starts if start}
        if walk.candidates.has_flow and not rows:
            return None
        match = walk.nearest_block(wanted, after)
        start = match and match.layout.start
        return match if start and (start[0] in rows or not walk.candidates.has_flow) else None

    def _suppositions(self, op: Op) -> Iterator[dict[Op, Match]]:
        """The likeliest come first, and those that blame an earlier operator."""
        walk = self._walk
        if self._assumed[op] > 1 or _line_of(op) in self._fruitless:
            return
        sources = [source for source in self._matched_sources(op) if not self._assumed[source]]
        for source in sources:
            yield from ({source: match} for match in self._extended(source, by_layers=False))
        if near := self._near[op]:
            yield {op: near}
            # Two branches may be wrong alike, as the rotated queries and keys are.
            if others := self._beside(op):
                yield others | {op: near}
        like = walk.values[op.name]
        # The operator may have been left out.
        for name in op.inputs:
            if name in walk.matches and walk.values[name].shape == like.shape:
                yield {op: walk.matches[name]}
        free = walk.candidates.following(like, walk.start_of(op), walk.taken)
        most = _MOST_UNRELATED if walk.candidates.is_ordered else 4 * _MOST_UNRELATED
        for candidate in itertools.islice(free, most):
            yield from ({op: match} for match in self._by_shape(op, candidate))
        # The next layer's result confirms itself, so an added layer is the last resort.
        for source in sources:
            yield from ({source: match} for match in self._extended(source, by_layers=True))

    def _matched_sources(self, op: Op) -> list[Op]:
        """The matched operators that it reads, directly or rearranged."""
        walk = self._walk

        def sources(reader: Op) -> list[Op]:
            is_passed = reader is op or (
                reader.name not in walk.matches and traits.only_rearranges(reader)
            )
            return [walk.graph.ops[name] for name in reader.inputs if is_passed]

        matched = (each for each in reachable([op], sources) if each.name in walk.matches)
        return [each for each in matched if each.role is Role.CALL]

    def _extended(self, op: Op, *, by_layers: bool) -> Iterator[Match]:
        """The other side may do more to a right tensor, before anything else reads it."""
        walk, match = self._walk, self._walk.matches[op.name]
        value, has_layer = match.value, False
        for _ in range(_MOST_EXTRA_STEPS):
            readers = walk.candidates.readers[value.original]
            if len(readers) != 1 or readers[0] in walk.taken or readers[0].tensor is None:
                return
            read = {each for each in readers[0].inputs if not each.is_constant}
            if len(read) != 1 or value.tensor.shape != readers[0].tensor.shape:  # type: ignore[union-attr]
                return
            value = readers[0]
            held = (each.tensor for each in value.inputs if each.is_constant)
            has_layer |= any(t is not None and t.squeeze().dim() > 1 for t in held)
            if has_layer == by_layers:
                yield Match(value, match.layout, match.distance, match.rows)

    def _beside(self, op: Op) -> dict[Op, Match]:
        """The last resembling tensor of each other branch that is unexplained."""
        walk, chosen = self._walk, dict[Op, Match]()
        covered = set(itertools.islice(walk.unmatched_before(op), self._patience * 4))
        for other in reversed(self._tried[-self._patience :]):
            near = self._near.get(other)
            if near and other in walk.unexplained and other not in covered:
                chosen[other] = near
                covered.update(itertools.islice(walk.unmatched_before(other), self._patience * 4))
        return dict(itertools.islice(chosen.items(), _MOST_TOGETHER - 1))

    def _by_shape(self, op: Op, candidate: RawValue) -> list[Match]:
        """Prefers a layout that has served before, and then a form with the result's own shape."""
        walk, options = self._walk, []
        shape = walk.values[op.name].shape
        for form in walk.candidates.forms(candidate):
            assert form.tensor is not None
            given = form.tensor.shape
            known = walk.layouts.get((shape, given), [])
            for layout in dict.fromkeys([*known, *layouts_by_shape(shape, given)]):
                rank = (layout not in known, given != shape, sorted(given) != sorted(shape))
                options.append((rank, Match(form, layout, _UNRELATED)))
        options.sort(key=lambda option: option[0])
        return [match for _, match in options[:_MOST_LAYOUTS]]

    def _is_confirmed(self, matches: dict[Op, Match]) -> bool:
        walk = self._walk
        wrong = {op.name: match.read(walk.values[op.name]) for op, match in matches.items()}
        values, changed = ChainMap(wrong, walk.values), set(wrong)
        supposed = [match.value.original for match in matches.values()]
        after, left = max(map(walk.candidates.place_of, supposed)), self._patience * 3 // 4
        is_extended = any(op.name in walk.matches for op in matches)
        is_scaled = is_extended and any(self._is_scaled(*pair) for pair in matches.items())
        # The supposed tensors must not confirm themselves.
        added = [value for value in supposed if value not in walk.taken]
        walk.taken.update(added)
        try:
            for op in walk.descendants(changed):
                if not left:
                    break
                if op.name in walk.matches:
                    is_other = walk.matches[op.name].value.original not in supposed
                    if is_other and not is_extended and self._comes_nearer(op, values):
                        return True
                    continue
                values[op.name] = walk.compute(op, values)
                changed.add(op.name)
                # A product passes a factor on, which the model may apply later.
                is_silent = is_scaled and traits.is_product(op)
                if (
                    not is_silent
                    and self._can_confirm(op, values[op.name], matches)
                    and (wanted := walk.wanted(op, values))
                ):
                    left -= 1
                    start = max(after, walk.start_of(op))
                    found = walk.find(op, wanted, values, start, is_quick=True)
                    is_close = found and not (is_extended and found.distance > _CLOSE)
                    if found and is_close and self._needs_supposition(op, found, wanted.tensor):
                        return True
            return False
        finally:
            for value in set(added):
                del walk.taken[value]

    def _comes_nearer(self, op: Op, values: Mapping[str, Any]) -> bool:
        """A later operator may have been matched loosely, in spite of the mistake."""
        match = self._walk.matches[op.name]
        if not _CLEARLY_OFF < match.distance < _UNRELATED:
            return False
        result, seen = self._walk.compute(op, values), self._walk.values[op.name]
        if not is_dense(result):
            return False
        own = self._walk.compute(op, self._walk.values)
        before = Wanted(match.clip(own)).distance(seen) if is_dense(own) else match.distance
        return Wanted(match.clip(result)).distance(seen) < min(before, match.distance) / 2

    def _can_confirm(self, op: Op, result: Any, supposed: Mapping[Op, Match]) -> bool:
        """Any tensor can be copied, many rank alike, and an activation fits any layout."""
        is_blind = any(match.distance == _UNRELATED for match in supposed.values())
        ranks = any(
            traits.chooses(self._walk.graph.ops[name]) for name in (op.name, *op.inputs[:1])
        )
        if (
            ranks
            or self._walk.only_copies(op)
            or not (is_dense(result) and result.is_floating_point())
        ):
            return False
        if not (is_blind and traits.is_pointwise(op)):
            return True
        # A layer's own result is missing where a converter has folded the operator into it.
        first, *others = (self._walk.graph.ops[name] for name in self._sources(op))
        return bool(others) or (traits.is_product(first) and first not in supposed)

    def _sources(self, op: Op) -> set[str]:
        """The matched or supposed tensors and the weights that meet in a pointwise operator."""
        ops = self._walk.graph.ops

        def inputs(each: Op) -> list[Op]:
            is_passed = each is op or (
                traits.is_pointwise(each) and each.name not in self._walk.matches
            )
            return [ops[name] for name in each.inputs if is_passed]

        return {each.name for each in reachable([op], inputs) if not inputs(each)}

    def _needs_supposition(self, op: Op, found: Match, like: Tensor) -> bool:
        own = self._walk.values[op.name]
        if own is None or own.shape != like.shape:
            return True
        return Wanted(found.clip(own)).distance(found.read(own)) > 3 * found.distance

    def _fewest(self, matches: dict[Op, Match]) -> dict[Op, Match]:
        for op in list(matches)[:-1]:
            fewer = {other: match for other, match in matches.items() if other is not op}
            matches = fewer if len(fewer) > 1 and self._is_confirmed(fewer) else matches
        return matches

    def _earliest(self, matches: dict[Op, Match]) -> dict[Op, Match]:
        """A norm confirms its input shifted or scaled too, which the other side may also hold."""
        walk, (op, match) = self._walk, next(iter(matches.items()))
        if len(matches) > 1 or op.name in walk.matches or match.value.original in walk.taken:
            return matches
        for source in (
            each for each in match.value.original.inputs if each.original not in walk.taken
        ):
            is_alike = walk.candidates.forms(source.original) and source.tensor is not None
            if is_alike and source.tensor.shape == match.value.tensor.shape:  # type: ignore[union-attr]
                earlier = {op: replace(match, value=source)}
                if self._is_confirmed(earlier):
                    return self._earliest(earlier)
        return matches

    def _in_addend(self, matches: dict[Op, Match]) -> dict[Op, Match]:
        """A sum is right if the other side's own addend gives it. Then that one is wrong."""
        walk, (op, match) = self._walk, next(iter(matches.items()))
        addends = [walk.graph.ops[name] for name in op.inputs if name not in walk.matches]
        addends = list(filter(self._may_be_wrong, addends))
        if len(matches) > 1 or not traits.can_cancel(op) or len(addends) != 1:
            return matches
        [addend], seen = addends, match.read(walk.values[op.name])
        like, apart = walk.values[addend.name], Wanted(walk.values[op.name]).distance(seen)
        for source in (each.original for each in match.value.original.inputs):
            forms = walk.candidates.forms(source)
            if source in walk.taken or not forms or forms[0].tensor.numel() != like.numel():  # type: ignore[union-attr]
                continue
            for option in self._by_shape(addend, source):
                result = walk.compute(op, ChainMap({addend.name: option.read(like)}, walk.values))
                if is_dense(result) and Wanted(result).distance(seen) < min(_CLOSE, apart / 10):
                    return {addend: option}
        return matches

    def _past_clamp(self, op: Op, match: Match) -> tuple[Op, Match]:
        """A tensor that the next operator would leave as it is has been through that one."""
        walk, users = self._walk, self._walk.graph.users[op.name]
        # After a right tensor, it is the next operator that the other side has replaced.
        is_next = traits.is_pointwise if op.name in walk.matches else _is_clamp
        if len(users) == 1 and users[0].name in walk.values and is_next(users[0]):
            seen = match.read(walk.values[op.name])
            clamped = walk.compute(users[0], ChainMap({op.name: seen}, walk.values))
            if (
                is_dense(clamped)
                and clamped.equal(seen)
                and (op.name not in walk.matches or users[0].name not in walk.matches)
            ):
                return users[0], match
        return op, match

    def _doubtful_before(self, matches: dict[Op, Match]) -> dict[Op, Match]:
        """A second mistake may keep an earlier one's tensor from being confirmed."""
        walk, found, covered = self._walk, dict[Op, Match](), set[Op]()
        used = {match.value.original for match in matches.values()}
        leading = self._leading_to(matches) & walk.unexplained.keys()
        computed = [op for op in leading if not walk.only_copies(op)]
        for op in sorted(self._mutual(computed), key=self._position, reverse=True):
            near = self._near[op]
            assert near is not None
            if (
                op not in covered
                and near.value.original not in used
                and not self._is_scaled(op, near)
            ):
                # Where only each block's result is dumped, nothing else tells the blocks apart.
                is_block = not walk.candidates.has_flow and walk.layers_before(op) > 2
                found[op] = replace(near, is_doubtful=not is_block)
                covered.update(() if is_block else walk.unmatched_before(op))
        return found

    def _is_scaled(self, op: Op, match: Match) -> bool:
        """A factor is often applied at another step, which is no mistake."""
        own = self._walk.values[op.name]
        seen = match.read(own)
        gain = (seen * own).sum() / own.square().sum()
        return Wanted(own * gain).distance(seen) < Wanted(own).distance(seen) / 3

    def _leading_to(self, matches: dict[Op, Match]) -> set[Op]:
        before = {each for op in matches for each in self._walk.unmatched_before(op)}
        return (before & set(self._tried)) - matches.keys()

    def _accept_near(self, lost: Collection[Op]) -> bool:
        if (first := min(self._mutual(lost), key=self._position, default=None)) is None:
            return False
        match = self._near[first]
        assert match is not None
        self._accept({first: match})
        return True

    def _mutual(self, lost: Collection[Op]) -> list[Op]:
        """The operators whose resembling tensor resembles no other one's result more."""
        best: dict[RawValue, tuple[float, Op]] = {}
        for op in sorted(lost, key=self._position):
            if op not in self._near:
                continue
            near, chance = self._near[op], Wanted(self._walk.values[op.name]).chance
            if near and near.distance < _CLEARLY_NEAR * chance and not self._assumed[op]:
                known = best.get(near.value.original)
                if known is None or near.distance < known[0]:
                    best[near.value.original] = near.distance, op
        return [op for _, op in best.values()]

    def _accept(self, matches: dict[Op, Match]) -> None:
        walk = self._walk
        self._assumed.update(matches.keys())
        # A guess at a fused kernel's tensor was made too early if a later operator needs it too.
        again = {
            name
            for op, match in matches.items()
            for name in op.inputs
            if (own := walk.matches.get(name)) and own.distance == _UNRELATED
            if own.value.original is match.value.original
        }
        if again:
            walk.keep_only(walk.matches.keys() - again)
        for op in self._walk.assume(matches):
            self._near.pop(op, None)
        # Another branch may have failed only for want of this one.
        for op in (op for op in self._tried[-self._patience :] if op in self._walk.unexplained):
            self._near.pop(op, None)
        self._tried.clear()
        # Those that were examined stay in front, and the others come in the graph's order.
        order = sorted(
            self._walk.unexplained, key=lambda o: (o not in self._near, self._position(o))
        )
        self._walk.unexplained = dict.fromkeys(order)

    def _position(self, op: Op) -> int:
        return self._walk.graph.position[op.name]


def _is_clamp(op: Op) -> bool:
    return traits.short_name(op) in CLAMPS


def _line_of(op: Op) -> Hashable:
    """What the same operator of every layer shares."""
    written = op.operator
    return written.op, written.source, written.callers, written.module.rpartition(".")[2]
