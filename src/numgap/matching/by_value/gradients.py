"""Extends a matching by value to the backward pass.

Two backward passes need share no operator. But where both sides hold the same tensor, and compute
the same things from it, the loss has the same gradient by that tensor.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor

from numgap.frontend.backward.step import is_vanishing
from numgap.ir.graph import Op, ReferenceGraph, Role
from numgap.ir.raw_trace import Counterpart, RawTrace, RawValue
from numgap.ir.store import keep
from numgap.ir.trace import Kernel, Trace
from numgap.matching.by_value.parameters import ParameterPair, pair_parameters
from numgap.matching.by_value.walk import Walk
from numgap.numerics.metrics import difference, rms
from numgap.traversal import reachable

N = TypeVar("N")

_MOST_NAMED = 3


@dataclass(frozen=True)
class ReferenceGradients:
    holders: Mapping[str, str]
    """For a forward operator, the one that holds its result's gradient."""
    leaves: Mapping[str, Tensor]
    """The value of each parameter, or input, that has a gradient."""
    values: Sequence[Sequence[Tensor]]
    """Each call's gradients."""


class GradientMatcher:
    def __init__(
        self,
        graph: ReferenceGraph,
        reference: ReferenceGradients,
        walks: Sequence[Walk],
        raws: Sequence[RawTrace],
        kernel: Kernel,
    ) -> None:
        self._graph, self._reference, self._walks, self._raws = graph, reference, walks, raws
        self._kernel = kernel
        self._readers: dict[RawValue, list[RawValue]] = defaultdict(list)
        for value in reachable(raws[0].values, lambda value: value.inputs):
            for source in () if value.is_joined else value.inputs:
                self._readers[source].append(value)

    def add_inner(self, trace: Trace) -> None:
        """Adds the gradient of each matched tensor."""
        first, holders = self._walks[0], self._reference.holders
        for name in filter(self._has_same_uses(), first.matches):
            if (holder := holders.get(name)) not in self._graph.ops or holder is None:
                continue
            found = [self._inner(walk, name) for walk in self._walks]
            if all(found):
                means = {call: _mean(own) for call, own in enumerate(found) if len(own) > 1}
                self._describe(trace, holder, first.matches[name].value, means)
                for call, own in zip(trace.calls, found, strict=True):
                    call.tensors[holder] = keep(own[0])

    def add_outputs(self, trace: Trace, references: list[list[Tensor]]) -> list[Op]:
        """Adds the parameters' gradients to both sides' outputs. Returns their operators."""
        ops, leaves = self._graph.gradients, self._raws[0].leaves
        firsts = zip(ops, self._reference.values[0], strict=True)
        own = {
            op.attribute: (self._reference.leaves[op.attribute], g * 0 if is_vanishing(op) else g)
            for op, g in firsts
        }
        pairs = pair_parameters(own, leaves)
        for call, raw in zip(trace.calls, self._raws, strict=True):
            has_two_runs = call.probed_outputs is not None or bool(raw.plain_gradients)
            call.probed_outputs = (
                list(call.probed_outputs or call.outputs) if has_two_runs else None
            )
        for index, op in enumerate(ops):
            if (pair := pairs.get(op.attribute)) is None:
                continue
            means: dict[int, Tensor] = {}
            for number, (call, raw) in enumerate(zip(trace.calls, self._raws, strict=True)):
                right = self._reference.values[number][index]
                replicas = [_as_output(op, own, right) for own in _replicas(pair, raw)]
                means |= {number: _mean(replicas)} if len(replicas) > 1 else {}
                seen = plain = _telling(replicas, right)
                if raw.plain_gradients:
                    parts = [raw.plain_gradients[at] for at in pair.positions]
                    plain = _as_output(op, pair.arrange(parts), right)
                references[number].append(right)
                call.outputs.append(plain)
                if call.probed_outputs is not None:
                    call.probed_outputs.append(seen)
            self._describe(trace, op.name, leaves[pair.positions[0]], means)
        if missing := [op.attribute for op in ops if op.attribute not in pairs]:
            more = f" and {len(missing) - _MOST_NAMED} more" * (len(missing) > _MOST_NAMED)
            trace.unchecked.append(
                f"No parameter of the other side holds {', '.join(missing[:_MOST_NAMED])}{more}, "
                "so those gradients were not compared. Keep each there with the same values."
            )
        return [op for op in ops if op.attribute in pairs]

    def _inner(self, walk: Walk, name: str) -> list[Tensor]:
        """Returns the gradient in the reference's layout, for each rank that has its own."""
        match, like = walk.matches[name], walk.values[name]
        if match.rows is not None or not like.is_floating_point():
            return []
        return [
            match.layout.apply(each, like.shape).to(like.dtype) for each in match.value.gradients
        ]

    def _describe(self, trace: Trace, name: str, value: RawValue, means: dict[int, Tensor]) -> None:
        trace.kernels[name] = self._kernel
        trace.counterparts[name] = Counterpart((*self._rules(value), value), rank_means=means)

    def _rules(self, value: RawValue) -> list[RawValue]:
        """The steps near a value at which the other side departs from autograd's derivative."""
        taken, start = self._walks[0].taken, value.original

        def later(step: RawValue) -> list[RawValue]:
            return self._readers[step] if step.original is start or step not in taken else []

        def earlier(step: RawValue) -> Iterable[RawValue]:
            return (each for each in step.inputs if each.is_untracked)

        steps = reachable([start], earlier if start.is_untracked else later)
        rules = [s for s in steps if s.stops_gradient or s.backward_source]
        return [s for s in rules if start.is_untracked or (s is not start and self._readers[s])]

    def _has_same_uses(self) -> Callable[[str], bool]:
        """A tensor that feeds further tensors on one side has another gradient there, rightly."""
        walk = self._walks[0]
        if not walk.candidates.has_flow:
            return lambda name: True
        bits = {name: 1 << at for at, name in enumerate(walk.matches)}
        marks: dict[RawValue, int] = defaultdict(int)
        for name, match in walk.matches.items():
            marks[match.value.original] |= bits[name]
        graph = walk.graph
        own = _descendants(list(graph.ops), lambda name: graph.ops[name].inputs, bits)
        other = _descendants(self._raws[0].values, lambda value: value.inputs, marks)

        def has_same_uses(name: str) -> bool:
            match = walk.matches[name]
            original = match.value.original
            # The parts of a fused tensor are separate ones in the model, or the other way round.
            theirs, mine = other[original] & ~marks[original], own[name] & ~marks[original]
            is_block = match.layout.start is not None
            is_call = graph.ops[name].role is Role.CALL
            return is_call and (not mine & ~theirs if is_block else mine == theirs)

        return has_same_uses


def _descendants(
    nodes: Sequence[N], inputs: Callable[[N], Iterable[N]], bits: Mapping[N, int]
) -> dict[N, int]:
    """For each node in execution order, the bits of all nodes that are computed from it."""
    found: dict[N, int] = defaultdict(int)
    for node in reversed(nodes):
        for source in inputs(node):
            found[source] |= found[node] | bits.get(node, 0)
    return found


def _replicas(pair: ParameterPair, raw: RawTrace) -> list[Tensor]:
    leaves = [raw.leaves[at] for at in pair.positions]
    count = max(len(leaf.gradients) for leaf in leaves)
    parts = [leaf.gradients for leaf in leaves]
    return [pair.arrange([own[rank % len(own)] for own in parts]) for rank in range(count)]


def _as_output(op: Op, gradient: Tensor, like: Tensor) -> Tensor:
    return keep(replace(op, args=(gradient.to(like.dtype),)).apply({}).contiguous())


def _mean(tensors: Sequence[Tensor]) -> Tensor:
    return keep(torch.stack(list(tensors)).mean(0))


def _telling(replicas: Sequence[Tensor], right: Tensor) -> Tensor:
    """The first rank's, like all inner tensors, unless another's is far worse."""
    if len(replicas) == 1:
        return replicas[0]
    errors = [rms(difference(right, each).nan_to_num(1e30)) for each in replicas]
    return replicas[errors.index(max(errors)) if max(errors) > 3 * errors[0] else 0]
