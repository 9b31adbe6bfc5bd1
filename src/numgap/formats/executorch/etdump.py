"""Reads an ETDump into columns.

The slots are those of the format `ED00`. They are written out here, so that a dump can be read
where ExecuTorch is not installed; a test holds them against its schema.
"""

from __future__ import annotations

import math
import struct
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from numgap.formats.executorch.raw_tensors import SCALAR_TYPES
from numgap.formats.flatbuffers.schema import FormatError
from numgap.formats.flatbuffers.table_columns import Column, ColumnBuffer, Tables, distinct_rows

SLOTS = {
    "ETDump": "version run_data",
    "RunData": "name bundled_input_index allocators events",
    "Event": "profile_event allocation_event debug_event",
    "ProfileEvent": "name chain_index instruction_id delegate_debug_id_int delegate_debug_id_str "
    "delegate_debug_metadata start_time end_time",
    "DebugEvent": "chain_index instruction_id debug_entry delegate_debug_id_int "
    "delegate_debug_id_str name",
    "Value": "val tensor tensor_list int_value float_value double_value bool_value output",
    "Tensor": "scalar_type sizes strides offset",
}
_ROOT, _RUN, _EVENT, _TIMED, _LOGGED, _VALUE, _TENSOR = (
    {name: slot for slot, name in enumerate(names.split())} for names in SLOTS.values()
)
_NULL, _INT, _BOOL, _FLOAT, _DOUBLE, _ONE_TENSOR, _TENSOR_LIST, _STRING = range(8)
_NUMBERS = {
    _INT: ("int_value", "<i8"),
    _BOOL: ("bool_value", "u1"),
    _FLOAT: ("float_value", "<f4"),
    _DOUBLE: ("double_value", "<f8"),
}
_IDENTIFIER = b"ED00"
_EVENTS_AT_ONCE = 1 << 15
_MOST_DIMS = 64

EventType = Literal["timed", "logged", "output", "allocation"]
_TYPES: tuple[EventType, ...] = ("timed", "logged", "output", "allocation")


class EventKey(NamedTuple):
    """What an event has in common with the same event of another run."""

    type: EventType
    name: str
    chain: int
    instruction: int
    identifier: int | str | None
    """Given by a delegate to an event inside it."""


class LoggedTensor(NamedTuple):
    """A tensor whose elements are in the debug buffer."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    """Negative if the runtime did not store the elements."""
    size: int
    """In bytes."""


Logged = LoggedTensor | list[LoggedTensor] | int | float | bool | None


@dataclass(frozen=True)
class Dump:
    run_names: list[str]
    bundled_inputs: Column
    bounds: Column
    """Run `i` has the events from `bounds[i]` up to `bounds[i + 1]`."""
    keys: list[EventKey]
    key: Column
    """Each event's index in `keys`."""
    start: Column
    end: Column
    _metadata: Column
    _contents: list[bytes]
    _values: dict[str, Column]
    _tensors: dict[str, Column]
    _layouts: list[LoggedTensor]

    def elapsed(self, events: Column) -> Column:
        """Return durations in ticks. A clock that ran backwards is a 32-bit one that wrapped."""
        start, end = self.start[events], self.end[events]
        return np.where(start > end, (end - start) & np.uint64(2**32 - 1), end - start)

    def metadata(self, events: Column) -> list[bytes]:
        """Return the events' metadata, or [] if none of them has any."""
        numbers = self._metadata[events]
        return [self._contents[n] for n in numbers.ravel().tolist()] if numbers.any() else []

    def value(self, event: int) -> Logged:
        row = int(np.searchsorted(self._values["event"], event))
        kind = int(self._values["kind"][row])
        if kind in (_ONE_TENSOR, _TENSOR_LIST):
            tensors = self.tensors(event, event + 1)
            return tensors if kind == _TENSOR_LIST else tensors[0]
        if kind in (_FLOAT, _DOUBLE):
            return float(self._values["real"][row])
        integer = int(self._values["integer"][row])
        return {_INT: integer, _BOOL: bool(integer)}.get(kind)

    def tensors(self, first_event: int, stop_event: int) -> list[LoggedTensor]:
        rows = self._tensor_rows(first_event, stop_event)
        layouts, offsets = (self._tensors[name][rows].tolist() for name in ("layout", "offset"))
        return [self._layouts[n]._replace(offset=o) for n, o in zip(layouts, offsets, strict=True)]

    def layouts_of_run(self, run: int) -> bytes:
        """Return a key that is equal for runs whose tensors have the same types and shapes."""
        return self._tensors["layout"][self._tensor_rows(*self.bounds[run : run + 2])].tobytes()

    @property
    def buffer_size(self) -> int:
        """How much of a debug buffer the dump refers to."""
        sizes = np.array([layout.size for layout in self._layouts], np.int64)
        size, offset = sizes[self._tensors["layout"]], self._tensors["offset"]
        return int((offset + size)[(offset >= 0) & (size > 0)].max(initial=0))

    def _tensor_rows(self, first_event: int, stop_event: int) -> slice:
        return slice(*np.searchsorted(self._tensors["event"], [first_event, stop_event]))


def read_dump(data: Any) -> Dump:
    """`data` is bytes or a memory map. The result holds no reference to it."""
    return _DumpReader(ColumnBuffer(_without_prefix(memoryview(data)))).read()


def is_whole(data: Any) -> bool:
    """It starts as a dump, and has the length that it says."""
    return data[8:12] == _IDENTIFIER and int.from_bytes(data[:4], "little") == len(data) - 4


def _without_prefix(view: memoryview) -> memoryview:
    if view[4:8] == _IDENTIFIER:
        return view
    if view[8:12] != _IDENTIFIER:
        raise FormatError(f"it does not have the identifier {_IDENTIFIER.decode()}")
    end = 4 + int.from_bytes(view[:4], "little")
    if end > len(view):
        raise FormatError(f"it is cut short: it has {len(view):,} of its {end:,} bytes")
    if np.frombuffer(view[end:], np.uint8).any():
        raise FormatError(f"other data follows the dump's {end:,} bytes")
    return view[4:end]


class _DumpReader:
    def __init__(self, buffer: ColumnBuffer) -> None:
        self._buffer = buffer
        self._keys: dict[EventKey, int] = {}
        self._layouts: dict[LoggedTensor, int] = {}
        self._values: list[dict[str, Column]] = []
        self._tensors: list[dict[str, Column]] = []

    def read(self) -> Dump:
        root = Tables.at_offsets(self._buffer, np.zeros(1, np.int64))
        if version := root.scalar(_ROOT["version"], "<u4")[0]:
            raise FormatError(f"it has version {version}, and numgap reads version 0")
        runs = Tables.at_offsets(self._buffer, root.child_offsets(_ROOT["run_data"])[1])
        lengths, offsets = runs.child_offsets(_RUN["events"])
        self._key, self._metadata = np.zeros((2, len(offsets)), np.int32)
        self._start, self._end = np.zeros((2, len(offsets)), np.uint64)
        for first in range(0, max(len(offsets), 1), _EVENTS_AT_ONCE):
            part = offsets[first : first + _EVENTS_AT_ONCE]
            self._read_events(first, Tables.at_offsets(self._buffer, part))
        if (self._start[self._start > self._end] >= 2**32).any():
            raise FormatError("an event ends before it starts")
        return Dump(
            [self._text(number) for number in runs.contents(_RUN["name"]).tolist()],
            runs.scalar(_RUN["bundled_input_index"], "<i4", -1),
            np.concatenate([[0], np.cumsum(lengths)]),
            list(self._keys),
            self._key,
            self._start,
            self._end,
            self._metadata,
            self._buffer.contents,
            _by_event(self._values),
            _by_event(self._tensors),
            list(self._layouts),
        )

    def _read_events(self, first: int, events: Tables) -> None:
        timed_rows, timed = events.child(_EVENT["profile_event"])
        logged_rows, logged = events.child(_EVENT["debug_event"])
        other_rows, _ = events.child(_EVENT["allocation_event"])
        rows = np.concatenate([timed_rows, logged_rows, other_rows])
        if (np.bincount(rows, minlength=len(events)) != 1).any():
            raise FormatError("an event is not of exactly one type")
        rows = first + timed_rows
        self._key[rows] = self._number_keys(timed, _TIMED, np.zeros(len(timed), np.uint8))
        self._start[rows] = timed.scalar(_TIMED["start_time"], "<u8")
        self._end[rows] = timed.scalar(_TIMED["end_time"], "<u8")
        self._metadata[rows] = timed.contents(_TIMED["delegate_debug_metadata"])
        rows = first + logged_rows
        is_output = self._read_values(rows, logged)
        self._key[rows] = self._number_keys(logged, _LOGGED, 1 + is_output)
        if other_rows.size:
            key = EventKey("allocation", "", -1, -1, None)
            self._key[first + other_rows] = self._keys.setdefault(key, len(self._keys))

    def _number_keys(self, events: Tables, slots: dict[str, int], types: Column) -> Column:
        columns = [
            types,
            events.contents(slots["name"]),
            # A debug event's chain has 64 bits, whose lower half says the same.
            events.scalar(slots["chain_index"], "<i4"),
            events.scalar(slots["instruction_id"], "<i4", -1),
            events.scalar(slots["delegate_debug_id_int"], "<i4", -1),
            events.contents(slots["delegate_debug_id_str"]),
        ]
        chosen, inverse = distinct_rows(columns)
        numbers = []
        for row in zip(*(column[chosen].tolist() for column in columns), strict=True):
            kind, name, chain, instruction, number, text = row
            identifier = number if number != -1 else self._text(text) or None
            key = EventKey(_TYPES[kind], self._text(name), chain, instruction, identifier)
            numbers.append(self._keys.setdefault(key, len(self._keys)))
        return np.array(numbers, np.int32)[inverse]

    def _read_values(self, rows: Column, events: Tables) -> Column:
        """Returns which of them are the run's outputs."""
        _, values = events.child(_LOGGED["debug_entry"])
        kinds = values.scalar(_VALUE["val"], "u1")
        owners, single = values.child(_VALUE["tensor"])
        has_tensors = np.array_equal(owners, np.flatnonzero(kinds == _ONE_TENSOR))
        if len(values) != len(events) or (kinds > _STRING).any() or not has_tensors:
            raise FormatError("a debug event has no valid value")
        self._read_tensors(rows[owners], single)
        owners, lists = values.child(_VALUE["tensor_list"])
        lengths, offsets = lists.child_offsets(0)
        items = Tables.at_offsets(self._buffer, offsets)
        self._read_tensors(np.repeat(rows[owners], lengths), items)
        integer, real = np.zeros(len(values), np.int64), np.zeros(len(values))
        for kind, (field, dtype) in _NUMBERS.items():
            owners, boxes = values.child(_VALUE[field])
            with np.errstate(invalid="ignore"):
                (real if kind in (_FLOAT, _DOUBLE) else integer)[owners] = boxes.scalar(0, dtype)
        self._values.append({"event": rows, "kind": kinds, "integer": integer, "real": real})
        owners, flags = values.child(_VALUE["output"])
        is_output = np.zeros(len(values), np.uint8)
        is_output[owners] = flags.scalar(0, "u1") != 0
        return is_output

    def _read_tensors(self, rows: Column, tensors: Tables) -> None:
        columns = [
            tensors.scalar(_TENSOR["scalar_type"], "u1"),
            tensors.contents(_TENSOR["sizes"], 8),
            tensors.contents(_TENSOR["strides"], 8),
        ]
        chosen, inverse = distinct_rows(columns)
        found = zip(*(column[chosen].tolist() for column in columns), strict=True)
        numbers = [self._layouts.setdefault(self._layout(*f), len(self._layouts)) for f in found]
        offsets = tensors.scalar(_TENSOR["offset"], "<i8")
        if ((offsets < -1) | (offsets >= 2**56)).any():
            raise FormatError("a tensor has an impossible offset")
        layouts = np.array(numbers, np.int32)[inverse]
        self._tensors.append({"event": rows, "layout": layouts, "offset": offsets})

    def _layout(self, scalar_type: int, *numbers: int) -> LoggedTensor:
        vectors = [self._buffer.contents[number] for number in numbers]
        if scalar_type not in SCALAR_TYPES or max(map(len, vectors)) > 8 * _MOST_DIMS:
            raise FormatError("a tensor has an unknown type or an impossible rank")
        shape, strides = (struct.unpack(f"<{len(data) // 8}q", data) for data in vectors)
        dtype, item_size = SCALAR_TYPES[scalar_type]
        largest = item_size * math.prod(max(size, 1) for size in shape)
        if min(shape, default=0) < 0 or len(strides) not in (0, len(shape)) or largest >= 2**56:
            raise FormatError("a tensor has an impossible shape")
        return LoggedTensor(dtype, shape, strides, 0, item_size * math.prod(shape))

    def _text(self, number: int) -> str:
        return self._buffer.contents[number].decode(errors="replace")


def _by_event(parts: list[dict[str, Column]]) -> dict[str, Column]:
    columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    order = np.argsort(columns["event"], kind="stable")
    return {name: column[order] for name, column in columns.items()}
