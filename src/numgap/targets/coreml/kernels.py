"""Describes the MIL operations between one observed variable and those before it."""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import Any

from numgap.formats.coreml.mil import Operation
from numgap.formats.coreml.symbols import MIL_MOVES
from numgap.ir.trace import Kernel
from numgap.matching.result import chain_label
from numgap.targets.coreml.compression import compression_of, is_compressed
from numgap.targets.coreml.partitions import MilPartition
from numgap.targets.coreml.simulator.interpreter import evaluate_constants
from numgap.traversal import reachable

_PASSIVE = {*MIL_MOVES, "read_state"}
_UNDEFINED_PIXELS = (
    "It picks other pixels than PyTorch. At a scale that is no whole number MIL does not define "
    "which, so a device may differ from the simulation."
)


class Kernels:
    def __init__(self, partition: MilPartition, observed: Collection[str]) -> None:
        self._function, self._observed = partition.function, observed
        self._producers = self._function.producers()
        self._variables = self._function.variables()
        self._constants = self._function.constants()
        self._position = {op: at for at, op in enumerate(self._function.operations)}

    def describe(
        self, variables: Collection[str], *, fused: bool, is_quantized: bool, computes: bool = False
    ) -> Kernel:
        """If the model `is_quantized` there, its compressed weights are the reference's own.

        `computes` says that the model does arithmetic there, whatever is left of it.
        """
        ops, touched = self._behind(variables)
        kinds = [op.kind for op in ops if op.kind not in _PASSIVE]
        kinds = kinds or [op.kind for op in ops if op.kind != "cast"][-1:] or ["cast"]
        # Widening what was observed in float16 loses nothing.
        read = {source for op in ops if op.kind != "cast" for source in op.sources}
        exact = {name for name in touched - read - set(variables) if name in self._observed}
        if computes and all(op.kind in _PASSIVE for op in ops):
            # The converter drops an operation whose constant has become 1 or 0 in float16.
            exact = set()
        is_half = any(self._variables[name].dtype == "float16" for name in touched - exact)
        compressed = [
            compression_of(name, self._producers, self._constant_values)
            for name in touched & self._constants
            if not is_quantized and is_compressed(name, self._producers)
        ]
        weights, error = max(filter(None, compressed), key=lambda c: c.error, default=(None, 0.0))
        precision = "float16" if is_half else None
        caveat = _UNDEFINED_PIXELS if any(map(self._resizes_unevenly, ops)) else ""
        name = f"Core ML {chain_label(kinds, 'operations')}"
        return Kernel(name, fused, False, precision, weights, error, bool(caveat), caveat)

    def _resizes_unevenly(self, op: Operation) -> bool:
        if not op.kind.endswith("nearest_neighbor"):
            return False
        before, after = self._variables[str(op.inputs["x"][0])].shape, op.outputs[0].shape
        sizes = zip((before or ())[-2:], (after or ())[-2:], strict=False)
        return any(old and new and new % old for old, new in sizes)

    @functools.cached_property
    def _constant_values(self) -> dict[str, Any]:
        return evaluate_constants(self._function)

    def _behind(self, variables: Collection[str]) -> tuple[list[Operation], set[str]]:
        """Return the operations in order, and every variable that they read or write."""
        ops: set[Operation] = set()

        def sources(name: str) -> list[str]:
            is_start = name in self._observed and name not in variables
            if is_start or name in self._constants or name not in self._producers:
                return []
            ops.add(self._producers[name])
            return self._producers[name].sources

        touched = set(reachable(variables, sources))
        return sorted(ops, key=self._position.__getitem__), touched
