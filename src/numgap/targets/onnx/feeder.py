"""Hands samples to the child process as NumPy files, and reads its results back."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from numgap.errors import TargetError
from numgap.matching.result import RawCall
from numgap.targets.base import Job
from numgap.targets.child import Child
from numgap.targets.onnx.model_graph import ModelGraph
from numgap.targets.onnx.plan import OnnxProbePlan
from numgap.targets.onnx.probes import OnnxProbe, write_probed
from numgap.targets.tensor_file import map_values

Engine = Literal["default", "verbatim", "evaluator"]
"""ONNX Runtime with or without its optimizations, or ONNX's reference evaluator."""


class Feeder:
    def __init__(
        self,
        child: Child,
        job: Job,
        plan: OnnxProbePlan,
        model: ModelGraph,
        samples: Sequence[Sequence[Any]],
    ) -> None:
        """`model` is any of the build's: they differ only in the names of their inputs."""
        self._child, self._folder, self._timeout = child, job.folder, job.timeout
        declared = model.graph.inputs
        for value in (*declared, *model.graph.outputs):
            _require_numpy_type(value)
        self._samples = [str(job.folder / f"in-{index}.npz") for index in range(len(samples))]
        self.sizes: dict[str, int] = {}
        """The largest size that the samples give each of the inputs' dimensions, by its name."""
        for path, sample in zip(self._samples, samples, strict=True):
            arrays = [_as_array(sample[i], v) for i, v in zip(plan.inputs, declared, strict=True)]
            np.savez(path, *arrays)
            for value, array in zip(declared, arrays, strict=True):
                for dim, size in zip(map(str, value.shape or ()), array.shape, strict=False):
                    self.sizes[dim] = max(size, self.sizes.get(dim, 0))

    def run(
        self, model: ModelGraph, engine: Engine, probes: Sequence[OnnxProbe] = ()
    ) -> list[RawCall[OnnxProbe]]:
        wanted = [*model.outputs, *(probe.output for probe in probes)]
        request = self._request(model, engine, wanted)
        if probes:
            request["model"] = str(path := self._folder / "probed.onnx")
            write_probed(model, probes, path)
        calls = map_values(Path(request["results"]), self._child.request(request, self._timeout))
        named = (dict(zip(request["outputs"], values, strict=True)) for values in calls)
        return [RawCall.split([found[name] for name in wanted], probes) for found in named]

    def latency(self, model: ModelGraph) -> float | None:
        return self._child.latency(self._request(model, "default", model.outputs), self._timeout)

    def optimized_by_runtime(self, model: ModelGraph) -> ModelGraph:
        """Return the graph that ONNX Runtime runs on this processor when it is given `model`."""
        saved = self._folder / "runtime.onnx"
        request = self._request(model, "default", []) | {"save": str(saved), "samples": []}
        self._child.request(request, self._timeout)
        return ModelGraph(saved)

    def _request(self, model: ModelGraph, engine: Engine, outputs: list[str]) -> dict[str, Any]:
        files = {"model": str(model.path), "results": str(self._folder / "outputs.bin")}
        names = {"inputs": model.inputs, "outputs": list(dict.fromkeys(outputs))}
        return {"engine": engine, "samples": self._samples, **files, **names}


def _require_numpy_type(value: Any) -> None:
    dtype = value.dtype.numpy()
    if dtype.type.__module__ != "numpy":
        raise TargetError(
            f"The model takes or returns {dtype.name}, which numgap cannot exchange with ONNX "
            "Runtime. Give the model float32 or float16 inputs and outputs.",
            "run",
        )


def _as_array(given: Any, declared: Any) -> Any:
    if isinstance(given, Tensor):
        tensor = torch.view_as_real(given.resolve_conj()) if given.is_complex() else given
        return tensor.contiguous().numpy(force=True)
    # A dynamic number becomes a tensor with one element.
    return np.full([1] * len(declared.shape or ()), given, declared.dtype.numpy())
