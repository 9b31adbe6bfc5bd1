"""What a format cannot explain is never rounding, and a format that the user chose is no fault."""

import onnxruntime
import pytest
import torch
from closed_back_ends import Rewriting
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
from support import Composed, compare_case
from torch import nn

import numgap
from numgap.targets import ClosedTarget

aten = torch.ops.aten


def perceptron():
    layers = nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 16)
    return nn.Sequential(*layers).eval()


def faults(result):
    return [finding.module for finding in result.findings if finding.fault]


class Half(Rewriting):
    precision = "float16"

    def call(self, module, args, kwargs):
        return super().call(module.half(), [x.half() for x in args], kwargs)


@pytest.mark.parametrize("offset", [0, 10])
def test_one_wrong_element_on_a_float16_target(offset):
    def tanh(x):
        y = x.tanh()
        y[5, 7] += offset
        return y

    result = numgap.compare(
        perceptron(), torch.randn(4096, 64), target=Half(aten.tanh.default, tanh)
    )
    assert faults(result) == (["3"] if offset else [])


def sum_in_turn(x):
    """Adds in float16, and saturates as Qualcomm's kernels do."""
    total = torch.zeros(len(x), dtype=x.dtype)
    for column in x.T:
        total = (total + column).clamp(max=65504)
    return total


@pytest.mark.parametrize(
    ("size", "cause", "words"),
    [
        (1, "rounding", "adds its 16,384 terms in float16"),
        (30, "overflow", "adds 16,384 terms, whose sum reaches 1.47e+07"),
    ],
)
def test_a_long_norm_is_blamed_on_its_sum_in_the_sample_that_loses(size, cause, words):
    model, x = Composed(lambda m, x: x.norm(dim=1)), torch.randn(2, 16384)
    x *= 128 / x.norm(dim=1, keepdim=True)
    target = Half(aten.linalg_vector_norm.default, lambda x, *_: sum_in_turn(x * x).sqrt())
    samples = [(torch.eye(2, 16384),), (x * size,)]
    first = numgap.compare(model, samples[0], samples=samples, target=target).findings[0]
    assert (first.cause, first.fault) == (cause, False)
    assert words in first.explanation


def test_a_loss_that_the_results_step_cannot_explain_is_not_blamed_on_it():
    def in_one_pass(x, shape, *_):
        mean = x.mean(-1, keepdim=True)
        return (x - mean) / ((x * x).mean(-1, keepdim=True) - mean * mean).sqrt()

    model = Composed(lambda m, x: nn.functional.layer_norm(x, [64]))
    x = (torch.randn(32, 64) + 12).half().float()
    result = numgap.compare(model, x, target=Half(aten.layer_norm.default, in_one_pass))
    assert result.verdict == "precision" and result.snr_db < 40
    assert "rounds its inner steps" in result.findings[0].explanation


def test_a_long_norm_that_sums_in_float32_is_not_blamed_on_its_sum():
    model, x = Composed(lambda m, x: x.norm(dim=1)), torch.randn(64, 16384) * 30
    result = numgap.compare(model, x, target="fp16")
    assert not any(f.cause == "overflow" or "terms" in f.explanation for f in result.findings)
    assert result.findings


def test_nearest_sampling_between_two_pixels_may_round_either_way():
    model = Composed(
        lambda m, x, grid: nn.functional.grid_sample(x, grid, "nearest", "zeros", True)
    )
    inputs = torch.randn(1, 3, 8, 8), torch.randn(1, 6, 6, 2) * 1e-4
    assert numgap.compare(model, inputs, target="bf16").verdict == "precision"


def test_float64_constants_on_onnx_runtime_are_no_fault():
    x = torch.randn(8, 8, dtype=torch.float64)
    assert (
        numgap.compare(Composed(lambda m, x: x * 0.1), x, target="onnxruntime").verdict == "match"
    )


class DynamicInt8(ClosedTarget):
    name = "ort-dynamic"

    def __init__(self, per_channel):
        self.per_channel = per_channel

    def compile(self, exported, folder):
        from onnxruntime.quantization import quantize_dynamic

        model = torch.onnx.export(exported, verbose=False).model_proto
        del model.graph.value_info[:]
        quantize_dynamic(model, folder / "model.onnx", per_channel=self.per_channel)

    def execute(self, folder, samples):
        # Or the products saturate on x86 without VNNI, which is a fault.
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.x64quantprecision", "1")
        session = onnxruntime.InferenceSession(folder / "model.onnx", options)
        names = [each.name for each in session.get_inputs()]
        feeds = (zip(names, sample, strict=True) for sample in samples)
        return [session.run(None, {name: x.numpy() for name, x in feed}) for feed in feeds]


@pytest.mark.parametrize("per_channel", [False, True])
def test_onnx_runtimes_dynamic_quantization_is_no_fault(per_channel):
    result = numgap.compare(perceptron(), torch.randn(2, 8, 64), target=DynamicInt8(per_channel))
    assert result.verdict == "precision" and result.passes()
    assert "int8 weights" in result.findings[0].explanation


def tf32(tensor):
    return ((tensor.view(torch.int32) + 4096) >> 13 << 13).view(torch.float32)


@pytest.mark.parametrize("gain", [1, 1.02])
def test_simulated_tf32_convolutions_are_no_fault_and_hide_none(gain):
    def convolve(x, weight, *rest):
        return aten.conv2d(tf32(x), tf32(weight), *rest) * (gain if len(weight) == 4 else 1)

    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 4, 3)).eval()
    target = Rewriting(aten.conv2d.default, convolve)
    result = numgap.compare(model, torch.randn(1, 3, 16, 16), target=target)
    assert faults(result) == ([] if gain == 1 else ["2"])
    assert gain != 1 or "TF32" in result.findings[0].explanation


class Changing(xnnpack.XNNPACKQuantizer):
    def __init__(self, change):
        super().__init__()
        self.change = change
        self.set_global(xnnpack.get_symmetric_quantization_config(is_per_channel=True))

    def transform_for_annotation(self, model):
        self.change({name: weight.data for name, weight in model.named_parameters()})
        return super().transform_for_annotation(model)


def equalize(weights):
    scale = torch.linspace(0.5, 2, 64)
    weights["0.weight"] *= scale[:, None]
    weights["0.bias"] *= scale
    weights["2.weight"] /= scale


def correct_bias(weights):
    weights["2.bias"] += 1e-3 * torch.randn(64)


def forget_the_second_half(weights):
    weights["0.weight"] *= torch.linspace(0.5, 2, 64)[:, None]


@pytest.mark.parametrize("change", [equalize, correct_bias, forget_the_second_half])
def test_a_quantizer_may_change_weights_if_the_model_stays_the_same(change):
    model, x = perceptron(), torch.randn(32, 64)
    result = numgap.compare(model, x, target="xnnpack", quantizer=Changing(change))
    if change is forget_the_second_half:
        assert faults(result) == ["0"]
    else:
        assert result.verdict == "precision" and result.passes(25)


@pytest.mark.parametrize(("size", "verdict"), [(1e-7, "fault"), (1.0, "match")])
def test_log1p_must_keep_digits_near_zero(size, verdict):
    target = Rewriting(aten.log1p.default, lambda x: (1 + x).log())
    model = Composed(lambda m, x: x.log1p())
    assert numgap.compare(model, torch.rand(8, 8) * size, target=target).verdict == verdict


@pytest.mark.parametrize("keepdim", [False, True])
@pytest.mark.parametrize("dim", [None, 1])
def test_another_choice_among_exact_ties_is_not_called_rounding(dim, keepdim):
    def last_of_ties(x, dim=None, keepdim=False):
        if dim is None:
            return x.numel() - 1 - x.flip(0, 1).argmax(None, keepdim)
        return x.shape[dim] - 1 - x.flip(dim).argmax(dim, keepdim)

    x, target = torch.randn(6, 8).sign(), Rewriting(aten.argmax.default, last_of_ties)
    result = numgap.compare(Composed(lambda m, x: x.argmax(dim, keepdim)), x, target=target)
    assert result.verdict != "match" and result.findings[0].cause == "ties"
    if dim and keepdim:
        harmless = Composed(lambda m, x: x.gather(1, x.argmax(1, True)))
        assert numgap.compare(harmless, x, target=target).verdict == "match"


def test_indices_that_lie_outside_the_tensor_are_a_fault_and_no_tie():
    target = Rewriting(aten.argmax.default, lambda x, dim: x.argmax(dim) + 100)
    result = numgap.compare(Composed(lambda m, x: x.argmax(1)), torch.randn(6, 8), target=target)
    assert result.verdict == "fault" and result.findings[0].cause != "ties"


def test_a_hidden_overflow_owns_the_error():
    assert compare_case("verdicts/negative_overflow", "fp16").findings[0].share > 0.9


def test_a_dropped_cast_is_explained_the_right_way_round():
    [finding] = compare_case("verdicts/inductor_cast_round_trip", "inductor").findings
    assert "Eager mode rounds here, and the target does not" in finding.explanation


@pytest.mark.parametrize(
    ("name", "target", "words"),
    [
        ("error_through_item", "fp16", "cancel"),
        ("bf16_router_bias", "bf16", "topk"),
        ("fp16_normalize_zero_pixels", "fp16", "0/0"),
    ],
)
def test_the_explanation_names_what_magnifies_the_rounding(name, target, words):
    assert words in compare_case(f"verdicts/{name}", target).findings[0].explanation
