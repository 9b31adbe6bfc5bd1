"""Events and their blocks. Each reads its data from the dump's columns when it is first asked."""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from numgap.compat.executorch.data_frames import data_frame
from numgap.devtools.etdump.blocks import LOADING, RUN, Block, Columns
from numgap.devtools.etdump.clock import PER_SECOND
from numgap.devtools.etdump.link import Link, handles_behind
from numgap.formats.executorch.debug_buffer import DebugBuffer
from numgap.formats.executorch.etdump import EventKey, Logged, LoggedTensor
from numgap.formats.executorch.etrecord_graph import RecordNode

_STATISTICS = ("p10", "p50", "p90", "avg", "min", "max")
_MOST_LISTED_OPS = 4


class TimeScale(enum.Enum):
    """The unit of a dump's times."""

    NS = "ns"
    US = "us"
    MS = "ms"
    S = "s"
    CYCLES = "cycles"

    @classmethod
    def _missing_(cls, value: object) -> TimeScale | None:
        """Accepts a member of ExecuTorch's own enum."""
        return cls(value.value) if isinstance(value, enum.Enum) else None

    def ticks_per(self, unit: TimeScale) -> float:
        return PER_SECOND.get(self.value, 1) / PER_SECOND.get(unit.value, 1)


class UnreadTensor(NamedTuple):
    """Stands for a tensor whose elements are not at hand."""

    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class EventSettings:
    source_scale: TimeScale
    target_scale: TimeScale
    buffer: DebugBuffer | None
    metadata_parser: Callable[[list[Any]], Any] | None
    delegate_converter: Callable[[str, int], float] | None

    def inflate(self, value: Logged) -> Any:
        if isinstance(value, list):
            return [self.inflate(item) for item in value]
        if not isinstance(value, LoggedTensor):
            return value
        if self.buffer is None or (value.offset < 0 and value.size):
            return UnreadTensor(value.dtype, value.shape)
        return self.buffer.tensor(value)


class PerfData:
    def __init__(self, raw: ArrayLike) -> None:
        self._times = times = np.asarray(raw, np.float64)
        self.p10, self.p50, self.p90 = np.percentile(times, [10, 50, 90]).tolist()
        self.avg, self.min, self.max = float(times.mean()), float(times.min()), float(times.max())

    def __repr__(self) -> str:
        return f"<PerfData: {len(self._times)} times, p50 {self.p50:g}>"

    @cached_property
    def raw(self) -> list[float]:
        return self._times.tolist()


class Event:
    def __init__(
        self, block: Block, key: EventKey, timed: Columns, logged: Columns, settings: EventSettings
    ) -> None:
        self._block, self._timed, self._logged, self._settings = block, timed, logged, settings
        self._key, self._instruction_id = key, key.instruction
        self.delegate_debug_identifier = key.identifier
        self.is_delegated_op = key.identifier is not None
        logged_name = block.keys[logged[0]].name if logged else ""
        self.name = str(key.identifier) if self.is_delegated_op else logged_name or key.name
        self.debug_handles: int | list[int] | None = None
        self.num_outputs = 1
        self.delegate_backend_name: str | None = None
        self.op_types: list[str] = []
        self.stack_traces: dict[str, str | None] = {}
        self.module_hierarchy: dict[str, dict[str, tuple[str, str]] | None] = {}

    def __repr__(self) -> str:
        return f"<Event {self.name!r} of instruction {self._instruction_id}>"

    @cached_property
    def perf_data(self) -> PerfData | None:
        if not self._timed:
            return None
        settings, dump = self._settings, self._block.dump
        events = self._block.events(self._timed).ravel()
        ticks = dump.elapsed(events)
        if not self.is_delegated_op or (convert := settings.delegate_converter) is None:
            return PerfData(ticks / settings.source_scale.ticks_per(settings.target_scale))
        spans = zip(dump.start[events].tolist(), ticks.tolist(), strict=True)
        return PerfData([convert(self.name, s + n) - convert(self.name, s) for s, n in spans])

    @cached_property
    def start_time(self) -> list[int] | None:
        return self._block.dump.start[self._block.events(self._timed).ravel()].tolist() or None

    @cached_property
    def raw_delegate_debug_metadatas(self) -> list[Any]:
        contents = self._block.dump.metadata(self._block.events(self._timed))
        return [content or "" for content in contents]

    @cached_property
    def delegate_debug_metadatas(self) -> Any:
        parse, raw = self._settings.metadata_parser, self.raw_delegate_debug_metadatas
        return parse(raw) if parse and raw and self.is_delegated_op else raw

    @cached_property
    def debug_data(self) -> list[Any]:
        """The values that the event logged in the block's first run."""
        return self.debug_data_of(0)

    def debug_data_of(self, run: int) -> list[Any]:
        return _values(self._block, self._logged, run, self._settings)

    def asdict(self, _units: str = "") -> dict[str, Any]:
        """Returns the event as the columns of a table with one row."""
        row = self._row(_units)
        nested = ("raw", "op_types", "stack_traces", "module_hierarchy", "debug_data", "start_time")
        return {name: [value] if name in nested else value for name, value in row.items()}

    def to_dataframe(self, _units: str = "") -> Any:
        return data_frame([self._row(_units)])

    def _row(self, units: str, *, with_data: bool = True) -> dict[str, Any]:
        perf, ops = self.perf_data, self.op_types
        shortened = (
            f"['{ops[0]}', '{ops[1]}' ... '{ops[-1]}'] ({len(ops)} total)"
            if len(ops) > _MOST_LISTED_OPS
            else ops
        )
        return {
            "event_name": self.name,
            "raw": perf.raw if perf and with_data else None,
            **{name + units: getattr(perf, name, None) for name in _STATISTICS},
            "op_types": shortened,
            "delegate_debug_identifier": self.delegate_debug_identifier,
            "stack_traces": self.stack_traces,
            "module_hierarchy": self.module_hierarchy,
            "is_delegated_op": self.is_delegated_op,
            "delegate_backend_name": self.delegate_backend_name,
            "debug_data": self.debug_data if with_data else None,
            "start_time": self.start_time if with_data else None,
        }

    def _resolve(self, link: Link, nodes: dict[int | None, list[RecordNode]]) -> None:
        method, number = link.method, self._instruction_id
        if self.name in (RUN, *LOADING) or self._key.chain < 0 or number not in method.handles:
            return
        self.num_outputs = method.output_counts.get(number, 1)
        call = method.delegates.get(number)
        if call and (self.is_delegated_op or self.name == "DELEGATE_CALL"):
            self.delegate_backend_name = call.backend
        if call and self.is_delegated_op:
            handles = handles_behind(self.name, call.identifiers)
            self.debug_handles = handles or None
        else:
            handles, self.debug_handles = method.handles_of(number), method.handles[number]
        for node in (node for handle in handles for node in nodes.get(handle, ())):
            self.op_types.append(node.target if node.is_edge else _without_namespace(node.target))
            self.stack_traces[f"{node.name}_"] = node.stack_trace
            self.module_hierarchy[f"{node.name}_"] = node.module_stack or None


class EventBlock:
    def __init__(self, block: Block, settings: EventSettings) -> None:
        self._block, self._settings = block, settings
        self.name, self.bundled_input_index = block.name, block.bundled_input
        self.source_time_scale, self.target_time_scale = (
            settings.source_scale,
            settings.target_scale,
        )
        self._load_reference: Callable[[], Any] = lambda: None
        groups: dict[object, dict[EventKey | None, Columns]] = defaultdict(dict)
        for column, key in enumerate(block.keys):
            if key.type in ("timed", "logged"):
                group = groups[key.instruction, key.chain, key.identifier]
                group.setdefault(key if key.type == "timed" else None, []).append(column)
        self.events: list[Event] = []
        for group in groups.values():
            logged = group.pop(None, [])
            timed = group or {block.keys[logged[0]]: []}
            self.events += [Event(block, k, own, logged, settings) for k, own in timed.items() if k]

    def __repr__(self) -> str:
        return f"<EventBlock {self.name!r}: {len(self.events)} events, {self.num_runs} runs>"

    @property
    def num_runs(self) -> int:
        return len(self._block.runs)

    @cached_property
    def run_output(self) -> list[Any]:
        """The outputs of the block's first run."""
        return self.run_output_of(0)

    def run_output_of(self, run: int) -> list[Any]:
        return _values(self._block, self._block.outputs, run, self._settings)

    @cached_property
    def reference_output(self) -> Any:
        return self._load_reference()

    def to_dataframe(
        self, include_units: bool = False, include_delegate_debug_data: bool = False
    ) -> Any:
        return data_frame(self._rows(include_units, include_delegate_debug_data))

    def _rows(
        self, with_units: bool, with_metadata: bool, *, with_data: bool = True
    ) -> list[dict[str, Any]]:
        units = f" ({self.target_time_scale.value})" if with_units else ""
        rows = []
        for event in self.events:
            row = {"event_block_name": self.name} | event._row(units, with_data=with_data)
            if with_metadata and (metadata := event.delegate_debug_metadatas):
                row |= (
                    metadata
                    if isinstance(metadata, dict)
                    else {"delegate_debug_metadata": metadata}
                )
            rows.append(row)
        return rows


def _without_namespace(target: str) -> str:
    return target.partition(".")[2] or target


def _values(block: Block, columns: Columns, run: int, settings: EventSettings) -> list[Any]:
    first = int(block.dump.bounds[block.runs[run]])
    return [settings.inflate(block.dump.value(first + column)) for column in columns]
