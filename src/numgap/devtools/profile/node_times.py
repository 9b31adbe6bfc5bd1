"""Gives the nodes and partitions of a lowered program the times that a dump measured."""

from __future__ import annotations

import math
from collections import defaultdict

import numpy as np

from numgap.devtools.etdump.blocks import Block, Instruction
from numgap.devtools.etdump.clock import Clock
from numgap.devtools.etdump.link import ADDED_LATE
from numgap.devtools.etdump.placement import is_fused, plain_name
from numgap.devtools.etdump.xnnpack_kernels import ANCHOR_OPS, rules_out
from numgap.formats.executorch.xnnpack_blob import XNNPACK_BACKEND, operators_for
from numgap.results.delegation import DelegationNode, Lowered, Partition

_Item = DelegationNode | Partition
_DELEGATE = "a delegate"


def median_time(block: Block, step: Instruction, clock: Clock) -> float:
    return float(np.median(clock.time(block.ticks(step.timed))))


class Pairing:
    """One block of runs against one method. Kernels of one name run in the order of their nodes."""

    def __init__(self, lowered: Lowered, method: str, block: Block) -> None:
        self.method, self._lowered, self._block = method, lowered, block
        self._steps: dict[str, list[Instruction]] = defaultdict(list)
        for step in block.instructions.values():
            if step.timed:
                name = _DELEGATE if step.is_delegate else plain_name(step.kernel_name)
                self._steps[name].append(step)
        self._nodes = [node for node in lowered.nodes if node.method == method]
        self._items: dict[str, list[_Item]] = defaultdict(list)
        self._items[_DELEGATE] += [p for p in lowered.partitions if p.method == method]
        for node in self._nodes:
            if node.delegated is False:
                self._items[plain_name(node.op.rpartition(".")[2])].append(node)

    def fits(self) -> bool:
        steps, items = self._steps, self._items
        # A .pte file does not say which nodes are inside its branches.
        may_branch = self._lowered.has_jumps or any(node.inside for node in self._nodes)
        if not any(steps.values()) or (self._block.has_jumps and not may_branch):
            return False
        names = {_DELEGATE, *steps, *(() if steps.get("") else items)} - {"", "view_copy"}
        if any(is_fused(name) and name not in items for name in steps):
            names = {_DELEGATE}
        for name in names - ADDED_LATE:
            ran, listed = len(steps.get(name, ())), len(items.get(name, ()))
            if ran > listed or (ran < listed and not self._block.has_jumps):
                return False
        return not any(self._is_ruled_out(item, step) for item, step in self._pairs(_DELEGATE))

    def add_times(self, clock: Clock) -> float:
        """Returns the time that belongs to no node that is known."""
        left = {step.number: step for steps in self._steps.values() for step in steps}
        for name, items in self._items.items():
            for item, step in self._pairs(name):
                item.time_ms = median_time(self._block, left.pop(step.number), clock)
            if name == "view_copy" and not self._steps.get(name):
                for item in items:
                    item.time_ms = item.time_ms or 0.0
        spans, unmatched = self._branch_spans(), 0.0
        times: dict[str, float] = defaultdict(float)
        for step in left.values():
            time = median_time(self._block, step, clock)
            around = [node for node, low, high in spans if low < step.number < high]
            unmatched += 0.0 if around else time
            for node in around:
                times[node.name] += time / len(around)
        for node, _, _ in spans:
            node.time_ms = times.get(node.name)
        return unmatched

    def _branch_spans(self) -> list[tuple[DelegationNode, float, float]]:
        """Return each outermost `cond` or `map`, with the known instructions around it."""
        holders = {node.inside for node in self._nodes}
        top = [node for node in self._nodes if node.inside is None]
        numbers = [node.instruction for node in top]
        return [
            (
                node,
                max((n for n in numbers[:at] if n is not None), default=-math.inf),
                min((n for n in numbers[at:] if n is not None), default=math.inf),
            )
            for at, node in enumerate(top)
            if node.name in holders and not node.delegated
        ]

    def _pairs(self, name: str) -> list[tuple[_Item, Instruction]]:
        steps = {step.number: step for step in self._steps.get(name, ())}
        items = self._items[name]
        pairs = [(item, steps.pop(item.instruction)) for item in items if item.instruction in steps]
        rest = [item for item in items if item.instruction is None]
        return pairs + (
            list(zip(rest, steps.values(), strict=True)) if len(rest) == len(steps) else []
        )

    def _is_ruled_out(self, partition: _Item, step: Instruction) -> bool:
        assert isinstance(partition, Partition)
        if partition.backend != XNNPACK_BACKEND or not step.inner:
            return False
        inside = (n for n in self._nodes if n.partition is not None)
        own = [n for n in inside if self._lowered.partitions[n.partition or 0] is partition]
        # A .pte file names its nodes in XNNPACK's own way.
        names = [node.op.rpartition(".")[2] for node in own]
        ops = [op if (op := operators_for(name)[0]) in ANCHOR_OPS else name for name in names]
        if any(node.partition in self._lowered.quantized for node in own):
            ops.append("quantize_per_tensor")
        return rules_out(list(map(str, step.inner)), ops, ops)
