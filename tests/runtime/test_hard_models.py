"""Models on which a plausible answer would be a wrong one."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from support import Composed, line_of
from torch import nn
from torch.export import Dim

import numgap

MASK = torch.tensor([True, False, False, False])


def test_masked_logits_do_not_hide_a_frozen_branch():
    def forward(self, x):
        if x.shape[0] > 4:
            x = x * 2
        return x.masked_fill(MASK, torch.finfo(x.dtype).min)

    options = {"samples": [torch.randn(3, 4)], "dynamic_shapes": (({0: Dim.AUTO},),)}
    result = numgap.compare(Composed(forward), torch.randn(6, 4), target="portable", **options)
    assert result.findings[0].lines[0].line == line_of(forward, "x.shape")
    assert result.snr_db == pytest.approx(0, abs=0.01)


def test_masked_logits_do_not_make_int8_a_match():
    model = Composed(lambda self, x: self.head(x).masked_fill(MASK, -1e9), head=nn.Linear(4, 4))
    result = numgap.compare(model, torch.randn(8, 4), target="xnnpack", quantize="int8")
    assert result.verdict == "precision" and not result.passes(min_snr=60)
    assert result.findings and "measured apart" in result.notes[0]


def test_a_lowering_that_prunes_is_caught_and_spares_the_model():
    def lower(exported):
        from executorch.exir import to_edge

        for parameter in exported.parameters():
            parameter.data[parameter.abs() < 0.2] = 0
        return to_edge(exported)

    model = nn.Linear(4, 4)
    weights = copy.deepcopy(model.state_dict())
    result = numgap.compare(model, torch.randn(8, 4), target="portable", lower=lower)
    assert [(f.fault, f.ops) for f in result.findings] == [(True, ["aten.linear"])]
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.register_buffer("count", torch.zeros(4))

    def forward(self, x):
        self.count.add_(1)
        return self.layer(x) + self.count


def test_a_buffer_that_quantization_freezes_is_not_blamed_on_the_kernel():
    x = torch.randn(2, 4)
    result = numgap.compare(Counter(), x, target="xnnpack", quantize="int8", samples=[x] * 3)
    assert [(f.stage, f.cause) for f in result.findings if f.fault] == [("quantized", "state")]


def test_a_closure_cannot_change_the_users_buffer():
    model = Composed(lambda self, x: self.step(x) * 2)
    model.register_buffer("total", torch.zeros(4))
    model.step = lambda x: model.total.add_(x)
    with pytest.raises(numgap.InputError, match="register_buffer"):
        numgap.compare(model, torch.ones(4), target="portable")
    assert not model.total.any()


def test_a_custom_operator_is_built_afresh_since_its_code_may_change():
    factor = [2.0]
    library = torch.library.Library("numgap_tests", "FRAGMENT")
    library.define("scale(Tensor x) -> Tensor")
    library.impl("scale", lambda x: x * factor[0], "CompositeImplicitAutograd")
    model = Composed(lambda _, x: torch.ops.numgap_tests.scale(x))
    for factor[0] in (2.0, 3.0):
        assert numgap.compare(model, torch.randn(4), target="portable").verdict == "match"


def test_a_kernel_that_drops_a_nan_is_a_fault():
    x = torch.randn(1, 2, 4, 4)
    x[0, 0, :2, :2] = math.nan
    result = numgap.compare(Composed(lambda _, x: F.max_pool2d(x, 2)), x, target="xnnpack")
    [finding] = result.findings
    assert finding.fault and finding.verified and "PyTorch gives NaN" in finding.explanation


def test_a_padded_transformer_encoder_differs_from_its_fast_path():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1)
    model = Composed(
        lambda self, x, pad: self.encoder(x, src_key_padding_mask=pad), encoder=encoder
    )
    inputs = torch.randn(1, 4, 8), MASK.flip(0)[None]
    [finding] = numgap.compare(model, inputs, target="portable").findings
    assert finding.stage == "exported" and "fast path" in finding.explanation
    encoder.use_nested_tensor = False
    assert numgap.compare(model, inputs, target="portable").verdict == "match"


def test_complex_tensors_join_the_next_real_one():
    model = Composed(lambda _, x: torch.view_as_real(torch.fft.rfft(x.tanh())))
    result = numgap.compare(model, torch.randn(2, 16), target="portable")
    assert result.verdict == "match"
    assert result.sites[-1].ops == ["aten.fft_rfft", "aten.view_as_real"]


def test_an_output_whose_length_rounding_changes_does_not_pass():
    model = Composed(lambda self, x: self.layer(x).flatten().nonzero(), layer=nn.Linear(4, 64))
    result = numgap.compare(model, torch.randn(32, 4), target="xnnpack", quantize="int8")
    assert math.isnan(result.snr_db) and not result.passes()
    assert result.attribution.unexplained == 1 and "another shape" in result.notes[0]
