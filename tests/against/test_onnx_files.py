"""ONNX files that were made without numgap, on ONNX Runtime."""

import huggingface_hub
import onnx
import onnxruntime
import pytest
import torch
from onnxruntime import quantization
from torch import nn

import numgap
from numgap.targets.onnx.integer_kernels import saturation_test

IMAGE = torch.randn(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))
UNSIGNED = {"weight_type": quantization.QuantType.QUInt8}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.norm = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8)
        self.mix, self.head = nn.Linear(64, 32), nn.Linear(32, 32)
        self.norm.weight.data.uniform_(-2, 2)
        self.eval()

    def forward(self, image):
        return self.head(self.mix(self.norm(self.conv(image)).relu().flatten(2)).tanh())


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.feeds = iter([{"x": IMAGE.numpy()}])

    def get_next(self):
        return next(self.feeds, None)


def exported(model, path):
    torch.onnx.export(model, (IMAGE,), path, input_names=["x"], dynamo=False)
    return path


def quantized(source, form):
    path = source.with_name(f"{form}.onnx")
    if form == "dynamic":
        quantization.quantize_dynamic(source, path, **UNSIGNED)
    else:
        how = {
            "quant_format": quantization.QuantFormat[form],
            "per_channel": True,
            "reduce_range": True,
        }
        unsigned = {"activation_type": quantization.QuantType.QUInt8, **UNSIGNED}
        quantization.quantize_static(source, path, Calibration(), **how, **unsigned)
    return path


@torch.no_grad()
def plain_snr(path):
    [seen] = onnxruntime.InferenceSession(path).run(None, {"x": IMAGE.numpy()})
    return 20 * (Net()(IMAGE).norm() / (torch.tensor(seen) - Net()(IMAGE)).norm()).log10().item()


def test_a_file_with_external_data_and_no_names_matches_and_is_left_alone(tmp_path):
    model = onnx.load(exported(Net(), tmp_path / "net.onnx"))
    for node in model.graph.node:
        node.name = ""
    onnx.save(
        model, tmp_path / "net.onnx", save_as_external_data=True, location="w", size_threshold=0
    )
    result = numgap.compare(Net(), IMAGE, against=tmp_path / "net.onnx")
    assert (result.verdict, result.matched.layers) == ("match", 3)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["net.onnx", "w"]
    (tmp_path / "w").unlink()
    with pytest.raises(numgap.InputError, match="external data beside it"):
        numgap.compare(Net(), IMAGE, against=tmp_path / "net.onnx")


@pytest.mark.parametrize("form", ["dynamic", "QDQ", "QOperator"])
def test_integers_are_rounding_with_shares_and_hide_no_wrong_weight(form, tmp_path):
    path = quantized(exported(Net(), tmp_path / "net.onnx"), form)
    result = numgap.compare(Net(), IMAGE, against=path)
    assert (result.verdict, result.snr_db) == (
        "precision",
        pytest.approx(plain_snr(path), abs=0.01),
    )
    assert {s.module for s in result.sites if s.kind == "weight"} >= {"conv", "mix", "head"}
    assert sum(site.share for site in result.sites) == pytest.approx(1, abs=0.05)
    names = {node.name for node in onnx.load(tmp_path / "net.onnx").graph.node}
    assert result.nodes_to_exclude and set(result.nodes_to_exclude) <= names
    other = Net()
    other.head.weight.data = other.head.weight.data.T.contiguous()
    [finding] = [f for f in numgap.compare(other, IMAGE, against=path).findings if f.fault]
    assert (finding.module, finding.cause) == ("head", "weights")


def test_a_bias_that_an_outlier_makes_coarse_is_blamed_and_its_node_excluded(tmp_path):
    model = Net()
    model.mix.bias.data[3] = -90
    source, path = exported(model, tmp_path / "net.onnx"), tmp_path / "int8.onnx"
    quantization.quantize_static(source, path, Calibration(), nodes_to_exclude=["/mix/MatMul"])
    result = numgap.compare(model, IMAGE, against=path)
    [finding] = [each for each in result.findings if each.site == "mix.bias:weight"]
    assert finding.explanation.startswith("The bias is rounded to int8")
    assert "/mix/Add" in result.nodes_to_exclude


class Residual(nn.Module):
    """With `factors`, it is the same function, whose stream has rescaled channels."""

    def __init__(self, factors=None):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.up = nn.Linear(192, 32), nn.Linear(32, 64)
        self.down, self.head = nn.Linear(64, 32), nn.Linear(32, 16)
        if factors is not None:
            for writer in (self.stem, self.down):
                writer.weight.data *= factors[:, None]
                writer.bias.data *= factors
            for reader in (self.up, self.head):
                reader.weight.data /= factors

    def forward(self, image):
        stream = self.stem(image.flatten(1))
        return self.head(stream + self.down(self.up(stream).tanh()))


@pytest.mark.parametrize("form", ["dynamic", "QDQ", "QOperator"])
@pytest.mark.parametrize("decades", [0.013, 0.07, 0.3])
def test_equalized_channels_are_no_fault_unless_their_factors_stay(form, decades, tmp_path):
    other = Residual(torch.logspace(-decades, decades, 32))
    path = quantized(exported(other, tmp_path / "net.onnx"), form)
    result = numgap.compare(Residual(), IMAGE, against=path)
    assert result.verdict == "precision"
    assert all(-0.1 < site.share < 1.1 and site.accumulated.snr_db > 25 for site in result.sites)
    if decades > 0.05:
        other.stem = Residual().stem
        path = quantized(exported(other, tmp_path / "net.onnx"), form)
        assert numgap.compare(Residual(), IMAGE, against=path).verdict == "fault"


@pytest.mark.parametrize("form", ["dynamic", "QOperator"])
def test_signed_weights_are_a_fault_only_where_the_processor_saturates(form, tmp_path):
    source, path = exported(Net(), tmp_path / "net.onnx"), tmp_path / "signed.onnx"
    if form == "dynamic":
        quantization.quantize_dynamic(
            source, path, op_types_to_quantize=["MatMul"], per_channel=True
        )
    else:
        how = {"quant_format": quantization.QuantFormat.QOperator, "per_channel": True}
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(source, path, Calibration(), activation_type=unsigned, **how)
    model, right = saturation_test(tmp_path / "saturation.onnx")
    saturates = onnxruntime.InferenceSession(model.path).run(None, {})[0].min() != right
    faults = [f for f in numgap.compare(Net(), IMAGE, against=path).findings if f.fault]
    assert bool(faults) == saturates and all("without VNNI" in f.explanation for f in faults)


def test_a_float16_file_whose_nodes_are_out_of_order_is_rounding(tmp_path):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    model = onnx.load(exported(Net(), tmp_path / "net.onnx"))
    onnx.save(convert_float_to_float16(model, keep_io_types=True), tmp_path / "half.onnx")
    result = numgap.compare(Net(), IMAGE, against=tmp_path / "half.onnx")
    assert (result.verdict, result.matched.layers) == ("precision", 3)


def test_four_bit_blocks_are_a_rounded_weight(tmp_path):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(
        onnx.load(exported(Net(), tmp_path / "net.onnx")), block_size=16
    )
    quantizer.process()
    onnx.save(quantizer.model.model, tmp_path / "int4.onnx")
    result = numgap.compare(Net(), IMAGE, against=tmp_path / "int4.onnx")
    assert result.verdict == "precision" and "rounded to int4" in result.findings[0].explanation
    assert sum(s.share for s in result.sites if s.kind == "weight") == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("scheme", ["int8", "int8-dynamic"])
def test_the_target_quantizes_with_onnx_runtimes_own_quantizer(scheme):
    result = numgap.compare(Net(), IMAGE, target="onnxruntime", quantize=scheme)
    assert (result.target, result.quantize, result.verdict) == ("onnxruntime", scheme, "precision")
    assert 30 < result.snr_db < 60 and result.nodes_to_exclude
    assert result.against is None and result.findings[0].other is None


def test_files_that_do_not_fit_are_refused(tmp_path):
    path = exported(Net(), tmp_path / "net.onnx")
    with pytest.raises(numgap.InputError, match=r"in the shape \[4, 3, 8, 8\]"):
        numgap.compare(Net(), IMAGE[:1], against=path)
    stranger = nn.Sequential(nn.Conv2d(3, 8, (1, 5)), nn.Flatten(2))
    with pytest.raises(numgap.InputError, match="None of the other side's tensors"):
        numgap.compare(stranger, IMAGE, against=path)
    for content in (b"", b"version https://git-lfs", path.read_bytes()[:-900]):
        path.write_bytes(content)
        with pytest.raises(numgap.InputError, match="Give a whole ONNX file"):
            numgap.compare(Net(), IMAGE, against=path)


@pytest.mark.pretrained
def test_minilm_as_another_exporter_quantized_it(tmp_path):
    path = huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    model = "hf:sentence-transformers/all-MiniLM-L6-v2"
    result = numgap.compare(model, against=path, data=["The ferry leaves the harbour at dawn."])
    assert (result.verdict, result.matched.layers) == ("precision", 36)
    assert sum(s.kind == "weight" and s.ops == ["aten.linear"] for s in result.sites) == 36
    assert sum(site.share for site in result.sites) == pytest.approx(1, abs=0.05)
