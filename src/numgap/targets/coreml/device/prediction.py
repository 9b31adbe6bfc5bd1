"""Runs the partitions in Core ML itself, as they ship and again with probes. Needs macOS."""

from __future__ import annotations

import dataclasses
import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from numgap.formats.coreml.blob import MODEL
from numgap.ir.graph import ReferenceGraph
from numgap.ir.trace import Trace
from numgap.targets.child import Child
from numgap.targets.coreml.partitions import MilPartition, Predict
from numgap.targets.coreml.plan import MilProbePlan
from numgap.targets.rebuilding import observe_by_rebuilding

LoadPackage = Callable[[Path, MilPartition], Predict]


def child_loader(child: Child, compute_units: str | None, timeout: float) -> LoadPackage:
    """`compute_units` names a member of `coremltools.ComputeUnit`; None keeps the build's."""

    def load(package: Path, partition: MilPartition) -> Predict:
        name = partition.blob.function_name
        files = {part: str(package.with_name(f"{part}.pt")) for part in ("inputs", "outputs")}
        request = {"package": str(package)}
        options = {
            "compute_units": compute_units or partition.compute_units,
            "function": None if name == "main" else name,
            "has_state": any(variable.is_state for variable in partition.function.inputs),
        }
        child.request(request | options, timeout)

        def predict(inputs: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
            torch.save({name: tensor.clone() for name, tensor in inputs.items()}, files["inputs"])
            child.request(request | files, timeout)
            return torch.load(files["outputs"], weights_only=True)

        return predict

    return load


def with_probes(load_package: LoadPackage, folder: Path) -> Callable[..., Predict]:
    """Return a loader of partitions, which first makes the wanted variables outputs."""

    def load(partition: MilPartition, wanted: Collection[str]) -> Predict:
        package = Path(tempfile.mkdtemp(dir=folder)) / "model.mlpackage"
        probes = _write_package(partition, wanted, package)
        predict, declared = load_package(package, partition), partition.function.variables()

        def probed(inputs: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
            outputs = dict(predict(inputs))
            for variable, probe in probes.items():
                is_flags = declared[variable].dtype == "bool"
                outputs[variable] = outputs[probe].bool() if is_flags else outputs[probe]
            return outputs

        return probed

    return load


@torch.no_grad()
def observe(
    run: Callable[[MilProbePlan], Trace],
    plan: MilProbePlan,
    graph: ReferenceGraph,
    samples: Sequence[Sequence[Any]],
) -> Trace:
    """`run` loads the program afresh. Probes change what Core ML fuses, and where it runs."""

    inner = {name for name, probe in plan.probes.items() if probe.kind == "variable"}

    def run_probed(chosen: Collection[str]) -> Trace:
        hidden = inner.difference(chosen)
        probes = {name: probe for name, probe in plan.probes.items() if name not in hidden}
        return run(dataclasses.replace(plan, probes=probes))

    reference = graph.outputs_for(samples)
    names = [name for name in graph.ops if name in inner]
    return observe_by_rebuilding(graph, reference, run_probed(()), names, run_probed)


def _write_package(
    partition: MilPartition, variables: Collection[str], folder: Path
) -> dict[str, str]:
    """Write the `.mlpackage` with these variables as further outputs, and return their names."""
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
    """Add an output through a cast, since only float32 and int32 work on every version."""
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
