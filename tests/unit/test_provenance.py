"""Each operator keeps its module, function and line."""

import pytest
import torch
from support import export, int8_program, line_of
from torch import nn

from numgap.ir.graph import Role


def squash(x):
    return torch.tanh(x)


class Inner(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2)
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        x = self.conv(x)
        x = self.norm(x)
        x = self.linear(squash(x))
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            scale = torch.cos(x)
        return x.add_(scale)


@pytest.fixture
def model():
    return nn.Sequential(Inner()).eval()


def places(graph):
    return {
        op.operator.op: (op.operator.module, op.operator.source.line)
        for op in graph.with_role(Role.CALL)
    }


@pytest.mark.parametrize("strict", [False, True])
def test_through_export_helpers_wrappers_and_functionalization(model, strict):
    graph = export(model, torch.randn(3, 2, 4), strict=strict).float_program.graph
    assert places(graph).items() >= {
        ("aten.conv1d", ("0.conv", line_of(Inner, "self.conv(x)"))),
        ("aten.tanh", ("0", line_of(squash, "tanh"))),
        ("aten.linear", ("0.linear", line_of(Inner, "self.linear(squash"))),
        ("aten.cos", ("0", line_of(Inner, "cos"))),
        ("aten.add", ("0", line_of(Inner, "add_"))),
    }
    assert graph.ops["tanh"].operator.function == "tanh"
    assert {op.operator.source.file for op in graph.with_role(Role.CALL)} == {__file__}


@pytest.mark.parametrize("strict", [False, True])
def test_roundings_belong_to_the_operator_whose_tensor_they_round(model, strict):
    program = int8_program(model, torch.randn(3, 2, 4), strict=strict)
    graph = program.graph
    owners = {
        graph.ops[op.inputs[0]].attribute or op.inputs[0]: op.operator.module
        for op in graph.with_role(Role.QDQ)
    }
    assert owners.items() >= {("0.linear.weight", "0.linear"), ("linear", "0.linear")}
    assert owners["conv1d"] == "0.conv" and owners["tanh"] == "0"
    [norm] = program.folded.values()
    assert (norm.module, norm.source.line) == ("0.norm", line_of(Inner, "self.norm(x)"))


def test_the_fingerprint_follows_operators_weights_and_layout():
    def fingerprint(model, x):
        return export(model, x).float_program.fingerprint()

    x, conv = torch.randn(1, 2, 3, 3), nn.Conv2d(2, 2, 1)
    variants = [
        (nn.Sequential(conv, nn.LeakyReLU(0.1)), x),
        (nn.Sequential(conv, nn.LeakyReLU(0.1 + 1e-9)), x),
        (nn.Sequential(nn.Conv2d(2, 2, 1), nn.LeakyReLU(0.1)), x),
        (nn.Sequential(conv, nn.LeakyReLU(0.1)), x.to(memory_format=torch.channels_last)),
        (nn.Sequential(conv, nn.LeakyReLU(0.1)), x[..., :2].clone()),
    ]
    assert len({fingerprint(*variant) for variant in variants}) == len(variants)
    assert fingerprint(variants[0][0], x + 1) == fingerprint(*variants[0])
