"""Opens a dump with its record and debug buffer, and refuses files that do not belong together."""

from __future__ import annotations

import io
import os
from pathlib import Path
from typing import Any

from numgap.devtools.etdump.blocks import Block, group_runs
from numgap.devtools.etdump.buffer_check import check_buffer
from numgap.devtools.etdump.link import Link, MethodGraph
from numgap.errors import InputError, summarize
from numgap.formats.executorch.debug_buffer import DebugBuffer
from numgap.formats.executorch.etdump import is_whole, read_dump
from numgap.formats.executorch.etrecord import Record
from numgap.formats.files import ETDUMP, map_file, reading

File = str | os.PathLike[str]
_HALF_PRECISION = (
    " ExecuTorch 1.6 also writes such dumps when it logs float16, bfloat16 or complex tensors; "
    "then run without a debug buffer."
)


class Recording:
    def __init__(
        self,
        etdump: File | bytes,
        etrecord: Any = None,
        buffer: File | None = None,
        *,
        method: str | None = None,
        trust: bool | None = False,
    ) -> None:
        """With `trust`, signs that the files do not belong together become notes.

        None is for a caller that offers no such choice.
        """
        is_data = isinstance(etdump, bytes | bytearray | memoryview)
        etdump = bytes(etdump) if is_data else _path(etdump, "dump")  # type: ignore[arg-type]
        record = None if etrecord is None else open_record(etrecord)
        buffer = None if buffer is None else _path(buffer, "debug buffer")
        self.name = str(etdump) if isinstance(etdump, Path) else "The given data"
        self.record, self.method, self.trust = record, method, trust
        self.notes: list[str] = []
        data = map_file(etdump, ETDUMP) if isinstance(etdump, Path) else etdump
        # The methods of one model often run the same kernels, on other shapes.
        by_shape = record is not None and len(record.methods) > 1
        with reading(self.name, ETDUMP, bytes(data[:64]), _HALF_PRECISION * is_whole(data)):
            self.dump = read_dump(data)
            del data
            self.blocks = group_runs(self.dump, by_shape=by_shape)
        if not self.blocks:
            raise InputError(
                f"{self.name} holds no events. Build the runtime with the event tracer, and write "
                "the dump after the method has run."
            )
        self.links: dict[Block, list[Link]] = {}
        """Several where the files do not tell which method ran."""
        if record is not None:
            self._link(record, method)
        elif method is not None:
            raise InputError("A method can only be named along with a record. Give the ETRecord.")
        self.buffer = None if buffer is None else DebugBuffer(buffer)
        if self.buffer and (sign := check_buffer(self.buffer, self.blocks, self.links)):
            self.doubt(
                f"{self.buffer.path} is not the debug buffer of {self.name}: {sign}.",
                "Give the buffer that the same run wrote.",
            )

    def doubt(self, finding: str, advice: str) -> None:
        if not self.trust:
            way_out = " To go on regardless, pass --trust (trust=True)." * (self.trust is False)
            raise InputError(f"{finding} {advice}{way_out}")
        self.notes.append(f"TRUSTED AGAINST THE EVIDENCE. {finding}")

    def _link(self, record: Record, name: str | None) -> None:
        if name is not None and name not in record.methods:
            raise InputError(
                f"{record.name} has no method {name!r}. Choose from: {', '.join(record.methods)}."
            )
        graphs = [
            MethodGraph(method, record.graph(method.lowered_graph))
            for method in record.methods.values()
            if name in (None, method.name)
        ]
        tried = {b: [Link(b, graph) for graph in graphs] for b in self.blocks if b.is_run}
        for block, links in tried.items():
            if fitting := [link for link in links if link.conflict is None]:
                self.links[block] = fitting
        strays = [links for block, links in tried.items() if block not in self.links]
        if strays and not self.links:
            self.doubt(
                f"{record.name} is not the record of the program that wrote {self.name}: "
                f"{strays[0][0].conflict}.",
                "Give the record of the same build.",
            )
            self.links = tried
        elif strays:
            count = sum(len(links[0].block.runs) for links in strays)
            self.notes.append(
                f"{count} of the runs do not fit the record ({strays[0][0].conflict}), so they are "
                "listed without it. They failed, or ran another method or program."
            )


def open_record(etrecord: Any) -> Record:
    if isinstance(etrecord, Record):
        return etrecord
    if not hasattr(etrecord, "edge_dialect_program"):
        return Record.open(_path(etrecord, "record"))
    saved = io.BytesIO()
    try:
        etrecord.save(saved)
    except Exception as error:
        raise InputError(
            f"The ETRecord cannot save itself ({summarize(error)}). "
            "Take it from the program that to_executorch() returns."
        ) from error
    return Record(saved, "The given record")


def _path(file: Any, what: str) -> Path:
    if not isinstance(file, str | os.PathLike):
        raise InputError(f"The {what} is of type {type(file).__name__}. Give the path of its file.")
    return Path(file).expanduser()
