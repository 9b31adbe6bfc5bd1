"""The Core ML delegate's blob: the files of a folder end to end, then a JSON index, backwards."""

from __future__ import annotations

import json
from typing import Any

from numgap.formats.coreml.mil import MilFunction, read_function
from numgap.formats.executorch.pte import PteFile
from numgap.formats.files import malformed
from numgap.formats.flatbuffers.flatbuffer import Table
from numgap.formats.flatbuffers.schema import FormatError

COREML_BACKEND = "CoreMLBackend"
MODEL = "Data/com.apple.CoreML/model.mlmodel"
_WEIGHTS = "Data/com.apple.CoreML/weights/"
_PACKAGE = "model.mlpackage/"
# Methods that share their weights hold this mark, and the key of one blob for them all.
_REFERENCE = b"CMJR"
_FOLDER = 1
_LONGEST_INDEX = 2**20


class CoreMLBlob:
    def __init__(self, data: bytes | memoryview, method: str | None = None) -> None:
        """`method` names a function of a blob that several methods share."""
        self.function_name = method or "main"
        with malformed("the Core ML delegate's index or metadata is damaged"):
            self.files = _unflatten(memoryview(data))
            metadata = json.loads(bytes(self.files["metadata.json"]))
            names = metadata["methods"][method] if method else metadata
            self.identifier = str(metadata["identifier"])
            self.inputs = [str(name) for name in names["inputNames"]]
            self.outputs = [str(name) for name in names["outputNames"]]
            debug_info = json.loads(bytes(self.files.get("debug_info.json", b"{}")))
            self.handles: dict[str, list[int]] = {
                symbol: [int(handle) for handle in handles]
                for symbol, handles in debug_info.get("debugSymbolToHandles", {}).items()
            }
            """By debug symbol. Empty for a blob without debug information."""

    @classmethod
    def of_delegate(cls, pte: PteFile, delegate: Table) -> CoreMLBlob:
        data = pte.delegate_blob(delegate)
        if data[: len(_REFERENCE)] != _REFERENCE:
            return cls(data)
        reference = json.loads(bytes(data[len(_REFERENCE) :]))
        if reference["key"] in pte.named_data:
            return cls(pte.named_data[reference["key"]], reference["functionName"])
        raise FormatError("the Core ML model that its methods share is in another file")

    @property
    def package(self) -> dict[str, memoryview]:
        """The files of the `.mlpackage`. A precompiled model has none."""
        return _under(_PACKAGE, self.files)

    def function(self) -> MilFunction:
        package = self.package
        if MODEL not in package:
            raise FormatError("the Core ML model is precompiled, so it holds no MIL program")
        return read_function(package[MODEL], _under(_WEIGHTS, package), self.function_name)


def _under(folder: str, files: dict[str, memoryview]) -> dict[str, memoryview]:
    return {p.removeprefix(folder): data for p, data in files.items() if p.startswith(folder)}


def _unflatten(data: memoryview) -> dict[str, memoryview]:
    backwards = bytes(data[-_LONGEST_INDEX:])[::-1].decode("latin-1")
    index, length = json.JSONDecoder().raw_decode(backwards)
    nodes: list[Any] = index["nodes"]
    files: dict[str, memoryview] = {}
    # Children come before their folder, so the root is last.
    pending, seen = [("", len(nodes) - 1)], set()
    while pending:
        path, number = pending.pop()
        if number in seen:
            raise ValueError("the index has a loop")
        seen.add(number)
        node = nodes[number]
        if node["kind"] == _FOLDER:
            for name, child in node["children"].items():
                # A package is written out again for macOS, and must stay inside its folder.
                if name in ("", ".", "..") or set(name) & set("/\\\0"):
                    raise ValueError(f"{name!r} is no file name")
                pending.append((f"{path}/{name}".removeprefix("/"), child))
            continue
        start, size = node["dataRegion"]["offset"], node["dataRegion"]["size"]
        if not 0 <= start <= start + size <= len(data) - length:
            raise ValueError(f"{path} lies outside the blob")
        files[path] = data[start : start + size]
    return files
