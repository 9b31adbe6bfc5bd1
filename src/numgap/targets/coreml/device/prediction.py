"""Runs the partitions in Core ML itself, as they ship and again with probes. Needs macOS."""

from __future__ import annotations

import dataclasses
import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from numgap.ir.graph import ReferenceGraph
from numgap.ir.trace import Trace
from numgap.targets.child import Child
from numgap.targets.coreml.device.exposed_package import write_package
from numgap.targets.coreml.partitions import MilPartition
from numgap.targets.coreml.plan import MilProbePlan
from numgap.targets.coreml.tracing import Predict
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
        probes = write_package(partition, wanted, package)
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
