"""Reads the Core ML delegate's own events, whose identifiers are debug symbols."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from numgap.formats.coreml.symbols import absorbed_by, operator_of, symbols_by_handle
from numgap.formats.executorch.etrecord_graph import RecordNode

ESTIMATES = (
    "Times inside Core ML are estimates: it measures a whole prediction, and divides that by each "
    "operation's estimated cost. The compute unit is the one that it prefers for the operation."
)
_UNITS = {"NE": "Neural Engine"}
_PRODUCTS = ("conv", "linear", "matmul", "mm", "addmm", "bmm")


class Estimate(NamedTuple):
    compute_unit: str | None


def estimate_in(metadata: bytes) -> Estimate | None:
    """Read an event's metadata, or return None if it is another delegate's."""
    if b"estimatedCost" not in metadata:
        return None
    try:
        unit = json.loads(metadata).get("preferredComputeUnit")
    except (AttributeError, RecursionError, ValueError):
        return None
    return Estimate(_UNITS.get(unit, unit) if isinstance(unit, str) else None)


def nodes_by_symbol(
    members: Sequence[RecordNode], handles: Mapping[str, Sequence[int]]
) -> dict[int | str, list[RecordNode]]:
    """Return the nodes whose time each operation stands for."""
    symbols, inside = symbols_by_handle(handles), set(members)
    groups: dict[int | None, list[RecordNode]] = {}
    for node in members:
        groups.setdefault(node.handle, []).append(node)
    found: dict[int | str, list[RecordNode]] = {}
    for symbol, own in handles.items():
        nodes = [node for handle in own for node in groups.get(handle, ())]
        # A convolution that took in its batch norm has the norm's handle.
        if operator_of(symbol).startswith(_PRODUCTS) and not any(map(_is_product, nodes)):
            earlier = (other for node in nodes for other in absorbed_by(node, symbols))
            nodes = [node for node in earlier if node in inside and _is_product(node)][:1] or nodes
        found[symbol] = nodes
    return found


def _is_product(node: RecordNode) -> bool:
    return node.short_name.startswith(_PRODUCTS)
