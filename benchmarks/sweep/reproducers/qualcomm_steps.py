"""Lowers a model with ExecuTorch's Qualcomm back end, and runs it on the emulator of the HTP."""

import ctypes
import importlib.resources
import os
import tempfile
from pathlib import Path

import torch
from executorch_steps import Runtime, quantized

_HOST = Path("lib", "x86_64-linux-clang")
# Without this variable, importing the back end would download the SDK.
if "QNN_SDK_ROOT" not in os.environ:
    _root = tempfile.TemporaryDirectory()
    os.environ["QNN_SDK_ROOT"] = _root.name
    Path(_root.name, "lib").mkdir()
    Path(_root.name, _HOST).symlink_to(importlib.resources.files("onnxruntime_qnn"))
for _name in ("libQnnHtp.so", "libQnnSystem.so"):
    ctypes.CDLL(str(Path(os.environ["QNN_SDK_ROOT"], _HOST, _name).resolve()))


def run(model, calls, formats=None):
    """`formats` is such as `8a8w`. Without it, the HTP computes in float16."""
    from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype
    from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
    from executorch.backends.qualcomm.utils import utils

    if formats:
        quantizer, by_channel = (
            QnnQuantizer(),
            {"is_conv_per_channel": True, "is_linear_per_channel": True},
        )
        quantizer.set_default_quant_config(QuantDtype[f"use_{formats}"], **by_channel)
        model = quantized(model, calls, quantizer)
    options = utils.generate_htp_compiler_spec(use_fp16=not formats)
    spec = utils.generate_qnn_executorch_compiler_spec(QcomChipset.SM8650, options)
    edge = utils.to_edge_transform_and_lower_to_qnn(
        torch.export.export(model, calls[0]), None, spec
    )
    program = Runtime.get().load_program(edge.to_executorch().buffer)
    method = program.load_method("forward")
    return [method.execute(inputs)[0].clone() for inputs in calls]
