"""Hands samples to the child process as NumPy files, and reads its results back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import onnx
import torch
from torch import Tensor

from numgap.errors import TargetError
from numgap.targets.base import Job
from numgap.targets.child import Child
from numgap.targets.onnx.model_graph import ModelGraph
from numgap.targets.onnx.plan import OnnxProbePlan
from numgap.targets.onnx.probes import OnnxProbe, write_probed

Engine = Literal["default", "verbatim", "evaluator"]
"""ONNX Runtime with or without its optimizations, or ONNX's reference evaluator."""
Results = list[list[Tensor]]
"""For each sample, the model's outputs and then the probes'."""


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
        declared = model.proto.graph.input
        for value in (*declared, *model.proto.graph.output):
            _require_numpy_type(value)
        self._calls = []
        for index, sample in enumerate(samples):
            source, destination = (str(job.folder / f"{n}-{index}.npz") for n in ("in", "out"))
            given = zip(plan.inputs, declared, strict=True)
            np.savez(source, *(_as_array(sample[position], value) for position, value in given))
            self._calls.append((source, destination))

    def run(self, model: ModelGraph, engine: Engine, probes: Sequence[OnnxProbe] = ()) -> Results:
        path = model.path
        if probes:
            path = self._folder / "probed.onnx"
            write_probed(model, probes, path)
        wanted = [*model.outputs, *(probe.output for probe in probes)]
        distinct = list(dict.fromkeys(wanted))
        request = {"model": str(path), "engine": engine, "calls": self._calls}
        self._child.request(request | {"inputs": model.inputs, "outputs": distinct}, self._timeout)
        results = []
        for _, destination in self._calls:
            with np.load(destination) as stored:
                found = {v: torch.from_numpy(stored[f"arr_{i}"]) for i, v in enumerate(distinct)}
            results.append([found[value] for value in wanted])
        return results

    def latency(self, model: ModelGraph) -> float | None:
        request = {"model": str(model.path), "engine": "default", "calls": self._calls}
        names = {"inputs": model.inputs, "outputs": list(dict.fromkeys(model.outputs))}
        return self._child.latency(request | names, self._timeout)

    def optimized_by_runtime(self, model: ModelGraph) -> ModelGraph:
        """The graph that ONNX Runtime runs on this processor when it is given `model`."""
        saved = self._folder / "runtime.onnx"
        request = {"model": str(model.path), "engine": "default", "save": str(saved), "calls": []}
        self._child.request(request, self._timeout)
        return ModelGraph(saved)


def _require_numpy_type(value: Any) -> None:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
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
    kind = declared.type.tensor_type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
    return np.full([1] * len(kind.shape.dim), given, dtype)
