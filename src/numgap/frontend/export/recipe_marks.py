"""Gives each exported operator its address, and the actions that a recipe has for it.

Both go into `node.meta["custom"]`, which export, quantization and lowering carry along.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from torch.fx import GraphModule, Node

from numgap.frontend.export.node_provenance import describe
from numgap.results.recipe import Action, Address, Change, require_addresses

_ADDRESS, _ACTIONS = "numgap_address", "numgap_actions"


def mark(module: GraphModule, changes: Sequence[Change]) -> None:
    """Raises InputError if a change names an operator that is not there."""
    operators = {node: describe(node) for node in _operators(module)}
    kinds = {n: (o.module, o.op.removeprefix("aten.").rstrip("_")) for n, o in operators.items()}
    counts, seen = Counter(kinds.values()), Counter[tuple[str, str]]()
    addresses = {}
    for node, kind in kinds.items():
        seen[kind] += 1
        addresses[node] = Address(*kind, seen[kind], counts[kind])
    require_addresses(changes, set(addresses.values()))
    for node, address in addresses.items():
        own = {
            _ADDRESS: [address.module, address.op, address.nth, address.count],
            _ACTIONS: [change.action for change in changes if address in change.ops],
        }
        node.meta["custom"] = (node.meta.get("custom") or {}) | own


def mark_added(node: Node, beside: Node, *actions: Action) -> None:
    """Gives a node that a pass adds the source line of its neighbour, and no address."""
    custom = {k: v for k, v in (beside.meta.get("custom") or {}).items() if k != _ADDRESS}
    node.meta = beside.meta | {"custom": custom | {_ACTIONS: list(actions)}}


def address_of(node: Node) -> Address | None:
    fields = (node.meta.get("custom") or {}).get(_ADDRESS)
    return Address(*fields) if fields and node.op == "call_function" else None


def actions_of(node: Node) -> list[str]:
    is_call = node.op == "call_function"
    return (node.meta.get("custom") or {}).get(_ACTIONS, []) if is_call else []


def _operators(module: GraphModule) -> Iterator[Node]:
    """In execution order, those in the bodies of `no_grad` blocks and of branches included."""
    for node in module.graph.nodes:
        if node.op == "get_attr":
            body = getattr(module, str(node.target), None)
            yield from _operators(body) if isinstance(body, GraphModule) else ()
        elif node.op == "call_function" and hasattr(node.target, "_schema"):
            yield node
