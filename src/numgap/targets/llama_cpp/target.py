"""Runs a GGUF file on llama.cpp, which shows each node's result through a callback."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from numgap.errors import InputError, require
from numgap.ir.raw_trace import RawTrace
from numgap.targets.base import Job
from numgap.targets.child import Child, RunsInChild
from numgap.targets.open import OpenTarget

if TYPE_CHECKING:
    from numgap.ir.inputs import Inputs


class GgufFile(RunsInChild, OpenTarget):
    is_file = True
    packages = ("gguf", "llama-cpp-python")
    task = "classify"

    def __init__(self, path: Path) -> None:
        for module in ("gguf", "llama_cpp"):
            require(module, extra="llama-cpp", purpose=f"Running {path}")
        self.label, self._path = str(path), path
        self._child = Child("numgap.targets.llama_cpp.runner")

    def build(self, job: Job) -> None:
        from numgap.targets.llama_cpp.values import GgufValues

        self._job, self._values = job, GgufValues(self._path)

    def observe(self, samples: Sequence[Inputs]) -> Iterator[RawTrace]:
        from numgap.targets.tensor_file import map_values

        results = self._job.folder / "outputs.bin"
        texts = [self._tokens(sample) for sample in samples]
        request = {"model": str(self._path), "results": str(results), "texts": texts}
        calls = map_values(results, self._child.request(request, self._job.timeout))
        for plain, probed, *tensors, nodes in calls:
            values = self._values.of(nodes, tensors)
            values[-1].tensor = probed if values[-1].tensor is not None else None
            yield RawTrace([plain], values, [probed])

    def _tokens(self, sample: Inputs) -> list[int]:
        from numgap.loading.data.fitting import padding_of, slots_of

        model = self._job.traced.model
        given = [slot.example for slot in slots_of(model, sample) if "mask" not in slot.name]
        tokens = given[0] if given and not given[0].is_floating_point() else None
        is_padded = padding_of(model, sample) is not None
        if tokens is None or not tokens.dim() or tokens.numel() != tokens.shape[-1] or is_padded:
            raise InputError(
                f"{self.label} takes one text at a time. Make the model's first input its tokens, "
                "in the shape [1, length] and without padding."
            )
        return list(tokens.flatten().tolist())
