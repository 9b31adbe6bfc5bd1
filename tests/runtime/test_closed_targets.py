"""Back ends that show only their outputs: the tests' own, and the real OpenVINO delegate."""

import sys

import pytest
import torch
from closed_back_ends import Fusing, Narrow, Rewriting, Stored, fuse_badly
from support import Composed, line_of
from torch import nn

import numgap
from numgap.testing.kit_models import remembering


class Block(nn.Module):
    def __init__(self, is_scaled):
        super().__init__()
        self.inner, self.is_scaled = nn.Linear(16, 16), is_scaled

    def forward(self, x):
        x = torch.tanh(2 * self.inner(x))
        return x * 1.5 if self.is_scaled else x + 1


def blocks(*scaled):
    return nn.Sequential(*(Block(index in scaled) for index in range(5)), nn.Linear(16, 4)).eval()


def assert_fusion_is_located(result, modules):
    assert (result.verdict, result.faithful) == ("fault", True)
    assert sorted(finding.module for finding in result.findings if finding.fault) == modules
    first = result.findings[0]
    assert (first.cause, first.verified) == ("fusion", True) and "tanh" in first.explanation
    assert first.lines[0].line == line_of(Block.forward, "tanh")


def test_a_fault_that_vanishes_under_probes_is_located():
    target = Fusing()
    result = numgap.compare(blocks(2), torch.randn(4, 16), target=target)
    assert_fusion_is_located(result, ["2"])
    assert result.findings[0].ops == ["aten.tanh", "aten.mul"]
    assert any("Exposing tanh_2 changes the outputs" in note for note in result.notes)
    # Every other operator kept its probe, and bisection did not try them one by one.
    assert len(result.sites) == 20 and target.builds <= 9


def test_the_same_fusion_in_several_layers_costs_no_further_search():
    target = Fusing()
    result = numgap.compare(blocks(0, 1, 2, 3, 4), torch.randn(4, 16), target=target)
    assert_fusion_is_located(result, ["0", "1", "2", "3", "4"])
    assert target.builds <= 9


def test_a_healthy_model_takes_one_probed_build_and_the_cache_keeps_both():
    model, x, first, second = blocks(), torch.randn(4, 16), Fusing(), Fusing()
    assert numgap.compare(model, x, target=first).verdict == "match"
    assert len(numgap.compare(model, x, target=second).sites) == 21
    assert (first.builds, second.builds) == (2, 0)


def test_a_narrow_format_that_the_back_end_keeps_quiet_is_no_fault():
    result = numgap.compare(blocks(1), torch.randn(4, 16), target=Narrow)
    assert result.verdict == "precision" and result.passes(min_snr=25)
    assert any("works in bfloat16" in note for note in result.notes)
    assert {site.range.format for site in result.sites} == {"bfloat16"}


def test_a_fault_in_such_a_back_end_is_still_found():
    class Both(Narrow, Fusing):
        pass

    result = numgap.compare(blocks(2), 3 * torch.randn(4, 16), target=Both)
    assert [finding.module for finding in result.findings if finding.fault] == ["2"]


def test_a_coarse_table_is_not_taken_for_a_narrow_format():
    target = Rewriting(torch.ops.aten.tanh.default, lambda x: (x.tanh() * 32).floor() / 32)
    result = numgap.compare(nn.Sequential(Block(False)), torch.randn(4, 16), target=target)
    assert result.verdict == "fault" and result.findings[0].ops == ["aten.tanh"]


def test_tiny_results_that_become_zero_are_not_taken_for_a_narrow_format():
    target = Rewriting(torch.ops.aten.abs.default, lambda x: x.square().sqrt())
    model = Composed(lambda _, x: x.abs() * 1e25)
    result = numgap.compare(model, torch.randn(4, 16) * 1e-25, target=target)
    assert result.verdict == "fault" and result.findings[0].ops == ["aten.abs"]


def test_a_lost_transpose_is_not_blamed_on_the_layer_after_it():
    def forward(model, x):
        turned = x.transpose(0, 1)
        return model.layer(turned)

    target = Rewriting(torch.ops.aten.transpose.int, lambda x, *dims: x)
    model = Composed(forward, layer=nn.Linear(4, 4))
    [first] = numgap.compare(model, torch.randn(4, 4), target=target).findings
    assert (first.cause, first.lines[0].line) == ("layout", line_of(forward, "transpose"))


def test_a_wrong_write_is_not_blamed_on_the_next_reader():
    def forward(model, x):
        result = x + model.last
        model.last.copy_(x.tanh())
        return result

    model, samples = Composed(forward), [torch.randn(8), torch.randn(8)]
    model.register_buffer("last", torch.zeros(8))
    target = Rewriting(torch.ops.aten.copy_.default, lambda buffer, x: buffer.copy_(x / 2))
    [first] = numgap.compare(model, samples[0], samples=samples, target=target).findings
    assert (first.cause, first.lines[0].line) == ("state", line_of(forward, "copy_"))


def test_a_lost_epsilon_is_a_fault_and_comes_before_the_infinities_that_it_causes():
    class Energy(nn.Module):
        def forward(self, x):
            energy = x.relu() + 1e-9
            return energy.log()

    class Dropping(Stored):
        def optimize(self, graph):
            for node in graph.find_nodes(op="call_function", target=torch.ops.aten.add.Tensor):
                node.args = (node.args[0], 0.0)

    first, second = numgap.compare(Energy(), torch.randn(64), target=Dropping).findings
    assert first.fault and first.lines[0].line == line_of(Energy.forward, "1e-9")
    assert (second.cause, second.ops) == ("overflow", ["aten.log"])


def test_a_back_end_that_loses_state_is_not_said_to_have_a_wrong_kernel():
    class Reloading(Stored):
        def execute(self, folder, samples):
            return [Stored.execute(self, folder, [sample])[0] for sample in samples]

    samples = [torch.randn(4, 8) for _ in range(3)]
    [finding] = numgap.compare(
        remembering(), samples[0], samples=samples, target=Reloading
    ).findings
    assert (finding.module, finding.cause, finding.evidence["first_sample"]) == ("1", "state", 1)


def test_a_back_end_that_fails_or_loses_outputs_is_named():
    class Failing(Stored):
        def optimize(self, graph):
            raise KeyError("no such kernel")

    class Forgetful(Stored):
        def call(self, module, args, kwargs):
            return []

    with pytest.raises(numgap.TargetError, match=r"stored could not build.*no such kernel"):
        numgap.compare(nn.Tanh(), torch.ones(2), target=Failing)
    with pytest.raises(numgap.TargetError, match=r"gave \[0\] outputs"):
        numgap.compare(nn.Tanh(), torch.ones(2), target=Forgetful)


def lower_for_openvino(exported, **specs):
    from executorch.backends.openvino.partitioner import OpenvinoPartitioner
    from executorch.exir import to_edge_transform_and_lower
    from executorch.exir.backend.compile_spec_schema import CompileSpec

    given = [CompileSpec(key, value.encode()) for key, value in {"device": "CPU", **specs}.items()]
    return to_edge_transform_and_lower(exported, partitioner=[OpenvinoPartitioner(given)])


def test_a_fusion_before_the_real_openvino_delegate_is_located_through_lower():
    def lower(exported):
        fuse_badly(exported.graph)
        exported.graph_module.recompile()
        return lower_for_openvino(exported)

    model = nn.Sequential(Block(False), Block(True), nn.Linear(16, 4)).eval()
    result = numgap.compare(model, torch.randn(4, 16), target="portable", lower=lower)
    assert_fusion_is_located(result, ["1"])
    assert {site.kernel for site in result.sites} == {"OpenvinoBackend delegate"}
    assert "openvino" in sys.modules and sys.modules["openvino_telemetry"] is None


def convolutions():
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.Conv2d(8, 8, 3)]
    layers[1].running_var.uniform_(0.3, 3)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(8 * 8 * 8, 4)).eval()


def test_probes_that_only_change_rounding_are_kept_and_reported():
    result = numgap.compare(convolutions(), torch.randn(2, 3, 12, 12), target="openvino")
    assert (result.verdict, result.faithful, result.unmatched) == ("match", True, [])
    assert 100 < result.probe_snr_db < 200
    assert [site.module for site in result.sites] == ["0", "1", "2", "3", "5"]


def test_seven_bit_weights_on_openvino_give_no_fault():
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack

    config = xnnpack.get_symmetric_quantization_config(True, weight_qmin=-63, weight_qmax=63)
    quantizer = xnnpack.XNNPACKQuantizer().set_global(config)
    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 8))
    result = numgap.compare(model, torch.randn(16, 64), target="openvino", quantizer=quantizer)
    assert result.verdict == "precision" and result.passes(min_snr=25)


def test_int8_on_openvino_is_cut_at_its_roundings():
    x = torch.randn(2, 3, 12, 12)
    result = numgap.compare(convolutions(), x, target="openvino", quantize="int8")
    assert (result.faithful, result.unmatched) == (True, [])
    # A real fault on x86 without VNNI, and none elsewhere.
    faults = [finding.explanation for finding in result.findings if finding.fault]
    assert all("saturate" in text for text in faults) and (faults or result.snr_db > 30)
    assert {"weight", "activation", "kernel"} <= {site.kind for site in result.sites}
    assert abs(result.attribution.unexplained) < 0.06
