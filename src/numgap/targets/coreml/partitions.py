"""The MIL programs of a built `.pte`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from numgap.errors import TargetError
from numgap.formats.coreml.blob import COREML_BACKEND, CoreMLBlob
from numgap.formats.coreml.mil import MilFunction
from numgap.formats.coreml.symbols import carried_over, symbol_of
from numgap.formats.executorch.pte import PteFile
from numgap.formats.flatbuffers.schema import FormatError
from numgap.targets.coreml.conversion_watch import Copy

Copies = Sequence[Copy | None]


@dataclass(frozen=True)
class MilPartition:
    index: int
    """Among the method's delegates."""
    blob: CoreMLBlob
    function: MilFunction
    handles: Mapping[str, Sequence[int]]
    inputs: list[str]
    outputs: list[str]
    """In the order of the delegate call's arguments."""
    compute_units: str

    @property
    def has_float16(self) -> bool:
        return any(variable.dtype == "float16" for variable in self.function.variables().values())


def read_partitions(pte: PteFile) -> list[MilPartition]:
    """Read each of the method's delegates that is Core ML."""
    partitions = []
    for index, delegate in enumerate(pte.method("forward")["delegates"]):
        if delegate["id"] != COREML_BACKEND:
            continue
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
        partitions.append(
            MilPartition(index, blob, function, blob.handles, blob.inputs, blob.outputs, units)
        )
    return partitions


def in_float32(partitions: Sequence[MilPartition], copies: Copies) -> list[MilPartition] | None:
    """Return the partitions before their cast to float16, if any was cast and all were kept."""
    pairs = list(zip(partitions, copies, strict=True))
    if not any(copies) or any(copy is None and own.has_float16 for own, copy in pairs):
        return None
    return [own if copy is None else _from_copy(own, copy) for own, copy in pairs]


def with_handles(shipped: MilPartition, copy: Copy | None) -> MilPartition:
    """Compressing the weights after the conversion drops the debug information, but no names."""
    if shipped.handles or copy is None:
        return shipped
    ops = (op for op in shipped.function.operations if op.outputs)
    symbols = {symbol_of(op.outputs[0].name, op.kind) for op in ops}
    return dataclasses.replace(shipped, handles=carried_over(copy.final_handles, symbols))


def _from_copy(shipped: MilPartition, copy: Copy) -> MilPartition:
    """From iOS 16 on, the converter casts the outputs to float16 ahead of everything else."""
    function = copy.function
    producers, variables = function.producers(), function.variables()

    def unrounded(name: str) -> str:
        op = producers.get(name)
        is_rounding = op and op.kind == "cast" and variables[name].dtype == "float16"
        return str(op.inputs["x"][0]) if op and is_rounding else name

    return dataclasses.replace(
        shipped,
        function=function,
        handles=copy.handles,
        inputs=[variable.name for variable in function.inputs if not variable.is_state],
        outputs=[unrounded(name) for name in function.outputs],
    )


Predict = Callable[[Mapping[str, Tensor]], Mapping[str, Tensor]]
"""Maps a loaded partition's inputs to its outputs and the inner variables that were asked for."""
