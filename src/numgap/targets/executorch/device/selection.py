"""Limits a plan's probes to some modules."""

from __future__ import annotations

import dataclasses
import difflib
from collections.abc import Sequence
from fnmatch import fnmatchcase

from numgap.errors import InputError
from numgap.ir.graph import Op, ReferenceGraph
from numgap.targets.executorch.probing.instrument import ProbePlan
from numgap.traversal import reachable


def operators_in(graph: ReferenceGraph, patterns: Sequence[str]) -> list[Op]:
    """Return the operators in the modules that the patterns match, and in their submodules."""
    chosen = []
    for pattern in patterns:
        found = [
            op
            for op in graph.ops.values()
            if any(fnmatchcase(op.operator.module, pattern + end) for end in ("", ".*"))
        ]
        if not found:
            known = sorted({op.operator.module for op in graph.ops.values()} - {""})
            close = difflib.get_close_matches(pattern, known, n=1, cutoff=0)
            raise InputError(
                f"No module that computes anything matches {pattern!r}. Give a path as in "
                f"named_modules(){f', such as {close[0]}' if close else ''}."
            )
        chosen += found
    return chosen


def limited(plan: ProbePlan, graph: ReferenceGraph, ops: Sequence[Op]) -> ProbePlan:
    """Keep the probes in these operators, and the nearest on either side of them."""

    seen, inside = {*plan.probes, *plan.closed}, {op.name for op in ops if not op.is_constant}
    # A probed operator's readers add nothing to what is known of it.
    ends = set(reachable(inside, lambda n: () if n in seen else (u.name for u in graph.users[n])))
    kept = set(reachable(ends, lambda n: graph.ops[n].inputs if n in ends or n not in seen else ()))
    note = "Only some modules were probed. All else is a few large sites, whose lines are vague."
    return dataclasses.replace(
        plan,
        probes={name: probe for name, probe in plan.probes.items() if name in kept},
        closed=[name for name in plan.closed if name in kept],
        notes=[*plan.notes, note],
    )
