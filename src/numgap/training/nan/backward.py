"""Scans one backward pass, node by node, for the operator that spoils a gradient.

On the CPU a node's results are only held. Now and then those that no node has read yet are
scanned: if they are finite, then so is all that matters of the rest, which is let go. An
accelerator tells nothing before the step ends, so there results are scanned as they come.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from numgap.numerics.statistics.passes import Pending, finish, ready, start_extremes
from numgap.numerics.statistics.summary import Summary, merged
from numgap.training import shards
from numgap.training.nan.node_places import ThreadPlaces
from numgap.training.nan.records import Damage, edges_of_product, is_alarming
from numgap.training.taps.autograd_graph import MOVERS, AutogradNode, leaf_of
from numgap.training.taps.values import has_dummy_gradient, version_of

_MOST_HELD_BYTES = 64 << 20
_LARGE_BYTES = 8 << 20
_LARGE_PARAMETER = 1 << 16
COMPILED = "CompiledFunctionBackward"
_PRODUCTS = {"AddmmBackward0", "MmBackward0", "ConvolutionBackward0"}
_NORMS = {"NativeLayerNormBackward0", "NativeBatchNormBackward0", "NativeGroupNormBackward0"}
AFTER_HOOKS = "AccumulateGrad"

_Reader = int | Tensor | None
"""Where a result goes: to the node with this number, to this leaf, or to nothing that counts."""


class _Result(NamedTuple):
    number: int
    name: str
    reader: _Reader
    tensor: Tensor
    version: int
    incoming: Sequence[Tensor | None]


@dataclass(eq=False, slots=True)
class NodeScan:
    """One result of one node."""

    number: int
    name: str
    reader: int | None
    """The node that takes it, or None for a leaf."""
    parameter: int | None
    """The id of that leaf, if it is a parameter."""
    dtype: torch.dtype
    pendings: list[Pending] | None
    """None if it was passed over."""
    incoming: list[Pending] = field(default_factory=list)
    fails_on_zeros: bool = False
    """The node spoils even a gradient of zeros, so that no loss scale is small enough."""


class BackwardCulprit(NamedTuple):
    scan: NodeScan
    result: Summary
    incoming: Summary | None
    trail: list[NodeScan]
    """The damaged results from it to a leaf."""
    places: ThreadPlaces
    is_exact: bool
    """If not, nodes before it were passed over, and any of them may have made the damage."""


class BackwardPass:
    def __init__(
        self, roots: Iterable[AutogradNode], places: ThreadPlaces, position: int, accumulates: bool
    ) -> None:
        """`position` is the number of the step's scans that came before the pass."""
        self.places, self.position, self.accumulates = places, position, accumulates
        self.is_half = False
        self.nodes: dict[AutogradNode, list[_Reader]] = {}
        """The nodes that compute. It is emptied when the pass ends."""
        self._scans: list[NodeScan] = []
        self._held: list[_Result] = []
        self._held_bytes = 0
        self._is_alert = self._is_wary = False
        self._blocks: list[range] = []
        self._inner: dict[int, list[BackwardPass]] = {}
        self.unplaced: list[BackwardPass] = []
        """Passes that the running node has started, as reentrant checkpointing does."""
        self._walk(roots)
        self._has_compiled = COMPILED in {kind.__name__ for kind in set(map(type, self.nodes))}
        self.first_node = min((node._sequence_nr() for node in self.nodes), default=0)
        """It reaches nothing that was computed before this node."""

    @property
    def is_sound(self) -> bool:
        """Whether it is known by now that every gradient which it made is finite."""
        return not (self._is_alert or self._scans or self._inner or self._has_compiled)

    def leaves(self) -> Iterator[Tensor]:
        return (end for ends in self.nodes.values() for end in ends if isinstance(end, Tensor))

    @contextlib.contextmanager
    def scanning(
        self, shield: Callable[[Any], Any], *, is_wary: bool, is_alert: bool
    ) -> Iterator[None]:
        """An alert pass scans every result at once. A wary one also looks into closed blocks."""
        self._is_alert, self._is_wary = is_alert or is_wary, is_wary
        self._blocks = [span.numbers for span in self.places.spans if span.is_closed]
        # Inside a compiled training step, Dynamo would compile the hook.
        hook = torch.compiler.disable(shield(self._after_node))
        handles = [
            node.register_hook(functools.partial(hook, node._sequence_nr(), type(node), readers))
            for node, readers in self.nodes.items()
        ]
        hooked = [leaf for leaf in self.leaves() if leaf._backward_hooks]
        self.nodes = {}
        try:
            yield
            for leaf in hooked if self.accumulates else ():
                if leaf.grad is not None:
                    version = version_of(leaf.grad)
                    shield(self._scan)(_Result(-1, AFTER_HOOKS, leaf, leaf.grad, version, ()))
        finally:
            self._held = []
            for handle in handles:
                handle.remove()

    def culprit(self, *, is_inner: bool = False) -> BackwardCulprit | None:
        """Returns the first damage that reaches a leaf."""
        trails: dict[int, list[NodeScan]] = {}
        passed_over: set[int] = set()
        scans = sorted(self._scans, key=lambda scan: -scan.number)
        summaries = iter(finish([pending for scan in scans for pending in scan.pendings or ()]))
        results = {s: _whole([next(summaries) for _ in s.pendings or ()]) for s in scans}
        for scan in scans:
            if scan.pendings is None:
                passed_over.add(scan.reader or -1)
                if scan.number in trails and scan.reader is not None:
                    trails.setdefault(scan.reader, trails[scan.number])
            elif Damage.of(results[scan]):
                trail = [*trails.get(scan.number, ()), scan]
                if scan.reader is not None:
                    trails.setdefault(scan.reader, trail)
                elif scan.parameter or is_inner or self.accumulates:
                    return self._described(trail, results[trail[0]], passed_over)
        inner = (each.culprit() for passes in self._inner.values() for each in passes)
        return next((c for c in inner if c and c.trail[-1].parameter), None)

    def _described(
        self, trail: list[NodeScan], result: Summary, passed_over: set[int]
    ) -> BackwardCulprit:
        first = trail[0]
        for inner in self._inner.get(first.number, ()):
            if found := inner.culprit(is_inner=True):
                return found
        incoming = _whole(finish(first.incoming)) if first.incoming else None
        is_exact = first.number not in passed_over
        return BackwardCulprit(first, result, incoming, trail, self.places, is_exact)

    def _walk(self, roots: Iterable[AutogradNode]) -> None:
        nodes, waiting = self.nodes, [root for root in roots if root is not None]
        while waiting:
            if (node := waiting.pop()) in nodes:
                continue
            readers = nodes[node] = []
            for reader, _ in node.next_functions:
                while type(reader).__name__ in MOVERS:
                    reader = reader.next_functions[0][0]
                if reader is None or (leaf := leaf_of(reader)) is not None:
                    readers.append(None if reader is None or has_dummy_gradient(leaf) else leaf)
                else:
                    readers.append(reader._sequence_nr())
                    waiting.append(reader)

    def _after_node(
        self,
        number: int,
        kind: type,
        readers: list[_Reader],
        results: Sequence[Tensor | None],
        incoming: Sequence[Tensor | None],
    ) -> None:
        if self.unplaced:
            self._inner[number], self.unplaced = self.unplaced, []
        name = kind.__name__
        incoming = [x for x in incoming if x is not None and _size(x) < _LARGE_BYTES]
        pairs = list(zip(readers, results, strict=False))
        hands_on = any(type(reader) is int and tensor is not None for reader, tensor in pairs)
        for reader, tensor in pairs:
            if reader is None or tensor is None:
                continue
            self.is_half |= tensor.dtype is torch.float16
            result = _Result(number, name, reader, tensor, version_of(tensor), incoming)
            if self._is_alert or not _is_at_hand(tensor):
                self._scan(result, is_running=True)
            elif type(reader) is int:
                self._held.append(result)
                self._held_bytes += _size(tensor)
            elif not (hands_on and _follows_from_operands(name, tensor)):
                self._scan(result, is_running=True)
        if self._held_bytes > _MOST_HELD_BYTES:
            self._let_go(number)

    def _let_go(self, running: int) -> None:
        """Nodes run by falling numbers, so a reader with a lower one has not run yet."""
        unread = [r for r in self._held if isinstance(r.reader, int) and r.reader < running]
        # What waits for its reader is in memory anyway.
        waiting = sum(_size(result.tensor) for result in unread)
        # The gradient of the logits is best left until the next product has shrunk it.
        if self._held_bytes - waiting > max(_MOST_HELD_BYTES * 3 / 4, waiting):
            tensors = {id(result.tensor): result.tensor for result in unread}
            if any(is_alarming(pending) for x in tensors.values() for pending in _extremes(x)):
                self._alert()
            self._held, self._held_bytes = [], 0

    def _alert(self) -> None:
        held, self._held, self._held_bytes, self._is_alert = self._held, [], 0, True
        for result in held:
            self._scan(result)

    def _scan(self, result: _Result, *, is_running: bool = False) -> None:
        number, name, reader, tensor, version, incoming = result
        pendings = None
        if version == version_of(tensor) and not self._stays_in_block(result):
            is_product = name == COMPILED or (name in _PRODUCTS and not _is_at_hand(tensor))
            pendings = _extremes(tensor, is_product=is_product and _is_large(reader, tensor))
        is_known = pendings is not None and _is_at_hand(tensor)
        if is_known and not _is_damaged(pendings or []):
            return
        parameter = id(reader) if isinstance(reader, nn.Parameter) else None
        node = reader if isinstance(reader, int) else None
        scan = NodeScan(number, name, node, parameter, tensor.dtype, pendings)
        self._scans.append(scan)
        if is_known:
            scan.incoming = [p for x in incoming if x is not None for p in _extremes(x)]
            if is_running and self._is_wary and not _is_damaged(scan.incoming):
                scan.fails_on_zeros = _fails_on_zeros(incoming)
            self._alert()

    def _stays_in_block(self, result: _Result) -> bool:
        reader = result.reader
        if _is_at_hand(result.tensor) or self._is_wary or not isinstance(reader, int):
            return False
        return any(result.number in block and reader in block for block in self._blocks)


def _is_at_hand(tensor: Tensor) -> bool:
    """Returns whether a scan's result is known at once."""
    return tensor.is_cpu


def _size(tensor: Tensor) -> int:
    return tensor.numel() * tensor.itemsize


def _follows_from_operands(name: str, gradient: Tensor) -> bool:
    """Returns whether a parameter's gradient is finite if what its node takes is.

    That leaves out an overflow, which the scan of the optimizer's gradients finds.
    """
    is_cheap = gradient.dim() > 1 and gradient.numel() < _LARGE_PARAMETER
    return (
        (name in _PRODUCTS or name in _NORMS)
        and not is_cheap
        and gradient.dtype is not torch.float16
    )


def _is_large(reader: _Reader, gradient: Tensor) -> bool:
    """Float16 is left out, since there a single element is likely to overflow."""
    is_wide = isinstance(reader, Tensor) and gradient.dtype is not torch.float16
    return is_wide and gradient.numel() >= _LARGE_PARAMETER and gradient.dim() > 1


def _extremes(tensor: Tensor, *, is_product: bool = False) -> list[Pending]:
    """Of a product, only the edges are scanned. The optimizer's gradients are scanned in full."""
    values = shards.readable(shards.local_part(tensor)[0])
    if values is None or not values.numel():
        return []
    return [start_extremes(part) for part in (edges_of_product(values) if is_product else [values])]


def _is_damaged(pendings: Sequence[Pending]) -> bool:
    return any((summary := ready(pending)) and Damage.of(summary) for pending in pendings)


def _whole(summaries: Sequence[Summary]) -> Summary:
    return max(summaries, key=lambda s: (Damage.of(s), max(-s.min, s.max)), default=merged([]))


def _fails_on_zeros(incoming: Sequence[Tensor | None]) -> bool:
    """Runs the node that has just run once more. One that is written in Python may have effects."""
    node: Any = torch._C._current_autograd_node()
    if not incoming or isinstance(node, torch.autograd.function.BackwardCFunction):
        return False
    try:
        results = node(*(torch.zeros_like(x) for x in incoming if x is not None))
    except Exception:
        # Activation checkpointing gives out each saved tensor only once.
        return False
    results = results if isinstance(results, tuple) else (results,)
    return any(_is_damaged(_extremes(result)) for result in results if result is not None)
