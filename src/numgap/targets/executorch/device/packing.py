"""Makes the files of a probe folder from a finished build."""

from __future__ import annotations

import dataclasses
import hashlib
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from numgap.errors import InputError, TargetError
from numgap.formats.executorch.pte import PteFile
from numgap.formats.executorch.pte_method import PteMethod, PteTensor
from numgap.ir.graph import Op, ReferenceGraph, Role
from numgap.ir.trace import Call, Trace
from numgap.results.probe_kit import FORMAT
from numgap.targets.base import Job, Target
from numgap.targets.executorch.device import raw
from numgap.targets.executorch.device.manifest import (
    OUTPUTS,
    PackedSample,
    ProbeManifest,
    RawLayout,
)
from numgap.targets.executorch.device.selection import limited
from numgap.targets.executorch.device.stamping import write_stamped
from numgap.targets.executorch.probing.instrument import ProbePlan
from numgap.targets.plan_file import load_plan, store_plan

Files = dict[str, bytes | Path]
_STAMP_BYTES = 16


@dataclass(frozen=True)
class BuildOrigin:
    """What a build was made from."""

    model: str
    target: str
    quantize: str | None
    fingerprint: str


def pack(
    target: Target,
    job: Job,
    samples: Sequence[Sequence[Any]],
    chosen: Sequence[Op] | None,
    origin: BuildOrigin,
) -> tuple[ProbeManifest, Files]:
    """`chosen` are the operators to probe, if not all."""
    graph = job.program.graph
    plan, trace, notes = _trial_run(target, job, samples, chosen)
    probes, (program, *weights) = plan.probes, target.artefact(job.folder).values()
    data = next(iter(weights), None)
    pte, path = PteFile.open(program), job.folder / "stamped.pte"
    with program.open("rb") as content:
        digest = hashlib.file_digest(content, "sha256")
    digest.update(repr((probes, origin.fingerprint)).encode())
    stamp, has_state = digest.digest()[:_STAMP_BYTES], bool(graph.with_role(Role.STATE_WRITE))
    with path.open("wb") as file:
        write_stamped(pte, list(probes.values()), stamp, has_state, file)
    plain, probed = PteMethod(pte), PteMethod(PteFile.open(path))

    files: Files = {"plain.pte": program, "probed.pte": path}
    files["run.py"] = Path(__file__).with_name("run.py")
    files |= {data.name: data} if data else {}
    manifest = ProbeManifest(
        format=FORMAT,
        samples=len(samples),
        probes=list(probes),
        added_bytes=probed.table["non_const_buffer_sizes"][-1],
        fits_runner=False,
        notes=[*notes, *plan.notes],
        stamp=stamp.hex(),
        data=data.name if data else None,
        own_outputs=len(plain.outputs),
        has_state=has_state,
        calls=[],
        layouts=[],
        plan=plan,
        unmatched=trace.unmatched,
        **dataclasses.asdict(origin),
    )
    inputs, outputs = (
        list(map(plain.tensor, plain.inputs)),
        list(map(probed.tensor, probed.outputs)),
    )
    is_static = not any(tensor.is_dynamic for tensor in plain.tensors(*range(len(plain.values))))
    for number, (sample, call) in enumerate(zip(samples, trace.calls, strict=True)):
        given = _input_layouts(inputs, sample)
        contents = [raw.to_bytes(v, each.dim_order) for v, each in zip(sample, given, strict=True)]
        files |= {f"inputs/{number}-{i}.bin": each for i, each in enumerate(contents)}
        layouts = _output_layouts(outputs, call, manifest, is_static)
        manifest.layouts += [] if layouts in manifest.layouts else [layouts]
        digests = list(map(raw.digest, contents))
        manifest.calls.append(PackedSample(given, digests, manifest.layouts.index(layouts)))
    if obstacle := _runner_obstacle(manifest, inputs):
        manifest.notes.append(f"There is no run.sh: executor_runner {obstacle}.")
    else:
        is_first = pte.program["execution_plan"][0]["name"] == "forward"
        files["run.sh"], manifest.fits_runner = _runner_script(manifest, is_first), True
    return manifest, files


def _trial_run(
    target: Target, job: Job, samples: Sequence[Sequence[Any]], chosen: Sequence[Op] | None
) -> tuple[ProbePlan, Trace, list[str]]:
    """Run the program here, to learn the harmless probes and the shapes that raw files omit."""
    graph, notes = job.program.graph, []
    if target.is_prebuilt:
        # Its probes are known only once it has run.
        target.run(job, samples)
    plan = load_plan(job.folder, ProbePlan)
    if plan.closed:
        note = "Of a closed delegate, only the inputs and results were probed."
        plan = dataclasses.replace(plan, closed=[], notes=[*plan.notes, note])
    plan = plan if chosen is None else limited(plan, graph, chosen)
    store_plan(job.folder, plan)
    try:
        trace = target.run(job, samples)
    except TargetError as error:
        # The device may have a back end or kernels that this machine lacks.
        if error.stage != "load":
            raise
        notes.append(f"The program does not load here, so the probes are untried. {error}")
        trace = _simulated(graph, plan, samples)
    probes = {name: p for name, p in plan.probes.items() if name in trace.calls[0].tensors}
    return dataclasses.replace(plan, probes=probes, unmatched=[]), trace, notes


@torch.no_grad()
def _simulated(graph: ReferenceGraph, plan: ProbePlan, samples: Sequence[Sequence[Any]]) -> Trace:
    """Run the reference in place of the program. Only the shapes are used."""
    outputs = [op.name for op in graph.with_role(Role.OUTPUT)]
    calls = graph.run(samples, only=[*outputs, *plan.probes])
    return Trace([Call(graph.outputs(values), values) for values in calls])


def _layout(tensor: PteTensor | None, value: Any, is_static: bool = False) -> RawLayout:
    if tensor is None:
        return RawLayout(None, value=value if isinstance(value, int | float | str) else None)
    shape, order = tensor.shape, tensor.dim_order
    if tensor.is_dynamic and not is_static and isinstance(value, Tensor):
        shape = tuple(value.shape)
        order = order if len(order) == len(shape) else tuple(range(len(shape)))
    return RawLayout(tensor.dtype, shape, order)


def _input_layouts(inputs: list[PteTensor | None], sample: Sequence[Any]) -> list[RawLayout]:
    if len(inputs) != len(sample):
        raise InputError(
            f"The program takes {len(inputs)} inputs, and the model {len(sample)}. "
            "Make lower() keep the model's inputs."
        )
    return [_layout(tensor, value) for tensor, value in zip(inputs, sample, strict=True)]


def _output_layouts(
    outputs: list[PteTensor | None], call: Call, manifest: ProbeManifest, is_static: bool
) -> list[RawLayout]:
    # Inputs that the model changes are returned ahead of its own outputs, and are not read.
    values = [None] * (manifest.own_outputs - len(call.outputs)) + call.outputs
    for name, probe in manifest.plan.probes.items():
        value = call.tensors[name]
        is_turned = probe.channels_last and value.dim() == 4
        values.append(value.permute(0, 2, 3, 1) if is_turned else value)
    return [_layout(t, value, is_static) for t, value in zip(outputs, values, strict=False)]


def _runner_obstacle(manifest: ProbeManifest, inputs: list[PteTensor | None]) -> str | None:
    if manifest.has_state and manifest.samples > 1:
        return "starts afresh for each sample, and this model keeps state between calls"
    for call in manifest.calls:
        for tensor, layout in zip(inputs, call.inputs, strict=True):
            if tensor is not None and tensor.shape != layout.shape:
                return "takes inputs of the largest shape only, and a sample is smaller"
    return None


def _runner_script(manifest: ProbeManifest, is_first_method: bool) -> bytes:
    lines = [
        "#!/bin/sh",
        "# Usage, in this folder: sh run.sh path/to/executor_runner [further flags]",
        "set -e",
        "[ $# -gt 0 ] || set -- executor_runner",
        f"mkdir -p {OUTPUTS}",
    ]
    shared = [f"--data_path={manifest.data}"] if manifest.data else []
    shared += [] if is_first_method else ["--method_name=forward"]
    for number, call in enumerate(manifest.calls):
        inputs = ",".join(f"inputs/{number}-{i}.bin" for i in range(len(call.inputs)))
        for name in ("plain", "probed"):
            flags = [f"--model_path={name}.pte", *shared, f"--inputs={inputs}"]
            flags.append(f"--output_file={OUTPUTS}/{name}-{number}")
            lines.append(f'"$@" {shlex.join(flags)} > /dev/null')
    return "\n".join([*lines, ""]).encode()
