"""A verdict claims only what was checked: what the user runs, and its worst output."""

import copy

import pytest
import torch
from closed_back_ends import Stored
from support import Composed, line_of, quick_quantizer
from torch import nn

import numgap
from numgap.errors import TargetError


def snr_db(right, seen):
    return (20 * torch.log10(right.float().norm() / (seen.float() - right).norm())).item()


def scaled_product(model, x):
    return torch.addmm(model.linear.bias, x, model.linear.weight, alpha=0.1)


@pytest.mark.parametrize("target", ["fp16", "inductor"])
def test_the_reference_takes_the_attention_fast_path(target):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model = Composed(
        lambda m, x, mask: m.encoder(x, src_key_padding_mask=mask),
        encoder=nn.TransformerEncoder(layer, 1),
    )
    inputs = torch.randn(2, 5, 16), torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.no_grad():
        right = model(*inputs)
        if target == "fp16":
            seen = copy.deepcopy(model).half()(inputs[0].half(), inputs[1])
        else:
            seen = torch.compile(model)(*inputs)
    result = numgap.compare(model, inputs, target=target)
    assert min(result.snr_db, 100) == pytest.approx(min(snr_db(right, seen), 100), abs=0.5)
    assert result.passes() == (snr_db(right, seen) > 40)


def test_a_model_that_is_compiled_already_keeps_its_options():
    model, x = Composed(lambda m, x: x.bfloat16().float() * 3), torch.randn(64)
    assert numgap.compare(torch.compile(model), x, target="inductor").verdict == "fault"
    careful = torch.compile(model, options={"emulate_precision_casts": True}, dynamic=False)
    assert numgap.compare(careful, x, target="inductor").verdict == "match"


def test_casts_in_a_mixed_models_code_do_not_reach_the_reference():
    model = Composed(
        lambda m, x: m.last(m.wide(x.float()).half()),
        wide=nn.Linear(16, 16),
        last=nn.Linear(16, 4).half(),
    )
    x = torch.randn(8, 16).half()
    with torch.no_grad():
        truth = snr_db(copy.deepcopy(model.last).float()(model.wide(x.float())), model(x))
    result = numgap.compare(model, x, target="fp16")
    assert result.passes() and result.snr_db == pytest.approx(truth, abs=0.1)


def test_a_bar_on_a_model_that_torchao_has_quantized_is_inconclusive():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model, x = nn.Sequential(nn.Linear(32, 32)).eval(), torch.randn(4, 32)
    quantize_(model, Int8WeightOnlyConfig())
    assert numgap.compare(model, x, target="inductor").passes()
    result = numgap.compare(model, x, target="inductor", min_snr=40)
    assert result.verdict == "inconclusive" and "float model" in result.unchecked[0]
    assert not numgap.fix(model, x, target="inductor", min_snr=40).repaired


def test_a_closed_target_that_loses_a_write_to_an_input():
    class Copying(Stored):
        def call(self, module, args, kwargs):
            return module(*(x.clone() for x in args))

    def forward(model, x, cache):
        cache[:, 1] = x
        return cache.sum(1)

    inputs = torch.randn(1, 4), torch.randn(1, 3, 4)
    assert numgap.compare(Composed(forward), inputs, target=Stored).verdict == "match"
    result = numgap.compare(Composed(forward), inputs, target=Copying)
    assert result.verdict == "fault"
    assert result.findings[0].lines[0].line == line_of(forward, "cache[:, 1] =")


def test_one_wrong_boolean_among_many_is_no_match():
    x = torch.full((1000, 1000), 2.0) + torch.rand(1000, 1000)
    x[0, 0] = 1.001
    result = numgap.compare(Composed(lambda m, x: x > 1), x, target="bf16")
    assert result.verdict != "match"
    assert (result.outputs[0].wrong, result.outputs[0].count) == (1, 10**6)


def test_fix_holds_the_small_output_to_the_bar():
    middle = nn.Linear(16, 32)
    middle.bias.data[0] = 150
    model = Composed(
        lambda m, x: (m.box(x) * 2000 + 3000, m.scores(m.middle(x))),
        box=nn.Linear(16, 4),
        middle=middle,
        scores=nn.Linear(32, 4),
    )
    model.scores.weight.data[:, 0] = 0
    x = torch.randn(64, 16)
    repair = numgap.fix(model, x, target="xnnpack", quantize="int8", min_snr=30)
    assert repair.repaired and repair.before_snr_db < 20 and repair.changes
    rerun = numgap.compare(model, x, target="xnnpack", recipe=repair.recipe)
    assert min(output.snr_db for output in rerun.outputs) >= 30


def test_a_bar_that_only_the_searchs_samples_meet_is_held_on_all_the_data():
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4)).eval()
    data = torch.randn(100, 16)
    data[51] *= 8
    options = {"target": "xnnpack", "quantizer": quick_quantizer(), "data": data}
    assert numgap.compare(model, data[:1], **options).snr_db < 25
    repair = numgap.fix(model, data[:1], min_snr=25, **options)
    assert repair.repaired and repair.changes
    assert numgap.compare(model, data[:1], recipe=repair.recipe, **options).snr_db >= 25


def test_a_ruined_output_is_not_repaired():
    def forward(model, x):
        return (x + 1000) - 1000

    class Rough(Stored):
        precision = "bfloat16"

        def call(self, module, args, kwargs):
            return module(*(x.bfloat16() for x in args)).float()

    repair = numgap.fix(Composed(forward), torch.randn(4, 8), target=Rough)
    assert repair.after_snr_db < 10 and not repair.repaired


def test_a_lowering_error_names_the_models_line():
    def forward(model, x):
        y = x.relu()
        return torch.linalg.matrix_exp(y) + 1

    with pytest.raises(TargetError) as caught:
        numgap.compare(Composed(forward), torch.randn(4, 4), target="xnnpack")
    assert f"test_verdicts.py:{line_of(forward, 'matrix_exp')}" in str(caught.value)


def test_within_a_site_the_guilty_operators_line_comes_first():
    def forward(model, x):
        y = x.transpose(0, 1)
        y = y.reshape(4, 8)
        return scaled_product(model, y)

    result = numgap.compare(
        Composed(forward, linear=nn.Linear(8, 8)), torch.randn(8, 4), target="xnnpack"
    )
    assert result.findings[0].lines[0].line == line_of(scaled_product, "addmm")


def test_a_branch_on_being_compiled_is_the_models_fault():
    def forward(model, x):
        if torch.compiler.is_compiling():
            return x.relu()
        return nn.functional.gelu(x)

    [finding] = numgap.compare(Composed(forward), torch.randn(4, 8), target="inductor").findings
    assert (finding.cause, finding.fault) == ("frozen_branch", True)
    assert finding.lines[0].line == line_of(forward, "is_compiling")


def test_code_that_only_the_narrow_model_runs_gets_its_line():
    def forward(model, x):
        y = model.linear(x)
        return y if y.dtype is torch.float32 else y.clamp(-1, 1)

    model = Composed(forward, linear=nn.Linear(8, 8))
    first = numgap.compare(model, torch.randn(16, 8) * 3, target="fp16").findings[0]
    assert first.lines[0].line == line_of(forward, "clamp") and "only in" in first.explanation


def test_indices_in_eight_bits_count_by_how_many_are_wrong():
    def nearest(x):
        return (x - torch.arange(150.0)).abs().argmin(-1).to(torch.uint8)

    x = torch.rand(512, 1) * 150
    result = numgap.compare(Composed(lambda m, x: nearest(x)), x, target="bf16")
    assert result.outputs[0].wrong == (nearest(x) != nearest(x.bfloat16())).sum() > 20
    assert not result.passes(30)


def test_large_indices_in_sixteen_bits_that_are_all_off_by_one():
    def forward(model, x):
        return (x.argmax(-1) + torch.onnx.is_in_onnx_export()).short()

    x = torch.rand(64, 30000)
    assert numgap.compare(Composed(forward), x, target="onnxruntime").verdict == "fault"


@pytest.mark.parametrize(("target", "verdict"), [("onnxruntime", "match"), ("fp16", "precision")])
def test_an_output_that_is_only_rounding_noise_is_not_ruined(target, verdict):
    model = Composed(lambda m, x: (y := m.norm(x), y.mean(-1)), norm=nn.LayerNorm(64))
    result = numgap.compare(model, torch.randn(8, 64), target=target)
    assert result.verdict == verdict and result.passes(50)


def test_a_small_output_that_is_no_noise_is_still_ruined():
    model = Composed(lambda m, x: (x + 1, x * 1e-9))
    assert not numgap.compare(model, torch.randn(8, 64), target="fp16").passes()


def test_integer_weights_in_a_buffer_are_a_quantized_model():
    codes = nn.Buffer(torch.randint(-7, 8, (8, 8), dtype=torch.int8))
    model = Composed(lambda m, x: x @ m.codes.to(x.dtype), codes=codes)
    result = numgap.compare(model, torch.randn(4, 8), target="fp16", min_snr=40)
    assert result.verdict == "inconclusive"


def test_an_overflow_behind_nan_to_num_owns_the_error():
    model, x = Composed(lambda m, x: (x + x).nan_to_num()), torch.randn(64) * 3e3
    x[0] = -4e4
    [finding] = numgap.compare(model, x, target="fp16").findings
    assert finding.cause == "overflow" and finding.share == pytest.approx(1, abs=0.05)
