"""ExecuTorch's `.pte` container: a FlatBuffer, an optional header inside it, then segments."""

from __future__ import annotations

import functools
import struct
from pathlib import Path
from typing import BinaryIO

from numgap.formats.executorch.schemas import installed_schema, program_schema
from numgap.formats.files import map_own_file
from numgap.formats.flatbuffers import flatbuffer
from numgap.formats.flatbuffers.flatbuffer import Table, TableEdit
from numgap.formats.flatbuffers.schema import FormatError

# Magic, header length, size of the FlatBuffer, offset of the segments, size of the segments.
_HEADER = struct.Struct("<4sIQQQ")
_HEADER_MAGIC = b"eh00"
_HEADER_OFFSET = 8
_PAGE_SIZE = 16384
# Magic, header length, the FlatBuffer's offset and size, the segments' offset and size.
_PTD_HEADER = struct.Struct("<8x4sIQQQQ")


class PteFile:
    def __init__(self, data: bytes | memoryview) -> None:
        view = memoryview(data)
        program_size, segments_at = len(view), 0
        if view[_HEADER_OFFSET : _HEADER_OFFSET + 4] == _HEADER_MAGIC:
            if len(view) < _HEADER_OFFSET + _HEADER.size:
                raise FormatError("the .pte file ends inside its header")
            _, _, program_size, segments_at, _ = _HEADER.unpack_from(view, _HEADER_OFFSET)
        if max(program_size, segments_at) > len(view):
            raise FormatError("the .pte file is shorter than its header says")
        self.program = flatbuffer.read(program_schema(), view[:program_size])
        self._segment_data = view[segments_at:] if segments_at else memoryview(b"")
        self._segments = self.program["segments"]

    @classmethod
    def open(cls, path: Path) -> PteFile:
        return cls(map_own_file(path))

    def check_segments(self) -> None:
        ends = (
            segment["offset"] + segment["size"] for segment in self._segments if segment["size"]
        )
        if max(ends, default=0) > len(self._segment_data):
            raise FormatError("it is cut short: its weights end past the end of the file")

    def method(self, name: str) -> Table:
        for plan in self.program["execution_plan"]:
            if plan["name"] == name:
                return plan
        raise FormatError(f"the program has no method named {name!r}")

    def delegate_blob(self, delegate: Table) -> memoryview:
        reference = delegate["processed"]
        if reference.enum_name("location") == "INLINE":
            return self.program["backend_delegate_data"][reference["index"]].raw("data")
        return self.segment(reference["index"])

    def segment(self, index: int) -> memoryview:
        segment = self._segments[index]
        return self._segment_data[segment["offset"] : segment["offset"] + segment["size"]]

    @functools.cached_property
    def named_data(self) -> dict[str, memoryview]:
        """The weights that are stored under a key. A caller may add those of a `.ptd` file."""
        return {e["key"]: self.segment(e["segment_index"]) for e in self.program["named_data"]}

    def content(self, tensor: Table) -> memoryview | str | None:
        """Return the data from a tensor's first byte on, its key in `named_data`, or None."""
        index, extra = tensor["data_buffer_idx"], tensor["extra_tensor_info"]
        if extra and extra.enum_name("location") == "EXTERNAL":
            return extra["fully_qualified_name"]
        if index == 0:
            return None
        if tensor["allocation_info"]:
            number = extra["mutable_data_segments_idx"] if extra else 0
            table = self.program["mutable_data_segments"][number]
        elif self.program["constant_buffer"]:
            return self.program["constant_buffer"][index].raw("storage")
        else:
            table = self.program["constant_segment"]
        return self.segment(table["segment_index"])[table["offsets"][index] :]

    def resolve(self, content: memoryview | str) -> memoryview:
        return self.named_data[content] if isinstance(content, str) else content

    @property
    def segments_size(self) -> int:
        return len(self._segment_data)

    def write(self, program: TableEdit, file: BinaryIO, appended: bytes = b"") -> None:
        """Write an edited program, followed by the unchanged segments and further data."""
        data = flatbuffer.write(program_schema(), program)
        program_size = len(data) + flatbuffer.ALIGNMENT
        segments_at = program_size + -program_size % _PAGE_SIZE
        size = self.segments_size + len(appended)
        header = _HEADER.pack(_HEADER_MAGIC, _HEADER.size, program_size, segments_at, size)
        root_offset = int.from_bytes(data[:4], "little") + flatbuffer.ALIGNMENT
        file.write(root_offset.to_bytes(4, "little") + data[4:_HEADER_OFFSET])
        file.write(header.ljust(flatbuffer.ALIGNMENT, b"\0"))
        file.write(data[_HEADER_OFFSET:])
        file.write(bytes(segments_at - program_size))
        file.write(self._segment_data)
        file.write(appended)


def read_ptd(data: memoryview) -> dict[str, memoryview]:
    """Return the weights in a `.ptd` file, by key."""
    if len(data) < _PTD_HEADER.size or bytes(data[8:12]) != b"FH01":
        raise FormatError("it does not start with a .ptd file's header")
    *_, segments_at, size = _PTD_HEADER.unpack_from(data)
    if segments_at + size > len(data):
        raise FormatError("it is shorter than its header says")
    schema = installed_schema("extension/flat_tensor/serialize/flat_tensor.fbs")
    root, content = flatbuffer.read(schema, data), data[segments_at:]
    segments = [content[entry["offset"] :][: entry["size"]] for entry in root["segments"]]
    return {entry["key"]: segments[entry["segment_index"]] for entry in root["named_data"]}
