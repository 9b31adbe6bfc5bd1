"""Runs the program as it ships and again with probes, and checks that they changed nothing."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from numgap.errors import TargetError
from numgap.formats.executorch.pte import PteFile
from numgap.formats.flatbuffers.schema import FormatError
from numgap.ir.trace import Call, Trace
from numgap.numerics.closeness import output_snr
from numgap.targets.bisection import harmless_probes, same_outputs
from numgap.targets.child import Child
from numgap.targets.executorch.probing.instrument import Editor, ProbePlan

_RawOutputs = list[list[Any]]
_MOST_PROBED_RUNS = 40


class PteObserver:
    def __init__(
        self,
        child: Child,
        program: Path,
        plan: ProbePlan,
        timeout: float,
        memory: float | None = None,
    ) -> None:
        self._child, self._program, self._plan, self._timeout = child, program, plan, timeout
        self._folder, self._most_bytes = program.parent, (memory or math.inf) * 2**20

    def trace(
        self, samples: Sequence[Sequence[Any]], output_count: int, *, stays_loaded: bool = False
    ) -> Trace:
        self._request = request_for(self._program, samples) | {"stays_loaded": stays_loaded}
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
            if probed is not None and not same_outputs(plain, again := self._run(self._program)):
                trace.mark_unrepeatable(output_snr(_tensors(plain), _tensors(again)))
            else:
                names, probed = self._harmless(names, plain)
                trace.unmatched += [
                    f"{name}: not observed, since its probe could not be shown harmless"
                    for name in self._plan.probes
                    if name not in names
                ]
        for outputs, everything in zip(plain, probed, strict=True):
            tensors = zip(names, everything[len(outputs) :], strict=True)
            inner = {name: self._plan.probes[name].as_reference(t) for name, t in tensors}
            # Inputs that the model changes are returned ahead of its own outputs.
            trace.calls.append(Call(outputs[len(outputs) - output_count :], inner))
        return trace

    def _harmless(self, names: list[str], plain: _RawOutputs) -> tuple[list[str], _RawOutputs]:
        def attempt(chosen: list[str]) -> _RawOutputs | None:
            probed = self._run_probed(chosen)
            return probed if probed is not None and same_outputs(plain, probed) else None

        kept, calls = harmless_probes(names, attempt, _MOST_PROBED_RUNS)
        return kept, calls or plain

    def _run_probed(self, names: list[str]) -> _RawOutputs | None:
        probes = [self._plan.probes[name] for name in names]
        path = self._folder / f"probed-{hashlib.sha256(repr(probes).encode()).hexdigest()}.pte"
        try:
            if not path.exists():
                for earlier in self._folder.glob("probed-*.pte"):
                    earlier.unlink()
                editor = Editor(PteFile(self._program.read_bytes()))
                outputs = editor.probe(probes)
                # The runtime holds the probes, its binding a copy of them, and the runner another.
                if 3 * editor.arena_size > self._most_bytes and len(names) > 1:
                    return self._run_in_halves(names)
                with (draft := self._folder / "probed-draft.pte").open("wb") as file:
                    editor.write(outputs, file)
                draft.rename(path)
            return self._run(path)
        except (TargetError, FormatError):
            return None

    def _run_in_halves(self, names: list[str]) -> _RawOutputs | None:
        middle = len(names) // 2
        first, second = self._run_probed(names[:middle]), self._run_probed(names[middle:])
        if first is None or second is None:
            return None
        count = len(first[0]) - middle
        if not same_outputs([call[:count] for call in first], second):
            return None
        return [a + b[count:] for a, b in zip(first, second, strict=True)]

    def _run(self, program: Path) -> _RawOutputs:
        outputs = self._folder / "outputs.pt"
        request = self._request | {"program": str(program), "outputs": str(outputs)}
        # A new file, since the last run's tensors are still mapped.
        outputs.unlink(missing_ok=True)
        self._child.request(request, self._timeout)
        return torch.load(outputs, weights_only=True, mmap=True)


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


def _tensors(calls: _RawOutputs) -> _RawOutputs:
    return [[value for value in call if isinstance(value, torch.Tensor)] for call in calls]
