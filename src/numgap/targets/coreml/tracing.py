"""Feeds samples to a built program, and collects the tensors that its plan names."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from numgap.errors import TargetError
from numgap.formats.executorch.pte_method import PteMethod
from numgap.ir.store import keep
from numgap.ir.trace import Trace
from numgap.matching.result import RawCall
from numgap.targets.coreml.partitions import MilPartition
from numgap.targets.coreml.plan import MilProbe, MilProbePlan
from numgap.targets.coreml.simulator.method_runner import Delegate, MethodRunner
from numgap.targets.executorch.probing.observe import own_outputs

Predict = Callable[[Mapping[str, Tensor]], Mapping[str, Tensor]]
"""Maps a loaded partition's inputs to its outputs and the inner variables that were asked for."""
Load = Callable[[MilPartition, Collection[str]], Predict]
"""Loads a partition so that it also returns these inner variables."""


@torch.no_grad()
def run_calls(
    method: PteMethod,
    partitions: Sequence[MilPartition],
    plan: MilProbePlan,
    load: Load,
    others: Mapping[int, Delegate],
    samples: Sequence[Sequence[Any]],
    output_count: int,
) -> Trace:
    """`others` stand for the delegates that are not Core ML."""
    tensors: dict[MilProbe, Tensor] = {}
    probes: dict[tuple[str, int], list[MilProbe]] = defaultdict(list)
    for probe in dict.fromkeys(plan.probes.values()):
        probes[probe.kind, 0 if probe.kind == "buffer" else probe.owner].append(probe)

    def call(partition: MilPartition, predict: Predict, given: list[Any]) -> list[Tensor]:
        values = predict(_named_inputs(partition, given))
        tensors.update((p, keep(values[p.variable])) for p in probes["variable", partition.index])
        return [values[name] for name in partition.outputs]

    def watch(instruction: int, results: list[Any]) -> None:
        for probe in probes["result", instruction]:
            tensors[probe] = keep(results[probe.position], copy=True)

    delegates = dict(others)
    for partition in partitions:
        predict = load(partition, [probe.variable for probe in probes["variable", partition.index]])
        own = functools.partial(call, partition, predict)
        delegates[partition.index] = Delegate(len(partition.inputs), own)
    runner, calls = MethodRunner(method, delegates), []
    for number, sample in enumerate(samples):
        tensors = {p: keep(runner.read(p.owner), copy=True) for p in probes["buffer", 0]}
        try:
            outputs = runner.run(sample, watch)
        except TargetError as error:
            raise TargetError(f"On sample {number}: {error}", error.stage, number) from error
        calls.append(RawCall(outputs[own_outputs(len(outputs), output_count)], tensors))
    return plan.trace(calls)


def _named_inputs(partition: MilPartition, given: list[Any]) -> dict[str, Tensor]:
    """Core ML takes a scalar as a tensor of one element."""
    declared = {variable.name: variable for variable in partition.function.inputs}
    # Copies, since a result may be a view of its input, whose memory the program uses again.
    tensors = zip(partition.inputs, (torch.as_tensor(x).clone() for x in given), strict=True)
    return {n: torch.atleast_1d(t) if declared[n].shape else t for n, t in tensors}
