"""What a user runs without numgap: quantize, lower and run a model file on XNNPACK."""

import runpy
import sys

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

file = runpy.run_path(sys.argv[1])
model, inputs = file["build"]()
prepared = prepare_pt2e(torch.export.export(model, inputs).module(), file["quantizer"]())
prepared(*inputs)
exported = torch.export.export(convert_pt2e(prepared), inputs)
built = to_edge_transform_and_lower(exported, partitioner=[XnnpackPartitioner()]).to_executorch()
outputs = Runtime.get().load_program(built.buffer).load_method("forward").execute(inputs)
print(outputs[0].shape)
