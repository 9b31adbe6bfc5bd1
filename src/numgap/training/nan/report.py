"""Says what made the damage at the event where it began."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Literal

from numgap.numerics.float_formats import format_name
from numgap.results.source.provenance import SourceLine
from numgap.results.training.rows import FirstNan, Origin
from numgap.training.nan.culprit import Culprit
from numgap.training.nan.records import Damage, GuardEvent, ModuleCall, NanOperator, is_models_file

_VALUES: dict[Damage, Literal["nan", "inf", "-inf"]] = {
    Damage.NAN: "nan",
    Damage.INF: "inf",
    Damage.MINUS_INF: "-inf",
}
_OWN_RESULT = "The layer computed it from finite inputs and parameters."
_BAD_PARAMETER = (
    "That comes from loading it, or from the last update: the optimizer's arithmetic, or the sum "
    "of its gradient."
)
_INSIDE_BLOCK = (
    "It arose inside this block, which an idle step scans as one layer. To see where, run again "
    "with first_nan='every_layer'."
)
_UNCOMPILE = "There only linear layers and convolutions are seen; run eagerly for the line."


def report_on(
    step: int, events: Sequence[GuardEvent], culprit: Culprit, damage: Damage
) -> FirstNan:
    event, earlier = events[culprit.index], events[: culprit.index]
    blame = _backward(event, earlier) if event.is_backward else _forward(event, earlier)
    origin, owner, source, explanation = blame
    report = FirstNan(
        step,
        owner.layer.name,
        event.tensor if owner is event.call else "intermediate",
        "backward" if event.is_backward else "forward",
        origin,
        _VALUES[damage],
        format_name(event.dtype),
        source,
        explanation,
    )
    if origin == "weight":
        _name_parameter(report, owner)
    elif owner.operator and origin in ("layer", "code") and not event.is_backward:
        _name_operator(report, owner, owner.operator)
    elif owner.is_closed and origin == "layer":
        report.explanation = _INSIDE_BLOCK
    if rival := culprit.rival:
        report.explanation += (
            f" This is not certain: the {rival.tensor} of {_named(rival.call)} is not finite "
            "either, and may be the cause."
        )
    return report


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


def _backward(
    event: GuardEvent, earlier: Sequence[GuardEvent]
) -> tuple[Origin, ModuleCall, SourceLine | None, str]:
    call = event.call
    if not event.is_differentiable and any(other.is_differentiable for other in earlier):
        text = (
            "It is first seen here, but the step differentiates a gradient (create_graph), and "
            "that part of the graph is not scanned. Look first at the loss, such as a penalty."
        )
        return "loss", call, call.site, text
    if event.role == "gradient":
        if call.is_compiled:
            text = f"It came from the loss, or from compiled code after this layer. {_UNCOMPILE}"
            return "code", call, call.site, text
        text = (
            "It came in with the gradient of its output, and no module computed it. Look at the "
            "loss, at gradient hooks, and at gradients so large that their sum overflows."
        )
        return "loss", call, call.site, text
    if call.last_child is None:
        text = "Its backward pass made it from a finite gradient."
        return "layer", call, call.site, text
    text = "The backward pass of its own code, not of a child's, made it from finite gradients."
    return "code", call, _definition(call) or call.site, text


def _follows_compiled(call: ModuleCall, earlier: Sequence[GuardEvent]) -> bool:
    return any(event.call.is_compiled and event.call.parent is call for event in earlier)


def _definition(call: ModuleCall) -> SourceLine | None:
    code = getattr(inspect.unwrap(type(call.layer.module).forward), "__code__", None)
    is_users = code is not None and is_models_file(code.co_filename)
    return SourceLine(code.co_filename, code.co_firstlineno) if code and is_users else None


def _named(call: ModuleCall) -> str:
    return call.layer.name or "the model"


def _called(call: ModuleCall) -> str:
    return f"{_named(call)} (line {call.site.line})" if call.site else _named(call)
