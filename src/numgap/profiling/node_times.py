"""Gives the nodes and partitions of a lowered program the times that a dump measured."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from numgap.profiling.blocks import Block, Instruction
from numgap.profiling.clock import Clock
from numgap.profiling.link import ADDED_LATE
from numgap.profiling.placement import plain_name
from numgap.results.delegation import DelegationNode, Lowered, Partition, methods_of

_Pairs = list[tuple[DelegationNode | Partition, Instruction | None]]
_DELEGATE = "a delegate"


def add_times(
    lowered: Lowered, blocks: list[Block], clock: Clock, method: str | None = None
) -> bool:
    """Returns whether any of the runs fit the program."""
    methods = [method] if method else methods_of(lowered.nodes, lowered.partitions)
    timed = False
    for block in sorted(blocks, key=lambda block: len(block.runs)):
        fitting = [pairs for name in methods if (pairs := _pair(lowered, name, block))]
        # Times must not go to a method that only looks like the one that ran.
        for item, step in fitting[0] if len(fitting) == 1 else ():
            ticks = block.ticks(step.timed) if step else np.zeros(1)
            item.time_ms = float(np.median(clock.time(ticks)))
            item.instruction = step.number if step else None
            timed = True
    return timed


def _pair(lowered: Lowered, method: str, block: Block) -> _Pairs:
    """Kernels of one name run in the order of their nodes. Empty if the runs do not fit."""
    steps: dict[str, list[Instruction]] = defaultdict(list)
    for step in block.instructions.values():
        if step.timed:
            steps[_DELEGATE if step.is_delegate else plain_name(step.kernel_name)].append(step)
    left = [node for node in lowered.nodes if node.method == method and node.delegated is False]
    items: dict[str, list[DelegationNode | Partition]] = defaultdict(list)
    items[_DELEGATE] += [p for p in lowered.partitions if p.method == method]
    for node in left:
        items[plain_name(node.op.rpartition(".")[2])].append(node)
    has_branches = block.has_jumps
    if not steps or (not has_branches and _is_foreign(items, steps)):
        return []
    pairs: _Pairs = []
    for name, own in items.items():
        known = {step.number: step for step in steps[name]}
        if all(item.instruction is not None for item in own):
            pairs += [(item, known[item.instruction]) for item in own if item.instruction in known]
        elif len(own) == len(steps[name]):
            pairs += zip(own, steps[name], strict=True)
        elif name == "view_copy" and not steps[name]:
            pairs += [(item, None) for item in own]
    return pairs


def _is_foreign(
    items: dict[str, list[DelegationNode | Partition]], steps: dict[str, list[Instruction]]
) -> bool:
    is_rewritten = any(
        name.startswith(("quantized_", "embedding_")) for name in steps.keys() - items
    )
    names = {_DELEGATE} if is_rewritten else {_DELEGATE, *steps, *(() if steps.get("") else items)}
    compared = names - {"", "view_copy", *ADDED_LATE}
    return any(len(items.get(name, ())) != len(steps.get(name, ())) for name in compared)
