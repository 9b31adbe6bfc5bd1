"""Runs the float graph with the roundings that a plan leaves, and finds what each one costs."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate
from torch.utils import _pytree as pytree

from numgap.analysis.attribute.output_error import weighted_errors
from numgap.analysis.padding import unpadded
from numgap.ir.graph import Op, Ref, ReferenceGraph, Role, Values
from numgap.ir.store import keep, saving_for_backward
from numgap.numerics.closeness import output_sums
from numgap.numerics.metrics import difference, energy
from numgap.pipeline.capture import Capture
from numgap.pipeline.export.check import CallOutputs, Sample
from numgap.repair.bar import Objective, Quality
from numgap.repair.quality import quality_of
from numgap.repair.search.edges import Edge, find_edges
from numgap.repair.search.moves import CastMode, Moves, Plan
from numgap.results.recipe import Action

_SAMPLES_AT_ONCE = 4


@dataclass
class Outcome:
    quality: Quality = Quality(math.nan)  # noqa: RUF009
    outputs: int = 0
    """The number of values that were compared."""
    shares: dict[Edge, float] = field(default_factory=lambda: defaultdict(float))
    """Of the output's error, for the roundings that the plan has on each edge."""
    sensitivity: dict[tuple[Edge, str], float] = field(default_factory=lambda: defaultdict(float))
    """For each rounding that an edge may get: its squared error, weighted by the gradient."""
    noise: dict[tuple[Edge, str], float] = field(default_factory=lambda: defaultdict(float))
    """That squared error as a fraction of the tensor, for edges that no gradient reaches."""

    @property
    def snr_db(self) -> float:
        return self.quality.snr_db


class Simulation:
    def __init__(
        self,
        run: Capture,
        samples: Sequence[Sample],
        remedies: Collection[Action],
        objective: Objective,
        *,
        cast_mode: CastMode = "converted",
    ) -> None:
        self._run, self._samples = run, samples
        self.evaluations = 1
        """Passes over the samples, forward or backward. The first is the float model's."""
        graph = run.program.graph
        self._is_stateful = bool(graph.with_role(Role.STATE_WRITE))
        with torch.no_grad():
            calls = (v for part in self._parts() for v in graph.run([s.flat for s in part]))
            first = next(calls)
            edges = find_edges(run, first, is_cast=cast_mode == "cast")
            self.moves = Moves(
                edges, itertools.chain([first], calls), run.trace, remedies, objective, cast_mode
            )
        self._graph, self._edges = _with_edges(graph, edges)
        self._weights: dict[tuple[Op, tuple[str, ...]], Tensor] = {}

    def evaluate(self, plan: Plan, *, explains: bool = False) -> Outcome:
        outcome, results, lost = Outcome(), [], 0.0
        for part in self._parts():
            anchor = torch.zeros((), requires_grad=explains)
            with torch.set_grad_enabled(explains), saving_for_backward():
                outputs = self._outputs(part, plan, anchor, outcome)
            errors = _deciding_errors(part, outputs)
            outcome.outputs += sum(error.numel() for _, error, pull in errors if pull.any())
            lost += sum((error * pull).sum().item() for _, error, pull in errors)
            if pairs := [(y, pull.to(y.dtype)) for y, _, pull in errors if y.requires_grad]:
                _pull_back(pairs, anchor)
            results += [[output.detach() for output in own] for own in outputs]
        self.evaluations += 2 if explains else 1
        outcome.quality = quality_of(self._run, self._samples, results)
        for edge in outcome.shares:
            outcome.shares[edge] /= lost or 1
        return outcome

    def _parts(self) -> list[Sequence[Sample]]:
        size = len(self._samples) if self._is_stateful else _SAMPLES_AT_ONCE
        return [self._samples[at : at + size] for at in range(0, len(self._samples), size)]

    def _outputs(
        self, part: Sequence[Sample], plan: Plan, anchor: Tensor, outcome: Outcome
    ) -> list[CallOutputs]:
        def adjust(call: int, op: Op, value: Any, values: Values) -> Any:
            edge = self._edges.get(op.name)
            if edge is None or value.numel() == 0:
                return value
            exact = value.detach()
            rounded = self._rounded(edge, self.moves.roundings(edge, plan), exact)
            if not anchor.requires_grad:
                return rounded
            exact, rounded = keep((exact, rounded))
            if call == 0:
                self._note_noise(edge, exact, outcome)
            return _Passed.apply(
                value, anchor, rounded, lambda g: self._note(edge, exact, rounded, g, outcome)
            )

        return self._graph.outputs_for([sample.flat for sample in part], adjust)

    def _rounded(self, edge: Edge, keys: tuple[str, ...], tensor: Tensor) -> Tensor:
        if edge.is_weight and (edge.source, keys) in self._weights:
            return self._weights[edge.source, keys]
        for key in keys:
            tensor = self.moves.rounder(edge, key)(tensor)
        if edge.is_weight:
            self._weights[edge.source, keys] = tensor = keep(tensor)
        return tensor

    def _errors(self, edge: Edge, exact: Tensor) -> Iterator[tuple[str, Tensor]]:
        for key in self.moves.possible_roundings(edge):
            yield key, (self._rounded(edge, (key,), exact) - exact).nan_to_num_(0, 0, 0)

    def _note_noise(self, edge: Edge, exact: Tensor, outcome: Outcome) -> None:
        if (edge, edge.steps[0].name) not in outcome.noise:
            whole = energy(exact.nan_to_num(0, 0, 0)) or 1
            for key, error in self._errors(edge, exact):
                outcome.noise[edge, key] = energy(error) / whole

    def _note(
        self, edge: Edge, exact: Tensor, rounded: Tensor, gradient: Tensor, outcome: Outcome
    ) -> None:
        gradient = gradient.nan_to_num(0, 0, 0)
        outcome.shares[edge] += (gradient * (rounded - exact).nan_to_num_(0, 0, 0)).sum().item()
        for key, error in self._errors(edge, exact):
            outcome.sensitivity[edge, key] += energy(error.mul_(gradient))


class _Passed(torch.autograd.Function):
    """Gives the rounded tensor, and hands its gradient to a listener and on to the exact one."""

    @staticmethod
    def forward(
        ctx: Any, exact: Tensor, anchor: Tensor, rounded: Tensor, listen: Callable[[Tensor], None]
    ) -> Tensor:
        ctx.listen = listen
        return rounded.view_as(rounded)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        ctx.listen(gradient)
        return gradient, torch.zeros(()), None, None


def _deciding_errors(
    samples: Sequence[Sample], outputs: list[CallOutputs]
) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Each float output, its error, and that error as far as it decides the SNR."""
    masks = [sample.mask for sample in samples]
    right, seen = unpadded([s.reference for s in samples], masks), unpadded(outputs, masks)
    kept = [
        index
        for index, output in enumerate(right[0])
        if output.is_floating_point()
        and all(a[index].shape == b[index].shape for a, b in zip(right, seen, strict=True))
    ]
    right, seen = ([[call[index] for index in kept] for call in calls] for calls in (right, seen))
    ranking = output_sums(right, [[y.detach() for y in call] for call in seen])
    reference, results = list(itertools.chain(*right)), list(itertools.chain(*seen))
    pairs = zip(reference, results, strict=True)
    errors = [difference(a, b.detach()).nan_to_num(0, 0, 0) for a, b in pairs]
    return list(zip(results, errors, weighted_errors(reference, errors, ranking), strict=True))


def _pull_back(pairs: list[tuple[Tensor, Tensor]], anchor: Tensor) -> None:
    outputs, errors = zip(*pairs, strict=True)
    try:
        torch.autograd.grad(outputs, anchor, errors, allow_unused=True)
    except RuntimeError:
        return  # Not every operator has a derivative. The edges before it are ranked by noise.


def differentiable(graph: ReferenceGraph) -> ReferenceGraph:
    """The same graph, which runs whichever of its tensors require gradients."""
    ops = [
        dataclasses.replace(op, function=functools.partial(_call_anyway, op.function))
        if op.function
        else op
        for op in graph.ops.values()
    ]
    return ReferenceGraph(ops, {})


def _call_anyway(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Retries with detached operands, since some, such as a batch norm's statistics, must be."""
    with contextlib.suppress(RuntimeError):
        return function(*args, **kwargs)
    with contextlib.suppress(RuntimeError):
        rest, named = pytree.tree_map_only(Tensor, Tensor.detach, (args[1:], kwargs))
        return function(*args[:1], *rest, **named)
    with torch.no_grad():
        return function(*args, **kwargs)


def _with_edges(
    graph: ReferenceGraph, edges: Sequence[Edge]
) -> tuple[ReferenceGraph, dict[str, Edge]]:
    """The graph with an operator of its own on each edge that rounds."""
    into: dict[Op, list[Edge]] = defaultdict(list)
    for edge in edges:
        into[edge.reader] += [edge] if edge.steps else []
    ops, named = [], {}
    for op in graph.ops.values():
        names = {}
        for edge in into[op]:
            names[edge.operand] = name = f"{edge.operand} -> {op.name}"
            named[name] = edge
            source = edge.source.name
            ops.append(Op(name, Role.QDQ, op.operator, None, (Ref(source),), inputs=(source,)))
            ops[-1].is_constant = edge.is_weight

        def renamed(argument: Any, names: dict[str, str] = names) -> Any:
            is_ref = isinstance(argument, Ref)
            return Ref(names.get(argument.name, argument.name)) if is_ref else argument

        args, kwargs = map_aggregate((op.args, dict(op.kwargs)), renamed)
        inputs = tuple(names.get(name, name) for name in op.inputs)
        ops.append(dataclasses.replace(op, args=args, kwargs=kwargs, inputs=inputs))
    return differentiable(ReferenceGraph(ops, {})), named
