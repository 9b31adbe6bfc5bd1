"""Writes a partition's `.mlpackage`, with inner variables added to its outputs."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from typing import Any

from numgap.formats.coreml.blob import MODEL
from numgap.targets.coreml.partitions import MilPartition


def write_package(
    partition: MilPartition, variables: Collection[str], folder: Path
) -> dict[str, str]:
    """Returns the output that shows each variable."""
    from coremltools.proto.Model_pb2 import Model

    for name, content in partition.blob.package.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    (folder / MODEL).with_name("weights").mkdir(exist_ok=True)
    if not variables:
        return {}
    model = Model.FromString((folder / MODEL).read_bytes())
    name = partition.blob.function_name
    function = model.mlProgram.functions[name]
    block = function.block_specializations[function.opset]
    described = next((f for f in model.description.functions if f.name == name), model.description)
    types = {result.name: result.type for op in block.operations for result in op.outputs}
    types |= {given.name: given.type for given in function.inputs}
    probes = {variable: f"numgap_probe_{number}" for number, variable in enumerate(variables)}
    for variable, probe in probes.items():
        _expose(block, described, variable, types[variable].tensorType, probe)
    (folder / MODEL).write_bytes(model.SerializeToString())
    return probes


def _expose(block: Any, described: Any, variable: str, tensor: Any, probe: str) -> None:
    """Through a cast, since an output can only be float32 or int32 on every version."""
    from coremltools.converters.mil.backend.mil.helper import create_scalar_value
    from coremltools.proto import MIL_pb2
    from coremltools.proto.FeatureTypes_pb2 import ArrayFeatureType

    is_float = tensor.dataType in (MIL_pb2.FLOAT16, MIL_pb2.FLOAT32)
    dtype = "FLOAT32" if is_float else "INT32"
    op = block.operations.add(type="identity")
    op.attributes["name"].CopyFrom(create_scalar_value(probe))
    op.inputs["x"].arguments.add(name=variable)
    if tensor.dataType != getattr(MIL_pb2, dtype):
        op.type = "cast"
        op.inputs["dtype"].arguments.add(value=create_scalar_value("fp32" if is_float else "int32"))
    result = op.outputs.add(name=probe).type.tensorType
    result.CopyFrom(tensor)
    result.dataType = getattr(MIL_pb2, dtype)
    block.outputs.append(probe)
    array = described.output.add(name=probe).type.multiArrayType
    array.dataType = getattr(ArrayFeatureType, dtype)
    if all(size.HasField("constant") for size in tensor.dimensions):
        array.shape.extend(size.constant.size for size in tensor.dimensions)
