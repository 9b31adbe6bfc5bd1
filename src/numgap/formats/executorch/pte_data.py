"""The bytes of a program's weights, in the `.pte` or in a `.ptd` file beside it."""

from __future__ import annotations

import struct

from numgap.formats.executorch.pte import PteFile
from numgap.formats.executorch.schemas import installed_schema
from numgap.formats.flatbuffers import flatbuffer
from numgap.formats.flatbuffers.flatbuffer import Table
from numgap.formats.flatbuffers.schema import FormatError

# Magic, header length, the FlatBuffer's offset and size, the segments' offset and size.
_PTD_HEADER = struct.Struct("<8x4sIQQQQ")


def read_ptd(data: memoryview) -> dict[str, memoryview]:
    if len(data) < _PTD_HEADER.size or bytes(data[8:12]) != b"FH01":
        raise FormatError("it does not start with a .ptd file's header")
    *_, segments_at, size = _PTD_HEADER.unpack_from(data)
    if segments_at + size > len(data):
        raise FormatError("it is shorter than its header says")
    schema = installed_schema("extension/flat_tensor/serialize/flat_tensor.fbs")
    root, content = flatbuffer.read(schema, data), data[segments_at:]
    segments = [content[entry["offset"] :][: entry["size"]] for entry in root["segments"]]
    return {entry["key"]: segments[entry["segment_index"]] for entry in root["named_data"]}


class PteData:
    def __init__(self, pte: PteFile) -> None:
        self._pte = pte
        entries = pte.program["named_data"]
        self.named = {entry["key"]: pte.segment(entry["segment_index"]) for entry in entries}

    def of_tensor(self, tensor: Table) -> memoryview | str | None:
        """From its first byte on, or its key among the named data. None if it has no content."""
        program, extra = self._pte.program, tensor["extra_tensor_info"]
        if extra and extra.enum_name("location") == "EXTERNAL":
            return extra["fully_qualified_name"]
        index = tensor["data_buffer_idx"]
        if index == 0:
            return None
        if tensor["allocation_info"]:
            table = program["mutable_data_segments"][0]
        elif program["constant_buffer"]:
            return program["constant_buffer"][index].raw("storage")
        else:
            table = program["constant_segment"]
        return self._pte.segment(table["segment_index"])[table["offsets"][index] :]

    def resolve(self, place: memoryview | str) -> memoryview:
        return self.named[place] if isinstance(place, str) else place
