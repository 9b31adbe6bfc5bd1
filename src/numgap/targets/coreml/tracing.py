"""Feeds samples to a built program, and collects the tensors that its plan names."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from numgap.errors import TargetError
from numgap.formats.executorch.pte import PteFile
from numgap.ir.store import keep
from numgap.ir.trace import Call
from numgap.targets.coreml.partitions import MilPartition
from numgap.targets.coreml.plan import MilProbePlan
from numgap.targets.coreml.simulator.method_runner import Delegate, MethodRunner
from numgap.targets.executorch.probing.observe import own_outputs

Predict = Callable[[Mapping[str, Tensor]], Mapping[str, Tensor]]
"""From a loaded partition's inputs to its outputs and the inner variables that were asked for."""
Load = Callable[[MilPartition, Collection[str]], Predict]
"""Takes the inner variables to show."""


@torch.no_grad()
def run_calls(
    pte: PteFile,
    partitions: Sequence[MilPartition],
    plan: MilProbePlan,
    load: Load,
    others: Mapping[int, Delegate],
    samples: Sequence[Sequence[Any]],
    output_count: int,
) -> list[Call]:
    """`others` stand for the delegates that are not Core ML."""
    tensors: dict[str, Tensor] = {}

    def call(own: MilPartition, predict: Predict, names: dict[str, str], given: list[Any]) -> Any:
        values = predict(_named_inputs(own, given))
        tensors.update((name, keep(values[variable])) for name, variable in names.items())
        return [values[name] for name in own.outputs]

    def watch(instruction: int, results: list[Any]) -> None:
        for name, place in plan.results.get(instruction, {}).items():
            tensors[name] = keep(results[place], copy=True)

    delegates = dict(others)
    for partition in partitions:
        names = plan.variables.get(partition.index, {})
        predict = load(partition, list(dict.fromkeys(names.values())))
        own = functools.partial(call, partition, predict, names)
        delegates[partition.index] = Delegate(len(partition.inputs), own)
    runner, calls = MethodRunner(pte, delegates), []
    for number, sample in enumerate(samples):
        tensors.update(
            (name, keep(runner.read(index), copy=True)) for name, index in plan.buffers.items()
        )
        try:
            outputs = runner.run(sample, watch)
        except TargetError as error:
            raise TargetError(f"On sample {number}: {error}", error.stage, number) from error
        calls.append(Call(outputs[own_outputs(len(outputs), output_count)], dict(tensors)))
        tensors.clear()
    return calls


def _named_inputs(partition: MilPartition, given: list[Any]) -> dict[str, Tensor]:
    """Core ML takes a scalar as a tensor of one element."""
    declared = {variable.name: variable for variable in partition.function.inputs}
    # Copies, since a result may be a view of its input, whose memory the program uses again.
    tensors = zip(partition.inputs, (torch.as_tensor(x).clone() for x in given), strict=True)
    return {n: torch.atleast_1d(t) if declared[n].shape else t for n, t in tensors}
