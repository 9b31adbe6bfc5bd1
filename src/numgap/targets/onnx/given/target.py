"""Runs a given ONNX file on ONNX Runtime: as it ships, and node by node to show its tensors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numgap.errors import InputError, require, summarize
from numgap.ir.raw_trace import RawTrace
from numgap.targets.base import Job
from numgap.targets.child import Child, RunsInChild
from numgap.targets.open import OpenTarget

if TYPE_CHECKING:
    from numgap.ir.inputs import Inputs

_FIRST_PASS = 256
_OPTIMIZED = (
    "The tensors are those of the file's nodes as they are stored. ONNX Runtime's graph "
    "optimizations change the output. So do its int8 kernels on x86 processors without VNNI, "
    "unless the weights were quantized with reduce_range."
)


class OnnxFile(RunsInChild, OpenTarget):
    is_file = True
    packages: tuple[str, ...] = ("onnx", "onnxruntime")
    excludes_nodes = True

    def __init__(self, path: Path) -> None:
        for module in ("onnx", "onnx_ir", "onnxruntime"):
            require(module, extra="onnxruntime", purpose=f"Running {path}")
        self.label, self._path = str(path), path
        self._child = Child("numgap.targets.onnx.runner")

    def build(self, job: Job) -> None:
        from numgap.targets.onnx.given.values import FileValues
        from numgap.targets.onnx.model_graph import ModelGraph

        self._job = job
        try:
            self._model = ModelGraph(self._path)
            if not self._model.outputs:
                raise ValueError("it has no graph")
            self._values = FileValues(self._model)
        except Exception as error:
            raise InputError(
                f"Cannot read {self.label} ({summarize(error)}). Give a whole ONNX file, with its "
                "external data beside it."
            ) from error

    def observe(self, samples: Sequence[Inputs]) -> Iterator[RawTrace]:
        import numpy
        import torch

        from numgap.targets.onnx.given.feeds import feeds_for

        notes: list[str] = []
        feeds = [feeds_for(self._model, self._job.traced.model, each, notes) for each in samples]
        files = [str(self._job.folder / f"in-{number}.npz") for number in range(len(samples))]
        for file, feed in zip(files, feeds, strict=True):
            numpy.savez(file, *feed.values())
        outputs = self._model.outputs
        plain = self._run(self._path, "default", outputs, files)
        seen = self._in_passes([*dict.fromkeys([*outputs, *self._values.probes])], files)
        for feed, shipped, tensors in zip(feeds, plain, seen, strict=True):
            tensors |= {name: torch.from_numpy(array) for name, array in feed.items()}
            probed = [tensors[name] for name in outputs]
            values = self._values.of(tensors)
            yield RawTrace(shipped, values, probed, outputs, notes=notes, departure=_OPTIMIZED)

    def _in_passes(self, names: list[str], files: list[str]) -> list[dict[str, Any]]:
        """Sizes are often unknown, so each pass takes as many tensors as the last one suggests."""
        import onnx

        seen: list[dict[str, Any]] = [{} for _ in files]
        probed, path = (
            onnx.load(self._path, load_external_data=False),
            self._job.folder / "probed.onnx",
        )
        count = _FIRST_PASS
        while names:
            chosen, names = names[:count], names[count:]
            del probed.graph.output[:]
            probed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in chosen)
            path.write_bytes(probed.SerializeToString())
            calls = self._run(path, "verbatim", chosen, files)
            for own, tensors in zip(seen, calls, strict=True):
                own.update(zip(chosen, tensors, strict=True))
            size = max(sum(tensor.nbytes for tensor in tensors) for tensors in calls)
            count = max(int(len(chosen) * self._job.memory * 2**20 / (size + 1)), 1)
        return seen

    def _run(
        self, model: Path, engine: str, outputs: list[str], files: list[str]
    ) -> list[list[Any]]:
        from numgap.targets.tensor_file import map_values

        results = self._job.folder / "outputs.bin"
        paths = {"model": str(model), "results": str(results), "weights": str(self._path.parent)}
        names = {"inputs": self._model.fed, "outputs": outputs}
        request = {"engine": engine, "samples": files, **paths, **names}
        return map_values(results, self._child.request(request, self._job.timeout))
