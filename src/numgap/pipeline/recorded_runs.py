"""Picks the runs of a dump that can be held against its record, and gives their tensors."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

from numgap.errors import InputError
from numgap.formats.etrecord import Record
from numgap.formats.etrecord_graph import Value
from numgap.profiling.link import Link
from numgap.profiling.recording import Recording
from numgap.profiling.tensor_spots import Spot, fits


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

    def logged_inputs(self) -> dict[int, torch.Tensor]:
        tensors = (self.tensor(value) if value else None for value in self.link.graph.inputs)
        return {position: t for position, t in enumerate(tensors) if t is not None}

    def outputs(self) -> list[torch.Tensor | None]:
        spots = self.link.spots
        pairs = zip(self.link.graph.outputs, spots.outputs, strict=True)
        return [self._read(v, spot or spots.of.get(v)) if v else None for v, spot in pairs]

    def number_output(self, index: int) -> Any:
        block = self.link.block
        columns = block.outputs[-len(self.link.graph.outputs) :]
        return block.dump.value(int(block.events(columns)[self.index, index])) if columns else None

    def digest(self) -> bytes:
        """Equal for runs that logged the same tensors."""
        assert self.recording.buffer is not None
        digest = hashlib.sha256()
        first, stop = self.link.block.dump.bounds[self.link.block.runs[self.index] :][:2]
        for tensor in self.link.block.dump.tensors(first, stop):
            digest.update(self.recording.buffer.read(tensor) if tensor.offset >= 0 else b"")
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


def runs_of(recording: Recording) -> list[RecordedRun]:
    """Those of one method: `forward` if it ran, or else the first that did."""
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
    methods = [link.method.name for link in links]
    chosen = "forward" if "forward" in methods else methods[0]
    places = sorted(
        (int(run), index, number)
        for number, link in enumerate(links)
        if link.method.name == chosen
        for index, run in enumerate(link.block.runs)
    )
    return [RecordedRun(recording, links[n], i, at) for at, (_, i, n) in enumerate(places)]


def distinct(runs: Sequence[RecordedRun]) -> Iterator[RecordedRun]:
    seen = set()
    for run in runs:
        if (digest := run.digest()) not in seen:
            seen.add(digest)
            yield run


def stored_inputs(record: Record, link: Link) -> list[list[Any]]:
    """The flattened inputs that the record holds for this method, the representative ones first."""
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
        sizes = zip(value.shape, given.shape, strict=True)
        has_dtype = value.dtype in (None, str(given.dtype).removeprefix("torch."))
        return has_dtype and all(size in (None, own) for size, own in sizes)

    inputs = link.graph.inputs
    return len(flat) == len(inputs) and all(map(fits_input, inputs, flat))


def same_inputs(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return all(
        a.equal(b)
        if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)
        else a is b or a == b
        for a, b in itertools.zip_longest(first, second)
    )


def _has_tensors(link: Link) -> bool:
    return bool(link.spots.of) or any(link.spots.outputs)
