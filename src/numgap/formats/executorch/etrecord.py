"""Reads an ETRecord: its maps at once, and each graph and its weights when they are asked for."""

from __future__ import annotations

import contextlib
import io
import json
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from numgap.errors import InputError, summarize
from numgap.formats.archive import Archive
from numgap.formats.executorch.etrecord_graph import RecordGraph, read_graph
from numgap.formats.files import ETRECORD, malformed, map_file, reading
from numgap.formats.flatbuffers.schema import FormatError

EXPORTED = "exported_program"
EDGE = "edge_dialect_exported_program"
_TRANSFORMED = "edge_after_transform"


@dataclass(frozen=True)
class DelegateCall:
    backend: str
    identifiers: dict[str, list[int]]
    """The handles behind each of the delegate's own events. Integers are written as text."""


@dataclass(frozen=True)
class Method:
    name: str
    handles: dict[int, int | list[int]]
    """By instruction. A delegate call has one for each node in it."""
    delegates: dict[int, DelegateCall]
    output_counts: dict[int, int]
    edge_graph: str
    lowered_graph: str
    """The entry that is nearest to what was partitioned."""

    def handles_of(self, instruction: int) -> list[int]:
        handles = self.handles.get(instruction, [])
        return [handles] if isinstance(handles, int) else handles


class Record:
    def __init__(self, file: IO[bytes], name: str) -> None:
        self.name, self._file = name, file
        self._graphs: dict[str, RecordGraph] = {}
        file.seek(0)
        with self.reading(file.read(64)):
            self._archive = Archive(file)
            self.entries = self._archive.names
            if "ETRECORD_V0" not in self.entries:
                raise FormatError("it has no entry ETRECORD_V0")
            self.methods = self._read_methods()
            has_id = "export_graph_id" in self.entries
            self.export_graph_id = self.document("export_graph_id") if has_id else None

    @classmethod
    def open(cls, path: Path) -> Record:
        map_file(path, ETRECORD).close()
        return cls(path.open("rb"), str(path))

    def __del__(self) -> None:
        self._file.close()

    @property
    def graph_names(self) -> list[str]:
        return [name for name in self.entries if f"{name}_state_dict" in self.entries]

    def graph(self, entry: str) -> RecordGraph:
        if entry not in self._graphs:
            with self.reading():
                self._graphs[entry] = read_graph(self.document(entry))
        return self._graphs[entry]

    def document(self, entry: str) -> Any:
        with self.reading():
            return json.loads(self._archive.read(entry))

    def tensors(self, entry: str) -> Any:
        """Load what `torch.save` wrote there, if anything. Only tensors and plain data pass."""
        with self.reading():
            data = self._archive.read(entry) if entry in self.entries else b""
        if not data:
            return None
        self.check_inflation(io.BytesIO(data))
        import torch

        try:
            return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise InputError(
                f"{entry} in {self.name} holds pickled objects besides tensors, which numgap does "
                "not load. Make the record with plain tensors as inputs and weights."
            ) from error
        except Exception as error:
            raise InputError(
                f"{entry} in {self.name} cannot be loaded ({summarize(error)}). "
                "Write or copy the record again."
            ) from error

    def check_inflation(self, saved: IO[bytes]) -> None:
        """What `torch.save` writes is a zip archive too."""
        with self.reading():
            Archive(saved, outer=self._archive)

    @contextlib.contextmanager
    def reading(self, head: bytes = b"") -> Iterator[None]:
        """JSON of the wrong form fails in many ways, and each means a damaged record."""
        with reading(self.name, ETRECORD, head), malformed("an entry has the wrong form ({})"):
            yield

    def _read_methods(self) -> dict[str, Method]:
        delegates: Any
        counts: Any
        delegates, counts = (
            self.document(entry) if entry in self.entries else {}
            for entry in ("delegate_map", "instruction_id_to_num_outs_map")
        )
        methods = {}
        for name, handles in self.document("debug_handle_map").items():
            edge = next((e for e in (f"{EDGE}/{name}", EDGE) if e in self.entries), None)
            # Methods that only return a constant have no graph.
            if edge is None:
                continue
            transformed = f"{_TRANSFORMED}/{name}"
            methods[name] = Method(
                name,
                {int(i): _integers(h) if type(h) is list else int(h) for i, h in handles.items()},
                {int(i): _delegate_call(call) for i, call in delegates.get(name, {}).items()},
                {int(i): int(count) for i, count in counts.get(name, {}).items()},
                edge,
                transformed if transformed in self.entries else edge,
            )
        if not methods:
            raise FormatError("it has no method with a graph")
        return methods


def _delegate_call(entry: Any) -> DelegateCall:
    identifiers = entry.get("delegate_map") or {}
    return DelegateCall(str(entry["name"]), {k: _integers(v) for k, v in identifiers.items()})


def _integers(items: Any) -> list[int]:
    return [int(item) for item in (items if type(items) is list else [items])]
