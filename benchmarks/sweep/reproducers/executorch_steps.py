"""Quantizes, lowers and runs a model with ExecuTorch's stock calls."""

import copy

import executorch.kernels.quantized  # noqa: F401
import torch
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime
from showing import eager
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e


def quantized(model, calls, quantizer, **options):
    buffers = copy.deepcopy(dict(model.named_buffers()))
    prepared = prepare_pt2e(torch.export.export(model, calls[0]).module(), quantizer)
    eager(prepared, calls)
    prepared.load_state_dict(buffers, strict=False)
    return convert_pt2e(prepared, **options)


def run(model, calls, *partitioners):
    exported = torch.export.export(model, calls[0])
    data = to_edge_transform_and_lower(exported, partitioner=list(partitioners)).to_executorch()
    method = Runtime.get().load_program(data.buffer).load_method("forward")
    return [method.execute(inputs)[0].clone() for inputs in calls]
