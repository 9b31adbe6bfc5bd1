"""Runs the program as it ships and again with probes, and checks that they changed nothing."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from numgap.errors import TargetError
from numgap.formats.flatbuffer_schema import FormatError
from numgap.formats.pte import PteFile
from numgap.results.trace import Call, Trace
from numgap.targets.bisection import harmless_probes, same_outputs
from numgap.targets.child import Child
from numgap.targets.executorch.instrument import Probe, ProbePlan, write_probed

_Calls = list[list[Any]]
_MOST_PROBED_RUNS = 40


class Observer:
    def __init__(self, child: Child, program: Path, plan: ProbePlan, timeout: float) -> None:
        self._child, self._program, self._plan, self._timeout = child, program, plan, timeout
        self._folder = program.parent

    def trace(self, samples: Sequence[Sequence[Any]], output_count: int) -> Trace:
        self._request = request_for(self._program, samples)
        plain = self._run(self._program)
        if len(plain[0]) < output_count:
            raise TargetError(
                f"The program returns {len(plain[0])} values, and the model {output_count}. "
                "Make lower() keep the model's outputs.",
                "run",
            )
        names = list(self._plan.probes)
        trace = Trace([], kernels=self._plan.kernels, range_dims=self._plan.range_dims)
        trace.notes += self._plan.notes
        probed = self._run_probed(names) if names else plain
        if probed is None or not same_outputs(plain, probed):
            if probed is not None and not same_outputs(plain, self._run(self._program)):
                trace.faithful = False
                trace.notes.append("The program's outputs differ from run to run without probes.")
            else:
                names, probed = self._harmless(names, plain)
                trace.unmatched += [
                    f"{name}: not observed, since its probe could not be shown harmless"
                    for name in self._plan.probes
                    if name not in names
                ]
        for outputs, everything in zip(plain, probed, strict=True):
            tensors = zip(names, everything[len(outputs) :], strict=True)
            inner = {name: _as_reference(t, self._plan.probes[name]) for name, t in tensors}
            # Inputs that the model changes are returned ahead of its own outputs.
            trace.calls.append(Call(outputs[len(outputs) - output_count :], inner))
        return trace

    def _harmless(self, names: list[str], plain: _Calls) -> tuple[list[str], _Calls]:
        def attempt(chosen: list[str]) -> _Calls | None:
            probed = self._run_probed(chosen)
            return probed if probed is not None and same_outputs(plain, probed) else None

        kept, calls = harmless_probes(names, attempt, _MOST_PROBED_RUNS)
        return kept, calls or plain

    def _run_probed(self, names: list[str]) -> _Calls | None:
        path = self._folder / "probed.pte"
        # A new file, since the child may still have the last one mapped.
        path.unlink(missing_ok=True)
        try:
            with path.open("wb") as file:
                probes = [self._plan.probes[name] for name in names]
                write_probed(PteFile(self._program.read_bytes()), probes, file)
            return self._run(path)
        except (TargetError, FormatError):
            return None

    def _run(self, program: Path) -> _Calls:
        outputs = self._folder / "outputs.pt"
        request = self._request | {"program": str(program), "outputs": str(outputs)}
        self._child.request(request, self._timeout)
        return torch.load(outputs, weights_only=True)


def request_for(program: Path, samples: Sequence[Sequence[Any]]) -> dict[str, Any]:
    """What the runner needs to feed these samples to the program."""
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


def _as_reference(tensor: torch.Tensor, probe: Probe) -> torch.Tensor:
    if probe.scale is not None:
        tensor = (tensor.float() - probe.zero_point) * probe.scale
    return tensor.permute(0, 3, 1, 2) if probe.channels_last and tensor.dim() == 4 else tensor
