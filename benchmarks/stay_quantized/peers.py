"""NNCF and torchao's HQQ, as their documentation advises. Each returns a function of a sample."""

import copy

import nncf
import openvino
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime
from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_


def on_executorch(program):
    method = Runtime.get().load_program(program).load_method("forward")
    return lambda *inputs: method.execute(inputs)[0].clone()


def nncf_int8(model, calibration, *, is_transformer=False, max_drop=None):
    """On OpenVINO, NNCF's own runtime. With `max_drop`, its accuracy control takes layers out."""
    converted = openvino.convert_model(model, example_input=calibration[0])
    data = nncf.Dataset([inputs[0].numpy() for inputs in calibration])
    options = {"preset": nncf.QuantizationPreset.MIXED, "subset_size": len(calibration)}
    options |= {"model_type": nncf.ModelType.TRANSFORMER} if is_transformer else {}
    if max_drop is None:
        quantized = nncf.quantize(converted, data, **options)
    else:
        with torch.no_grad():
            labelled = [(x.numpy(), int(model(x).argmax())) for (x,) in calibration]

        def agreement(compiled, items):
            hits = [float(compiled(x)[0].argmax() == label) for x, label in items]
            return sum(hits) / len(hits), None

        checking = nncf.Dataset(labelled, lambda item: item[0])
        quantized = nncf.quantize_with_accuracy_control(
            converted, data, checking, agreement, max_drop=max_drop, **options
        )
    compiled = openvino.compile_model(quantized, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    layers = [op for op in quantized.get_ops() if op.get_type_name() in _LAYERS]
    weighted = [op for op in layers if _is_constant(op.input_value(1).get_node())]
    rounded = sum(_is_rounded(op.input_value(0).get_node()) for op in weighted)
    note = f"{rounded} of {len(weighted)} layers in int8"
    return (lambda x: torch.from_numpy(compiled(x.numpy())[0].copy())), note


_LAYERS = ("Convolution", "GroupConvolution", "MatMul")
_PASSING = (
    "Reshape",
    "Transpose",
    "ReduceMean",
    "Squeeze",
    "MaxPool",
    "AvgPool",
    "AdaptiveAvgPool",
)


def _is_constant(node):
    sources = [value.get_node() for value in node.input_values()]
    return node.get_type_name() != "Parameter" and all(map(_is_constant, sources))


def _is_rounded(node):
    kind = node.get_type_name()
    return kind == "FakeQuantize" or (
        kind in _PASSING and _is_rounded(node.input_value(0).get_node())
    )


def hqq_int4(model, example):
    """The default of ExecuTorch's Llama export, on XNNPACK. Also returns the file's size."""
    model = _untied(model)
    config = Int8DynamicActivationIntxWeightConfig(
        torch.int4, PerGroup(32), intx_choose_qparams_algorithm="hqq_scale_only"
    )
    quantize_(model, config)
    with torch.no_grad():
        exported = torch.export.export(model, example)
        program = to_edge_transform_and_lower(exported, partitioner=[XnnpackPartitioner()])
    data = program.to_executorch().buffer
    return on_executorch(data), len(data)


def nncf_awq(model, calibration):
    """It runs in PyTorch with float activations: XNNPACK refuses its negative scales."""
    return nncf.compress_weights(
        _untied(model),
        mode=nncf.CompressWeightsMode.INT4_SYM,
        group_size=32,
        all_layers=True,
        awq=True,
        scale_estimation=True,
        dataset=nncf.Dataset([inputs[0] for inputs in calibration]),
        subset_size=len(calibration),
        ignored_scope=nncf.IgnoredScope(types=["embedding"], validate=False),
    )


def _untied(model):
    model = copy.deepcopy(model)
    head = model.lm.get_output_embeddings()
    head.weight = torch.nn.Parameter(head.weight.detach().clone())
    return model
