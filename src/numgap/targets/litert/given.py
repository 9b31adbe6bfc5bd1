"""Runs a `.tflite` file on LiteRT's interpreter: as it ships, and again with more outputs."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numgap.errors import InputError, require, summarize
from numgap.ir.raw_trace import RawTrace
from numgap.targets.base import Job
from numgap.targets.child import Child, RunsInChild
from numgap.targets.open import OpenTarget

if TYPE_CHECKING:
    from torch import Tensor

    from numgap.ir.inputs import Inputs

_FUSED = (
    "The tensors are those of a run that returns them all. XNNPACK fuses or rewrites operators "
    "whose results stay inside it, and that changes the output."
)


class TfliteFile(RunsInChild, OpenTarget):
    is_file = True
    packages: tuple[str, ...] = ("ai-edge-litert",)

    def __init__(self, path: Path) -> None:
        require("ai_edge_litert", extra="litert-runtime", purpose=f"Running {path}")
        self.label, self._path = str(path), path
        self._child = Child("numgap.targets.litert.runner")

    def build(self, job: Job) -> None:
        from numgap.targets.litert.model_file import TfliteModel
        from numgap.targets.litert.values import TfliteValues

        self._job, self._probed = job, job.folder / "probed.tflite"
        try:
            self._model = TfliteModel(self._path)
            self._values = TfliteValues(self._model)
            self._model.write_with_outputs(self._probed, [*self._model.outputs])
        except (
            ValueError,
            LookupError,
            TypeError,
            ArithmeticError,
            RuntimeError,
            struct.error,
        ) as error:
            raise InputError(
                f"Cannot read {self.label} ({summarize(error)}). Give a whole .tflite file."
            ) from error

    def observe(self, samples: Sequence[Inputs]) -> Iterator[RawTrace]:
        import numpy

        from numgap.targets.probe_check import split_into_passes

        model, notes = self._model, list[str]()
        feeds = [self.feeds_for(sample, notes) for sample in samples]
        files = [str(self._job.folder / f"in-{number}.npz") for number in range(len(samples))]
        for file, feed in zip(files, feeds, strict=True):
            numpy.savez(file, *(feed[index].numpy() for index in model.inputs))
        outputs = [*model.outputs]
        plain = self._run(self._path, outputs, files)
        sizes = {index: model.size(index) for index in self._values.probes if index not in outputs}
        for probes in split_into_passes(sizes, self._job.memory) or [[]]:
            model.write_with_outputs(self._probed, chosen := [*outputs, *probes])
            for feed, tensors in zip(feeds, self._run(self._probed, chosen, files), strict=True):
                feed.update(zip(chosen, tensors, strict=True))
        names = [*model.outputs.values()]
        for feed, shipped in zip(feeds, plain, strict=True):
            ships, values = (
                list(map(self._values.dequantized, outputs, shipped)),
                self._values.of(feed),
            )
            probed = [values[n].tensor if n in values else feed[n] for n in outputs]
            how: Any = {"notes": notes, "departure": _FUSED, "is_stateless": not model.has_state}
            yield RawTrace(ships, [*values.values()], probed, names, folds_norms=True, **how)

    def feeds_for(self, sample: Inputs, notes: list[str]) -> dict[int, Tensor]:
        """Inputs go by name, and else in order. One that is rounded also stands at -1 - index."""
        from numgap.loading.data.fitting import slots_of

        slots = slots_of(self._job.traced.model, sample)
        free = {slot.name: slot.example.detach().cpu() for slot in slots}
        # The converter numbers positional inputs, and the file need not keep them in order.
        inputs = sorted(self._model.inputs.items(), key=lambda item: _position(item[1]))
        given = {index: free.pop(name) for index, name in inputs if name in free}
        for index, name in (item for item in inputs if item[0] not in given):
            if not free:
                raise InputError(
                    f"{self.label} takes {len(inputs)} inputs, and the model's have nothing for "
                    f"{name}. Give the model the same inputs, if need be in a wrapper."
                )
            given[index] = free.pop(next(iter(free)))
        if free:
            notes.append(f"The file has no input for the model's {', '.join(free)}.")
        feeds = {}
        for index, tensor in given.items():
            feeds[index] = feeds[-1 - index] = tensor = self._as_declared(index, tensor, notes)
            if (rounding := self._model.rounding(index)) and rounding.qparams:
                tensor = rounding.qparams.quantize(tensor.float())
            feeds[index] = tensor.to(_dtype(self._model.dtype(index))).contiguous()
        return feeds

    def _as_declared(self, index: int, tensor: Tensor, notes: list[str]) -> Tensor:
        name, sizes = self._model.inputs[index], self._model.shape(index)
        forms = [tensor, tensor.movedim(1, -1)] if tensor.dim() > 2 else [tensor]
        for form in forms if self._model.is_array(index) else ():
            pairs = zip(sizes, form.shape, strict=False)
            if len(sizes) == form.dim() and all(own in (-1, given) for own, given in pairs):
                notes += [f"The file takes {name} with its channels last."] * (form is not tensor)
                return form
        raise InputError(
            f"{self.label} takes {name} as {self._model.dtype(index)} in the shape {sizes}, and "
            f"the model's input has {list(tensor.shape)}. Give inputs of the file's shape."
        )

    def _run(self, model: Path, outputs: list[int], files: list[str]) -> list[list[Any]]:
        from numgap.targets.tensor_file import map_values

        results = self._job.folder / "outputs.bin"
        request = {"model": str(model), "results": str(results), "samples": files}
        tensors = {"inputs": [*self._model.inputs], "outputs": outputs}
        return map_values(results, self._child.request(request | tensors, self._job.timeout))


def _position(name: str) -> int:
    number = name.removeprefix("args_")
    return int(number) if number.isdecimal() else 2**31


def _dtype(name: str) -> Any:
    import torch

    return getattr(torch, name)
