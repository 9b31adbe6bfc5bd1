"""Picks the runs of a dump that can be held against its record, and gives their tensors."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

from numgap.devtools.etdump.link import Link
from numgap.devtools.etdump.logged_tensors import Spot, fits
from numgap.devtools.etdump.recording import Recording
from numgap.errors import InputError
from numgap.formats.executorch.etrecord import Record
from numgap.formats.executorch.etrecord_graph import Value
from numgap.numerics.metrics import identical

_MOST_ORDERS = 12


@dataclass(frozen=True)
class RecordedRun:
    recording: Recording
    link: Link
    index: int
    """Among its block's runs."""
    number: int
    """Among the method's runs."""

    def tensor(self, value: Value) -> torch.Tensor | None:
        return self._read(value, self.link.spots.of.get(value))

    def logged_inputs(self) -> dict[int, list[torch.Tensor]]:
        """Return, by position, the different tensors that each input may be."""
        found: dict[int, list[torch.Tensor]] = {}
        for position, value in enumerate(self.link.graph.inputs):
            for spot in self.link.spots.inputs.get(value, ()) if value else ():
                tensor = self._read(value, spot) if value else None
                if tensor is not None and not any(
                    identical(tensor, t) for t in found.get(position, ())
                ):
                    found.setdefault(position, []).append(tensor)
        return found

    def outputs(self) -> list[torch.Tensor | None]:
        spots = self.link.spots
        pairs = zip(self.link.graph.outputs, spots.outputs, strict=True)
        return [self._read(v, spot or spots.of.get(v)) if v else None for v, spot in pairs]

    def number_output(self, index: int) -> Any:
        """Read an output that is a number. It is found from the end, since None is not logged."""
        block, outputs = self.link.block, self.link.graph.outputs
        if any(value is None for value in outputs[index:]):
            return None
        later = sum(value is not None and value.shape is None for value in outputs[index:])
        events = block.events(block.numbers)[self.index]
        return block.dump.value(int(events[-later])) if len(events) >= later else None

    def digest(self) -> bytes:
        """Return a hash that is equal for runs that logged the same values."""
        assert self.recording.buffer is not None
        digest = hashlib.sha256()
        first, stop = self.link.block.dump.bounds[self.link.block.runs[self.index] :][:2]
        for tensor in self.link.block.dump.tensors(first, stop):
            digest.update(repr(tensor.shape).encode())
            digest.update(self.recording.buffer.read(tensor) if tensor.offset >= 0 else b"")
        outputs = enumerate(self.link.graph.outputs)
        numbers = [self.number_output(at) for at, v in outputs if v and v.shape is None]
        digest.update(repr(numbers).encode())
        return digest.digest()

    def _read(self, value: Value, spot: Spot | None) -> torch.Tensor | None:
        assert self.recording.buffer is not None
        logged = spot.tensor(self.link.block, self.index) if spot else None
        if spot is None or logged is None or (logged.offset < 0 and logged.size):
            return None
        if not spot.is_viewed and not fits(value, logged, any_float=True):
            return None
        tensor = self.recording.buffer.tensor(logged)
        return tensor.reshape(()) if value.shape == () and tensor.numel() == 1 else tensor


def runs_by_method(recording: Recording) -> list[list[RecordedRun]]:
    """`forward` comes first if it ran, and the others in the order in which they did."""
    if recording.record is None or recording.buffer is None:
        missing = "record" if recording.record is None else "debug buffer"
        raise InputError(
            f"Comparing tensors needs both the ETRecord and the debug buffer. Give the {missing}."
        )
    linked = [links for links in recording.links.values() if _has_tensors(links[0])]
    if not linked:
        raise InputError(
            f"No tensor of {recording.name} could be tied to the record. Run again with "
            "intermediate outputs logged."
        )
    links = [own[0] for own in linked if len(own) == 1]
    if not links:
        names = " or ".join(link.method.name for link in linked[0])
        raise InputError(
            f"A dump does not name its method, and these runs fit {names}. "
            "Name the one that ran, with --method (method=...)."
        )
    methods = dict.fromkeys(link.method.name for link in links)
    ordered = sorted(methods, key=lambda name: name != "forward")
    return [_runs_of(recording, links, name) for name in ordered]


def _runs_of(recording: Recording, links: Sequence[Link], method: str) -> list[RecordedRun]:
    places = sorted(
        (int(run), index, number)
        for number, link in enumerate(links)
        if link.method.name == method
        for index, run in enumerate(link.block.runs)
    )
    return [RecordedRun(recording, links[n], i, at) for at, (_, i, n) in enumerate(places)]


def distinct(
    runs: Sequence[RecordedRun], inputs: Sequence[Sequence[Any]] | None
) -> Iterator[RecordedRun]:
    """Yield the runs that differ in what they logged, or in their known inputs."""
    seen: dict[bytes, list[Sequence[Any]]] = {}
    for run in runs:
        own, earlier = inputs[run.number] if inputs else (), seen.setdefault(run.digest(), [])
        if not any(same_inputs(own, other) for other in earlier):
            earlier.append(own)
            yield run


def stored_inputs(record: Record, link: Link) -> list[list[Any]]:
    """Return the record's flattened inputs for this method, the representative ones first."""
    entries = ["representative_inputs", "exported_program_example_inputs"]
    is_main = link.method.name == "forward" or len(record.methods) == 1
    found: list[list[Any]] = []
    for entry in (*(entries if is_main else ()), f"{link.method.edge_graph}_example_inputs"):
        stored = record.tensors(entry)
        flat = [] if stored is None else pytree.tree_leaves(stored)
        is_new = not any(same_inputs(flat, other) for other in found)
        if stored is not None and is_new and fit_method(flat, link):
            found.append([t.detach() if isinstance(t, torch.Tensor) else t for t in flat])
    return found


def fit_method(flat: Sequence[Any], link: Link) -> bool:
    def fits_input(value: Value | None, given: Any) -> bool:
        if value is None or value.shape is None:
            return not isinstance(given, torch.Tensor)
        if not isinstance(given, torch.Tensor) or given.dim() != len(value.shape):
            return False
        dtype = str(given.dtype).removeprefix("torch.")
        return value.dtype in (None, dtype) and value.has_shape(given.shape)

    inputs = link.graph.inputs
    return len(flat) == len(inputs) and all(map(fits_input, inputs, flat))


def same_inputs(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(map(_same, first, second))


def input_choices(
    run: RecordedRun, known: Sequence[Sequence[Any]]
) -> list[tuple[list[Any], set[int]]]:
    """List the inputs that a run may have had, likeliest first, with the certain positions."""
    logged = run.logged_inputs()
    certain = {position for position, tensors in logged.items() if len(tensors) == 1}
    count = len(run.link.graph.inputs)
    seen = [
        list(flat)
        for flat in known
        if all(any(_same(flat[at], tensor) for tensor in logged[at]) for at in logged)
    ]
    choices = list(seen)
    for flat in known if len(logged) < count else [[None] * count]:
        options = [logged.get(position, [value]) for position, value in enumerate(flat)]
        # Two inputs are rarely one tensor.
        orders = itertools.islice(itertools.product(*options), _MOST_ORDERS**2)
        choices += sorted(map(list, orders), key=lambda order: -len(set(map(_content, order))))[
            :_MOST_ORDERS
        ]
    unique = [
        flat for i, flat in enumerate(choices) if not any(same_inputs(flat, f) for f in choices[:i])
    ]
    # If no order of the logged tensors explains the run, known inputs among them settle it.
    return [(flat, certain) for flat in unique] + [
        (flat, set(logged)) for flat in seen if certain != set(logged)
    ]


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, torch.Tensor) or isinstance(b, torch.Tensor):
        return isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor) and identical(a, b)
    return bool(a == b)


def _content(value: Any) -> object:
    return (
        (value.shape, value.double().sum().item()) if isinstance(value, torch.Tensor) else object()
    )


def _has_tensors(link: Link) -> bool:
    return bool(link.spots.of) or any(link.spots.outputs)
