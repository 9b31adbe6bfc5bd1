"""Checks a stored exported program before torch rebuilds it.

torch evaluates its size expressions as Python, and writes its names into generated code.
"""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Iterator
from typing import Any

from numgap.formats.flatbuffers.schema import FormatError

_SYNTAX = (
    *(ast.Expression, ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.Tuple, ast.Call),
    *(ast.Name, ast.Constant, ast.keyword, ast.Load, ast.operator, ast.unaryop, ast.boolop),
    ast.cmpop,
)
_FUNCTION = re.compile(r"[A-Z]\w*|floor|ceiling|sqrt|log|exp")
_TAKES_TEXT = {"Symbol": r"[a-zA-Z]\w*", "Float": r"[\d.e+-]+"}
_NAMES = {"name": r"[\w.]*", "as_name": r"\w*", "target": r"[\w.]+", "as_operator": r"[\w.]+"}
_PATHS = ("parameter_name", "buffer_name", "tensor_constant_name", "user_input_name")


def check_expressions(document: Any) -> None:
    for text in {str(value) for key, value in _fields(document) if key == "expr_str"}:
        if not _is_arithmetic(text):
            raise FormatError(f"a size is not plain arithmetic: {text[:60]!r}")


def check_names(document: Any) -> None:
    for key, value in _fields(document):
        pattern = r"[^\"'\\\n\r]*" if key in _PATHS else _NAMES.get(key)
        is_valid = isinstance(value, str) and re.fullmatch(pattern or "", value)
        # Older releases give a node no name.
        if pattern and not is_valid and (key, value) != ("name", None):
            raise FormatError(f"{str(value)[:60]!r} is no valid name")
        if key in ("in_spec", "out_spec") and isinstance(value, str) and value:
            _check_nesting(json.loads(value)[1], has_keywords=key == "in_spec")


def flatten_signature(document: Any) -> None:
    """Make the program take and return plain tuples, whatever classes its model used."""

    def nest(kind: str, children: list[Any]) -> Any:
        context = "[]" if kind == "dict" else "null"
        return {"type": f"builtins.{kind}", "context": context, "children_spec": children}

    def leaves(specs: list[Any], *kinds: str) -> Any:
        count = sum(any(kind in spec for kind in kinds) for spec in specs)
        return nest("tuple", [{"type": None, "context": None, "children_spec": []}] * count)

    module = document["graph_module"]
    inputs = leaves(module["signature"]["input_specs"], "user_input", "constant_input")
    outputs = leaves(module["signature"]["output_specs"], "user_output")
    nesting = {"in_spec": nest("tuple", [inputs, nest("dict", [])]), "out_spec": outputs}
    signature = {key: json.dumps([1, spec]) for key, spec in nesting.items()}
    module["module_call_graph"] = [
        {"fqn": "", "signature": signature | {"inputs": [], "outputs": []}}
    ]


def _check_nesting(spec: Any, *, has_keywords: bool) -> None:
    # Rebuilding a defaultdict imports the module that it names.
    if any(key == "type" and "defaultdict" in str(value) for key, value in _fields(spec)):
        raise FormatError("the program's inputs or outputs are in a defaultdict")
    keywords = (
        spec["children_spec"][1]["context"] if has_keywords and spec["children_spec"] else "[]"
    )
    if not all(str(name).isidentifier() for name in json.loads(keywords or "[]") or ()):
        raise FormatError("a keyword argument has no valid name")


def _is_arithmetic(text: str) -> bool:
    try:
        nodes = list(ast.walk(ast.parse(text.strip(), mode="eval")))
    except (SyntaxError, MemoryError):
        return False
    allowed_texts = set()
    for node in nodes:
        if not isinstance(node, _SYNTAX):
            return False
        if isinstance(node, ast.Call):
            name = getattr(node.func, "id", "")
            if not _FUNCTION.fullmatch(name):
                return False
            first = node.args[0] if node.args and name in _TAKES_TEXT else None
            if isinstance(first, ast.Constant) and re.fullmatch(
                _TAKES_TEXT[name], str(first.value)
            ):
                allowed_texts.add(first)
        if isinstance(node, ast.Constant) and isinstance(node.value, str | bytes):  # noqa: SIM102
            if node not in allowed_texts:
                return False
    return True


def _fields(document: Any) -> Iterator[tuple[str, Any]]:
    pending = [document]
    while pending:
        item = pending.pop()
        if isinstance(item, dict):
            yield from item.items()
            pending += item.values()
        elif isinstance(item, list):
            pending += item
