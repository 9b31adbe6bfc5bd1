"""The targets fp16 and bf16."""

import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F
from support import Composed, compare_case, line_of
from torch import nn

import numgap


def with_layer(function):
    return Composed(function, layer=nn.Linear(8, 8))


@pytest.mark.parametrize(("target", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
@pytest.mark.parametrize("autocast", [False, True])
def test_the_figures_are_those_of_the_model_as_users_run_it(target, dtype, autocast):
    model = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.LayerNorm(32), nn.Linear(32, 4)).eval()
    x = torch.randn(16, 8)
    result = numgap.compare(model, x, target=target, autocast=autocast)
    assert model[0].weight.dtype == torch.float32
    with torch.no_grad():
        reference = model(x)
        with torch.autocast("cpu", dtype, enabled=autocast):
            output = model(x) if autocast else model.to(dtype)(x.to(dtype))
    expected = 10 * math.log10(reference.square().sum() / (output - reference).square().sum())
    assert result.snr_db == pytest.approx(expected, abs=1e-3)
    assert (result.verdict, result.faithful, result.simulated) == ("precision", True, False)
    assert [site.module for site in result.sites if site.kind == "kernel"] == ["0", "1", "2", "3"]
    assert abs(result.attribution.unexplained) < 0.02


def test_each_site_has_its_headroom_and_underflow():
    x = torch.tensor([1000.0, 1.0, 1e-2, 1e-5, 0.0])
    result = numgap.compare(Composed(lambda _, x: x * 1e-3), x, target="fp16")
    given, product = (site.range for site in result.sites)
    assert (given.format, given.max_abs, given.headroom) == ("float16", 1000, 65.504)
    assert (given.underflow, given.subnormal) == (0, 0.25)
    assert (product.underflow, product.subnormal) == (0.25, 0.25)
    assert list(result.to_dataframe()["headroom"]) == pytest.approx([65.504, 65504], rel=1e-3)


def test_an_inner_overflow_fails_although_the_output_is_finite():
    result = compare_case("fp16_rmsnorm_square", "fp16", None)
    assert result.outputs[0].target_nonfinite == 0 and not result.passes()
    [site] = [site for site in result.sites if site.range.headroom < 1]
    assert site.name == result.findings[0].site and site.ops == ["aten.pow"]
    assert compare_case("fp16_rmsnorm_square", "bf16", None).passes(min_snr=30)


def test_underflow_is_named_where_it_happens():
    def forward(model, x):
        small = model.layer(x) * 1e-3
        tiny = small * small
        return tiny * 1e4

    first = numgap.compare(with_layer(forward), torch.randn(16, 8), target="fp16").findings[0]
    assert (first.cause, first.lines[0].line) == ("underflow", line_of(forward, "small * small"))
    assert first.verified and first.share > 0.9


def test_an_epsilon_that_underflows_owns_the_infinities_after_it():
    model = with_layer(lambda model, x: torch.log(model.layer(x).relu() + 1e-9))
    result = numgap.compare(model, torch.randn(16, 8), target="fp16")
    assert [(f.ops, f.cause, f.share) for f in result.findings] == [
        (["aten.log"], "underflow", 0),
        (["aten.add"], "underflow", 1),
    ]
    assert "epsilon 1e-09 of add underflows" in result.findings[0].explanation


def attention(mask_of):
    def forward(model, x):
        scores = model.layer(x) @ x.T
        return (scores + mask_of(scores.dtype)).softmax(-1) @ x

    return with_layer(forward)


@pytest.mark.parametrize("target", ["fp16", "bf16"])
@pytest.mark.parametrize("fill", [lambda dtype: -1e9, lambda dtype: torch.finfo(dtype).min])
def test_a_mask_that_leaves_the_range_is_no_finding(target, fill):
    model = attention(lambda dtype: torch.full((4, 4), fill(dtype)).triu(1).to(dtype))
    result = numgap.compare(model, torch.randn(4, 8), target=target)
    assert result.passes(min_snr=35) and abs(result.attribution.unexplained) < 0.05
    assert min(site.range.headroom for site in result.sites if site.range) > 1000


def test_a_mask_over_a_whole_row_is_one():
    model = attention(lambda dtype: torch.full((4, 4), -1e9).triu().to(dtype))
    result = numgap.compare(model, torch.randn(4, 8), target="fp16")
    assert (result.findings[0].cause, result.findings[0].ops[-1]) == ("overflow", "aten.to")


def test_code_that_depends_on_the_dtype_is_no_fault():
    def forward(model, x):
        small = model.layer(x) * 1e-2
        if x.dtype == torch.float16:
            small = small.clamp(-6e4, 6e4)
        return small / (small.norm(dim=-1, keepdim=True) + 10 * torch.finfo(x.dtype).eps)

    result = numgap.compare(with_layer(forward), torch.randn(16, 8), target="fp16")
    first = result.findings[0]
    assert result.verdict == "precision" and first.ops == ["aten.add"]
    assert "depends on the dtype" in first.explanation
    assert any(f":{line_of(forward, 'clamp')}" in note for note in result.notes)


def test_an_overflow_after_a_harmless_mask_is_found():
    def forward(model, x):
        scores = model.layer(x) * 20 + torch.full((8, 8), -1e9).triu(1).to(x.dtype)
        weights = scores.exp()
        return weights / weights.sum(-1, keepdim=True)

    result = numgap.compare(with_layer(forward), torch.randn(8, 8), target="fp16")
    assert (result.findings[0].ops, result.findings[0].cause) == (["aten.exp"], "overflow")


def test_padded_rows_give_shares_that_sum_to_one():
    def mask(dtype):
        return torch.full((4, 4), torch.finfo(dtype).min, dtype=dtype).triu()

    result = numgap.compare(attention(mask), 3 * torch.randn(4, 8), target="fp16")
    assert result.attribution.method == "gradient"
    assert sum(abs(site.share) for site in result.sites) < 3


def test_an_overflow_that_the_model_clamps_again_keeps_its_share():
    def forward(model, x):
        large = model.layer(x) * 1e3 * 1e2
        if x.dtype == torch.float16:
            large = large.clamp(-6e4, 6e4)
        return large / 1e4

    first = numgap.compare(with_layer(forward), torch.randn(16, 8), target="fp16").findings[0]
    assert (first.cause, first.ops) == ("overflow", ["aten.mul"]) and first.share > 0.9


@pytest.mark.parametrize(("value", "cause"), [(1e5, "overflow"), (1e-9, "underflow")])
def test_a_buffer_that_does_not_fit_is_named(value, cause):
    model = Composed(lambda model, x: x / model.scale if value > 1 else x * 1e4 * model.scale * 1e4)
    model.register_buffer("scale", torch.full((8,), value))
    first = numgap.compare(model, torch.randn(16, 8), target="fp16").findings[0]
    assert first.cause == cause and "weight or constant" in first.explanation


def test_an_overflow_that_only_steers_a_branch_is_found():
    def forward(model, x):
        energy = (x * 100).square().sum()
        return model.layer(x) if energy < 1e9 else x.tanh()

    [first] = numgap.compare(with_layer(forward), torch.randn(16, 8), target="fp16").findings
    assert (first.cause, first.lines[0].line) == ("overflow", line_of(forward, "square"))
    assert first.share == pytest.approx(1, abs=0.01)
    assert f"test_half.py:{line_of(forward, '1e9')}" in first.explanation


def test_tensors_in_plain_objects_are_inputs_and_outputs():
    @dataclasses.dataclass
    class Held:
        tensor: torch.Tensor

    model = with_layer(lambda model, given: Held((model.layer(given.tensor) * 400) ** 2))
    result = numgap.compare(model, (Held(torch.randn(16, 8)),), target="fp16")
    assert result.findings[0].ops == ["aten.pow"] and result.outputs[0].target_nonfinite


def test_samples_that_take_other_ways_are_each_analysed_and_the_worst_is_shown():
    def forward(model, x):
        if x.sum() > 0:
            return model.layer(x)
        return F.softplus(x * 200).square() / x.shape[0]

    samples = [x + shift for x, shift in [(torch.randn(n, 8), 3 - n) for n in (2, 4, 1, 5)]]
    samples[3][0, 0] = 2
    result = numgap.compare(with_layer(forward), samples[0], samples=samples, target="fp16")
    assert (result.findings[0].cause, result.samples) == ("overflow", 2)
    assert "samples [1, 3]. Then come [0, 2]: precision" in result.notes[-1]


def test_state_outside_buffers_is_followed_across_calls():
    class Summing(nn.Module):
        def __init__(self):
            super().__init__()
            self.kept = {"total": torch.full((8,), 2048.0)}

        def forward(self, x):
            self.kept["total"] = self.kept["total"].to(x.dtype) + x
            return self.kept["total"] - 2048

    samples = [torch.full((8,), 0.5)] * 4
    result = numgap.compare(Summing(), samples[0], samples=samples, target="fp16")
    first = result.findings[0]
    assert first.lines[0].line == line_of(Summing.forward, "+ x") and first.share > 0.99
    assert result.tensors(first, 3).reference.tolist() == [2050] * 8


def test_a_model_that_is_narrow_already_is_compared_with_its_float():
    result = numgap.compare(nn.Linear(8, 8).bfloat16(), torch.randn(4, 8).bfloat16(), target="bf16")
    assert result.verdict == "precision" and "its float()" in result.notes[0]


def test_a_model_that_cannot_run_in_half_is_told_its_line():
    def forward(model, x):
        return model.layer(x.float())

    with pytest.raises(numgap.TargetError, match=f":{line_of(forward, 'layer')}.*\n.*--autocast"):
        numgap.compare(with_layer(forward), torch.randn(4, 8), target="fp16")


def test_a_model_that_writes_behind_torchs_back_is_refused():
    def forward(model, x):
        hidden = model.layer(x)
        hidden.numpy()[0] = 9
        return hidden + 1

    with pytest.raises(numgap.InputError, match="cannot follow this model"):
        numgap.compare(with_layer(forward), torch.randn(4, 8), target="fp16")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "xnnpack", "autocast": True}, "--autocast is not for xnnpack"),
        ({"target": "fp16", "device": "gpu"}, "no device named 'gpu'"),
        ({"target": "fp16", "device": "cuda:99"}, "finds no GPU cuda:99"),
        ({"target": "bf16", "quantize": "int8"}, "no quantization named"),
    ],
)
def test_options_that_do_not_fit_are_refused(options, message):
    with pytest.raises(numgap.InputError, match=message):
        numgap.compare(nn.Tanh(), torch.ones(2), **options)


def test_an_exported_program_is_refused():
    with pytest.raises(numgap.InputError, match="runs the module itself"):
        numgap.compare(torch.export.export(nn.Tanh(), (torch.ones(2),)), target="fp16")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu():
    model = Composed(lambda _, x: (x * 400).pow(2).rsqrt())
    result = numgap.compare(model, torch.randn(64).cuda(), target="fp16")
    assert result.findings[0].ops == ["aten.pow"] and "cuda" in " ".join(result.notes)


def test_a_loop_whose_body_has_weights():
    def forward(model, x):
        start = (torch.tensor(0), x)
        return torch.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, model.fc(x)), start)[1]

    model = Composed(forward, fc=torch.nn.Linear(8, 8))
    result = numgap.compare(model, torch.randn(4, 8), target="bf16")
    assert result.verdict == "precision" and result.findings
