"""The part of a script that is the model and its calls."""

from __future__ import annotations

import ast
import contextlib
import functools
import hashlib
import itertools
import linecache
import sys
import types
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from numgap.results.reproducer import Kept

_WIDTH, _INDENT = 88, "    "
_numbers = itertools.count()


@dataclass(frozen=True)
class Draft:
    attributes: list[str]
    """The statements of `__init__`."""
    parameters: list[str]
    body: list[str]
    calls: list[list[str]]
    """The source text of each call's arguments."""
    operators: list[str]
    dynamic_shapes: str | None = None
    has_state: bool = False
    kept: list[Kept] = field(default_factory=list)
    stored: Mapping[str, Tensor] = field(default_factory=dict)
    needs: list[str] = field(default_factory=list)
    """What the fault depends on, beside the operators."""

    def calls_into(self, namespace: str) -> bool:
        return any(operator.startswith(f"{namespace}.") for operator in self.operators)

    def module(self) -> str:
        lines = ["class Model(nn.Module):"]
        if self.attributes:
            lines += ["    def __init__(self):", "        super().__init__()"]
            lines += [*(wrapped(line, 2) for line in self.attributes), ""]
        lines.append(f"    def forward({', '.join(['self', *self.parameters])}):")
        return "\n".join([*lines, *(wrapped(line, 2) for line in self.body)])

    def build(self) -> str:
        calls = [tuple_of(arguments) for arguments in self.calls]
        is_repeated = len(calls) > 1 and len(set(calls)) == 1
        listed = f"{calls[0]} for _ in range({len(calls)})" if is_repeated else ", ".join(calls)
        lines = ["torch.manual_seed(0)", f"calls = [{listed}]"]
        lines.append(f"return Model().eval(){'.requires_grad_(False)' * self.has_state}, calls")
        return "\n".join(["def build():", *(wrapped(line, 1) for line in lines)])

    def values_file(self) -> bytes:
        return save(dict(self.stored))

    @functools.cached_property
    def identity(self) -> bytes:
        """A hash of the draft's text and of its stored values."""
        text = f"{self.module()}{self.build()}{self.dynamic_shapes}"
        return hashlib.sha256(text.encode() + self.values_file()).digest()

    @contextlib.contextmanager
    def loaded(self) -> Iterator[Any]:
        """Runs the draft's text as a Python module, so that what is tried is what is written."""
        module = types.ModuleType(f"numgap_draft_{next(_numbers)}")
        module.__file__ = file = f"{module.__name__}.py"
        scope = {"torch": torch, "nn": torch.nn, "F": torch.nn.functional}
        vars(module).update(scope, Dim=torch.export.Dim, kept=lambda key: self.stored[key].clone())
        source = f"{self.module()}\n{self.build()}\nDYNAMIC_SHAPES = {self.dynamic_shapes}\n"
        linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
        sys.modules[module.__name__] = module
        try:
            exec(compile(source, file, "exec", dont_inherit=True), vars(module))
            with torch.random.fork_rng(devices=[]):
                yield module
        finally:
            del sys.modules[module.__name__]
            linecache.cache.pop(file, None)


def tuple_of(items: Sequence[str]) -> str:
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


def dynamic_shapes(
    shapes: Sequence[Sequence[Sequence[int]]], dims: Sequence[Sequence[int]]
) -> str | None:
    """Returns the source of `dynamic_shapes`, from each input's shapes and dynamic dimensions."""

    def dim(sizes: list[int]) -> str:
        # Memory is planned for the example's size, unless there is a bound.
        return "Dim.AUTO" if max(sizes) == sizes[0] else f"Dim.AUTO(max={max(sizes)})"

    entries = [
        "{" + ", ".join(f"{d}: {dim([s[d] for s in own])}" for d in chosen) + "}"
        if chosen
        else "None"
        for own, chosen in zip(shapes, dims, strict=True)
    ]
    return tuple_of(entries) if any(dims) else None


def wrapped(line: str, depth: int) -> str:
    """Breaks a long line at the items of its last bracket, as a formatter would."""
    margin = _INDENT * depth
    if len(margin + line) <= _WIDTH:
        return margin + line
    code = line.removesuffix(",")
    try:
        node = getattr(ast.parse(code).body[0], "value", None)
    except SyntaxError:
        node = None
    parts: list[Any] = []
    if isinstance(node, ast.Call):
        parts = [*node.args, *node.keywords]
    elif isinstance(node, ast.List | ast.Tuple) and code[node.col_offset] in "([":
        parts = node.elts
    if isinstance(node, ast.ListComp):
        head = code[: node.col_offset + 1]
        items = [code[len(head) : node.elt.end_col_offset], code[node.elt.end_col_offset : -1]]
    elif parts:
        head = code[: parts[0].col_offset]
        items = [f"{code[part.col_offset : part.end_col_offset]}," for part in parts]
        together = code[len(head) : -1]
        if isinstance(node, ast.Call) and len(margin + _INDENT + together) <= _WIDTH:
            items = [together]
    else:
        return margin + line
    inner = [wrapped(item.strip(), depth + 1) for item in items]
    return "\n".join([margin + head, *inner, margin + line[len(code) - 1 :]])
