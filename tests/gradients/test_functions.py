"""The target `eager` checks each custom Function's backward against its forward."""

import numpy
import pytest
import torch
from differentiating import assert_figures, batch, compare, custom, plain_gradients
from support import CASES, Composed, line_of
from torch import nn
from torch.nn import functional

import numgap
from numgap.loading.model_file import open_model


def in_numpy(x):
    assert x.dtype is torch.float32
    return torch.from_numpy(numpy.tanh(x.detach().numpy()))


def through_a_pointer(x):
    result = torch.empty_like(x)
    numpy.tanh(x.detach().numpy(), out=result.numpy())
    return result


def in_float32(x):
    assert x.dtype is torch.float32
    return x.tanh()


def by_a_python_number(x):
    return x / float(numpy.linalg.norm(x.detach().numpy()))


def checked(forward, backward, before=lambda x: x):
    function = custom(forward, backward)
    return compare(lambda model, x: function(before(x)), target="eager")


def test_the_norm_that_leaves_out_a_term():
    path = CASES / "gradients" / "norm_backward.py"
    result = numgap.compare(path, target="eager", backward=True, loss=torch.sum)
    [finding] = result.findings
    assert (result.verdict, finding.direction, finding.cause) == ("fault", "backward", "gradient")
    assert (finding.module, finding.ops) == ("1", ["Normalize.backward"])
    assert [line.line for line in finding.lines[:2]] == [17, 22]
    assert finding.share == pytest.approx(1, abs=0.01) and finding.verified
    assert result.outputs[0].snr_db > 120 and not result.passes()
    with open_model(path) as spec:
        seen = plain_gradients(spec.model, *spec.example.args, torch.sum)
        spec.model[1] = nn.RMSNorm(32, 1e-6, elementwise_affine=False)
        assert_figures(result, plain_gradients(spec.model, *spec.example.args, torch.sum), seen)
    assert numgap.compare(path, target="eager").verdict == "match"


@pytest.mark.parametrize("forgets", [False, True])
def test_a_gain_of_ones_hides_no_mistake(forgets):
    class Gain(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, gain):
            ctx.save_for_backward(x, gain)
            return x * gain

        @staticmethod
        def backward(ctx, grad):
            x, gain = ctx.saved_tensors
            return grad * (1 if forgets else gain), (grad * x).sum(0)

    class Fresh(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.gain = nn.Linear(8, 8), nn.Parameter(torch.ones(8))

        def forward(self, x):
            return Gain.apply(self.layer(x), self.gain)

    result = numgap.compare(Fresh(), torch.randn(4, 8), target="eager", backward=True)
    assert result.verdict == ("inconclusive" if forgets else "match")
    assert any("only while gain holds one value" in text for text in result.unchecked) == forgets


@pytest.mark.parametrize("forward", [torch.tanh, in_float32, in_numpy, through_a_pointer])
def test_a_backward_is_checked_wherever_its_forward_runs(forward):
    assert checked(forward, lambda g, x, y: g * (1 - y * y)).verdict == "match"
    [finding] = checked(forward, lambda g, x, y: g * (1 - y * y) * 1.01).findings
    assert finding.fault and "returns 1.01 times the derivative for x" in finding.explanation


@pytest.mark.parametrize(
    ("forward", "backward", "says"),
    [
        (torch.exp, lambda g, x, y: None, "returns None for x"),
        (torch.exp, lambda g, x, y: g * y / (x > 0), "returns NaN or infinity"),
        (torch.relu, lambda g, x, y: g, "passes its incoming gradient on"),
        (by_a_python_number, lambda g, x, y: g / x.norm(), "finite differences"),
    ],
)
def test_a_wrong_backward_gets_its_cause(forward, backward, says):
    finding = checked(forward, backward).findings[0]
    assert finding.fault and finding.direction == "backward" and says in finding.explanation


def test_any_slope_is_right_at_a_kink():
    def with_zeros(x):
        return x - x.detach() * (x < 0)

    right = checked(torch.abs, lambda g, x, y: g.where(x >= 0, -g), with_zeros)
    assert right.verdict == "match"
    assert checked(torch.abs, lambda g, x, y: g / 2, with_zeros).verdict == "fault"


@pytest.mark.parametrize(
    ("forward", "backward", "says"),
    [
        (torch.round, lambda g, x, y: g, "where the derivative is zero"),
        (lambda x: (x / x.max() * 127).round() * x.max() / 127, lambda g, x, y: g, "jumps with x"),
        (lambda x: x.sigmoid().bernoulli(), lambda g, x, y: g, "straight-through"),
        (lambda x: x, lambda g, x, y: -0.3 * g, "returns -0.3 times the derivative"),
    ],
)
def test_a_gradient_that_is_meant_to_differ_is_measured_and_not_judged(forward, backward, says):
    result = checked(forward, backward)
    assert result.verdict == "inconclusive" and not result.findings
    [sentence] = result.unchecked
    assert says in sentence


def test_a_backward_that_gets_only_zeros_is_unchecked():
    function = custom(torch.exp, lambda g, x, y: g)
    result = compare(lambda model, x: x + function(x) * 0, target="eager")
    assert result.verdict == "inconclusive" and "gradient of zeros" in result.unchecked[0]


class Blend(torch.autograd.Function):
    @staticmethod
    def forward(first, second, is_swapped):
        return first * second, first.sin(), first.argmax(-1)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs[:2])
        ctx.mark_non_differentiable(output[2])
        ctx.is_swapped = inputs[2]

    @staticmethod
    def backward(ctx, of_product, of_sine, _):
        first, second = ctx.saved_tensors
        pair = of_product * second + of_sine * first.cos(), of_product * first
        return *(pair[::-1] if ctx.is_swapped else pair), None


@pytest.mark.parametrize("is_swapped", [False, True])
def test_several_inputs_and_outputs(is_swapped):
    result = compare(
        lambda model, x: sum(Blend.apply(x, x.cos() * model.gain, is_swapped)[:2]), target="eager"
    )
    swaps = {
        "The backward of Blend returns for first the gradient that belongs to second.",
        "The backward of Blend returns for second the gradient that belongs to first.",
    }
    assert {finding.explanation for finding in result.findings} == (swaps if is_swapped else set())


@torch.library.custom_op("tests::gain", mutates_args=())
def gain(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x * weight


def gain_backward(ctx, gradient):
    x, weight = ctx.saved_tensors
    of_weight = (gradient * x).mean(0)
    return gradient * weight, of_weight


gain.register_autograd(
    gain_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)


def test_a_custom_operator_with_a_mean_for_a_sum():
    result = compare(lambda model, x: gain(x, model.gain), target="eager")
    [finding] = result.findings
    assert "returns 0.08333 times the derivative for weight" in finding.explanation
    assert finding.lines[0].line == line_of(gain_backward, "mean(0)")
    assert [each.name for each in result.gradients if each.snr_db < 100] == ["gain"]


def test_a_function_that_every_layer_uses_is_one_finding():
    function = custom(torch.tanh, lambda g, x, y: g * (1 - y))
    layers = [Composed(lambda m, x: function(m.inner(x)), inner=nn.Linear(8, 8)) for _ in range(3)]
    result = numgap.compare(nn.Sequential(*layers), batch(), target="eager", backward=True)
    [finding] = result.findings
    assert {finding.module, *(each.module for each in finding.repeats)} == {"0", "1", "2"}


def test_a_backward_that_draws_another_mask():
    def dropped(x):
        return functional.dropout(x, 0.5)

    assert checked(dropped, lambda g, x, y: g * 2 * (y != 0)).verdict == "match"
    assert checked(dropped, lambda g, x, y: dropped(g)).verdict == "fault"
