"""`--backward` against a second implementation."""

import copy

import pytest
import torch
from differentiating import around, assert_figures, batch, compare, custom, plain_gradients
from support import line_of
from torch import nn
from torch.nn import functional

import numgap

wrong_gelu = custom(functional.gelu, lambda g, x, y: g * x.sigmoid())


def block(model, x):
    normed = functional.layer_norm(x, (16,), model.gain)
    return functional.gelu(normed) + x


def spelled_out(model, x):
    centred = x - x.mean(-1, keepdim=True)
    y = centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt() * model.gain
    return y * (1 + (y / 2**0.5).erf()) / 2 + x


def detached_mean(model, x):
    centred = x - x.mean(-1, keepdim=True).detach()  # here
    return functional.gelu(centred / (x.var(-1, False, True) + 1e-5).sqrt() * model.gain) + x


def detached_residual(model, x):
    y = functional.gelu(functional.layer_norm(x, (16,), model.gain))
    skipped = x.detach()  # here
    return y + skipped


def without_gradients(model, x):
    with torch.no_grad():
        normed = functional.layer_norm(x, (16,), model.gain)  # here
    return functional.gelu(normed) + x


def test_a_right_port_with_another_backward_pass():
    assert compare(block, against=around(spelled_out)).verdict == "match"
    assert compare(block, against=around(spelled_out).bfloat16()).verdict == "precision"


@pytest.mark.parametrize(
    ("port", "line"),
    [(detached_mean, "layer_norm"), (detached_residual, "+ x"), (without_gradients, "layer_norm")],
)
def test_a_stray_detach_gets_its_line_on_both_sides(port, line):
    result = compare(block, against=around(port), loss=torch.norm)
    [finding] = result.findings
    assert (finding.fault, finding.direction, finding.cause) == (True, "backward", "gradient")
    assert finding.lines[0].line == line_of(block, line)
    assert finding.other.lines[0].line == line_of(port, "# here")
    if port is not without_gradients:
        right, seen = (plain_gradients(around(f), batch(), torch.norm) for f in (block, port))
        assert_figures(result, right, seen)


def test_the_model_may_be_the_one_that_stops_the_gradient():
    [finding] = compare(without_gradients, against=around(block)).findings
    assert "The model stops the gradient" in finding.explanation
    assert finding.lines[0].line == line_of(without_gradients, "# here")


def test_a_custom_backward_of_the_port():
    port = around(lambda m, x: wrong_gelu(functional.layer_norm(x, (16,), m.gain)) + x)
    [finding] = compare(block, against=port).findings
    assert finding.ops[0] == "aten.gelu_backward"
    assert finding.other.lines[0].line == line_of(custom, "return backward(")


def test_a_wrong_forward_is_not_also_a_wrong_backward():
    port = around(lambda m, x: functional.layer_norm(x, (16,), m.gain).relu() + x)
    [finding] = compare(block, against=port).findings
    assert finding.direction == "forward" and finding.share == pytest.approx(1, abs=0.05)


def test_an_estimator_is_checked_against_one_that_is_spelled_out():
    rounded = custom(torch.round, lambda g, x, y: g)
    port = around(lambda model, x: x + (x.round() - x).detach())
    assert compare(lambda model, x: rounded(x), against=port).verdict == "match"


class Separate(nn.Module):
    """Attention with three projections, and the sequence first."""

    def __init__(self, fused):
        super().__init__()
        self.weights = nn.ParameterList(each.T.clone() for each in fused.in_proj_weight.chunk(3))
        self.biases = nn.ParameterList(each.clone() for each in fused.in_proj_bias.chunk(3))
        self.out = copy.deepcopy(fused.out_proj)

    def forward(self, x, *_):
        query, key, value = (x @ w + b for w, b in zip(self.weights, self.biases, strict=True))
        return self.out((query @ key.mT / 8**0.5).softmax(-1) @ value).transpose(0, 1)


def test_parameters_are_paired_by_value():
    fused, inputs = nn.MultiheadAttention(8, 1, batch_first=True), (torch.randn(3, 5, 8),) * 3
    result = numgap.compare(fused, inputs, against=Separate(fused), backward=True)
    assert result.verdict == "match" and len(result.gradients) == 4
    port = Separate(fused)
    port.weights[1].requires_grad_(False)
    result = numgap.compare(fused, inputs, against=port, backward=True)
    assert [each.name for each in result.gradients if each.snr_db < 80] == ["in_proj_weight"]
    assert result.verdict == "fault"


def test_a_parameter_that_the_other_side_lacks_is_unchecked():
    port = around(lambda model, x: x * model.folded)
    port.folded = port._parameters.pop("gain").detach()
    result = compare(lambda model, x: x * model.gain, against=port)
    assert result.verdict == "inconclusive" and "holds gain" in result.unchecked[0]


def test_both_sides_get_the_same_dropout_masks():
    def dropped(model, x):
        return functional.dropout(x, 0.3)

    assert compare(dropped, against=around(lambda m, x: dropped(m, x.T).T)).verdict == "match"
    by_hand = around(lambda model, x: x * (torch.rand_like(x) > 0.3) / 0.7)
    assert compare(dropped, against=by_hand).verdict == "inconclusive"
    with pytest.raises(numgap.InputError, match="draws other random numbers"):
        compare(dropped, against=around(lambda model, x: x))


def test_a_function_leaves_the_users_gradients_alone():
    model = around(block)
    model.gain.grad = earlier = torch.ones(16)
    result = numgap.compare(model, batch(), against=lambda x: model(x), backward=True)
    assert result.verdict == "match" and len(result.gradients) == 5
    assert model.gain.grad is earlier and earlier.eq(1).all() and model.last.bias.grad is None
