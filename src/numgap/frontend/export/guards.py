"""Checks a sample against what export assumed. Reads torch's private shape environment."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram

from numgap.frontend.export.exporter import input_names, input_values
from numgap.results.source.provenance import SourceLine
from numgap.results.source.stack_frames import innermost_line, is_users_file

_USER_LOCATION = re.compile(r"# (.*):(\d+) in \S+$")


@dataclass(frozen=True)
class Violation:
    condition: str
    """For example `x.shape[1] > 8`."""
    sizes: str
    """For example `x.shape[1] = 6`."""
    source: SourceLine | None
    """The line that made export assume it. Its path may lack leading folders."""


def violations(exported: ExportedProgram, sample: Sequence[Any]) -> list[Violation]:
    """The assumptions about dynamic sizes that a flattened sample breaks.

    Raises ValueError for a sample that the program cannot take at all.
    """
    sizes: dict[Any, int] = {}
    labels: dict[Any, Any] = {}
    conditions: list[tuple[Any, SourceLine | None]] = []
    environment = None
    for label, size, actual in _dynamic_sizes(exported, sample):
        environment, expression = size.node.shape_env, size.node.expr
        if expression.is_Symbol and expression not in sizes:
            sizes[expression], labels[expression] = actual, sympy.Symbol(label)
        else:
            stand_in = sympy.Dummy(integer=True)
            sizes[stand_in], labels[stand_in] = actual, sympy.Symbol(label)
            conditions.append((sympy.Eq(stand_in, expression, evaluate=False), None))
    if environment is None:
        return []
    for symbol, bounds in exported.range_constraints.items():
        # Export treats every dynamic size as at least 2, and yet programs run on 0 and 1.
        if symbol.is_Symbol and bounds.lower > 2:
            conditions.append((symbol >= bounds.lower, None))
        if symbol.is_Symbol and bounds.upper.is_Integer:
            conditions.append((symbol <= bounds.upper, None))
    return [
        Violation(
            sympy.sstr(condition.xreplace(labels)),
            ", ".join(sorted(f"{labels[s]} = {sizes[s]}" for s in condition.free_symbols)),
            source,
        )
        for condition, source in (*guards_of(environment), *conditions)
        if condition.free_symbols
        and condition.free_symbols <= sizes.keys()
        and condition.subs(sizes) is sympy.false
    ]


def guards_of(environment: Any) -> list[tuple[Any, SourceLine | None]]:
    """Each condition on sizes that held while the model was traced, and the line that asked."""
    guards = [(guard.expr, _source(guard.sloc)) for guard in environment.guards]
    # torch.onnx.export defers its guards to run time, and then leaves them out of the file.
    is_deferred = environment.prefer_deferred_runtime_asserts_over_guards
    deferred = environment.deferred_runtime_asserts.get(None, ())
    guards += [(own.expr, innermost_line("".join(own.stack.format()))) for own in deferred]
    # One that only narrows a size's range is then recorded nowhere else.
    for symbol, places in environment.var_to_range_sloc.items() if is_deferred else ():
        bounds = environment.var_to_range[symbol]
        for limit, relation, place in (
            (bounds.lower, sympy.Ge, places.lower),
            (bounds.upper, sympy.Le, places.upper),
        ):
            if limit.is_Integer and limit > 0 and (source := _source(place)):
                guards.append((relation(symbol, limit), source))
    return [(environment.replace(condition), source) for condition, source in guards]


def _dynamic_sizes(
    exported: ExportedProgram, sample: Sequence[Any]
) -> Iterator[tuple[str, torch.SymInt, int]]:
    names = input_names(exported)
    for name, assumed, given in zip(names, input_values(exported), sample, strict=True):
        if isinstance(assumed, torch.SymInt) and isinstance(given, int):
            yield name, assumed, given
        elif not isinstance(assumed, torch.Tensor):
            if isinstance(given, torch.Tensor) or given != assumed:
                raise ValueError(f"export fixed `{name}` at {assumed!r}, and here it differs")
        elif not isinstance(given, torch.Tensor):
            raise ValueError(f"`{name}` is of type {type(given).__name__}, not a tensor")
        elif given.dtype != assumed.dtype or given.dim() != assumed.dim():
            raise ValueError(
                f"`{name}` is {given.dtype} with {given.dim()} dimensions, and the example's is "
                f"{assumed.dtype} with {assumed.dim()}"
            )
        else:
            for dim, (size, actual) in enumerate(zip(assumed.shape, given.shape, strict=True)):
                if isinstance(size, torch.SymInt) and not size.node.expr.is_number:
                    yield f"{name}.shape[{dim}]", size, actual
                elif int(size) != actual:
                    raise ValueError(
                        f"{name}.shape[{dim}] is {actual}, and export fixed it at {int(size)} "
                        f"({_why_fixed(size)})"
                    )


def _why_fixed(size: Any) -> str:
    for guard in () if isinstance(size, int) else size.node.shape_env.guards:
        is_about_it = guard.expr.is_Equality and size.node._expr in guard.expr.free_symbols
        if is_about_it and (source := _source(guard.sloc)):
            return f"{source.file}:{source.line} needs it as a plain number"
    return "only sizes named in dynamic_shapes may vary"


def _source(location: Any) -> SourceLine | None:
    if match := _USER_LOCATION.search(getattr(location, "maybe_user_loc", None) or ""):
        file, line = match[1], int(match[2])
    elif hasattr(frame := getattr(location, "framework_loc", None), "lineno"):
        file, line = frame.filename, frame.lineno  # type: ignore[union-attr]
    else:
        return None
    return SourceLine(file, line) if is_users_file(file) else None
