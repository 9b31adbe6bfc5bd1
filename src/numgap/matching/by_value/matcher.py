"""Turns the other side's raw traces into a trace of the reference graph."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from numgap.errors import InputError
from numgap.ir import traits
from numgap.ir.graph import Op, Ref, ReferenceGraph, Role, Values, as_output
from numgap.ir.raw_trace import Counterpart, RawTrace, RawValue
from numgap.ir.trace import Call, Kernel, Trace
from numgap.matching.by_value.gradients import GradientMatcher, ReferenceGradients
from numgap.matching.by_value.graph_edits import (
    with_biases_apart,
    with_gains_apart,
    with_outputs,
    with_qdqs,
)
from numgap.matching.by_value.layouts import Layout, Wanted
from numgap.matching.by_value.outputs import OutputPair, last_position, pair_outputs
from numgap.matching.by_value.rescaled import rescaled_values
from numgap.matching.by_value.resync import Resync
from numgap.matching.by_value.roundings import Roundings
from numgap.matching.by_value.walk import Match, Walk
from numgap.matching.result import chain_label
from numgap.numerics.closeness import output_snr
from numgap.numerics.levels import FLOAT32_DB

# In float32, and in half precision.
_SUM_DISTANCES = (2e-5, 0.012)
# Some integer kernels truncate their result, where most round it.
_TRUNCATING = 1.5
_MOST_WALKS = 3
_NOTHING_IN_COMMON = (
    "None of the other side's tensors resembles one of the model's. Check that it is the same "
    "model, with the same weights and inputs."
)


@dataclass(frozen=True)
class ReferenceCall:
    inputs: list[Any]
    outputs: list[Tensor]
    output_names: list[str]
    mask: Tensor | None
    """Its `attention_mask`, if it has padding."""


@dataclass
class Matched:
    graph: ReferenceGraph
    """The reference graph with the other side's Q/DQ pairs, and only the outputs that both have."""
    trace: Trace
    references: list[list[Tensor]]
    """The float model's values of those outputs."""


@torch.no_grad()
def match_by_value(
    graph: ReferenceGraph,
    calls: Sequence[ReferenceCall],
    raws: Sequence[RawTrace],
    *,
    refuses_strangers: bool,
    gradients: ReferenceGradients | None = None,
) -> Matched:
    """With `refuses_strangers`, a side in which nothing resembles the model is an error.

    If the graph has a backward pass, the calls' outputs are those of the forward pass alone.
    """
    joint = graph
    if gradients is not None:
        graph = with_outputs(
            graph, [op for op in graph.with_role(Role.OUTPUT) if not op.is_backward]
        )
    if any(value.rounding and value.rounding.qparams for value in raws[0].values):
        graph = with_biases_apart(graph)
    graph = with_gains_apart(graph) if raws[0].folds_norms else graph
    names = calls[0].output_names, raws[0].output_names
    pairs = pair_outputs(calls[0].outputs, list(map(as_output, raws[0].outputs)), names)
    if raws[0].outputs and not pairs:
        raise _no_common_output(calls[0].outputs, raws[0].outputs)
    walks = _walks(graph, calls, raws, pairs, has_gradients=gradients is not None)
    trace = Trace([], notes=list(dict.fromkeys(note for raw in raws for note in raw.notes)))
    if raws[0].outputs:
        outputs = _paired_outputs(graph, pairs, names, trace)
        references = [[pair.reference(call.outputs[pair.own]) for pair in pairs] for call in calls]
        for raw, own in zip(raws, references, strict=True):
            probed = raw.probed_outputs and _arranged(pairs, raw.probed_outputs, own)
            trace.calls.append(Call(_arranged(pairs, raw.outputs, own), probed_outputs=probed))
    else:
        outputs = _outputs_among_values(walks, trace)
        references = with_outputs(graph, outputs).outputs_for([call.inputs for call in calls])
    if refuses_strangers and not _has_anything_in_common(walks[0], references[0], trace.calls[0]):
        raise InputError(_NOTHING_IN_COMMON)
    ends = _ends(raws[0], pairs, outputs)
    roundings = _describe_sites(walks, ends, trace)
    for walk, call in zip(walks, trace.calls, strict=True):
        call.tensors = {roundings.results.get(n, n): walk.values[n] for n in walks[0].matches}
        reads = graph.with_role(Role.STATE_READ) if raws[0].is_stateless else ()
        call.tensors |= {op.name: op.value for op in reads}
    if not walks[0].candidates.has_flow:
        left = (value for value in raws[0].values if value not in walks[0].taken)
        trace.unmatched = [f"{value.name}: it holds no operator's result" for value in left]
    if gradients is not None:
        steps = [*raws[0].values, *raws[0].leaves]
        is_stepwise = all(step.sums_widely for step in steps)
        kernel = Kernel("backward", precision=_coarsest(steps), sums_widely=is_stepwise)
        backward = GradientMatcher(joint, gradients, walks, raws, kernel)
        backward.add_inner(trace)
        graph, outputs = joint, [*outputs, *backward.add_outputs(trace, references)]
    graph = with_qdqs(with_outputs(graph, outputs), roundings.added)
    return Matched(graph, trace, references)


def _walks(
    graph: ReferenceGraph,
    calls: Sequence[ReferenceCall],
    raws: Sequence[RawTrace],
    pairs: list[OutputPair],
    *,
    has_gradients: bool,
) -> list[Walk]:
    walks, fruitless = [], set[Hashable]()
    state: Values = {}
    outputs = graph.with_role(Role.OUTPUT)
    for call, raw in zip(calls, raws, strict=True):
        own = [pair.reference(call.outputs[pair.own]) for pair in pairs]
        seen = _arranged(pairs, raw.probed_outputs or raw.outputs, own)
        is_equal = bool(pairs) and output_snr([own], [seen]) >= FLOAT32_DB
        ends = {outputs[pair.own].name: tensor for pair, tensor in zip(pairs, seen, strict=True)}
        excluded: set[RawValue] = set()
        for _ in range(_MOST_WALKS):
            walk = Walk(graph, raw, call.inputs, state, call.mask, excluded)
            if is_equal and has_gradients:
                # A tensor that is only nearly the same one has another gradient.
                walk.be_exact()
            _go_through(walk, None if is_equal else Resync(walk, fruitless))
            if is_equal:
                break
            _take_rounded_outputs(walk, raw, pairs)
            is_quantized = any(value.is_quantized for value in raw.values)
            if not is_quantized or (rescaled := rescaled_values(walk, ends)) <= excluded:
                break
            excluded |= rescaled
        walk.keep_only([n for n, m in walk.matches.items() if m.value.original not in excluded])
        writes = () if raw.is_stateless else graph.with_role(Role.STATE_WRITE)
        state |= {op.attribute: walk.values[op.name] for op in writes}
        walks.append(walk)
    return walks


def _go_through(walk: Walk, resync: Resync | None) -> None:
    for op in (op for op in walk.graph.ops.values() if op.name not in walk.fixed):
        walk.visit(op)
        if resync:
            resync.catch_up()
    if resync:
        resync.finish()


def _take_rounded_outputs(walk: Walk, raw: RawTrace, pairs: list[OutputPair]) -> None:
    """Nothing after a wrong last layer confirms its tensor, whose rounding would then hide it."""
    outputs = walk.graph.with_role(Role.OUTPUT)
    for output, value in _ends(raw, pairs, [outputs[pair.own] for pair in pairs]).items():
        before = [op for op in walk.unmatched_before(output) if op is not output]
        if not (before and value.original.rounding) or value.original in walk.taken:
            continue
        like, seen = walk.values[before[0].name], value.tensor
        if before[0] in walk.unexplained and seen is not None and like.shape == seen.shape:
            walk.assume({before[0]: Match(value, Layout(), Wanted(like).distance(seen))})


def _has_anything_in_common(walk: Walk, own: list[Tensor], other: Call) -> bool:
    is_matched = any(walk.graph.ops[name].role is Role.CALL for name in walk.matches)
    return is_matched or output_snr([own], [other.outputs]) > 0


def _arranged(pairs: list[OutputPair], other: list[Any], own: list[Tensor]) -> list[Tensor]:
    given = zip(pairs, own, strict=True)
    return [pair.arranged(as_output(other[pair.other]), like) for pair, like in given]


def _paired_outputs(
    graph: ReferenceGraph, pairs: list[OutputPair], names: tuple[list[str], list[str]], trace: Trace
) -> list[Op]:
    own = graph.with_role(Role.OUTPUT)
    if left := sorted({*range(len(own))} - {pair.own for pair in pairs}):
        listed = ", ".join(names[0][at] or str(at) for at in left[:8]) + ", ..." * (len(left) > 8)
        trace.notes.append(f"The other side has nothing for the model's outputs {listed}.")
    order = [pair.other for pair in pairs]
    if order != sorted(order) and not set(filter(None, names[0])) & set(names[1]):
        trace.notes.append(f"The other side's outputs were taken in the order {order}, by value.")
    if any(pair.last_only for pair in pairs):
        trace.notes.append("The other side returns only the last position, so that was compared.")
    return [
        replace(own[pair.own], function=last_position) if pair.last_only else own[pair.own]
        for pair in pairs
    ]


def _outputs_among_values(walks: list[Walk], trace: Trace) -> list[Op]:
    """Finds the outputs of a side that does not say which of its tensors they are."""
    own = walks[0].graph.with_role(Role.OUTPUT)
    found = [op for op in own if all(_find_output(walk, op) for walk in walks)]
    if not found:
        common = [name for name in walks[0].matches if all(name in w.matches for w in walks)]
        inner = [op for op in map(walks[0].graph.ops.__getitem__, common) if op.role is Role.CALL]
        if not inner:
            raise InputError(_NOTHING_IN_COMMON)
        last = max(inner, key=lambda op: walks[0].graph.position[op.name])
        written = replace(last.operator, name=own[0].name, op=own[0].operator.op)
        found = [replace(own[0], operator=written, args=(Ref(last.name),), inputs=(last.name,))]
        for walk in walks:
            walk.values[own[0].name] = walk.values[last.name]
        trace.unchecked.append(
            f"No tensor of the other side is the model's output, so the figures are those of "
            f"{walks[0].matches[last.name].value.name}, the last that was matched. Store the "
            "output too."
        )
    elif len(found) < len(own):
        trace.notes.append(f"The other side holds {len(found)} of the model's {len(own)} outputs.")
    trace.calls = [Call([walk.values[op.name] for op in found]) for walk in walks]
    return found


def _find_output(walk: Walk, output: Op) -> bool:
    """Matches what the output is made of, if need be to the last free tensor of its shape."""
    before = [op for op in walk.unmatched_before(output) if op is not output]
    if all(map(traits.only_rearranges, before)):
        return bool(output.inputs) and output.inputs[0] not in walk.fixed
    source = walk.graph.ops[output.inputs[0]]
    if not isinstance(like := walk.values[source.name], Tensor) or not like.numel():
        return False
    free = list(walk.candidates.following(like, walk.start_of(source), walk.taken))
    match = walk.nearest(Wanted(like), free[::-1])
    if match and match.distance > Wanted(like).chance * 0.8:
        # Without a likeness, only a tensor that nothing else could be is taken.
        is_alone = len(free) == 1 and match.value.tensor.squeeze().shape == like.squeeze().shape  # type: ignore[union-attr]
        match = replace(match, layout=Layout()) if is_alone and len(walk.matches) > 1 else None
    if match:
        walk.assume({source: match})
    return match is not None


def _ends(raw: RawTrace, pairs: list[OutputPair], outputs: list[Op]) -> dict[Op, RawValue]:
    """The other side's value for each output. It has a data flow if the trace holds that tensor."""
    returned = raw.probed_outputs or raw.outputs
    by_tensor = {id(value.tensor): value for value in raw.values}
    tensors = (as_output(returned[pair.other]) for pair in pairs)
    found = (by_tensor.get(id(tensor)) or RawValue("output", tensor) for tensor in tensors)
    return dict(zip(outputs, found, strict=False))


def _describe_sites(walks: list[Walk], ends: dict[Op, RawValue], trace: Trace) -> Roundings:
    """Adds each site's kernel and counterpart, as the first call shows them."""
    first = walks[0]
    common = [name for name in first.matches if all(name in walk.matches for walk in walks)]
    # A sum of the ranks' tensors is only a guess, and cannot be the wrong result of any of them.
    common = [name for name in common if not _is_wrong_sum(first.matches[name])]
    first.keep_only(common)
    roundings = Roundings(first)
    ends = {first.graph.ops[name]: first.matches[name].value for name in common} | ends
    for op, value in ends.items():
        is_passed_on = op.role is Role.OUTPUT and value.original in first.taken
        part = Counterpart((value,)) if is_passed_on and not value.only_moves else None
        part = part or first.counterpart(value)
        if any(op.name in walk.matches and walk.matches[op.name].is_doubtful for walk in walks):
            part = replace(part, is_doubtful=True)
        if value.first_term is not None and op.name in first.matches:
            part = replace(part, first_terms=dict(_first_terms(walks, op.name)))
        kernel = _kernel(part) if is_passed_on else roundings.take_from(op, part, _kernel(part))
        if op.role is Role.OUTPUT and not value.inputs:
            # Nothing says how it was made, so it may have been in any of that side's formats.
            kernel = replace(kernel, precision=_coarsest(first.candidates.position))
        name = roundings.results.get(op.name, op.name)
        trace.kernels[name], trace.counterparts[name] = kernel, part
    trace.counterparts = roundings.places | trace.counterparts
    return roundings


def _is_wrong_sum(match: Match) -> bool:
    limit = _SUM_DISTANCES[match.value.precision is not None]
    return match.value.first_term is not None and match.distance > limit


def _first_terms(walks: list[Walk], name: str) -> Iterator[tuple[int, Tensor]]:
    for call, walk in enumerate(walks):
        match, like = walk.matches[name], walk.values[name]
        if (term := match.value.first_term) is not None and match.rows is None:
            yield call, match.layout.apply(term, like.shape).to(like.dtype)


def _kernel(part: Counterpart) -> Kernel:
    shown = (step for step in part.computing if step.tensor is not None and not step.only_rounds)
    names = [step.op for step in shown if step.op and not traits.selects(step.op)]
    return Kernel(
        chain_label(names, "operators") if names else part.steps[-1].name,
        precision=_coarsest(part.steps),
        opaque=any(step.is_closed for step in part.steps),
        sums_widely=all(step.sums_widely for step in part.steps),
        operands=next(filter(None, (step.operands for step in part.steps)), None),
        steps=_TRUNCATING,
    )


def _coarsest(values: Iterable[RawValue]) -> str | None:
    precisions = {value.precision for value in values}
    return next((name for name in ("bfloat16", "float16") if name in precisions), None)


def _no_common_output(own: list[Tensor], other: list[Any]) -> InputError:
    def shapes(outputs: list[Any]) -> str:
        return ", ".join(str(list(as_output(each).shape)) for each in outputs[:4])

    return InputError(
        f"The model returns {shapes(own)}, and the other side {shapes(other)}: they have no "
        "output in common. Wrap one of them, so that both return the same."
    )
