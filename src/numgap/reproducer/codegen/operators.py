"""Writes an operator's call as a person would. A form is used only once it was seen to work."""

from __future__ import annotations

import json
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils import _pytree as pytree

from numgap.ir.graph import Ref
from numgap.numerics.metrics import identical
from numgap.passes.decompositions import OperatorLog
from numgap.reproducer.codegen.tensors import Unwritable, number
from numgap.reproducer.minify.listing import ListedOp, aten, rebind

Show = Callable[[Any], str]
Form = Callable[[ListedOp, Show], str]

_SIGNS = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "truediv": "/", "floor_divide": "//",
    "floordiv": "//", "remainder": "%", "mod": "%", "pow": "**", "matmul": "@", "eq": "==",
    "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "__and__": "&", "__or__": "|",
}  # fmt: skip
_METHODS = ("clone", "permute", "reshape", "squeeze", "t", "transpose", "unsqueeze", "flatten")
_PROPERTIES = {"numpy_T": "T", "mT": "mT", "mH": "mH", "real": "real", "imag": "imag"}
_NOT_IN_F = ("sigmoid", "tanh")
_SPREAD = ("expand", "permute", "repeat", "reshape", "view")
_UNSAID = {"pin_memory": False, "layout": torch.strided, "device": torch.device("cpu")}
_MODES = ("nearest", "linear", "bilinear", "trilinear", "bicubic")
# Indexing may add these where it changes nothing.
_IDLE = (aten.slice, aten.alias, aten.detach)
_OPEN_END = 2**62


def shown(value: Any, names: Mapping[str, str]) -> str:
    if isinstance(value, Ref):
        return names[value.name]
    if isinstance(value, list | tuple):
        return f"[{', '.join(shown(item, names) for item in value)}]"
    if isinstance(value, str | torch.device):
        return json.dumps(str(value))
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return str(value)
    if value is None or isinstance(value, int | float | complex):
        return number(value)
    raise Unwritable(f"an argument of type {type(value).__name__}")


def choose_form(step: ListedOp, values: Mapping[str, Any]) -> Form:
    """`values` are inputs on which the step can run."""
    if step.function is rebind:
        return lambda step, show: f"{show(step.args[0])} = {show(step.args[1])}"
    if step.is_item:
        return lambda step, show: f"{show(step.args[0])}[{show(step.args[1])}]"
    if step.function is aten.sym_size.int:
        return lambda step, show: f"{show(step.args[0])}.shape[{step.args[1]}]"
    if step.schema is None:
        return _arithmetic
    names = {name: f"v{index}" for index, name in enumerate(step.inputs)}

    def outcome(form: Form) -> tuple[list[Any], list[Any]]:
        own = pytree.tree_map_only(Tensor, Tensor.clone, dict(values)) if step.writes else values
        scope = {"torch": torch, "F": F} | {names[name]: own[name] for name in names}
        with torch.inference_mode(), OperatorLog() as log:
            result = eval(form(step, lambda value: shown(value, names)), scope)
        packets = (function.overloadpacket for function in log.functions)
        return [packet for packet in packets if packet not in _IDLE], pytree.tree_leaves(result)

    try:
        operators, results = outcome(_by_overload)
    except (RuntimeError, TypeError, ValueError) as error:
        raise Unwritable(f"the call of {step.label}") from error
    for form in _forms(_short(step)):
        try:
            called, made = outcome(form)
        except Exception:
            continue
        is_right = "empty" in step.label or all(map(_same, results, made))
        if called == operators and len(made) == len(results) and is_right:
            return form
    return _by_overload


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.dtype == second.dtype and identical(first, second)
    return bool(first == second)


def _short(step: ListedOp) -> str:
    return step.label.rpartition(".")[2]


def _forms(name: str) -> Iterator[Form]:
    yield from (_infix, _subscript, _property, _interpolation)
    family, _, member = name.partition("_")
    callees = [f"F.{name}", f"torch.{name}", f"torch.{family}.{member}", f"F.{family}{member}"]
    if name in _NOT_IN_F:
        callees.remove(f"F.{name}")
    is_method = name in _METHODS or name.endswith("_")
    for callee in [f".{name}", *callees] if is_method else [*callees, f".{name}"]:
        for positional in ("required", "first", "all"):
            yield _call(callee, positional)
            if callee == f"F.{name}" and positional == "first":
                yield _call(callee, "all", says_cudnn=False)


def _said(step: ListedOp) -> dict[str, Any]:
    """Returns the arguments that differ from their defaults."""
    given = step.named()
    defaults = {p.name: p.default_value for p in step.schema.arguments if p.has_default_value()}

    def is_default(name: str, value: Any) -> bool:
        if name in _UNSAID and name in step.kwargs and value == _UNSAID[name]:
            return True
        plain = list(value) if isinstance(value, list | tuple) else value
        return name in defaults and plain == defaults[name]

    return {name: value for name, value in given.items() if not is_default(name, value)}


def _call(callee: str, positional: str, *, says_cudnn: bool | None = None) -> Form:
    """`positional` says which arguments go without their names."""
    if says_cudnn is None:
        says_cudnn = not callee.startswith("F.")

    def form(step: ListedOp, show: Show) -> str:
        said, given = _said(step), step.named()
        said = {n: v for n, v in said.items() if says_cudnn or not n.startswith("cudnn")}
        parameters = [p for p in step.schema.arguments if not p.kwarg_only]
        if positional == "all":
            count = max((i + 1 for i, p in enumerate(parameters) if p.name in said), default=0)
        elif positional == "first":
            count = 1
        else:
            count = 0
            for parameter in parameters:
                value = said.get(parameter.name, ...)
                is_required = not parameter.has_default_value() and not isinstance(value, bool)
                is_required &= callee.startswith(".") or parameter.name not in ("dim", "dims")
                if value is ... or not (is_required or isinstance(value, Ref)):
                    break
                count += 1
        leading = [parameter.name for parameter in parameters[:count]]
        words = [show(given[name]) for name in leading]
        if callee.startswith(".") and len(words) == 2 and callee[1:] in _SPREAD:
            words[1] = words[1][1:-1] or words[1] if words[1].startswith("[") else words[1]
        words += [f"{name}={show(value)}" for name, value in said.items() if name not in leading]
        if callee.startswith("."):
            return f"{words[0]}{callee}({', '.join(words[1:])})"
        return f"{callee}({', '.join(words)})"

    return form


def _infix(step: ListedOp, show: Show) -> str:
    left, right = _said(step).values()
    if not isinstance(left, Ref):
        raise Unwritable("a number on the left, whose sign could bind wrongly")
    if _short(step) == "rsub":
        return f"{show(right)} - {show(left)}"
    return f"{show(left)} {_SIGNS[_short(step)]} {show(right)}"


def _subscript(step: ListedOp, show: Show) -> str:
    given = step.named()
    if _short(step) == "index":
        parts = [":" if index is None else show(index) for index in given["indices"]]
        return f"{show(given['self'])}[{', '.join(parts)}]"
    if _short(step) == "select":
        part = show(given["index"])
    elif _short(step) == "slice":
        start, end, stride = given.get("start"), given.get("end"), given.get("step", 1)
        is_open = end is None or (isinstance(end, int) and end >= _OPEN_END)
        part = f"{show(start) if start else ''}:{'' if is_open else show(end)}"
        part += "" if stride == 1 else f":{show(stride)}"
    else:
        raise Unwritable("no subscript")
    dim = given.get("dim", 0)
    parts = [*[":"] * dim, part] if dim >= 0 else ["...", part, *[":"] * (-dim - 1)]
    return f"{show(given['self'])}[{', '.join(parts)}]"


def _property(step: ListedOp, show: Show) -> str:
    return f"{show(step.args[0])}.{_PROPERTIES[_short(step)]}"


def _interpolation(step: ListedOp, show: Show) -> str:
    name, given = _short(step), step.named()
    [mode] = [mode for mode in _MODES if f"upsample_{mode}" in name]
    options = {
        "size": given["output_size"],
        "scale_factor": given["scale_factors"],
        "mode": f"{mode}-exact" if "exact" in name else mode,
        "align_corners": given.get("align_corners") or None,
        "antialias": name.endswith("_aa") or None,
    }
    words = [f"{key}={show(value)}" for key, value in options.items() if value is not None]
    return f"F.interpolate({show(given['input'])}, {', '.join(words)})"


def _by_overload(step: ListedOp, show: Show) -> str:
    words = [*map(show, step.args), *(f"{k}={show(v)}" for k, v in step.kwargs.items())]
    return f"torch.ops.{str(step.function).removesuffix('.default')}({', '.join(words)})"


def _arithmetic(step: ListedOp, show: Show) -> str:
    """Writes arithmetic on sizes."""
    name, words = step.function.__name__, list(map(show, step.args))
    if name in _SIGNS and step.function is getattr(operator, name, None):
        return f"{words[0]} {_SIGNS[name]} {words[1]}"
    if step.function is operator.neg:
        return f"-{words[0]}"
    if step.function is getattr(torch, name, None):
        return f"torch.{name}({', '.join(words)})"
    raise Unwritable(f"the function {name}")
