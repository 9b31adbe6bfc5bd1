"""What a user runs without numgap: quantize, lower and run a model file on XNNPACK.

python benchmarks/plain_script.py MODEL [int8 | int8-dynamic | int4]
"""

import runpy
import sys

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime
from torchao import quantization
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e


def quantized(model, inputs, scheme):
    if scheme == "int4":
        groups = quantization.PerGroup(32)
        config = quantization.Int8DynamicActivationIntxWeightConfig(torch.int4, groups)
        quantization.quantize_(model, config)
        return model
    config = xnnpack.get_symmetric_quantization_config(True, is_dynamic=scheme == "int8-dynamic")
    quantizer = xnnpack.XNNPACKQuantizer().set_global(config) if scheme else file["quantizer"]()
    module = torch.export.export(model, inputs).module(check_guards=False)
    # As in numgap: tracing the patterns of batch norms takes seconds, needed or not.
    if not any("batch_norm" in str(node.target) for node in module.graph.nodes):
        patterns = quantizer.SUPPORTED_PATTERNS
        quantizer.SUPPORTED_PATTERNS = [each for each in patterns if "_bn" not in each.name]
    prepared = prepare_pt2e(module, quantizer)
    prepared(*inputs)
    return convert_pt2e(prepared)


file = runpy.run_path(sys.argv[1])
model, inputs = file["build"]()
with torch.no_grad():
    exported = torch.export.export(quantized(model, inputs, "".join(sys.argv[2:])), inputs)
built = to_edge_transform_and_lower(exported, partitioner=[XnnpackPartitioner()]).to_executorch()
outputs = Runtime.get().load_program(built.buffer).load_method("forward").execute(inputs)
print(outputs[0].shape)
