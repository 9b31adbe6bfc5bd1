"""Picks the event at which a step's damage began, and says what made it."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from numgap.numerics.float_formats import format_name
from numgap.results.provenance import SourceLine
from numgap.results.training_rows import FirstNan, Origin
from numgap.training.nan.records import Call, Damage, Event, Operator, is_models_file
from numgap.training.vocabulary import role_of

Routine = Mapping[tuple[str, str], Damage]
"""The damage that tensors had in steps which ended well."""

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


@dataclass(frozen=True)
class Culprit:
    index: int
    spoils_output: bool
    """If not, only gradients are lost, which may be a loss scaler's doing."""


def find_culprit(
    events: Sequence[Event], damage: Sequence[Damage], routine: Routine
) -> Culprit | None:
    """None if the damage reaches neither the model's output nor a weight's gradient."""
    new = [i for i, e in enumerate(events) if damage[i] > routine.get(e.key, Damage.NONE)]
    backward = [i for i in new if events[i].is_backward]
    serious = [i for i in new if not events[i].is_backward and _is_serious(events[i], damage[i])]
    spoiled = [i for i in serious if _is_final(events[i])]
    last = max((i for i, event in enumerate(events) if event.is_backward), default=None)
    if not spoiled and not any(i == last or _reaches_weights(events[i]) for i in backward):
        return None
    # With several micro-batches, a backward pass can come before a forward pass.
    first = min(serious) if spoiled else min(serious + backward)
    while first - 1 in new and not events[first].is_backward and _may_feed(events[first - 1]):
        first -= 1
    return Culprit(first, bool(spoiled))


def report_on(step: int, events: Sequence[Event], index: int, damage: Damage) -> FirstNan:
    event = events[index]
    blame = _backward(event) if event.is_backward else _forward(event, events[:index])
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
        _name_parameter(report)
    elif owner.operator and origin in ("layer", "code") and not event.is_backward:
        _name_operator(report, owner, owner.operator)
    elif owner.is_closed and origin == "layer":
        report.explanation = _INSIDE_BLOCK
    return report


def _name_parameter(report: FirstNan) -> None:
    path, _, name = report.tensor.removeprefix("weight.").rpartition(".")
    report.layer = _below(report.layer, path)
    report.tensor = name if name == "weight" else f"weight.{name}"
    report.explanation = f"Its parameter {name!r} was not finite when it ran. {_BAD_PARAMETER}"


def _name_operator(report: FirstNan, owner: Call, operator: Operator) -> None:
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


def _is_serious(event: Event, damage: Damage) -> bool:
    is_product = event.call.layer.has_gemms and event.tensor == "output"
    return damage > Damage.MINUS_INF or is_product


def _is_final(event: Event) -> bool:
    call = event.call
    is_outermost = call.parent is None and not (call.is_compiled and call.layer.name)
    return is_outermost and role_of(event.tensor) == "output"


def _reaches_weights(event: Event) -> bool:
    """The backward pass of a mask can still take a NaN out of a gradient."""
    return event.call.layer.has_gemms or event.call.is_closed or role_of(event.tensor) == "wgrad"


def _may_feed(event: Event) -> bool:
    """A further argument with infinities is a mask."""
    return event.tensor in ("activation", "output") or role_of(event.tensor) == "weight"


def _forward(event: Event, earlier: Sequence[Event]) -> tuple[Origin, Call, SourceLine | None, str]:
    call, role = event.call, role_of(event.tensor)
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
        text = f"Its own code made it, after {_called(call.last_child)} returned finite values."
        return "code", call, call.last_child.site, text
    if call.parent is None:
        return "input", call, call.site, "It came in with the input. Check the data."
    after = f"after {_called(call.previous)} and " if call.previous else ""
    text = f"Its own code made it, {after}before {_called(call)}, whose input it is."
    return "code", call.parent, call.site, text


def _backward(event: Event) -> tuple[Origin, Call, SourceLine | None, str]:
    call = event.call
    if role_of(event.tensor) == "gradient":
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


def _follows_compiled(call: Call, earlier: Sequence[Event]) -> bool:
    return any(event.call.is_compiled and event.call.parent is call for event in earlier)


def _definition(call: Call) -> SourceLine | None:
    code = getattr(inspect.unwrap(type(call.layer.module).forward), "__code__", None)
    is_users = code is not None and is_models_file(code.co_filename)
    return SourceLine(code.co_filename, code.co_firstlineno) if code and is_users else None


def _named(call: Call) -> str:
    return call.layer.name or "the model"


def _called(call: Call) -> str:
    return f"{_named(call)} (line {call.site.line})" if call.site else _named(call)
