"""Reads protocol buffers by field number, which spares importing the library that wrote them."""

from __future__ import annotations

from collections import defaultdict

from numgap.formats.flatbuffers.schema import FormatError

_VARINT, _SIZED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


class Message:
    """Absent fields read as zero, or as empty."""

    def __init__(self, data: bytes | memoryview) -> None:
        view, at = memoryview(data), 0
        self._numbers: dict[int, list[int]] = defaultdict(list)
        self._chunks: dict[int, list[memoryview]] = defaultdict(list)
        while at < len(view):
            key, at = _varint(view, at)
            field, kind = key >> 3, key & 7
            if kind == _VARINT:
                number, at = _varint(view, at)
                self._numbers[field].append(number)
                continue
            if kind != _SIZED and kind not in _FIXED_SIZES:
                raise FormatError("it holds something that is no protocol buffer")
            size, at = _varint(view, at) if kind == _SIZED else (_FIXED_SIZES[kind], at)
            if at + size > len(view):
                raise FormatError("a field runs past the end of its message")
            self._chunks[field].append(view[at : at + size])
            at += size

    def has(self, field: int) -> bool:
        return bool(self._chunks.get(field) or self._numbers.get(field))

    def number(self, field: int) -> int:
        return [0, *self._numbers[field]][-1]

    def numbers(self, field: int) -> list[int]:
        """A repeated field of integers, packed or not."""
        packed, at, found = memoryview(self.raw(field)), 0, list(self._numbers[field])
        while at < len(packed):
            number, at = _varint(packed, at)
            found.append(number)
        return found

    def raw(self, field: int) -> bytes:
        return b"".join(self._chunks[field])

    def text(self, field: int) -> str:
        return ["", *self.texts(field)][-1]

    def texts(self, field: int) -> list[str]:
        return [str(chunk, "utf-8", "replace") for chunk in self._chunks[field]]

    def child(self, field: int) -> Message:
        chunks = self._chunks[field]
        return Message(chunks[-1] if chunks else b"")

    def children(self, field: int) -> list[Message]:
        return [Message(chunk) for chunk in self._chunks[field]]

    def mapping(self, field: int) -> dict[str, Message]:
        """A map from strings to messages."""
        return {entry.text(1): entry.child(2) for entry in self.children(field)}


def _varint(view: memoryview, at: int) -> tuple[int, int]:
    """The number, as an unsigned one of 64 bits, and where it ends."""
    number = 0
    for count, byte in enumerate(view[at : at + 10]):
        number |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return number & (2**64 - 1), at + count + 1
    raise FormatError("a number has no end")
