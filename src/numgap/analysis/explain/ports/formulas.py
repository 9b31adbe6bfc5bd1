"""Hypotheses in which the other side has another formula: its activation, norm or padding."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from numgap.analysis.explain.explanation import Explanation
from numgap.analysis.explain.hypotheses.arguments import fitted, with_arguments
from numgap.analysis.explain.hypotheses.simulation import FaultSimulator, Guess, Guesses
from numgap.ir import traits
from numgap.ir.graph import Op, ReferenceGraph, Role, Values
from numgap.ir.store import is_dense
from numgap.numerics.metrics import energy
from numgap.traversal import reachable

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu with tanh": functools.partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "quick gelu": lambda x: x * (1.702 * x).sigmoid(),
    "relu6": F.relu6,
    "leaky_relu": F.leaky_relu,
    "elu": F.elu,
    "hardswish": F.hardswish,
    "hardsigmoid": F.hardsigmoid,
    "mish": F.mish,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "hardtanh": F.hardtanh,
    "softplus": F.softplus,
    "squared relu": lambda x: F.relu(x).square(),
}
_GATES = {"lstm": "ifgo", "lstm_cell": "ifgo", "gru": "rzn", "gru_cell": "rzn"}
_SHIFTS = {"1 later": 1, "1 earlier": -1, "2 later": 2, "2 earlier": -2, "all 0": 0}
_MOST_INPUTS = 8


def other_activation(site: FaultSimulator) -> Guesses:
    """All operators of one line change together, as those of several experts do."""
    lines: dict[object, list[Op]] = defaultdict(list)
    for op in site.computing:
        if traits.short_name(op) in (*_ACTIVATIONS, "softmax"):
            lines[op.operator.op, op.operator.source].append(op)
    groups = [*lines.values(), *([op] for ops in lines.values() if ops[1:] for op in ops[:4])]
    for ops, (name, function) in itertools.product(groups, _ACTIVATIONS.items()):
        text = f"The other side has {name} in place of {traits.short_name(ops[0])}."
        changes = {op: functools.partial(_applied, function, op) for op in ops}
        named = (name.split()[0],)
        yield (
            Explanation("kernel", text, culprit=ops[0], other_operators=named),
            site.guess_with(changes),
        )


def _applied(function: Callable[[Tensor], Tensor], op: Op, values: Values) -> Tensor:
    return function(values[op.inputs[0]])


def whole_activation(site: FaultSimulator) -> Guesses:
    """The model may spell its activation out in several operators, of which some were matched."""
    graph, end = site.measurement.graph, site.subgraph.end

    def sources(op: Op) -> list[Op]:
        return [graph.ops[name] for name in op.inputs] if traits.is_pointwise(op) else []

    start = [op for op in reachable([end], sources) if not sources(op) and not op.is_constant]
    if len(start) == 1 and start[0] is not end and _is_float(given := site.values[start[0].name]):
        for name, function in _ACTIVATIONS.items():
            text = f"The other side has {name} in place of this activation."
            named = (name.split()[0],)
            yield (
                Explanation("kernel", text, culprit=end, other_operators=named),
                functools.partial(function, given),
            )


def added_activation(site: FaultSimulator) -> Guesses:
    for op in site.computing[-1:] if site.seen.is_floating_point() else ():
        for name, function in _ACTIVATIONS.items():
            text = f"Only the other side has a {name} after the {traits.short_name(op)}."
            explanation = Explanation(
                "kernel", text, culprit=op, other_operators=(name.split()[0],)
            )
            yield explanation, lambda f=function: f(site.expected)  # type: ignore[misc]


def swapped_inputs(site: FaultSimulator) -> Guesses:
    graph = site.measurement.graph
    ops = (graph.ops[name] for name in site.subgraph.inputs)
    given = [op for op in ops if not op.is_constant and is_dense(site.actual[op.name])]
    for first, second in itertools.combinations(given[:_MOST_INPUTS], 2):
        one, other = site.actual[first.name], site.actual[second.name]
        if one.shape == other.shape and one.dtype == other.dtype and site.computing:
            text = f"The other side has {called(graph, first)} and {called(graph, second)} swapped."
            named = ("chunk", "split", "split_with_sizes", "unbind", "cat")
            explanation = Explanation(
                "layout", text, culprit=_first_reader(site, first, second), other_operators=named
            )
            yield explanation, site.guess(inputs={first.name: other, second.name: one})


def dropped_addend(site: FaultSimulator) -> Guesses:
    graph = site.measurement.graph
    for op in (op for op in site.suspects if traits.short_name(op) == "add" and op.inputs[1:]):
        for kept, lost in itertools.permutations(op.inputs):
            if site.actual[kept].shape == site.actual[op.name].shape:
                text = f"The other side does not add {called(graph, graph.ops[lost])} here."
                guess = site.guess(op, lambda values, kept=kept: values[kept])  # type: ignore[misc]
                yield Explanation("kernel", text, culprit=op), guess


def other_positions(site: FaultSimulator) -> Guesses:
    """Positions are counted up by `arange`, or stored so, or are a table's first rows."""
    graph = site.measurement.graph
    for op in (*map(graph.ops.__getitem__, site.subgraph.inputs), *site.subgraph.calls):
        value, given = site.values[op.name], op.named_arguments()
        is_rows = op.is_constant and traits.short_name(op) == "slice" and op.role is Role.CALL
        is_counted = traits.short_name(op) == "arange" or op.role is Role.CONSTANT
        if not (is_rows or (is_counted and _counts_up(value))):
            continue
        count, culprit = (
            value.shape[given.get("dim", 0)] if is_rows else value.numel(),
            _first_reader(site, op),
        )
        for how, shift in _SHIFTS.items():
            if is_rows and shift:
                start = (given.get("start") or 0) + shift
                guess = site.guess(
                    op, with_arguments(op, {"start": start, "end": start + count}).apply
                )
            elif is_rows:
                continue
            else:
                guess = site.guess_value(op, value + shift if shift else value * 0)
            yield (
                Explanation("kernel", f"The other side's positions are {how}.", culprit=culprit),
                guess,
            )
            for first, mixed in _from_some_position(site, guess, count):
                text = f"The other side's positions are {how} from position {first} on."
                yield Explanation("kernel", text, culprit=culprit), mixed


def _from_some_position(
    site: FaultSimulator, guess: Guess, count: int
) -> Iterator[tuple[int, Guess]]:
    """A port may count rightly in its prefill, and wrongly while it decodes."""
    for dim in (dim for dim, size in enumerate(site.seen.shape) if size == count):
        errors = (site.seen - site.expected).movedim(dim, 0).reshape(count, -1).norm(dim=1)
        first = int((errors > errors.max() / 10).int().argmax())
        is_early = (torch.arange(count) < first).view(-1, *[1] * (site.seen.dim() - dim - 1))
        if first > 1:
            yield first, lambda is_early=is_early: site.expected.where(is_early, guess())  # type: ignore[misc]


def other_norm(site: FaultSimulator) -> Guesses:
    forms = {
        "does not subtract the mean, like an RMS norm": (False, 0, False),
        "subtracts the mean, like a layer norm": (True, 0, False),
        "divides the variance by n - 1": (True, 1, False),
        "adds epsilon after the square root": (True, 0, True),
        "divides the variance by n - 1, and adds epsilon after the square root": (True, 1, True),
    }
    for op in site.suspects:
        name = traits.short_name(op)
        for text, form in forms.items() if name in ("layer_norm", "rms_norm") else ():
            explanation = Explanation("kernel", f"The other side's norm {text}.", culprit=op)
            yield explanation, site.guess(op, functools.partial(_normalized, op, *form))
        if name in ("batch_norm", "instance_norm") and "training" in op.named_arguments():
            text = "The other side normalizes by the batch's own statistics. Call its eval()."
            trained = with_arguments(op, {"training": True})
            yield Explanation("kernel", text, culprit=op), site.guess(op, trained.apply)


def other_padding(site: FaultSimulator) -> Guesses:
    modes = ("constant", "reflect", "replicate", "circular")
    for op in site.subgraph.calls:
        name, given = traits.short_name(op), op.named_arguments()
        for mode in modes:
            how = "with zeros" if mode == "constant" else f"in the mode {mode}"
            text = f"The other side pads {how}, unlike the model."
            explanation = Explanation("kernel", text, culprit=op, other_operators=("pad",))
            if name == "pad":
                yield explanation, site.guess(op, with_arguments(op, {"mode": mode}).apply)
            elif "conv" in name and isinstance(given.get("padding"), list | tuple):
                yield explanation, site.guess(op, functools.partial(_padded, op, mode))
        if name in ("pad", "constant_pad_nd"):
            sides = [given["pad"][index ^ 1] for index in range(len(given["pad"]))]
            text = f"The other side pads by {sides}, and the model by {list(given['pad'])}."
            explanation = Explanation("kernel", text, culprit=op, other_operators=("pad",))
            yield explanation, site.guess(op, with_arguments(op, {"pad": sides}).apply)


def other_gates(site: FaultSimulator) -> Guesses:
    graph = site.measurement.graph
    for op in (op for op in site.suspects if traits.short_name(op) in _GATES):
        gates = _GATES[traits.short_name(op)]
        held = [name for name in op.inputs if graph.ops[name].role is Role.CONSTANT]
        held = [name for name in held if len(site.actual[name]) % len(gates) == 0]
        for order in itertools.islice(itertools.permutations(range(len(gates))), 1, None):
            chunks = {name: site.actual[name].chunk(len(gates)) for name in held}
            inputs = {name: torch.cat([own[i] for i in order]) for name, own in chunks.items()}
            read = "".join(gates[order.index(index)] for index in range(len(gates)))
            text = f"The other side reads the gates in the order {read}, not {gates}."
            named = ("chunk", "split", "split_with_sizes", "unbind")
            explanation = Explanation("layout", text, culprit=op, other_operators=named)
            yield explanation, site.guess(inputs=inputs)


def other_gain(site: FaultSimulator) -> Guesses:
    floats = [op for op in site.suspects if _is_float(site.actual[op.name])]
    for op in reversed(floats):

        def guess(gain: float, op: Op = op) -> Guess:
            return site.guess(op, lambda values: op.apply(values) * gain)

        whole = (site.seen * site.expected).sum().item() / (energy(site.expected) or 1)
        if (gain := fitted(site, guess, 1.0, (whole,))) is not None:
            text = f"The other side's {traits.short_name(op)} is {gain:.4g} times the model's."
            explanation = Explanation("kernel", text, culprit=op, other_operators=("mul", "div"))
            yield explanation, guess(gain)


def called(graph: ReferenceGraph, op: Op) -> str:
    """Names an operator's result in a sentence."""
    if op.role in (Role.CONSTANT, Role.INPUT):
        return "the input" if op.role is Role.INPUT else op.attribute or "a constant"
    name, place = traits.short_name(op), op.operator.module
    if name == "getitem":
        name = f"part {op.args[1]} of the {traits.short_name(graph.ops[op.inputs[0]])}"
    return f"{'the ' * (' ' not in name)}{name}" + f" in {place}" * bool(place)


def _is_float(value: Any) -> bool:
    return is_dense(value) and value.is_floating_point()


def _counts_up(value: Any) -> bool:
    if not is_dense(value) or value.numel() < 2 or value.dtype is torch.bool or value.is_complex():
        return False
    return value.numel() == max(value.shape) and bool((value.flatten().diff() == 1).all())


def _first_reader(site: FaultSimulator, *sources: Op) -> Op | None:
    """The first operator that computes with them. For positions, the table that they index."""
    reached, table = {source.name for source in sources}, None
    for op in (op for op in site.subgraph.calls if reached.intersection(op.inputs)):
        reached.add(op.name)
        if traits.short_name(op) == "embedding" and site.actual[op.inputs[1]].unique().numel() > 1:
            table = op
        is_fed = any(name in site.measurement.observed for name in _behind(site, op))
        if traits.computes(op) and not traits.is_exact(op) and is_fed:
            return table or op
    return table


def _behind(site: FaultSimulator, op: Op) -> Iterator[str]:
    ops, members = site.measurement.graph.ops, set(site.subgraph.ops)
    earlier = reachable([op], lambda each: (ops[name] for name in each.inputs if each in members))
    return (each.name for each in earlier if each is not op)


def _normalized(op: Op, centres: bool, correction: int, is_outside: bool, values: Values) -> Any:
    args, kwargs = op.arguments(values)
    given = dict(zip((each.name for each in op.parameters), args, strict=False)) | kwargs
    data, dims = given["input"], tuple(range(-len(given["normalized_shape"]), 0))
    epsilon = given.get("eps", 1e-5) or torch.finfo(data.dtype).eps
    data = data - data.mean(dims, keepdim=True) if centres else data
    count = data.numel() // data.sum(dims).numel()
    variance = data.square().sum(dims, keepdim=True) / (count - correction)
    result = data / (variance.sqrt() + epsilon if is_outside else (variance + epsilon).sqrt())
    result = result if given.get("weight") is None else result * given["weight"]
    return result if given.get("bias") is None else result + given["bias"]


def _padded(op: Op, mode: str, values: Values) -> Any:
    padding = op.named_arguments()["padding"]
    padded = F.pad(values[op.inputs[0]], [size for size in reversed(padding) for _ in "ab"], mode)
    bare = with_arguments(op, {"padding": [0] * len(padding)})
    return bare.apply(values | {op.inputs[0]: padded})
