"""Reads one field of many FlatBuffer tables at once, with every offset checked.

A dump has millions of small tables, so nothing here makes a Python object for each.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numgap.formats.flatbuffers.schema import FormatError

Column = NDArray[Any]

_SHORT_BYTES = 96
_ODD_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class ColumnBuffer:
    def __init__(self, data: Any) -> None:
        self.view = memoryview(data)
        self.contents: list[bytes] = [b""]
        """Each distinct string or vector that was read. `Tables.contents` gives indices."""
        self._numbers = {b"": 0}
        self._long_at: dict[tuple[int, int], int] = {}
        self._unclaimed = len(self.view)

    def read(self, dtype: str, at: Column) -> Column:
        places = len(self.view) - np.dtype(dtype).itemsize + 1
        if at.size and (at.min() < 0 or at.max() >= places):
            raise FormatError("an offset points outside the file")
        return np.ndarray((max(places, 0),), dtype, self.view, strides=(1,))[at]

    def claim(self, size: int) -> None:
        """Vectors that overlap could make a small file stand for an endless one."""
        self._unclaimed -= size
        if self._unclaimed < 0:
            raise FormatError("its vectors hold more than the file has room for")

    def number_contents(self, starts: Column, sizes: Column) -> Column:
        numbers = np.zeros(len(starts), np.int32)
        # Short ones are told apart by whole words, which must not reach past the end.
        is_short = (sizes <= _SHORT_BYTES) & (starts + _SHORT_BYTES <= len(self.view))
        short = np.flatnonzero(is_short & (sizes > 0))
        if short.size:
            at, size = starts[short], sizes[short]
            words = [self._word(at, size, skip) for skip in range(0, size.max(), 8)]
            first, inverse = distinct_rows([size, *words])
            spans = zip(at[first].tolist(), size[first].tolist(), strict=True)
            numbers[short] = np.array([self._number(*span) for span in spans])[inverse]
        for index in np.flatnonzero(~is_short & (sizes > 0)).tolist():
            span = int(starts[index]), int(sizes[index])
            if span not in self._long_at:
                self.claim(span[1])
                self._long_at[span] = self._number(*span)
            numbers[index] = self._long_at[span]
        return numbers

    def _word(self, at: Column, size: Column, skip: int) -> Column:
        kept = np.clip(size - skip, 0, 8)
        masks = np.array([2 ** (8 * count) - 1 for count in range(9)], np.uint64)
        return self.read("<u8", at + skip) & masks[kept]

    def _number(self, start: int, size: int) -> int:
        content = bytes(self.view[start : start + size])
        if content not in self._numbers:
            self._numbers[content] = len(self.contents)
            self.contents.append(content)
        return self._numbers[content]


class Tables:
    """Tables of one type. A field is named by its slot, which is its place in the schema."""

    def __init__(self, buffer: ColumnBuffer, positions: Column) -> None:
        self.buffer, self.positions = buffer, positions
        self._vtables = positions - buffer.read("<i4", positions)
        self._vtable_sizes = buffer.read("<u2", self._vtables)
        if ((self._vtable_sizes < 4) | (self._vtable_sizes % 2 == 1)).any():
            raise FormatError("a table has no valid layout")

    @classmethod
    def at_offsets(cls, buffer: ColumnBuffer, at: Column) -> Tables:
        return cls(buffer, at + buffer.read("<u4", at))

    def __len__(self) -> int:
        return len(self.positions)

    def scalar(self, slot: int, dtype: str, default: int = 0) -> Column:
        owners, at = self._locate(slot)
        values = np.full(len(self), default, dtype)
        values[owners] = self.buffer.read(dtype, at)
        return values

    def child(self, slot: int) -> tuple[Column, Tables]:
        """Return the indices of the tables that have this field, and their sub-tables."""
        owners, at = self._locate(slot)
        return owners, Tables.at_offsets(self.buffer, at)

    def child_offsets(self, slot: int) -> tuple[Column, Column]:
        """Read a vector of tables: each one's length, and where all the items' offsets are."""
        starts, lengths = self._vectors(slot, 4)
        total = int(lengths.sum())
        self.buffer.claim(4 * total)
        before = np.cumsum(lengths) - lengths
        return lengths, np.repeat(starts - 4 * before, lengths) + 4 * np.arange(total)

    def contents(self, slot: int, item_size: int = 1) -> Column:
        """Read a string or a vector of scalars, as its index in `buffer.contents`."""
        starts, lengths = self._vectors(slot, item_size)
        return self.buffer.number_contents(starts, lengths * item_size)

    def _vectors(self, slot: int, item_size: int) -> tuple[Column, Column]:
        owners, at = self._locate(slot)
        heads = at + self.buffer.read("<u4", at)
        starts, lengths = np.zeros((2, len(self)), np.int64)
        starts[owners], lengths[owners] = heads + 4, self.buffer.read("<u4", heads)
        if (starts + lengths * item_size > len(self.buffer.view)).any():
            raise FormatError("a vector runs past the end of the file")
        return starts, lengths

    def _locate(self, slot: int) -> tuple[Column, Column]:
        entry = 4 + 2 * slot
        owners = np.flatnonzero(self._vtable_sizes > entry)
        offsets = self.buffer.read("<u2", self._vtables[owners] + entry)
        is_present = offsets > 0
        owners = owners[is_present]
        return owners, self.positions[owners] + offsets[is_present]


def distinct_rows(columns: Sequence[Column]) -> tuple[Column, Column]:
    """Return the index of one of each distinct row, and which of those every row equals."""
    digest = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        digest = (digest ^ column.astype(np.uint64)) * _ODD_MULTIPLIER
        digest ^= digest >> np.uint64(29)
    digests, inverse = np.unique(digest, return_inverse=True)
    chosen = np.empty(len(digests), np.intp)
    chosen[inverse] = np.arange(len(digest))
    if all(np.array_equal(column[chosen][inverse], column) for column in columns):
        return chosen, inverse
    rows = np.stack([column.astype(np.uint64) for column in columns], axis=1)
    _, chosen, inverse = np.unique(rows, axis=0, return_index=True, return_inverse=True)
    return chosen, inverse.reshape(-1)
