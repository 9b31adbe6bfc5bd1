"""Reads and edits FlatBuffers without loss.

Reading is lazy. Writing keeps the whole original buffer and puts the changed tables in front of
it, pointing back at everything that did not change. Untouched data is never decoded, so it stays
bit-exact, which a round trip through `flatc`'s JSON does not.
"""

from __future__ import annotations

import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

import flatbuffers

from numgap.formats.flatbuffers.schema import Field, FormatError, Schema

# The original buffer moves by a multiple of this, which keeps all of its data aligned.
ALIGNMENT = 128


class Variant(NamedTuple):
    """The value of a union field."""

    kind: str
    table: Any


@dataclass(frozen=True)
class TableEdit:
    """A table to write: `changes` on top of `base`, or a new table if there is no base."""

    changes: dict[str, Any]
    base: Table | None = None


def new(**fields: Any) -> TableEdit:
    return TableEdit(fields)


class Table:
    """A view of one table. Absent fields read as their default, an empty list or None."""

    def __init__(self, schema: Schema, type_name: str, buffer: memoryview, position: int) -> None:
        self.schema = schema
        self.fields = schema.tables[type_name]
        self.buffer = buffer
        self.position = position
        vtable = position - self._unpack("i", position)[0]
        slot_count = max(self._unpack("H", vtable)[0] - 4, 0) // 2
        self.offsets: tuple[int, ...] = self._unpack(f"{slot_count}H", vtable + 4)

    def __getitem__(self, name: str) -> Any:
        field = self.fields[name]
        at = self.locate(field.slot)
        code = self.schema.scalars.get(field.type)
        if field.is_vector:
            return [] if at is None else self._vector(field, self.follow(at))
        if code is not None:
            return self.schema.default_of(field) if at is None else self._unpack(code, at)[0]
        if at is None:
            return None
        if field.type in self.schema.unions:
            return self._variant(field, self.follow(at))
        return self._object(field.type, self.follow(at))

    def raw(self, name: str) -> memoryview:
        """Return a vector of bytes, without a copy."""
        at = self.locate(self.fields[name].slot)
        return memoryview(b"") if at is None else self._bytes(self.follow(at))

    def enum_name(self, name: str) -> str:
        value = self[name]
        members = self.schema.enums[self.fields[name].type]
        return next((key for key, number in members.items() if number == value), str(value))

    def edit(self, **changes: Any) -> TableEdit:
        return TableEdit(changes, self)

    def locate(self, slot: int) -> int | None:
        offset = self.offsets[slot] if slot < len(self.offsets) else 0
        return self.position + offset if offset else None

    def follow(self, at: int) -> int:
        return at + self._unpack("I", at)[0]

    def _variant(self, field: Field, at: int) -> Variant:
        members = self.schema.unions[field.type]
        tag_at = self.locate(field.slot - 1)
        tag = 0 if tag_at is None else self._unpack("B", tag_at)[0]
        if not 1 <= tag <= len(members):
            raise FormatError(f"{field.type} has no member number {tag}")
        kind, type_name = members[tag - 1]
        return Variant(kind, self._object(type_name, at))

    def _vector(self, field: Field, at: int) -> list[Any]:
        length = self._unpack("I", at)[0]
        if code := self.schema.scalars.get(field.type):
            return list(self._unpack(f"{length}{code}", at + 4))
        offsets = self._unpack(f"{length}I", at + 4)
        return [self._object(field.type, at + 4 * (i + 1) + o) for i, o in enumerate(offsets)]

    def _object(self, type_name: str, at: int) -> Any:
        if type_name == "string":
            return str(self._bytes(at), "utf-8", "replace")
        return Table(self.schema, type_name, self.buffer, at)

    def _bytes(self, at: int) -> memoryview:
        end = at + 4 + self._unpack("I", at)[0]
        if end > len(self.buffer):
            raise FormatError("a vector runs past the end of the buffer")
        return self.buffer[at + 4 : end]

    def _unpack(self, code: str, at: int) -> tuple[Any, ...]:
        if at < 0 or at + struct.calcsize("<" + code) > len(self.buffer):
            raise FormatError("an offset points outside the buffer")
        return struct.unpack_from("<" + code, self.buffer, at)


def read(schema: Schema, data: bytes | memoryview) -> Table:
    """Return the root table of `data`."""
    buffer = memoryview(data)
    if len(buffer) < 8:
        raise FormatError("the buffer is too short to be a FlatBuffer")
    if schema.identifier and buffer[4:8] != schema.identifier:
        raise FormatError(f"expected the identifier {schema.identifier!r}: {bytes(buffer[4:8])!r}")
    return Table(schema, schema.root, buffer, int.from_bytes(buffer[:4], "little"))


def write(schema: Schema, root: TableEdit) -> bytes:
    """Serialize `root`. Every `Table` in it must come from the same buffer as its base."""
    return _TableWriter(schema, root.base.buffer if root.base else memoryview(b"")).finish(root)


class _TableWriter:
    def __init__(self, schema: Schema, original: memoryview) -> None:
        self.schema = schema
        self.original = original
        self.builder = flatbuffers.Builder(len(original) + 4096)
        self.builder.Prep(ALIGNMENT, len(original))
        # The builder counts offsets from the end; the data starts after the vector's length.
        self.original_start: int = self.builder.CreateByteVector(bytes(original)) - 4

    def finish(self, root: TableEdit) -> bytes:
        self.builder.Finish(self._table(self.schema.root, root), self.schema.identifier or None)
        return bytes(self.builder.Output())

    def _table(self, type_name: str, table: Table | TableEdit) -> int:
        base = table if isinstance(table, Table) else table.base
        if base is not None and base.buffer is not self.original:
            raise FormatError("a table from another buffer cannot be written by reference")
        if isinstance(table, Table):
            return self.original_start - table.position
        fields = self.schema.tables[type_name]
        slot_count = max((field.slot + 1 for field in fields.values()), default=0)
        if base is not None and any(base.offsets[slot_count:]):
            raise FormatError(f"{type_name} has fields that the installed schema does not know")
        slots: dict[int, bytes | int] = {}
        for name, value in table.changes.items():
            slots |= self._encode(fields[name], value)
        if base is not None:
            for name in fields.keys() - table.changes.keys():
                slots |= self._keep(fields[name], base)
        self.builder.StartObject(slot_count)
        for slot, content in sorted(slots.items()):
            if isinstance(content, bytes):
                self.builder.Prep(len(content), 0)
                self._place(content)
            else:
                self.builder.PrependUOffsetTRelative(content)
            self.builder.Slot(slot)
        return self.builder.EndObject()

    def _keep(self, field: Field, base: Table) -> dict[int, bytes | int]:
        at = base.locate(field.slot)
        if at is None:
            return {}
        if not field.is_vector and (code := self.schema.scalars.get(field.type)):
            return {field.slot: bytes(base.buffer[at : at + struct.calcsize("<" + code)])}
        kept: dict[int, bytes | int] = {field.slot: self.original_start - base.follow(at)}
        if field.type in self.schema.unions and (tag_at := base.locate(field.slot - 1)):
            kept[field.slot - 1] = bytes(base.buffer[tag_at : tag_at + 1])
        return kept

    def _encode(self, field: Field, value: Any) -> dict[int, bytes | int]:
        """Return the field's slots: the bytes of a scalar, or the offset of an object."""
        if value is None:
            return {}
        if field.is_vector:
            return {field.slot: self._vector(field, value)}
        if code := self.schema.scalars.get(field.type):
            number = self.schema.enums[field.type][value] if isinstance(value, str) else value
            return {field.slot: struct.pack("<" + code, number)}
        if members := self.schema.unions.get(field.type):
            index = [kind for kind, _ in members].index(value.kind)
            member = self._table(members[index][1], value.table)
            return {field.slot - 1: bytes([index + 1]), field.slot: member}
        return {field.slot: self._object(field.type, value)}

    def _object(self, type_name: str, value: Any) -> int:
        if type_name == "string":
            return self.builder.CreateString(value)
        return self._table(type_name, value)

    def _vector(self, field: Field, items: Any) -> int:
        if code := self.schema.scalars.get(field.type):
            size = struct.calcsize("<" + code)
            self.builder.StartVector(size, len(items), max(size, field.alignment))
            is_packed = isinstance(items, bytes)
            self._place(items if is_packed else struct.pack(f"<{len(items)}{code}", *items))
        else:
            offsets = [self._object(field.type, item) for item in items]
            self.builder.StartVector(4, len(offsets), 4)
            for offset in reversed(offsets):
                self.builder.PrependUOffsetTRelative(offset)
        return self.builder.EndVector()

    def _place(self, data: bytes) -> None:
        """Put `data` into space that the builder has already reserved."""
        self.builder.head -= len(data)
        self.builder.Bytes[self.builder.head : self.builder.head + len(data)] = data
