"""Runs the partitions in Core ML itself, as they ship and again with probes. Needs macOS."""

from __future__ import annotations

import dataclasses
import tempfile
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

import torch
from torch import Tensor

from numgap.errors import TargetError
from numgap.graph.reference import as_output
from numgap.numerics.closeness import output_snr
from numgap.results.trace import Call, Trace
from numgap.targets.child import Child
from numgap.targets.coreml.exposed_package import write_package
from numgap.targets.coreml.partitions import Partition
from numgap.targets.coreml.plan import Plan
from numgap.targets.coreml.tracing import Predict

LoadPackage = Callable[[Path, Partition], Predict]

# Outputs change what Core ML fuses and where it runs, so float16 results are rounded otherwise.
_FAITHFUL_DB = {True: 50.0, False: 100.0}


def child_loader(child: Child, compute_units: str | None, timeout: float) -> LoadPackage:
    """`compute_units` names a member of `coremltools.ComputeUnit`; None keeps the build's."""

    def load(package: Path, partition: Partition) -> Predict:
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
    """Loads a copy of each partition's package in which the wanted variables are outputs."""

    def load(partition: Partition, wanted: Collection[str]) -> Predict:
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


def observe(run: Callable[[Plan], list[Call]], plan: Plan, has_float16: bool) -> Trace:
    """`run` loads the program afresh, with a probe for each of the plan's variables."""
    plain = run(dataclasses.replace(plan, variables={}))
    trace = Trace(plain, kernels=plan.kernels)
    if not any(plan.variables.values()):
        return trace
    try:
        probed = run(plan)
    except TargetError as error:
        trace.kernels = {n: dataclasses.replace(k, opaque=True) for n, k in plan.kernels.items()}
        trace.notes.append(
            "Only the partitions' outputs were seen, since Core ML does not run them with probes. "
            + str(error).splitlines()[0]
        )
        return trace
    before, after = ([list(map(as_output, c.outputs)) for c in calls] for calls in (plain, probed))
    trace.probe_snr_db = output_snr(before, after)
    trace.faithful = trace.probe_snr_db >= _FAITHFUL_DB[has_float16]
    trace.calls = [Call(a.outputs, b.tensors) for a, b in zip(plain, probed, strict=True)]
    if trace.faithful and trace.probe_snr_db < float("inf"):
        # The outputs are from one run and the tensors before them from another.
        trace.notes.append(f"With probes, the outputs are {trace.probe_snr_db:.0f} dB from these.")
    return trace
