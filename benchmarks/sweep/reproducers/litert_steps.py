"""Converts a model with litert-torch, and runs it on LiteRT's interpreter."""

import contextlib
import io
import tempfile
from pathlib import Path

import litert_torch
import torch
from ai_edge_litert.interpreter import Interpreter
from ai_edge_quantizer import quantizer


def run(model, calls, recipe=None):
    feeds = [{f"args_{n}": x.numpy() for n, x in enumerate(inputs)} for inputs in calls]
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        path = Path(folder, "model.tflite")
        litert_torch.convert(model, calls[0], enable_x64=True).export(str(path))
        data = path.read_bytes()
        if recipe:
            tool = quantizer.Quantizer(str(path), recipe)
            data = bytes(tool.quantize(tool.calibrate({"serving_default": feeds})).quantized_model)
    runner = Interpreter(model_content=data).get_signature_runner()
    [output] = runner.get_output_details().values()
    results = []
    for feed in feeds:
        for name, given in runner.get_input_details().items():
            if (scale := given["quantization"][0]) != 0:
                codes = (feed[name] / scale).round() + given["quantization"][1]
                feed[name] = codes.clip(-128, 127).astype("int8")
        [result], (scale, point) = (
            map(torch.as_tensor, runner(**feed).values()),
            output["quantization"],
        )
        results.append((result.float() - point) * scale if scale else result)
    return results
