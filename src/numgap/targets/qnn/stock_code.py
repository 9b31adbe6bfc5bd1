"""How users of Qualcomm's back end quantize and lower, as source for a reproducer."""

from numgap.targets.base import StockCode

FORMATS = {"int8": "use_8a8w", "16a8w": "use_16a8w"}

_PREPARATION = '''\
def prepare():
    """Takes QNN_SDK_ROOT, or else the wheel onnxruntime-qnn, so that nothing is downloaded."""
    import ctypes
    import importlib.resources
    import os

    if "QNN_SDK_ROOT" not in os.environ:
        prepare.root = tempfile.TemporaryDirectory()
        os.environ["QNN_SDK_ROOT"] = prepare.root.name
        Path(prepare.root.name, "lib").mkdir()
        wheel = importlib.resources.files("onnxruntime_qnn")
        Path(prepare.root.name, "lib", "x86_64-linux-clang").symlink_to(wheel)
    folder = Path(os.environ["QNN_SDK_ROOT"], "lib", "x86_64-linux-clang")
    for name in ("libQnnHtp.so", "libQnnSystem.so"):
        ctypes.CDLL(str((folder / name).resolve()))'''
_LOWERING = """\
def lower(exported):
    from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
    from executorch.backends.qualcomm.utils import utils

    is_float = "quantize_per" not in str(exported.graph)
    options = utils.generate_htp_compiler_spec(use_fp16=is_float)
    spec = utils.generate_qnn_executorch_compiler_spec(QcomChipset.SM8650, options)
    return utils.to_edge_transform_and_lower_to_qnn(exported, None, spec)"""
_QUANTIZER = """\
def quantizer():
    from executorch.backends.qualcomm.quantizer import quantizer as qnn

    made = qnn.QnnQuantizer()
    made.set_default_quant_config(
        qnn.QuantDtype.{}, is_conv_per_channel=True, is_linear_per_channel=True
    )
    return made"""

STOCK_CODE = StockCode(
    "ExecuTorch's Qualcomm delegate",
    _LOWERING,
    {scheme: _QUANTIZER.format(name) for scheme, name in FORMATS.items()},
    _PREPARATION,
    hides_formats=True,
)
