"""Works out which instruction holds each node of a record's graph.

A record lists only debug handles for each instruction, and the nodes of one decomposed operator
share a handle even where they end up in different instructions. Counts, kernel names and the order
of the data flow narrow the choices. What stays open is left open.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping

from numgap.formats.executorch.etrecord import Method
from numgap.formats.executorch.etrecord_graph import RecordGraph, RecordNode

_MOST_ROUNDS = 12


def plain_name(name: str) -> str:
    """Return the name that an operator shares with its out, in-place and dim-order variants."""
    return name.partition(".")[0].replace("_dim_order", "").strip("_")


def is_fused(kernel: str) -> bool:
    """Tell whether a kernel stands for an operator and the Q/DQ pairs around it."""
    return kernel.startswith(("quantized_", "embedding_", "mixed_"))


def may_run_as(node: RecordNode, kernel: str) -> bool:
    # Passes that come after the record fuse quantized operators and unwrap mutating ones.
    is_rewritten = is_fused(kernel) or "." not in node.target
    return is_rewritten or plain_name(kernel) == plain_name(node.short_name)


def is_view(node: RecordNode) -> bool:
    """Tell whether the node is a view, which needs no instruction outside a delegate."""
    return node.short_name == "view_copy"


class InstructionMap:
    def __init__(
        self,
        graph: RecordGraph,
        method: Method,
        kernels: Mapping[int, str],
        is_delegable: Callable[[RecordNode], bool | None] = lambda node: None,
        fits: Callable[[RecordNode, int], bool] = lambda node, instruction: True,
    ) -> None:
        """`kernels` names the kernels of instructions outside delegates, as far as known.

        `fits` says whether the tensors that an instruction logged can be a node's.
        """
        self._method = method
        self.nodes = [node for node in graph.nodes if node.parent is None]
        self._room: dict[int | None, Counter[int]] = defaultdict(Counter)
        for number in method.handles:
            for listed in method.handles_of(number):
                self._room[listed][number] += 1
        self._groups: dict[int | None, list[RecordNode]] = defaultdict(list)
        for node in self.nodes:
            self._groups[node.handle].append(node)
        self.choices: dict[RecordNode, set[int | None]] = {}
        """Each node's possible instructions. None stands for having none."""
        self._start(kernels, is_delegable, fits)
        for _ in range(_MOST_ROUNDS):
            before = sum(map(len, self.choices.values()))
            for handle in self._groups:
                self._narrow_by_count(handle)
            self._narrow_by_order()
            if sum(map(len, self.choices.values())) == before:
                break
        self._members: dict[int | None, list[RecordNode]] = defaultdict(list)
        for node in self.nodes:
            for instruction in self.choices[node]:
                self._members[instruction].append(node)

    def is_certain(self, node: RecordNode) -> bool:
        return len(self.choices[node]) == 1

    def members(self, instruction: int | None) -> list[RecordNode]:
        """Return the nodes that an instruction may hold, in its own order."""
        if instruction is None:
            return self._members.get(None, [])
        places: dict[int | None, list[int]] = defaultdict(list)
        for place, handle in enumerate(self._method.handles_of(instruction)):
            places[handle].append(place)
        order = {}
        for node in self._members.get(instruction, []):
            left = places[node.handle]
            order[node] = left[0] if left else -1
            del left[: min(self._weight(node, instruction), len(left) - 1)]
        return sorted(order, key=order.__getitem__)

    def _start(
        self,
        kernels: Mapping[int, str],
        is_delegable: Callable[[RecordNode], bool | None],
        fits: Callable[[RecordNode, int], bool],
    ) -> None:
        delegates = self._method.delegates
        embedded = sorted({node.call for node in self.nodes if node.call is not None})
        calls = sorted(delegates.keys() & self._method.handles.keys())
        known = dict(zip(embedded, calls, strict=True)) if len(embedded) == len(calls) else {}
        for handle, group in self._groups.items():
            inside = {i for i in self._room[handle] if i in delegates}
            outside = sorted(self._room[handle].keys() - inside)
            has_names = any(instruction in kernels for instruction in outside)
            left_out = [
                node
                for node in group
                if node.call is None and (known or has_names or is_delegable(node) is False)
            ]
            paired: dict[RecordNode, set[int | None]] = {}
            for alike, own in _alike_groups(left_out, outside, kernels):
                # Partitioning holds back the nodes that wait for a delegate, and only those.
                keeps_order = not delegates or all(n.inputs == alike[0].inputs for n in alike)
                for node, instruction in zip(alike, own, strict=True):
                    fitting: set[int | None] = {i for i in own if not keeps_order and fits(node, i)}
                    paired[node] = {instruction} if keeps_order else fitting or set(own)
            free = sorted(set(outside).difference(*paired.values()))
            for node in group:
                choices: set[int | None] = set()
                if node.call in known:
                    choices.add(known[node.call])
                elif node in paired:
                    choices = paired[node]
                else:
                    choices |= {i for i in free if i not in kernels or may_run_as(node, kernels[i])}
                    is_refused = is_delegable(node) is False and (outside or is_view(node))
                    choices |= set() if known or is_refused else inside
                    is_tensor = any(value.shape is not None for value in node.outputs)
                    choices |= {None} if is_view(node) or not is_tensor or not choices else set()
                self.choices[node] = choices

    def _weight(self, node: RecordNode, instruction: int) -> int:
        """A delegate's list also counts each `getitem`."""
        has_items = node.returns_list and instruction in self._method.delegates
        return 1 + has_items * sum(value.is_used for value in node.outputs)

    def _narrow_by_count(self, handle: int | None) -> None:
        candidates: dict[int | None, list[RecordNode]] = defaultdict(list)
        for node in self._groups[handle]:
            for instruction in self.choices[node]:
                candidates[instruction].append(node)
        for instruction, room in self._room[handle].items():
            nodes = [node for node in candidates[instruction] if instruction in self.choices[node]]
            left = room - sum(self._weight(n, instruction) for n in nodes if self.is_certain(n))
            wanting = [node for node in nodes if not self.is_certain(node)]
            needs_all = sum(self._weight(node, instruction) for node in wanting) <= left
            for node in wanting:
                if left <= 0:
                    self.choices[node].discard(instruction)
                elif needs_all:
                    self.choices[node] = {instruction}

    def _narrow_by_order(self) -> None:
        """No node runs before its inputs, or after its readers."""
        for sign, nodes in ((1, self.nodes), (-1, self.nodes[::-1])):
            bounds: dict[RecordNode | None, float] = {}
            for node in nodes:
                producers = [value.producer for value in node.inputs]
                readers = [user for value in node.outputs for user in value.users]
                neighbours = producers if sign == 1 else readers
                bound = max((bounds[n] for n in neighbours if n in bounds), default=-float("inf"))
                kept = {i for i in self.choices[node] if i is None or sign * i >= bound}
                self.choices[node] = kept = kept or self.choices[node]
                bounds[node] = min(bound if i is None else sign * i for i in kept)


def _alike_groups(
    nodes: list[RecordNode], instructions: list[int], kernels: Mapping[int, str]
) -> Iterator[tuple[list[RecordNode], list[int]]]:
    """Yield the nodes of one handle that must fill as many instructions, with those."""
    if not any(instruction in kernels for instruction in instructions):
        computing = [node for node in nodes if not is_view(node)]
        if len(computing) == len(instructions):
            yield computing, instructions
        return
    for name in {plain_name(kernels[i]) for i in instructions if i in kernels}:
        own = [i for i in instructions if plain_name(kernels.get(i, "")) == name]
        alike = [node for node in nodes if plain_name(node.short_name) == name]
        if len(alike) == len(own):
            yield alike, own
