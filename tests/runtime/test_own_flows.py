"""Ways of lowering and quantizing that users bring along."""

import pytest
import torch
from support import Composed
from torch import nn

import numgap
from numgap.targets.registry import find_target


def lowered(exported, **options):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    return to_edge_transform_and_lower(exported, partitioner=[XnnpackPartitioner(**options)])


@pytest.fixture
def layers():
    return nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 32)).eval()


def assert_seen_inside(result, verdict, kernels):
    assert (result.verdict, result.faithful, result.unmatched) == (verdict, True, [])
    assert [site.kernel for site in result.sites if site.kind == "kernel"] == kernels


LAYER_KERNELS = ["XNNPACK FullyConnected", "XNNPACK Tanh", "XNNPACK FullyConnected"]


def test_one_delegate_for_each_operator(layers):
    def lower(exported):
        return lowered(exported, per_op_mode=True)

    result = numgap.compare(layers, torch.randn(2, 64), target="xnnpack", lower=lower)
    assert_seen_inside(result, "match", LAYER_KERNELS)


def test_weights_in_a_file_of_their_own():
    def lower(exported):
        from executorch.exir import ExecutorchBackendConfig

        return lowered(exported).to_executorch(ExecutorchBackendConfig(external_constants=True))

    model = nn.Sequential(nn.LayerNorm(4), nn.Tanh())
    result = numgap.compare(model, torch.randn(2, 4), target="xnnpack", lower=lower)
    assert_seen_inside(result, "match", ["ExecuTorch native_layer_norm", "XNNPACK Tanh"])


def test_identical_partitions():
    def forward(self, x):
        return x.tanh().sigmoid().cumsum(1).tanh().sigmoid()

    result = numgap.compare(Composed(forward), torch.randn(2, 4), target="xnnpack")
    pair = ["XNNPACK Tanh", "XNNPACK Sigmoid"]
    assert_seen_inside(result, "match", [*pair, "ExecuTorch cumsum", *pair])


def test_bytes_built_elsewhere_are_one_site_with_an_unknown_cause(layers):
    x = torch.randn(2, 64)
    other = nn.Sequential(nn.Linear(64, 32))
    stale = lowered(torch.export.export(other, (x,))).to_executorch().buffer
    result = numgap.compare(layers, x, target="xnnpack", lower=lambda _: stale)
    assert [(f.cause, len(f.ops)) for f in result.findings] == [("unknown", 3)]
    assert "only outputs were seen" in result.notes[0]


def test_quantizing_inside_lower_is_refused(layers):
    def lower(exported):
        from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

        prepared = prepare_pt2e(exported.module(), find_target("xnnpack").quantizer("int8"))
        prepared(x)
        return lowered(torch.export.export(convert_pt2e(prepared), (x,)))

    x = torch.randn(2, 64)
    with pytest.raises(numgap.InputError, match=r"Return the quantizer from quantizer\(\)"):
        numgap.compare(layers, x, target="xnnpack", lower=lower)


def test_four_bit_weights_from_torchao(layers):
    from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_

    quantize_(layers, Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(32)))
    result = numgap.compare(layers, torch.randn(4, 64), target="xnnpack")
    assert_seen_inside(result, "precision", LAYER_KERNELS)
