"""Reads a node's module, function and source line from what export recorded."""

from __future__ import annotations

import re
from pathlib import Path

import torch
from torch.fx import Node

from numgap.results.provenance import Operator, SourceLine

_FRAME = re.compile(r'^\s*File "(.*)", line (\d+)', re.MULTILINE)
_OWN_FOLDERS = (str(Path(torch.__file__).parent / "_")[:-1], str(Path(__file__).parent / "_")[:-1])
# A .pt2 file names the folders of the machine that saved it.
_INSTALLED_TORCH = re.compile(r"-packages[/\\](torch|torchao|executorch)[/\\]")
_GENERATED = ("<eval_with_key>", "<frozen ", "fx_generated", "torch/")


def is_users_file(file: str) -> bool:
    """Outside torch. Model libraries such as transformers count as the user's."""
    return not (file.startswith((*_OWN_FOLDERS, *_GENERATED)) or _INSTALLED_TORCH.search(file))


def describe(node: Node) -> Operator:
    return Operator(node.name, op_name(node), _module(node), _function(node), _source(node))


def op_name(node: Node) -> str:
    """`aten.linear` for `aten.linear.default`."""
    if node.op != "call_function":
        return node.op
    if isinstance(node.target, torch._ops.OpOverload):
        return str(node.target.overloadpacket)
    return getattr(node.target, "__name__", str(node.target))


def _module(node: Node) -> str:
    stack = list((node.meta.get("nn_module_stack") or {}).values())
    path = stack[-1][0] if stack else ""
    return "" if path == "_empty_nn_module_stack_from_metadata_hook" else path


def _function(node: Node) -> str:
    if stack := node.meta.get("source_fn_stack"):
        function = stack[-1][1]
        return getattr(function, "__name__", str(function)).rpartition(".")[2]
    if recorded := node.meta.get("torch_fn"):
        return recorded[1].rpartition(".")[2]
    return op_name(node).rpartition(".")[2]


def _source(node: Node) -> SourceLine | None:
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    return next((SourceLine(f, int(n)) for f, n in reversed(frames) if is_users_file(f)), None)
