"""Keeps each partition's MIL program as it is just before the converter casts it to float16.

The weights that ship are already rounded, so only this copy can run in float32. Taking it costs
far less than converting a second time.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import json
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

from numgap.formats.coreml.blob import CoreMLBlob
from numgap.formats.coreml.mil import MilFunction, read_function
from numgap.formats.coreml.symbols import symbol_of
from numgap.formats.files import map_own_file

_PARTS = ("mlmodel", "weights", "json")

HandlesByName = dict[str, list[int]]
"""The debug handles of each debug symbol."""


class Copy(NamedTuple):
    function: MilFunction
    handles: HandlesByName
    final_handles: HandlesByName
    """The handles of the program at the end of its conversion."""


@dataclass
class _Conversion:
    folder: Path
    program: Any = None
    handles: HandlesByName = field(default_factory=dict)


@contextlib.contextmanager
def conversions_watched(folder: Path) -> Iterator[None]:
    """Files in `folder` are named by the identifier of the blob that they led to."""
    from coremltools.converters.mil.mil.passes.defs.quantization import FP16ComputePrecision
    from executorch.backends.apple.coreml.compiler import CoreMLBackend

    preprocess, cast = CoreMLBackend.preprocess, FP16ComputePrecision.apply
    drafts: list[_Conversion] = []

    def watched_cast(self: Any, program: Any) -> Any:
        # Without the copy, the widened program stands in. That is no reason to fail a build.
        if drafts and drafts[-1].program is None:
            with contextlib.suppress(Exception):
                _export(program, drafts[-1].folder)
                drafts[-1].handles, drafts[-1].program = _handles(program), program
        return cast(self, program)

    def watched_preprocess(*args: Any, **kwargs: Any) -> Any:
        with tempfile.TemporaryDirectory(dir=folder) as name:
            drafts.append(_Conversion(Path(name)))
            try:
                result = preprocess(*args, **kwargs)
            finally:
                draft = drafts.pop()
            if draft.program is not None:
                # The later passes have changed the program in place.
                handles = [draft.handles, _handles(draft.program)]
                (draft.folder / "json").write_text(json.dumps(handles), encoding="utf-8")
                identifier = CoreMLBlob(result.processed_bytes).identifier
                for part in _PARTS:
                    (draft.folder / part).rename(folder / f"{identifier}.{part}")
        return result

    # The converter has no switch for its progress bars.
    bar = importlib.import_module("tqdm").tqdm
    with (
        patch.object(CoreMLBackend, "preprocess", staticmethod(watched_preprocess)),
        patch.object(FP16ComputePrecision, "apply", watched_cast),
        patch.object(bar, "__init__", functools.partialmethod(bar.__init__, disable=True)),
    ):
        yield


def read_copy(folder: Path, blob: CoreMLBlob) -> Copy | None:
    """Read the float32 program that a blob was converted from."""
    paths = {path.suffix[1:]: path for path in folder.iterdir() if path.stem == blob.identifier}
    if paths.keys() != set(_PARTS):
        return None
    model, handles = paths["mlmodel"].read_bytes(), paths["json"].read_bytes()
    weights = map_own_file(paths["weights"])
    return Copy(read_function(model, {"weight.bin": weights}), *json.loads(handles))


def _export(program: Any, draft: Path) -> None:
    from coremltools.converters.mil.backend.mil.load import MILProtoExporter
    from coremltools.proto.Model_pb2 import Model

    function = program.functions["main"]
    model = Model()
    model.mlProgram.CopyFrom(
        MILProtoExporter(program, str(draft), int(function.opset_version)).export()
    )
    (draft / "weight.bin").touch()
    (draft / "weight.bin").rename(draft / "weights")
    (draft / "mlmodel").write_bytes(model.SerializeToString())


def _handles(program: Any) -> HandlesByName:
    from coremltools.converters.mil.mil.scope import ScopeSource

    return {
        symbol_of(op.outputs[0].name, op.op_type): [handle]
        for op in program.functions["main"].operations
        for handle in op.scopes.get(ScopeSource.EXIR_DEBUG_HANDLE, ())
        if handle is not None and op.outputs
    }
