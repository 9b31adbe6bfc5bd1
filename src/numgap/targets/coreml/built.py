"""A built program with its samples, and the three ways to run it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from numgap.errors import TargetError
from numgap.formats.coreml.blob import COREML_BACKEND
from numgap.formats.executorch.pte import PteFile
from numgap.formats.executorch.pte_method import KERNEL, PteMethod
from numgap.ir.graph import ReferenceGraph
from numgap.ir.store import keep
from numgap.ir.trace import Trace
from numgap.matching.result import RawCall
from numgap.storage.scratch import scratch_folder
from numgap.targets.coreml.conversion_watch import read_copy
from numgap.targets.coreml.device import prediction
from numgap.targets.coreml.partitions import MilPartition, Predict, in_float32, read_partitions
from numgap.targets.coreml.plan import MilProbe, MilProbePlan, Plans
from numgap.targets.coreml.simulator.interpreter import Interpreter, require_operators
from numgap.targets.coreml.simulator.method_runner import Delegate, MethodRunner, load_stand_in
from numgap.targets.executorch.probing.observe import own_outputs

Load = Callable[[MilPartition, Collection[str]], Predict]
"""Loads a partition so that it also returns these inner variables."""


_SIMULATED = (
    "Core ML was simulated: each operation of its program ran in float32 and was rounded to its "
    "declared type. A device fuses and accumulates in its own way."
)
_UNTRIED = "numgap's way of running Core ML has never been tried on Apple hardware."


class Built:
    def __init__(
        self, path: Path, plans: Plans, graph: ReferenceGraph, samples: Sequence[Sequence[Any]]
    ) -> None:
        self._folder, self._plans, self._samples = path.parent, plans, samples
        self._graph = graph
        self._method = PteMethod(PteFile.open(path))
        self._partitions = read_partitions(self._method.pte)
        backends = enumerate(entry["id"] for entry in self._method.delegates)
        self._others = {index: name for index, name in backends if name != COREML_BACKEND}

    def simulate(self) -> Trace:
        trace = self._simulate(self._partitions, self._plans.shipped, widen=False)
        trace.notes += [_SIMULATED, *self._notes()]
        return trace

    def simulate_in_float32(self) -> Trace:
        copies = [read_copy(self._folder, partition.blob) for partition in self._partitions]
        partitions = in_float32(self._partitions, copies)
        if partitions is not None and self._plans.converted is not None:
            with contextlib.suppress(TargetError):
                return self._simulate(partitions, self._plans.converted, widen=False)
        try:
            # The weights stay rounded, so the kernels keep their precision.
            return self._simulate(self._partitions, self._plans.shipped, widen=True)
        except TargetError as error:
            problem = str(error).splitlines()[0]
            return Trace([], notes=[f"The converter was not checked on its own. {problem}"])

    def run_packages(self, load_package: prediction.LoadPackage) -> Trace:
        with scratch_folder() as folder:
            load = prediction.with_probes(load_package, folder)
            run = functools.partial(self._run, self._partitions, load)
            trace = prediction.observe(run, self._plans.shipped, self._graph, self._samples)
        trace.notes += [_UNTRIED, *self._notes()]
        return trace

    def _simulate(
        self, partitions: list[MilPartition], plan: MilProbePlan, *, widen: bool
    ) -> Trace:
        def load(partition: MilPartition, wanted: Collection[str]) -> Predict:
            interpreter = Interpreter(partition.function, widen=widen)
            return functools.partial(interpreter.run, wanted={*wanted, *partition.outputs})

        require_operators(partition.function for partition in partitions)
        return dataclasses.replace(self._run(partitions, load, plan), simulated=True)

    @torch.no_grad()
    def _run(self, partitions: list[MilPartition], load: Load, plan: MilProbePlan) -> Trace:
        """Feed the samples to the program, and collect the tensors that the plan names."""
        tensors: dict[MilProbe, Tensor] = {}
        probes: dict[tuple[str, int], list[MilProbe]] = defaultdict(list)
        for probe in dict.fromkeys(plan.probes.values()):
            probes[probe.kind, 0 if probe.kind == "buffer" else probe.owner].append(probe)

        def call(partition: MilPartition, predict: Predict, given: list[Any]) -> list[Tensor]:
            values = predict(_named_inputs(partition, given))
            tensors.update(
                (p, keep(values[p.variable])) for p in probes["variable", partition.index]
            )
            return [values[name] for name in partition.outputs]

        def watch(instruction: int, results: list[Any]) -> None:
            for probe in probes["result", instruction]:
                tensors[probe] = keep(results[probe.position], copy=True)

        delegates = {i: load_stand_in(self._folder, i, name) for i, name in self._others.items()}
        for partition in partitions:
            predict = load(
                partition, [probe.variable for probe in probes["variable", partition.index]]
            )
            own = functools.partial(call, partition, predict)
            delegates[partition.index] = Delegate(len(partition.inputs), own)
        runner, calls = MethodRunner(self._method, delegates), []
        for number, sample in enumerate(self._samples):
            tensors = {p: keep(runner.read(p.owner), copy=True) for p in probes["buffer", 0]}
            try:
                outputs = runner.run(sample, watch)
            except TargetError as error:
                raise TargetError(f"On sample {number}: {error}", error.stage, number) from error
            calls.append(
                RawCall(outputs[own_outputs(len(outputs), self._graph.output_count)], tensors)
            )
        return plan.trace(calls)

    def _notes(self) -> list[str]:
        notes = list(self._plans.notes)
        names = (item.name for item in self._method.instructions if item.kind == KERNEL)
        kernels = [name.replace("::", ".") for name in names if "executorch_prim" not in name]
        if outside := sorted(set(kernels) - {"aten.sym_size"}):
            notes.append(
                f"Operators outside Core ML ran in PyTorch, not ExecuTorch: {', '.join(outside)}."
            )
        if backends := " and ".join(sorted(set(self._others.values()))):
            notes.append(f"What {backends} was given ran in PyTorch, so its faults do not show.")
        return notes


def _named_inputs(partition: MilPartition, given: list[Any]) -> dict[str, Tensor]:
    """Core ML takes a scalar as a tensor of one element."""
    declared = {variable.name: variable for variable in partition.function.inputs}
    # Copies, since a result may be a view of its input, whose memory the program uses again.
    tensors = zip(partition.inputs, (torch.as_tensor(x).clone() for x in given), strict=True)
    return {n: torch.atleast_1d(t) if declared[n].shape else t for n, t in tensors}
