"""Runs a `.pte` as it ships and again with probes, in as many passes as memory requires."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from numgap.errors import TargetError
from numgap.formats.executorch.pte import PteFile
from numgap.formats.flatbuffers.schema import FormatError
from numgap.ir.graph import Role
from numgap.ir.trace import Trace
from numgap.matching.result import RawCall
from numgap.storage.mapping import reclaim_file
from numgap.targets.base import Job
from numgap.targets.child import Child
from numgap.targets.executorch.probing.instrument import Editor, Probe, ProbePlan
from numgap.targets.probe_check import observe_in_passes, split_into_passes
from numgap.targets.tensor_file import map_values


def observe_pte(
    child: Child,
    job: Job,
    program: Path,
    plan: ProbePlan,
    samples: Sequence[Sequence[Any]],
    output_count: int,
) -> Trace:
    probes = list(dict.fromkeys(plan.probes.values()))
    passes = [probes] if probes else []
    # An earlier part of the data set may have shown that one pass is enough.
    if probes and not _probed_path(program, probes).exists():
        editor = Editor(PteFile.open(program))
        passes = split_into_passes({probe: editor.size_of(probe) for probe in probes}, job.memory)
    reused = {_probed_path(program, own) for own in passes if job.stays_loaded}
    stays_loaded = job.stays_loaded and len(passes) <= 1
    stays_loaded = stays_loaded and not job.program.graph.with_role(Role.STATE_WRITE)
    request = request_for(program, samples) | {"stays_loaded": stays_loaded}

    def run(chosen: list[Probe] | None) -> list[RawCall[Probe]]:
        path = _write_probed(program, chosen, reused) if chosen else program
        reclaim_file(results := program.with_name("probes.bin" if chosen else "outputs.bin"))
        files = {"program": str(path), "outputs": str(results)}
        described = child.request(request | files, job.timeout)
        calls = map_values(results, described, borrows=stays_loaded)
        return [RawCall.split(values, chosen or ()) for values in calls]

    plain = [call.outputs for call in run(None)]
    own = own_outputs(len(plain[0]), output_count)
    trace = observe_in_passes(plan, passes, plain, run, Probe.as_reference)
    for call in trace.calls:
        call.outputs = call.outputs[own]
        call.probed_outputs = call.probed_outputs and call.probed_outputs[own]
    return trace


def own_outputs(returned: int, output_count: int) -> slice:
    """Locate the model's outputs. Inputs that the model changes are returned ahead of them."""
    if returned < output_count:
        raise TargetError(
            f"The program returns {returned} values, and the model {output_count}. "
            "Make lower() keep the model's outputs.",
            "run",
        )
    return slice(returned - output_count, None)


def _probed_path(program: Path, probes: list[Probe]) -> Path:
    return program.with_name(f"probed-{hashlib.sha256(repr(probes).encode()).hexdigest()}.pte")


def _write_probed(program: Path, probes: list[Probe], reused: set[Path]) -> Path:
    """Each probed program holds the weights again, so only those in `reused` stay on the disk."""
    path = _probed_path(program, probes)
    if not path.exists():
        for earlier in set(program.parent.glob("probed-*.pte")) - reused:
            earlier.unlink()
        editor = Editor(PteFile.open(program))
        try:
            with (draft := program.with_name("probed-draft.pte")).open("wb") as file:
                editor.write(editor.probe(probes), file)
        except FormatError as error:
            raise TargetError(f"The probes cannot be added: {error}.", "build") from error
        draft.rename(path)
    return path


def request_for(program: Path, samples: Sequence[Sequence[Any]]) -> dict[str, Any]:
    """Write the samples beside the program, and return the runner's request to feed them."""
    inputs = program.with_name("inputs.pt")
    torch.save([list(sample) for sample in samples], inputs)
    return {
        "program": str(program),
        "data": next(map(str, program.parent.glob("*.ptd")), None),
        "inputs": str(inputs),
        # Custom kernels register with the runtime when their library is loaded.
        "libraries": [library for library in torch.ops.loaded_libraries if _has_kernels(library)],
    }


def _has_kernels(library: str) -> bool:
    return not {"torchao", "torchvision", "torchaudio"} & set(Path(library).parts)
