"""Asks a partitioner why it leaves a node out."""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import sys
import textwrap
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from executorch.exir.backend import utils as backend_helpers
from executorch.exir.backend.canonical_partitioners.config_partitioner import format_target_name
from torch.fx import Node
from torch.utils import _pytree as pytree

from numgap.errors import summarize
from numgap.formats.coreml.blob import COREML_BACKEND
from numgap.formats.executorch.xnnpack_blob import XNNPACK_BACKEND
from numgap.frontend.export.node_provenance import op_name
from numgap.results.delegation import Refusal
from numgap.results.source.inherited_places import is_quantizer_op

_FLOATS = {torch.float32, torch.float16}


class Why(NamedTuple):
    cause: Refusal
    text: str


NO_PARTITIONER = Why("configuration", "No partitioner was given.")
WRITE_BACK = Why("runtime", "ExecuTorch adds it after partitioning, to store a changed buffer.")


def default_partitioner() -> Any:
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    return XnnpackPartitioner()


@functools.cache
def default_targets() -> frozenset[str]:
    """Return the operators, with their overloads, that XNNPACK's default partitioner looks at."""
    return frozenset(configs_of(default_partitioner()) or ())


def configs_of(partitioner: Any) -> dict[str, Any] | None:
    """Return None for a partitioner that is not made of one config for each operator."""
    return getattr(partitioner, "target_partitioner_configs", None)


def backend_name(partitioner: Any) -> str:
    name = _backend_id(partitioner)
    return {XNNPACK_BACKEND: "XNNPACK", COREML_BACKEND: "Core ML"}.get(name, name)


def _backend_id(partitioner: Any) -> str:
    backend = getattr(getattr(partitioner, "delegation_spec", None), "backend_id", None)
    return str(backend or type(partitioner).__name__)


def in_branch(partitioner: Any) -> Why:
    return Why(
        "branch", f"{backend_name(partitioner)}'s partitioner does not look inside branches."
    )


def unsupported(partitioner: Any, op: str, target: str) -> Why | None:
    """`target` is the operator's name with its overload, such as `add.Tensor`."""
    backend, configs = backend_name(partitioner), configs_of(partitioner) or {}
    if target in configs:
        return None
    if _backend_id(partitioner) == XNNPACK_BACKEND and target in default_targets():
        return Why("configuration", f"The partitioner's `configs` leave out {op}.")
    name, _, overload = target.partition(".")
    if others := [key.partition(".")[2] for key in configs if key.partition(".")[0] == name]:
        text = (
            f"{backend} supports {op} only as the overload {' or '.join(others)}, not {overload}."
        )
        return Why("operator", text)
    return Why("operator", f"{backend} has no support for {op}.")


def why_not(partitioner: Any, node: Node, program: Any) -> Why | None:
    """Return None if a config-based partitioner has nothing against the node."""
    backend, op = backend_name(partitioner), op_name(node)
    target = format_target_name(node.target.__name__)  # type: ignore[union-attr]
    why = unsupported(partitioner, op, target)
    if why is None:
        config = (configs_of(partitioner) or {})[target]
        try:
            why = broken_constraint(backend, config, node, program)
            why = why or _lone(backend, config, node, program)
        except Exception as error:
            why = Why("unknown", f"Asking {backend} about it failed with {summarize(error)}")
    if why and why.cause in ("operator", "neighbour") and is_quantizer_op(op):
        text = f"{backend} takes {op} only along with a quantized linear layer or convolution"
        return Why(
            "neighbour", f"{text}, and it feeds {_first_reader(node)}, which is not taken as one."
        )
    return why


def broken_constraint(backend: str, config: Any, node: Node, program: Any) -> Why | None:
    with logged_reasons() as logged:
        if config.check_constraints(node, program):
            return None
    op, said = op_name(node), next(iter(logged.values()), [""])[0]
    if said == "invalid dtype":
        return _bad_value(backend, node)
    if said == "not enabled precision types":
        return Why("configuration", f"The partitioner's `config_precisions` leave out {op}.")
    said = said or _failed_check(config, node, program)
    lists = (argument for argument in node.args if isinstance(argument, list))
    if len(node.all_input_nodes) == 1 and any(
        given.count(node.all_input_nodes[0]) > 1 for given in lists
    ):
        said = f"{said}. It counts a tensor that is given several times only once"
    cause: Refusal = "dtype" if any(w in said for w in ("dtype", "bf16", "fp16")) else "constraint"
    return Why(cause, f"{backend} refuses this {op}: {' '.join(said.split()).rstrip('.')}.")


@contextlib.contextmanager
def logged_reasons() -> Iterator[dict[Node, list[str]]]:
    """Collect what partitioners tell ExecuTorch's two helpers for reporting a refusal."""
    logged: dict[Node, list[str]] = {}
    hooks = (
        (backend_helpers.WhyNoPartition, "__call__"),
        (backend_helpers.WhyNoPartitionReporter, "report_reject"),
    )

    def noting(original: Any) -> Any:
        def note(helper: Any, node: Node, reason: str) -> Any:
            logged.setdefault(node, []).append(str(reason))
            return original(helper, node, reason)

        return note

    with contextlib.ExitStack() as stack:
        for owner, name in hooks:
            stack.enter_context(patch.object(owner, name, noting(getattr(owner, name))))
        yield logged


def _lone(backend: str, config: Any, node: Node, program: Any) -> Why | None:
    with logged_reasons() as logged:
        if node in config.get_partition(node, program):
            return None
    said = next(iter(logged.values()), ["it cannot be taken with the results that are read"])[-1]
    return Why("neighbour", f"{backend} refuses this {op_name(node)}: {said}.")


def _bad_value(backend: str, node: Node) -> Why:
    op = op_name(node)
    given = [source.meta.get("val") for source in node.all_input_nodes]
    values = [
        value for value in pytree.tree_leaves([given, node.meta.get("val")]) if value is not None
    ]
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    allowed = _FLOATS | ({torch.int8} if is_quantizer_op(op) else set())
    if others := dict.fromkeys(t.dtype for t in tensors if t.dtype not in allowed):
        names = " and ".join(str(dtype).removeprefix("torch.") for dtype in others)
        hint = " without enable_bf16=True" * (list(others) == [torch.bfloat16])
        return Why("dtype", f"{backend} does not take {op} in {names}{hint}.")
    if len(tensors) < len(values):
        return Why(
            "constraint", f"{backend} does not take {op} with a dynamic size as an argument."
        )
    is_empty = any(isinstance(t.numel(), int) and t.numel() == 0 for t in tensors)
    problem = "is empty" if is_empty else "has a size that depends on data"
    return Why("constraint", f"{backend} does not take {op} on a tensor that {problem}.")


def _failed_check(config: Any, node: Node, program: Any) -> str:
    """Quote the condition of a check that refused without logging a reason."""
    refusals: list[tuple[Any, int]] = []

    def watch(frame: FrameType, event: str, result: Any) -> None:
        if event == "return" and result is False and "check" in frame.f_code.co_name:
            refusals.append((frame.f_code, frame.f_lineno))

    earlier = sys.getprofile()
    sys.setprofile(watch)
    try:
        config.check_constraints(node, program)
    finally:
        sys.setprofile(earlier)
    name = type(config).__name__
    with contextlib.suppress(IndexError, OSError, SyntaxError):
        code, line = refusals[0]
        tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
        line -= code.co_firstlineno - 1
        around = [
            part
            for part in ast.walk(tree)
            if isinstance(part, ast.If | ast.Return)
            and part.lineno <= line <= (part.end_lineno or 0)
        ]
        last = around[-1]
        if isinstance(last, ast.Return) and not isinstance(last.value, ast.Constant | None):
            return f"{name} requires `{ast.unparse(last.value)}`"
        if isinstance(guard := around[-2], ast.If) and last in guard.body:
            return f"{name} rules out `{ast.unparse(guard.test)}`"
    return f"{name} gives no reason"


def _first_reader(node: Node) -> str:
    while node.users and (is_quantizer_op(op_name(node)) or op_name(node) == "getitem"):
        node = next(iter(node.users))
    return {"output": "the output", "executorch_call_delegate": "a delegate"}.get(
        op_name(node), op_name(node)
    )
