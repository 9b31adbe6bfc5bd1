"""A delegation report on the screen."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from numgap.render.text import columns, counted, facts, more_rows, plain, short_place
from numgap.results.delegation import Delegation, DelegationNode, LeftOutLine, Reason, methods_of

_MOST_REASONS = 4


def summary(result: Delegation, top: int | None, unmet: list[str]) -> RenderableType:
    parts: list[RenderableType] = [_headline(result), *(plain(text, "red") for text in unmet)]
    if result.lines:
        parts += ["", _lines(result, top), *more_rows(result.lines, top)]
    if result.operators:
        parts += ["", _operators(result, top), *more_rows(result.operators, top)]
    if result.notes:
        parts += ["", facts(("note", note) for note in result.notes)]
    return Group(*parts)


def graph(result: Delegation) -> RenderableType:
    return Group(*_graph_lines(result))


def _headline(result: Delegation) -> Text:
    if result.coverage is None:
        label, text = "COVERAGE UNKNOWN", f"{counted(result.left_out, 'node')} left out"
    else:
        # Rounding must not turn a node that is left out into 100%.
        label = f"{min(result.coverage, 0.999 if result.left_out else 1):.1%} DELEGATED"
        text = f"{result.delegated:,} of {counted(len(result.nodes), 'node')}"
    if backends := " and ".join(dict.fromkeys(p.backend for p in result.partitions)):
        joint = ", beside" if result.coverage is None else ", in"
        text += f"{joint} {counted(len(result.partitions), 'partition')} on {backends}"
    if result.time_ms and result.left_out:
        text += f"\nThose left out take {result.left_out_ms:.3g} of {result.time_ms:.3g} ms."
    style = "bold yellow" if result.left_out else "bold green"
    return Text.assemble((label, style), "   ", plain(text))


def _lines(result: Delegation, top: int | None) -> Table:
    table = columns(">ms", ">splits", ">nodes", "line", "why they are left out")
    for line in result.lines[:top]:
        shown = line.reasons[: top and _MOST_REASONS]
        reasons = [_reason(item, has_others=len(line.reasons) > 1) for item in shown]
        hidden = len(line.reasons) - len(reasons)
        reasons += [f"and {hidden} more"] if hidden else []
        place = short_place(line.source) if line.source else _modules(line)
        figures = _milliseconds(line.time_ms), str(line.splits), str(line.nodes)
        table.add_row(*figures, plain(place, "cyan"), plain("\n".join(reasons)))
    return table


def _modules(line: LeftOutLine) -> str:
    named = [module for module in line.modules if module]
    return f"in {', '.join(named[:3])}{', ...' * (len(named) > 3)}" if named else "(unknown)"


def _reason(item: Reason, *, has_others: bool) -> str:
    details = [item.op] * (item.op not in item.reason)
    details += [counted(item.nodes, "node")] * (has_others and item.nodes > 1)
    return f"{item.reason} ({', '.join(details)})" if details else item.reason


def _operators(result: Delegation, top: int | None) -> Table:
    table = columns("operator", ">delegated", ">left out", ">ms left out")
    for count in result.operators[:top]:
        figures = str(count.delegated), str(count.left_out), _milliseconds(count.time_ms)
        table.add_row(plain(count.op), *figures)
    return table


def _graph_lines(result: Delegation) -> Iterator[RenderableType]:
    members: dict[int | None, list[DelegationNode]] = defaultdict(list)
    for node in result.nodes:
        members[node.partition].append(node)
    # Nodes' own names only repeat their operators, at length.
    labels = {(node.method, node.name): f"%{number}" for number, node in enumerate(result.nodes)}
    depth: dict[tuple[str, str | None], int] = defaultdict(int)
    for method in methods_of(result.nodes, result.partitions):
        yield plain(f"{method}:", "bold")
        for entry in _in_order(result, method):
            own = members[entry] if isinstance(entry, int) else [entry]
            indent = 1 + (depth[method, own[0].inside] if own else 0)
            if isinstance(entry, int):
                partition = result.partitions[entry]
                time = f", {partition.time_ms:.3g} ms" if partition.time_ms is not None else ""
                closed = "" if partition.is_open else ", not opened"
                yield plain(
                    f"{'  ' * indent}partition {entry} on {partition.backend}{time}{closed}:",
                    "green",
                )
                indent += 1
            for node in own:
                depth[method, node.name] = indent
                yield Padding(_node_line(node, labels), (0, 0, 0, 2 * indent), expand=False)
                if not node.delegated:
                    reason = plain(node.reason or "The file does not tell where it runs.", "yellow")
                    yield Padding(reason, (0, 0, 0, 2 * indent + 4), expand=False)


def _in_order(result: Delegation, method: str) -> list[DelegationNode | int]:
    """Nodes outside delegates, and the numbers of partitions."""
    nodes = [node for node in result.nodes if node.method == method]
    numbers = [i for i, partition in enumerate(result.partitions) if partition.method == method]
    if any(result.partitions[number].instruction is None for number in numbers) or not numbers:
        entries = (node if node.partition is None else node.partition for node in nodes)
        return list({e if isinstance(e, int) else e.name: e for e in entries}.values())
    # A record's graph is in the order from before partitioning.
    places: list[tuple[int, DelegationNode | int]] = [
        (result.partitions[n].instruction or 0, n) for n in numbers
    ]
    ready: dict[str | None, int] = {}
    for node in nodes:
        owner = node if node.partition is None else result.partitions[node.partition]
        after = max((ready.get(name, -1) for name in (*node.inputs, node.inside)), default=-1)
        ready[node.name] = after if owner.instruction is None or node.inside else owner.instruction
        places += [(ready[node.name], node)] if node.partition is None else []
    return [entry for _, entry in sorted(places, key=lambda place: place[0])]


def _node_line(node: DelegationNode, labels: dict[tuple[str, str], str]) -> Text:
    inputs = ", ".join(labels.get((node.method, name), name) for name in node.inputs)
    line = plain(f"{labels[node.method, node.name]} = {node.op}({inputs}) -> {node.result}")
    if node.lines:
        line += plain(f"  {short_place(node.lines[0])}", "cyan")
    return line


def _milliseconds(time: float | None) -> str:
    return "" if time is None else f"{time:.3f}"
