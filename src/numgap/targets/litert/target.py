"""The target `litert`: converts the model, and quantizes the file with LiteRT's own quantizer."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from numgap.errors import InputError, NumgapError, TargetError, require, summarize
from numgap.targets.base import Job
from numgap.targets.litert.given import TfliteFile

_RECIPES = {"int8": "static_wi8_ai8", "int8-dynamic": "dynamic_wi8_afp32"}


class LiteRTTarget(TfliteFile):
    name = "litert"
    schemes = tuple(_RECIPES)
    packages = ("litert-torch", "ai-edge-quantizer", *TfliteFile.packages)
    is_built_here, is_file = True, False

    def __init__(self) -> None:
        require("litert_torch", extra="litert", purpose="The target litert")
        super().__init__(Path("the converted model"))

    def build(self, job: Job) -> None:
        self._path = job.folder / "float.tflite"
        with _failing("LiteRT's converter"):
            self._convert(job)
        super().build(job)
        if job.scheme:
            with _failing("LiteRT's quantizer"):
                self._quantize(job, job.scheme)
            self._probed.unlink()
            super().build(job)

    def _convert(self, job: Job) -> None:
        import litert_torch
        import torch

        from numgap.frontend.export.exporter import copy_model

        model, example = copy_model(job.traced.model, share_parameters=True), job.traced.samples[0]
        if job.traced.dynamic_shapes is not None:
            raise InputError(
                "litert-torch converts static shapes only. Leave out dynamic_shapes()."
            )
        inputs = example.copy()
        # Without x64, the converter would narrow int64 inputs to int32.
        with torch.no_grad():
            converted = litert_torch.convert(model, inputs.args, inputs.kwargs, enable_x64=True)
        converted.export(str(self._path))

    def _quantize(self, job: Job, scheme: str) -> None:
        from ai_edge_quantizer import quantizer, recipe

        names = self._model.inputs
        tool, ranges = (
            quantizer.Quantizer(str(self._path), getattr(recipe, _RECIPES[scheme])()),
            None,
        )
        if tool.need_calibration:
            feeds = (self.feeds_for(sample, []) for sample in job.traced.samples[1:])
            samples: Any = [{name: feed[n].numpy() for n, name in names.items()} for feed in feeds]
            ranges = tool.calibrate({"serving_default": samples})
        self._path = job.folder / "quantized.tflite"
        self._path.write_bytes(tool.quantize(ranges).quantized_model)


@contextlib.contextmanager
def _failing(tool: str) -> Iterator[None]:
    try:
        # Both print their progress.
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            yield
    except NumgapError:
        raise
    except Exception as error:
        raise TargetError(
            f"{tool} failed with {summarize(error)}\nWrite that step another way, or make the file "
            "yourself and give it with --against.",
            "build",
        ) from error
