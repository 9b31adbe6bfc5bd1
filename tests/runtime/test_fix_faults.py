"""Repairs of faults and overflows, beyond the cases."""

import pytest
import torch
import torch.nn.functional as F
from closed_back_ends import Fusing, Rewriting, Stored
from support import Composed, line_of
from torch import nn

import numgap

aten = torch.ops.aten


def actions(result):
    return sorted((change.action, *change.ops) for change in result.changes)


def scaled_product(model, x):
    return torch.addmm(model.layer.bias, x, model.layer.weight, alpha=0.25)


def test_two_kinds_of_fault_are_repaired_in_one_build_with_dynamic_shapes():
    def forward(model, x):
        x = scaled_product(model, x)
        return F.hardtanh_(model.other(x).relu_(), -1.0, 0.5)

    model = Composed(forward, layer=nn.Linear(8, 8), other=nn.Linear(8, 8))
    samples = [(torch.randn(rows, 8),) for rows in (4, 7)]
    shapes = (({0: torch.export.Dim("rows", max=16)},),)
    result = numgap.fix(model, samples[0], target="xnnpack", samples=samples, dynamic_shapes=shapes)
    assert result.repaired and result.after_verdict == "match" and result.builds == 2
    assert actions(result) == [("break_fusion", "hardtanh"), ("decompose", "addmm")]


def test_a_fusion_of_a_closed_target_is_broken(tmp_path):
    model = Composed(lambda model, x: model.layer(x).tanh() * 3, layer=nn.Linear(8, 8))
    x = 3 * torch.randn(4, 8)
    result = numgap.fix(model, x, target=Fusing, out=tmp_path)
    assert result.repaired and actions(result) == [("break_fusion", "mul")]
    torch.testing.assert_close(Fusing().execute(tmp_path, [[x]])[0], model(x))
    exported = numgap.apply_recipe(tmp_path, model, x, target=Fusing)
    assert aten.neg.default in {node.target for node in exported.graph.nodes}


def test_a_kernel_without_a_remedy_is_reported_with_what_was_tried():
    def forward(model, x):
        return torch.sin(model.layer(x))

    model = Composed(forward, layer=nn.Linear(8, 8))
    result = numgap.fix(model, torch.randn(4, 8), target=Rewriting(aten.sin.default, torch.cos))
    [left] = result.unresolved
    assert not result.repaired and result.changes == [] and result.after_verdict == "fault"
    assert left.tried == ["break_fusion"] and left.lines[0].line == line_of(forward, "sin")


def test_what_can_be_repaired_is_kept_beside_what_cannot():
    class Twice(Rewriting):
        def call(self, module, args, kwargs):
            for node in module.graph.find_nodes(op="call_function", target=aten.gelu.default):
                node.target, node.kwargs = torch.relu, {}
            return super().call(module, args, kwargs)

    model = Composed(lambda model, x: torch.sin(F.gelu(x)))
    result = numgap.fix(model, torch.randn(4, 8), target=Twice(aten.sin.default, torch.cos))
    assert not result.repaired and actions(result) == [("decompose", "gelu")]
    assert [left.tried for left in result.unresolved] == [["break_fusion"]]


def test_a_remedy_that_the_target_refuses_is_passed_over():
    class Refusing(Rewriting):
        def optimize(self, graph):
            if graph.find_nodes(op="call_function", target=aten.erf.default):
                raise NotImplementedError("no kernel for erf")

    target = Refusing(aten.gelu.default, torch.relu)
    result = numgap.fix(Composed(lambda model, x: F.gelu(x)), torch.randn(4, 8), target=target)
    assert not result.repaired and result.unresolved[0].tried == ["decompose", "break_fusion"]
    assert any("no kernel for erf" in note for note in result.notes)


def test_a_healthy_model_is_left_alone(tmp_path):
    result = numgap.fix(nn.Linear(8, 8).eval(), torch.randn(4, 8), target=Stored, out=tmp_path)
    assert result.repaired and (result.changes, result.builds) == ([], 1)
    assert sorted(result.files) == ["program.pt2", "recipe.yaml"]


def test_state_that_onnx_drops_needs_a_source_change():
    class Sum(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(4))

        def forward(self, x):
            return self.total.add_(x) * 2

    samples = [torch.randn(4) for _ in range(2)]
    result = numgap.fix(Sum().eval(), samples[0], target="onnxruntime", samples=samples)
    assert not result.repaired and not result.changes
    assert {left.advice for left in result.unresolved} == {
        "Pass the state in as an input, and return its new value."
    }


class Norm(nn.Module):
    def forward(self, x):
        return x * torch.rsqrt((x * x).mean(-1, keepdim=True))


def test_core_ml_keeps_an_overflowing_span_in_float32():
    model = nn.Sequential(nn.Linear(16, 16), Norm(), nn.Linear(16, 4)).eval()
    result = numgap.fix(model, 900 * torch.randn(4, 16), target="coreml")
    assert result.repaired and result.after_snr_db > 50 > 10 > result.before_snr_db
    assert actions(result) == [("keep_fp32", "mul 1/2", "mean", "rsqrt")]
    assert result.simulated and result.after_latency_ms is None
    with pytest.raises(numgap.InputError, match="in `lower`"):
        numgap.apply_recipe(result.recipe, model, torch.randn(4, 16))


def test_a_mistake_of_core_mls_converter_is_written_around():
    model = Composed(lambda model, x: F.softplus(x, threshold=1))
    result = numgap.fix(model, 2 * torch.randn(4, 16), target="coreml")
    assert (result.before_verdict, result.repaired) == ("fault", True)
    assert actions(result) == [("decompose", "softplus")] and result.after_snr_db > 55


@pytest.mark.parametrize("autocast", [False, True])
def test_a_span_follows_large_values_across_modules(autocast):
    model = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.LayerNorm(16), nn.Linear(16, 4)).eval()
    model[0].weight.data *= 400
    result = numgap.fix(model, 400 * torch.randn(4, 16), target="fp16", autocast=autocast)
    assert result.repaired and result.after_snr_db > 50
    assert [change.module for change in result.changes] == ["0", "1", "2"]


def test_an_epsilon_that_underflows_is_kept():
    model = Composed(lambda model, x: torch.log(x.relu() + 1e-10))
    result = numgap.fix(model, torch.randn(4, 16), target="fp16")
    assert result.repaired and actions(result) == [("keep_fp32", "add", "log")]


def test_an_output_beyond_the_format_needs_a_source_change():
    result = numgap.fix(Composed(lambda model, x: x * x), 900 * torch.randn(64), target="fp16")
    assert not result.repaired and "output is too large" in result.unresolved[0].advice


def test_layers_on_the_same_line_get_the_repair_unless_they_stay_far_within_the_format():
    class Norm(torch.nn.Module):
        def __init__(self, gain):
            super().__init__()
            self.gain = gain

        def forward(self, x):
            x = x * self.gain
            return x * x.pow(2).mean(-1, keepdim=True).rsqrt()

    model = Composed(
        lambda m, x: m.near(x) + m.beyond(x) + m.far(x),
        near=Norm(100),
        beyond=Norm(400),
        far=Norm(1),
    )
    mild = torch.rand(4, 64, generator=torch.Generator().manual_seed(0))
    result = numgap.fix(model, mild, target="fp16")
    assert result.repaired and {change.module for change in result.changes} == {"near", "beyond"}
    repaired = numgap.apply_recipe(result.recipe, model, mild).half()
    assert torch.allclose(repaired(5 * mild.half()).float(), model(5 * mild), atol=0.01)
