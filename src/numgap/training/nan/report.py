"""Says what made the damage at the event where it began."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from pathlib import Path

from numgap.numerics.float_formats import format_name
from numgap.results.source.provenance import SourceLine
from numgap.results.training.rows import LOSS, FirstNan, Origin
from numgap.training.layers import Layer
from numgap.training.loop.losses import Loss
from numgap.training.nan.backward import AFTER_HOOKS, COMPILED, BackwardCulprit
from numgap.training.nan.culprit import Culprit
from numgap.training.nan.records import Damage, GuardEvent, ModuleCall, NanOperator, is_models_file

_OWN_RESULT = "The layer computed it from finite inputs and parameters."
_OWN_GRADIENT = "Its backward pass made it from a finite gradient."
_BAD_PARAMETER = "Look at what last wrote to it: a checkpoint, an update, or code of your own."
_INSIDE_BLOCK = (
    "It arose inside this block, which an idle step scans as one layer. To see where, run again "
    "with first_nan='every_layer'."
)
_UNCOMPILE = "There only linear layers and convolutions are seen; run eagerly for the line."


def report_on(
    step: int, events: Sequence[GuardEvent], culprit: Culprit, damage: Damage, inner: Sequence[str]
) -> FirstNan:
    """`inner` names the step's layers whose results are damaged, also those in closed blocks."""
    event, earlier = events[culprit.index], events[: culprit.index]
    blame = _compiled_backward(event) if event.is_backward else _forward(event, earlier)
    origin, owner, source, explanation = blame
    report = FirstNan(
        step,
        owner.layer.name,
        event.tensor if owner is event.call else "intermediate",
        "backward" if event.is_backward else "forward",
        origin,
        damage.value_name,
        format_name(event.dtype),
        source,
        explanation,
    )
    if origin == "weight":
        _name_parameter(report, owner)
    elif owner.operator and origin in ("layer", "code") and not event.is_backward:
        _name_operator(report, owner, owner.operator)
    elif owner.is_closed and origin == "layer":
        first = next((name for name in inner if name.startswith(f"{report.layer}.")), None)
        seen = f" The first of its linear layers to show it is {first}." if first else ""
        report.explanation = _INSIDE_BLOCK + seen
    if rival := culprit.rival:
        report.explanation += (
            f" This is not certain: the {rival.tensor} of {_named(rival.call)} is not finite "
            "either, and may be the cause."
        )
    return report


def backward_report(
    step: int,
    culprit: BackwardCulprit,
    poisoned: Sequence[GuardEvent],
    name_of: Callable[[int | None], str],
) -> FirstNan:
    """`poisoned` are the forward tensors that were NaN or infinite without spoiling the output.

    `name_of` gives the layer of the parameter with an id.
    """
    scan, places = culprit.scan, culprit.places
    owner = places.owner(scan.number)
    reached = next(filter(None, (places.owner(each.number) for each in culprit.trail)), None)
    tensor = "wgrad" if scan.parameter else "dgrad"
    op, source = scan.name, places.line(scan.number)
    origin: Origin = "layer"
    text = _OWN_GRADIENT
    if not culprit.is_exact:
        owner = next((s for s in places.spans if s.is_closed and scan.number in s.numbers), owner)
        op, source, text = "", None, _INSIDE_BLOCK
    elif culprit.incoming and Damage.of(culprit.incoming):
        op, tensor, origin = "", "gradient", "loss"
        text = (
            "It came in with the gradient of this line's result, and no operator computed it. Look "
            "at gradient hooks, and at gradients so large that their sum overflows."
        )
    elif op == COMPILED:
        op, origin, text = "", "code", f"It arose in compiled code. {_UNCOMPILE}"
    elif op == AFTER_HOOKS:
        op, origin, text = "", "code", "A hook on the parameter made it from a finite gradient."
    elif owner is None:
        tensor, origin = "gradient", "loss"
        text = "The backward pass of the loss, or of other code outside the model, made it."
    elif places.has_children(owner):
        origin = "code"
        text = (
            "The backward pass of its own code, not of a child's, made it from a finite gradient."
        )
    span = owner or reached
    if span and source is None:
        source = _definition(span.layer) if origin == "code" else owner and owner.site
    layer = span.layer.name if span else name_of(culprit.trail[-1].parameter)
    if seen := next((e for e in poisoned if span and e.call.layer is span.layer), None):
        text += (
            f" The {seen.tensor} of {_named(seen.call)} was not finite in the forward pass. "
            "Masking a result leaves 0 times NaN in its gradient. Mask the operand instead."
        )
    value, dtype = Damage.of(culprit.result).value_name, format_name(scan.dtype)
    return FirstNan(step, layer, tensor, "backward", origin, value, dtype, source, text, op or None)


def loss_report(step: int, loss: Loss) -> FirstNan:
    value, found = float(loss.value), loss.origin
    damage = Damage.NAN if math.isnan(value) else Damage.INF if value > 0 else Damage.MINUS_INF
    text = "It arose in the loss, after the model's output. " + (
        found.explanation if found else "Look at the targets, and at the code of the loss."
    )
    source = (found and found.source) or loss.site
    facts = damage.value_name, format_name(loss.dtype), source, text, found and found.op
    return FirstNan(step, "", LOSS, "forward", "loss", *facts)


def _definition(layer: Layer) -> SourceLine | None:
    code = getattr(inspect.unwrap(type(layer.module).forward), "__code__", None)
    is_users = code is not None and is_models_file(code.co_filename)
    return SourceLine(code.co_filename, code.co_firstlineno) if code and is_users else None


def _name_parameter(report: FirstNan, owner: ModuleCall) -> None:
    whole = report.tensor.removeprefix("weight.")
    is_buffer = whole in dict(owner.layer.module.named_buffers())
    path, kept, rest = whole.partition("parametrizations.")
    path, _, name = path.rpartition(".")
    name += kept + rest
    report.layer = _below(report.layer, path)
    report.tensor = name if name == "weight" else f"weight.{name}"
    report.explanation = f"Its parameter {name!r} was not finite when it ran. {_BAD_PARAMETER}"
    if is_buffer:
        report.explanation = f"Its buffer {name!r} is not finite. Look at what last wrote to it."


def _name_operator(report: FirstNan, owner: ModuleCall, operator: NanOperator) -> None:
    if operator.path and not owner.is_closed:
        # A child that was scanned and found finite: the second run went another way.
        return
    if owner.is_closed:
        report.layer = _below(report.layer, operator.path)
        if operator.has_children:
            report.tensor, report.origin = "intermediate", "code"
        report.explanation = f"It arose inside {_named(owner)}, which was run again to find where."
    report.op, report.source = operator.name, operator.source or report.source


def _below(parent: str, path: str) -> str:
    return ".".join(filter(None, [parent, path]))


def _forward(
    event: GuardEvent, earlier: Sequence[GuardEvent]
) -> tuple[Origin, ModuleCall, SourceLine | None, str]:
    call, role = event.call, event.role
    if role == "weight":
        return "weight", call, call.site, ""
    if call.is_compiled or (call.last_child is None and _follows_compiled(call, earlier)):
        if role == "output" and call.layer.has_gemms:
            return "layer", call, call.site, _OWN_RESULT
        last = next((e.call for e in reversed(earlier) if not e.is_backward), None)
        after = f"after {_named(last)} and " if last and last is not call else ""
        text = f"It arose {after}before this point, in compiled code. {_UNCOMPILE}"
        return "code", call, call.site, text
    if role == "output":
        if call.last_child is None:
            return "layer", call, call.site, _OWN_RESULT
        text = f"Its own code made it, after {_called(call.last_child)} returned."
        return "code", call, call.last_child.site, text
    if call.parent is None and not call.layer.name:
        return "input", call, call.site, "It came in with the model's input. Check the data."
    if call.parent is None:
        after = f", after {_called(call.previous)} returned" if call.previous else ""
        text = (
            f"It came in with this input: from the data, or from code outside any forward{after}."
        )
        return "code" if call.previous else "input", call, call.site, text
    after = f"after {_called(call.previous)} and " if call.previous else ""
    text = f"Its own code made it, {after}before {_called(call)}, whose input it is."
    return "code", call.parent, call.site, text


def _compiled_backward(event: GuardEvent) -> tuple[Origin, ModuleCall, SourceLine | None, str]:
    call = event.call
    if event.role == "gradient":
        return "code", call, call.site, f"It came from compiled code after this layer. {_UNCOMPILE}"
    return "layer", call, call.site, _OWN_GRADIENT


def _follows_compiled(call: ModuleCall, earlier: Sequence[GuardEvent]) -> bool:
    return any(event.call.is_compiled and event.call.parent is call for event in earlier)


def _named(call: ModuleCall) -> str:
    return call.layer.name or "the model"


def _called(call: ModuleCall) -> str:
    if call.site is None:
        return _named(call)
    return f"{_named(call)} (called at {Path(call.site.file).name}:{call.site.line})"
