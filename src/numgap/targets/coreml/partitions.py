"""The MIL programs of a built `.pte`."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from numgap.errors import InputError, TargetError
from numgap.formats.coreml_blob import COREML_BACKEND, CoreMLBlob
from numgap.formats.coreml_symbols import carried_over, symbol_of
from numgap.formats.flatbuffer_schema import FormatError
from numgap.formats.mil import Function
from numgap.formats.pte import PteFile
from numgap.targets.coreml.conversion_watch import read_copy


@dataclass(frozen=True)
class Partition:
    blob: CoreMLBlob
    function: Function
    handles: Mapping[str, Sequence[int]]
    inputs: list[str]
    outputs: list[str]
    """In the order of the delegate call's arguments."""
    compute_units: str

    @property
    def has_float16(self) -> bool:
        return any(variable.dtype == "float16" for variable in self.function.variables().values())


def read_partitions(pte: PteFile) -> list[Partition]:
    """One for each of the method's delegates."""
    partitions = []
    for delegate in pte.method("forward")["delegates"]:
        if delegate["id"] != COREML_BACKEND:
            raise InputError(
                f"lower() gives a part of the model to {delegate['id']}, which the target coreml "
                "cannot run. Keep only the CoreMLPartitioner; what it leaves runs in PyTorch."
            )
        try:
            blob = CoreMLBlob.of_delegate(pte, delegate)
            function = blob.function()
        except FormatError as error:
            raise TargetError(
                f"numgap cannot read the delegate: {error}. Lower with the compile spec "
                "model_type=CoreMLBackend.MODEL_TYPE.MODEL, and keep its data in the .pte file.",
                "load",
            ) from error
        specs = {spec["key"]: bytes(spec.raw("value")) for spec in delegate["compile_specs"]}
        units = specs.get("compute_units", b"all").decode().upper()
        partitions.append(Partition(blob, function, blob.handles, blob.inputs, blob.outputs, units))
    return partitions


def in_float32(partitions: Sequence[Partition], folder: Path) -> list[Partition] | None:
    """The partitions before their cast to float16. None unless one was cast, and all were kept."""
    copies = [read_copy(folder, partition.blob) for partition in partitions]
    pairs = list(zip(partitions, copies, strict=True))
    if not any(copies) or any(copy is None and own.has_float16 for own, copy in pairs):
        return None
    return [own if copy is None else _from_copy(own, *copy) for own, copy in pairs]


def with_handles(shipped: Partition, copy: Partition) -> Partition:
    """Compressing the weights after the conversion drops the debug information, but no names."""
    if shipped.handles:
        return shipped
    ops = (op for op in shipped.function.operations if op.outputs)
    symbols = [symbol_of(op.outputs[0].name, op.kind) for op in ops]
    return dataclasses.replace(shipped, handles=carried_over(copy.handles, symbols))


def _from_copy(shipped: Partition, function: Function, handles: dict[str, list[int]]) -> Partition:
    """From iOS 16 on, the converter casts the outputs to float16 ahead of everything else."""
    producers, variables = function.producers(), function.variables()

    def unrounded(name: str) -> str:
        op = producers.get(name)
        is_rounding = op and op.kind == "cast" and variables[name].dtype == "float16"
        return str(op.inputs["x"][0]) if op and is_rounding else name

    return dataclasses.replace(
        shipped,
        function=function,
        handles=handles,
        inputs=[variable.name for variable in function.inputs if not variable.is_state],
        outputs=[unrounded(name) for name in function.outputs],
    )
