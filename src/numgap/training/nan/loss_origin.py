"""Finds the operator that spoilt a loss outside the model, from what its graph has saved."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from numgap.results.source.provenance import SourceLine
from numgap.training.nan.node_places import ThreadPlaces
from numgap.training.taps.autograd_graph import AutogradNode

_SAVED = "_saved_"
_RESULTS = re.compile(r"result\d*|output|total_weight")
_OPERANDS = {"self": "first operand", "other": "second operand"}


class LossOrigin(NamedTuple):
    op: str
    source: SourceLine | None
    explanation: str


def loss_origin(root: AutogradNode, places: ThreadPlaces) -> LossOrigin | None:
    """Call it before the backward pass, which frees the saved tensors."""
    for node in sorted(_outside(root, places), key=lambda node: node._sequence_nr()):
        name = re.sub(r"Backward\d*$", "", type(node).__name__)
        name = re.sub(r"(?<=[a-z])(?=[A-Z]|\dD)", "_", name).lower().replace("_2d", "2d")
        is_builtin = not isinstance(node, torch.autograd.function.BackwardCFunction)
        with torch.no_grad():
            text = _explanation(name, _saved_by(node)) if is_builtin else None
        if text:
            return LossOrigin(f"aten.{name}", places.line(node._sequence_nr()), text)
    return None


def _outside(root: AutogradNode, places: ThreadPlaces) -> set[AutogradNode]:
    """Returns the nodes between the model's last ones and the loss."""
    nodes: set[AutogradNode] = set()
    waiting = [root]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in nodes and not places.owner(node._sequence_nr()):
            nodes.add(node)
            waiting += [source for source, _ in node.next_functions]
    return nodes


def _saved_by(node: AutogradNode) -> dict[str, Any]:
    saved = {}
    for name in (name.removeprefix(_SAVED) for name in dir(node) if name.startswith(_SAVED)):
        # To unpack a checkpointed tensor would run part of the forward pass again.
        if getattr(getattr(node, f"_raw{_SAVED}{name}", None), "unpack_hook", None) is None:
            with contextlib.suppress(RuntimeError):
                value = getattr(node, _SAVED + name)
                # Negative integers come back unsigned.
                values = value if isinstance(value, tuple) else (value,)
                signed = [x - 2**64 if type(x) is int and x >= 2**63 else x for x in values]
                saved[name] = signed if isinstance(value, tuple) else signed[0]
    return saved


def _explanation(name: str, saved: dict[str, Any]) -> str | None:
    tensors = {key: value for key, value in saved.items() if isinstance(value, Tensor)}
    operands = {key: value for key, value in tensors.items() if not _RESULTS.fullmatch(key)}
    results = [value for key, value in tensors.items() if key not in operands]
    results += _computed_again(name, saved)
    # A softmax hands on the negative infinities of a mask, which do no harm by themselves.
    if "softmax" in name:
        results = [result.clamp(min=0) for result in results]
    if not _is_spoilt(results):
        return None
    for key, operand in operands.items():
        if _is_spoilt([operand]):
            label = f"Its {_OPERANDS.get(key, key)} was not finite already"
            if operand.requires_grad:
                return f"{label}. Look at what made that: a target, a sum or a constant."
            return f"{label}, and the model did not make it. Check the data."
    if name.startswith("nll_loss") and (saved["target"] == saved["ignore_index"]).all():
        return "Every label of the batch is ignored, so their mean is 0 / 0."
    if "self" in operands:
        return "The operator's operands were finite."
    return "No operator of the loss is seen to have it before this one."


def _computed_again(name: str, saved: dict[str, Any]) -> list[Tensor]:
    """Runs the operator on what was saved, with ones in place of a tensor that was not."""
    packet = getattr(torch.ops.aten, name, None)
    for overload in packet.overloads() if packet else ():
        operator = getattr(packet, overload)
        if operator._schema.is_mutable or torch.Tag.nondeterministic_seeded in operator.tags:
            continue
        arguments = {}
        for argument in operator._schema.arguments:
            if argument.name in saved and not _is_missing(argument, saved[argument.name]):
                arguments[argument.name] = saved[argument.name]
            elif str(argument.type) == "Tensor":
                arguments[argument.name] = _ones(argument.name, saved)
        # Most overloads do not fit what was saved.
        with contextlib.suppress(RuntimeError, TypeError, IndexError):
            result = operator(**arguments)
            return [x for x in (result if isinstance(result, tuple) else [result]) if _is_float(x)]
    return []


def _is_missing(argument: Any, value: Any) -> bool:
    return value is None and str(argument.type) == "Tensor"


def _ones(name: str, saved: dict[str, Any]) -> Tensor:
    return torch.ones(()).expand(saved.get(f"{name}_sym_sizes", ()))


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _is_spoilt(tensors: Iterable[Tensor]) -> bool:
    return any(not tensor.isfinite().all() for tensor in filter(_is_float, tensors))
