"""How users of ExecuTorch's own back ends quantize and lower, as source for a reproducer."""

from numgap.targets.base import StockCode

_XNNPACK_QUANTIZER = """\
def quantizer():
    from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
        XNNPACKQuantizer,
        get_symmetric_quantization_config,
    )

    config = get_symmetric_quantization_config(is_per_channel=True{dynamic})
    return XNNPACKQuantizer().set_global(config)"""
_QUANTIZERS = {
    "int8": _XNNPACK_QUANTIZER.format(dynamic=""),
    "int8-dynamic": _XNNPACK_QUANTIZER.format(dynamic=", is_dynamic=True"),
}
_PORTABLE = """\
def lower(exported):
    from executorch.exir import to_edge_transform_and_lower

    return to_edge_transform_and_lower(exported)"""
_XNNPACK = """\
def lower(exported):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import (
        XnnpackPartitioner,
    )
    from executorch.exir import to_edge_transform_and_lower

    return to_edge_transform_and_lower(exported, partitioner=[XnnpackPartitioner()])"""
_OPENVINO = """\
def lower(exported):
    from executorch.backends.openvino.partitioner import OpenvinoPartitioner
    from executorch.exir import to_edge_transform_and_lower
    from executorch.exir.backend.compile_spec_schema import CompileSpec

    partitioner = OpenvinoPartitioner([CompileSpec("device", b"CPU")])
    return to_edge_transform_and_lower(exported, partitioner=[partitioner])"""
_OPENVINO_QUANTIZER = """\
def quantizer():
    from executorch.backends.openvino.quantizer import OpenVINOQuantizer

    return OpenVINOQuantizer()"""
_COREML_QUANTIZER = """\
def quantizer():
    from coremltools.optimize.torch import quantization
    from executorch.backends.apple.coreml.quantizer import CoreMLQuantizer

    layers = quantization.ModuleLinearQuantizerConfig(
        quantization_scheme="symmetric",
        activation_dtype=torch.quint8,
        weight_dtype=torch.qint8,
        weight_per_channel=True,
    )
    return CoreMLQuantizer(quantization.LinearQuantizerConfig(global_config=layers))"""

PORTABLE = StockCode("ExecuTorch", _PORTABLE, _QUANTIZERS)
XNNPACK = StockCode("ExecuTorch's XNNPACK delegate", _XNNPACK, _QUANTIZERS)
OPENVINO = StockCode(
    "ExecuTorch's OpenVINO delegate", _OPENVINO, {"int8": _OPENVINO_QUANTIZER}, hides_formats=True
)
COREML = StockCode("ExecuTorch's Core ML delegate", quantizers={"int8": _COREML_QUANTIZER})
