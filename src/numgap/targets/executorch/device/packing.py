"""Makes the files of a probe folder from a finished build."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from numgap.errors import InputError
from numgap.formats.executorch.pte import PteFile
from numgap.formats.executorch.pte_method import PteMethod, PteTensor
from numgap.ir.graph import Op, Role
from numgap.ir.trace import Call
from numgap.results.probe_kit import FORMAT
from numgap.targets.base import Job, Target
from numgap.targets.executorch.device import raw
from numgap.targets.executorch.device.manifest import (
    PackedSample,
    ProbeManifest,
    RawLayout,
)
from numgap.targets.executorch.device.runner_script import runner_obstacle, runner_script
from numgap.targets.executorch.device.stamping import write_stamped
from numgap.targets.executorch.device.trial import trial_run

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
    base, plan, exposed, trace, notes = trial_run(target, job, samples, chosen)
    probes, (program, *weights) = plan.probes, target.artefact(job.folder).values()
    data = next(iter(weights), None)
    pte, path = PteFile.open(program), job.folder / "stamped.pte"
    with program.open("rb") as content:
        digest = hashlib.file_digest(content, "sha256")
    digest.update(repr((probes, origin.fingerprint, *exposed)).encode())
    stamp, has_state = digest.digest()[:_STAMP_BYTES], bool(graph.with_role(Role.STATE_WRITE))
    with path.open("wb") as file:
        write_stamped(PteFile.open(base), list(probes.values()), stamp, has_state, file)
    plain, probed = PteMethod(pte), PteMethod(PteFile.open(path))

    files: Files = {"plain.pte": program, "probed.pte": path}
    files["run.py"] = Path(__file__).with_name("run.py")
    files |= {data.name: data} if data else {}
    manifest = ProbeManifest(
        format=FORMAT,
        samples=len(samples),
        probes=[*exposed, *probes],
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
        exposed=exposed,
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
    if obstacle := runner_obstacle(manifest, inputs):
        manifest.notes.append(f"There is no run.sh: executor_runner {obstacle}.")
    else:
        is_first = pte.program["execution_plan"][0]["name"] == "forward"
        files["run.sh"] = runner_script(manifest, is_first, {"plain": plain, "probed": probed})
        manifest.fits_runner = True
    return manifest, files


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
    values += [call.tensors[name] for name in manifest.exposed]
    for name, probe in manifest.plan.probes.items():
        value = call.tensors[name]
        is_turned = probe.channels_last and value.dim() == 4
        values.append(value.permute(0, 2, 3, 1) if is_turned else value)
    return [_layout(t, value, is_static) for t, value in zip(outputs, values, strict=False)]
