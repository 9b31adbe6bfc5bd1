"""What a finding says of a wrong argument, weight or range, and whom it blames in a fusion."""

import pytest
import torch
import torch.nn.functional as F
from planting import float_program, planted
from support import export, int8_program
from torch import nn

from numgap.ir.graph import Role


@pytest.fixture
def x():
    return torch.randn(32, 16)


def only_fault(program, *inputs, **planting):
    [finding] = (f for f in planted(program, *inputs, **planting).findings if f.fault)
    return finding


@pytest.mark.parametrize(
    ("right", "wrong", "said"),
    [
        (lambda x: F.leaky_relu(x, 0.2), lambda x: F.leaky_relu(x, 0.25), "negative_slope=0.25,"),
        (lambda x: F.hardtanh(x, -1.0, 0.7), lambda x: x.clamp(-1, 0.7001), "max_val=0.7001,"),
        (lambda x: F.layer_norm(x, (16,)), lambda x: F.layer_norm(x, (16,), eps=0.5), "eps=0.5,"),
        (lambda x: x * 0.3, lambda x: x * -7, "other=-7.0, where the model has 0.3."),
        (F.gelu, lambda x: F.gelu(x, approximate="tanh"), "approximate='tanh',"),
        (lambda x: x.softmax(-1), lambda x: x.softmax(0), "dim=0, where the model has -1."),
    ],
)
def test_another_argument_is_named(x, right, wrong, said):
    program = float_program(lambda _, x: right(x), x)
    [op] = program.graph.with_role(Role.CALL)
    finding = only_fault(program, x, changes={op.name: lambda *_: wrong(x)})
    assert said in finding.explanation and finding.cause == "kernel"


def test_no_number_is_made_up_for_an_error_of_another_shape(x):
    program = float_program(lambda _, x: F.leaky_relu(x, 0.2), x)
    finding = only_fault(program, x, changes={"leaky_relu": lambda y, _: y + x.square() / 9})
    assert "does not compute the leaky_relu" in finding.explanation


def test_a_fitted_number_has_to_hold_for_other_samples(x):
    x = F.layer_norm(x, (16,))
    program = float_program(lambda _, x: F.layer_norm(x, (16,)), x)
    smaller = {"layer_norm": lambda y, _: y * 0.9}
    assert "eps=" in only_fault(program, x, changes=smaller).explanation
    assert "eps=" not in only_fault(program, x, changes=smaller, later=[(x * 9,)]).explanation


def test_padding_on_one_side():
    x, conv = torch.randn(1, 2, 6, 6), nn.Conv2d(2, 3, 3, padding=1)
    program = float_program(lambda self, x: self.conv(x), x, conv=conv)
    shifted = F.conv2d(F.pad(x, (1, 1, 2, 0)), conv.weight, conv.bias).detach()
    finding = only_fault(program, x, changes={"conv2d": lambda *_: shifted})
    assert "by (2, 0) and (1, 1)" in finding.explanation


class TestFusedWithAClamp:
    @pytest.fixture(params=["out of place", "in place"])
    def blame(self, x, request):
        act = nn.Hardtanh(-0.5, 0.5, inplace=request.param == "in place")
        layers = {"layer": nn.Linear(16, 8), "act": act}
        program = float_program(lambda self, x: self.act(self.layer(x)), x, **layers)
        layer, clamp = program.graph.with_role(Role.CALL)

        def blame(linear=None, hardtanh=None):
            changes = {layer.name: linear} if linear else {clamp.name: hardtanh}
            return only_fault(program, x, changes=changes, hidden={"linear"}, fused=True)

        return blame

    def test_a_gain_is_the_layers(self, blame):
        finding = blame(linear=lambda y, _: y * torch.ones(8).index_fill(0, torch.tensor(5), -2))
        assert (finding.module, finding.cause) == ("layer", "kernel")
        assert "channel 5 of the linear a gain of -2" in finding.explanation

    def test_an_offset_is_the_bias(self, blame):
        finding = blame(linear=lambda y, _: y + 0.01)
        assert finding.module == "layer"
        assert "every channel of the linear an offset of 0.01" in finding.explanation

    def test_a_bound_is_the_clamps(self, blame):
        finding = blame(hardtanh=lambda y, _: y.clamp(max=0.45))
        assert (finding.module, finding.cause) == ("act", "fusion")
        assert "max_val=0.45," in finding.explanation

    def test_an_unknown_error_within_the_bounds_is_the_layers(self, blame):
        finding = blame(linear=lambda y, _: y + torch.randn_like(y))
        assert (finding.module, finding.cause) == ("layer", "fusion")
        assert "keeps the bounds of the hardtanh" in finding.explanation

    def test_an_unknown_error_beyond_them_is_not(self, blame):
        assert blame(hardtanh=lambda y, _: y + torch.randn_like(y)).module == "act"


def test_one_value_a_channel_is_no_evidence_of_a_wrong_bias():
    x = torch.randn(1, 16)
    program = float_program(lambda self, x: self.layer(x), x, layer=nn.Linear(16, 32))
    finding = only_fault(program, x, changes={"linear": lambda y, _: y + torch.randn_like(y)})
    assert "does not compute the linear" in finding.explanation


def test_an_output_range_that_is_too_small(x):
    program = int8_program(nn.Linear(16, 16), x)
    last = program.graph.with_role(Role.QDQ)[-1]
    changes = {last.name: lambda y, _: y.clamp(max=y[y < 0.3].max())}
    finding = only_fault(program, x, changes=changes, hidden={"linear"})
    assert "clips its result" in finding.explanation


def test_a_write_that_is_lost_is_a_fault_of_state_whatever_computes_its_value(x):
    class Delay(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("last", torch.ones(32, 16))

        def forward(self, x):
            mixed = x + self.last
            self.last.copy_(x.tanh())
            return mixed

    program = export(Delay(), x).float_program
    [write] = program.graph.with_role(Role.STATE_WRITE)
    lost = {write.name: lambda y, _: torch.ones_like(y)}
    finding = only_fault(program, x, changes=lost, hidden={"tanh"})
    assert finding.cause == "state" and "keeps its old values" in finding.explanation
