"""What each step of a listing was given in a few calls, and which steps are neighbours."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from numgap.frontend.export.graph_builder import STAND_INS
from numgap.ir.store import keep, leave_in_place
from numgap.reproducer.minify.listing import ListedOp, OpListing, rebind

_WRITABLE = ("aten", "prims", "quantized_decomposed", "torchao")
EXAMPLE = -1
"""The number of the call that the model was exported or first compiled with."""


class OpRecording:
    def __init__(
        self,
        listing: OpListing,
        example: Sequence[Any],
        samples: Sequence[Sequence[Any]],
        faulty: int,
    ) -> None:
        self.listing, self.faulty = listing, faulty
        self.written = {listing.root(name) for name, step in listing.steps.items() if step.writes}
        self._seen: dict[int, dict[tuple[str, str], Any]] = {}
        self._operators: set[str] = set()
        state = self._first_state()
        for number in range(faulty + 1) if state else [faulty]:
            self._seen[number] = self._run(samples[number], state)
        is_same = len(example) == len(samples[faulty]) and all(
            a is b for a, b in zip(example, samples[faulty], strict=True)
        )
        self._seen[EXAMPLE] = (
            self._seen[faulty] if is_same else self._run(example, self._first_state())
        )
        self.operators = [name for name in listing.steps if name in self._operators]
        """The steps that make tensors and that a script can call, in order."""
        self.users: dict[str, list[str]] = defaultdict(list)
        self._touching: dict[str, set[str]] = defaultdict(set)
        for name, step in listing.steps.items():
            for source in step.inputs:
                self.users[source].append(name)
        for name in self.operators:
            for place in self._places(listing.steps[name]):
                self._touching[place].add(name)
        self._constant = {n for n, leaf in listing.leaves.items() if leaf.kind != "input"}
        self._constant -= self.written
        for name, step in listing.steps.items():
            if self._constant.issuperset(step.inputs) and listing.root(name) not in self.written:
                self._constant.add(name)

    def given(self, call: int, step: str, source: str) -> Any:
        """Returns the value of `source` when `step` read it."""
        return self._seen[call][step, source]

    def is_constant(self, name: str) -> bool:
        return name in self._constant

    def touching(self, root: str) -> set[str]:
        """Returns the operators that read or write this memory."""
        return set(self._touching[root])

    def neighbours(self, members: Collection[str]) -> set[str]:
        """Returns the operators that share a tensor with one of these."""
        places = {p for name in members for p in self._places(self.listing.steps[name])}
        return {name for place in places for name in self._touching[place]} - set(members)

    def _places(self, step: ListedOp) -> set[str]:
        steps = self.listing.steps
        read = [n for n in step.inputs if isinstance(self.given(self.faulty, step.name, n), Tensor)]
        wholes = {steps[n].inputs[0] if n in steps and steps[n].is_item else n for n in read}
        return {step.name, *wholes, *(set(map(self.listing.root, read)) & self.written)}

    def _first_state(self) -> dict[str, Tensor]:
        leaves = self.listing.leaves.items()
        return {name: x.value.detach().clone() for name, x in leaves if x.kind == "state"}

    @torch.no_grad()
    def _run(self, sample: Sequence[Any], state: dict[str, Tensor]) -> dict[tuple[str, str], Any]:
        values: dict[str, Any] = {}
        for name, leaf in self.listing.leaves.items():
            value = sample[leaf.value] if leaf.kind == "input" else leaf.value
            values[name] = state[name] if name in state else self._safe(name, value)
        leave_in_place(values.values())
        seen: dict[tuple[str, str], Any] = {}
        for name, step in self.listing.steps.items():
            seen |= {(name, source): self._safe(source, values[source]) for source in step.inputs}
            if step.function is torch.ops.higher_order.cond:
                result = STAND_INS[step.function](*step.mapped(values.__getitem__).args)
            else:
                result = step.apply(values)
            values[name] = result = keep(result)
            if step.function is rebind:
                state[step.inputs[0]] = result
            is_stock = step.schema and step.function.namespace in _WRITABLE
            if (is_stock or step.function is rebind) and isinstance(result, Tensor | tuple | list):
                self._operators.add(name)
        return seen

    def _safe(self, name: str, value: Any) -> Any:
        """Returns the value, or a copy of it if some step writes to its memory."""
        if not isinstance(value, Tensor):
            return value
        is_written = self.listing.root(name) in self.written
        return keep(value.detach(), copy=True) if is_written else value.detach()
