"""What a user runs without numgap: build MODEL for TARGET in float, run it, and print the error."""

import runpy
import sys

import torch


def executorch(model, inputs, partitioners, runs=True):
    from executorch.exir import to_edge_transform_and_lower

    exported = torch.export.export(model, inputs)
    program = to_edge_transform_and_lower(exported, partitioner=partitioners).to_executorch()
    buffer = program.buffer
    if not runs:
        return None
    from executorch.runtime import Runtime

    loaded = Runtime.get().load_program(buffer)
    return loaded.load_method("forward").execute(list(inputs))[0]


def portable(model, inputs):
    return executorch(model, inputs, [])


def xnnpack(model, inputs):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    return executorch(model, inputs, [XnnpackPartitioner()])


def coreml(model, inputs):
    from executorch.backends.apple.coreml.partition import CoreMLPartitioner

    return executorch(model, inputs, [CoreMLPartitioner()], runs=sys.platform == "darwin")


def openvino(model, inputs):
    sys.modules["openvino_telemetry"] = None
    from executorch.backends.openvino.partitioner import OpenvinoPartitioner
    from executorch.exir.backend.compile_spec_schema import CompileSpec

    return executorch(model, inputs, [OpenvinoPartitioner([CompileSpec("device", b"CPU")])])


def onnxruntime(model, inputs):
    return torch.onnx.export(model, inputs, verbose=False)(*inputs)[0]


def inductor(model, inputs):
    return torch.compile(model)(*inputs)


def cast(model, inputs, dtype):
    return model.to(dtype)(*(x.to(dtype) if x.is_floating_point() else x for x in inputs))


def fp16(model, inputs):
    return cast(model, inputs, torch.float16)


def bf16(model, inputs):
    return cast(model, inputs, torch.bfloat16)


if __name__ == "__main__":
    path, target = sys.argv[1:]
    model, inputs = runpy.run_path(path)["build"]()
    with torch.no_grad():
        reference = model(*inputs)
        output = globals()[target](model, inputs)
    if output is not None:
        print((output - reference).abs().max().item())
