"""The target onnxruntime: the stage that gets each fault, and what is seen of healthy models."""

import dataclasses
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from support import Composed, export, line_of
from torch import nn

import numgap
from numgap.targets.base import Job, Settings
from numgap.targets.onnx import observe
from numgap.targets.onnx.plan import CONVERTED, OPTIMIZED
from numgap.targets.onnx.target import OnnxRuntimeTarget


def compare(model, *inputs, **options):
    return numgap.compare(model, inputs, target="onnxruntime", **options)


def job_for(model, x, folder):
    return Job(export(model, x).float_program, folder, None, 60, Settings(), variant=None)


def faults(result):
    return [(f.stage, f.lines[0].line) for f in result.findings if f.fault]


def assert_clean(result):
    assert (result.verdict, result.faithful, result.unmatched) == ("match", True, [])


def conv(inputs, outputs, size=3):
    return nn.Conv2d(inputs, outputs, size, padding=size // 2)


def test_the_build_is_what_a_default_export_gives(tmp_path):
    import onnx

    def content(path):
        graph = onnx.load(path).graph
        nodes = [(n.op_type, list(n.input), list(n.output), list(n.attribute)) for n in graph.node]
        return nodes, {tensor.name: tensor.raw_data for tensor in graph.initializer}

    model = nn.Sequential(conv(3, 8), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.Linear(6, 2))
    model[1].running_mean.normal_()
    x = torch.randn(1, 3, 6, 6)
    torch.onnx.export(model.eval(), (x,), tmp_path / "default.onnx", verbose=False)
    OnnxRuntimeTarget().build(job_for(model, x, tmp_path))
    assert content(tmp_path / OPTIMIZED) == content(tmp_path / "default.onnx")
    assert content(tmp_path / OPTIMIZED) != content(tmp_path / CONVERTED)


def test_each_of_three_stages_gets_its_own_fault():
    def forward(self, x, v):
        pooled = F.avg_pool2d(x[None], 2, divisor_override=3)
        tiny = (x * 1e-9).abs()
        shifted = tiny + 1e-9
        product = x.T @ v
        return pooled, shifted * 1e9, product

    result = compare(Composed(forward), torch.randn(4, 6), torch.randn(4))
    assert sorted(faults(result)) == [
        ("converted", line_of(forward, "divisor_override")),
        ("optimized", line_of(forward, "tiny + 1e-9")),
        ("target", line_of(forward, "x.T @ v")),
    ]


def test_a_wrong_fusion_stays_while_it_is_observed():
    def forward(self, x):
        centred = x - x.mean(-1, keepdim=True)
        spread = centred.pow(4).mean(-1, keepdim=True)
        return (centred / (spread + 1e-5).sqrt() * self.scale + self.shift).tanh()

    scale, shift = nn.Parameter(torch.randn(6)), nn.Parameter(torch.randn(6))
    result = compare(Composed(forward, scale=scale, shift=shift), torch.randn(2, 5, 6))
    [finding] = result.findings
    assert (finding.stage, finding.cause, result.faithful) == ("target", "fusion", True)
    assert "ONNX Runtime LayerNormalization" in finding.explanation
    assert "aten.pow" in finding.ops and "aten.tanh" not in finding.ops


def test_every_kernel_of_a_convolutional_network_is_seen():
    def forward(self, x):
        x = F.max_pool2d(self.stem(x).relu(), 2)
        x = (self.residual(x) + x).relu()
        x = F.silu(self.wide(x))
        x = x + self.context(F.adaptive_avg_pool2d(x, 1))
        return self.head(x).sigmoid()

    layers = {"stem": conv(3, 16), "residual": conv(16, 16), "wide": conv(16, 32)}
    model = Composed(forward, **layers, context=conv(32, 32, 1), head=conv(32, 20, 1))
    result = compare(model, torch.randn(1, 3, 16, 16))
    assert_clean(result)
    spans = [[op.removeprefix("aten.") for op in site.ops] for site in result.sites]
    assert spans[:2] == [["conv2d", "relu"], ["max_pool2d"]]
    assert spans[2:5] == [["conv2d", "add", "relu"], ["conv2d"], ["silu"]]
    assert spans[-2:] == [["add"], ["conv2d", "sigmoid"]]
    assert all(site.kernel.startswith("ONNX Runtime ") for site in result.sites)


def test_inputs_and_outputs_of_every_kind():
    class Model(nn.Module):
        def forward(self, x, unused, factor, *, total, mask, count):
            total.add_(1)
            y = (x * factor).masked_fill(mask, 0)
            return y, None, y, x, torch.ones(2), x.shape[0] * count, total * 2, ~mask

    def sample(size, count):
        given = {"x": torch.randn(size), "unused": torch.zeros(1), "factor": 2.5}
        total = torch.zeros(2, dtype=torch.float64)
        return given | {"total": total, "mask": torch.randn(size) > 0, "count": count}

    size = {0: torch.export.Dim("size")}
    shapes = dict.fromkeys(sample(4, 3)) | {"x": size, "mask": size}
    shapes["count"] = torch.export.Dim.DYNAMIC
    samples = [sample(4, 3), sample(7, 5)]
    result = numgap.compare(
        Model(), samples[0], target="onnxruntime", samples=samples, dynamic_shapes=shapes
    )
    assert (result.snr_db > 100, result.faithful, result.unmatched) == (True, True, [])
    [lost_write] = result.findings
    assert lost_write.fault and "total" in lost_write.explanation


def test_lost_state_is_a_fault_only_if_an_output_depends_on_it():
    def forward(self, x):
        self.calls.add_(1)
        self.total.add_(x)
        return x * self.total

    model = Composed(forward)
    model.register_buffer("calls", torch.zeros(()))
    model.register_buffer("total", torch.ones(4))
    samples = [(torch.randn(4),), (torch.randn(4),)]
    result = compare(model, *samples[0], samples=samples)
    assert faults(result) == [("converted", line_of(forward, "total.add_"))]
    assert result.findings[0].cause == "state"
    assert any("calls, on which no output depends" in note for note in result.notes)


def test_float16_is_seen_where_the_runtime_widens_it():
    model = nn.Sequential(conv(16, 16), nn.ReLU(), conv(16, 16), nn.Softmax(-1)).half().eval()
    result = compare(model, torch.randn(1, 16, 8, 8).half())
    assert (faults(result), result.faithful, result.unmatched) == ([], True, [])
    assert len(result.sites) == 3


def test_integer_kernels_are_seen_and_give_no_false_fault():
    xnnpack = pytest.importorskip("executorch.backends.xnnpack.quantizer.xnnpack_quantizer")

    def forward(self, x):
        return self.linear(self.conv(x).relu().flatten(2).transpose(1, 2))

    # Larger weights saturate on some processors.
    config = xnnpack.get_symmetric_quantization_config(
        is_per_channel=True, weight_qmin=-63, weight_qmax=63
    )
    model = Composed(forward, conv=conv(3, 16), linear=nn.Linear(16, 8))
    quantizer = xnnpack.XNNPACKQuantizer().set_global(config)
    result = compare(model, torch.randn(1, 3, 8, 6), quantizer=quantizer)
    assert (result.verdict, result.faithful, result.unmatched) == ("precision", True, [])
    assert not any("saturate" in note for note in result.notes)
    kernels = {site.kernel for site in result.sites}
    assert {"ONNX Runtime QLinearConv", "ONNX Runtime QGemm"} <= kernels


def test_a_probe_that_the_runtime_refuses_is_dropped_alone(monkeypatch):
    find = observe.runtime_probes

    def one_wrong(*arguments):
        probes, unmatched = find(*arguments)
        return probes | {"cos": dataclasses.replace(probes["cos"], value="absent")}, unmatched

    monkeypatch.setattr(observe, "runtime_probes", one_wrong)
    result = compare(Composed(lambda self, x: x.sin().cos().exp().tanh()), torch.randn(5))
    assert (result.verdict, result.faithful) == ("match", True)
    assert [entry.partition(":")[0] for entry in result.unmatched] == ["cos"]
    assert [site.name for site in result.sites] == ["sin", "exp", "tanh"]


def test_an_evaluator_that_cannot_run_a_model_says_so(tmp_path):
    import onnx

    x = torch.randn(3)
    job = job_for(nn.Tanh(), x, tmp_path)
    with OnnxRuntimeTarget() as target:
        target.build(job)
        model = onnx.load(tmp_path / CONVERTED)
        model.graph.node[0].op_type = "Unheard"
        onnx.save(model, tmp_path / CONVERTED)
        traces = dict(target.earlier_runs(job, [[x]]))
    assert traces["converted"].calls == []
    assert "may be the exporter's" in traces["converted"].notes[0]
    torch.testing.assert_close(traces["optimized"].calls[0].tensors["tanh"], x.tanh())


def test_an_operator_that_cannot_be_converted_is_placed():
    def forward(self, x):
        return torch.linalg.eigvalsh(x) + 1

    place = rf"eigh at .*test_onnx.py:{line_of(forward, 'eigvalsh')}: .*No ONNX function"
    with pytest.raises(numgap.TargetError, match=place):
        compare(Composed(forward), torch.eye(3))


def test_a_missing_kernel_is_placed():
    def forward(self, x):
        x = self.conv(x)
        return x + 1

    place = rf"part of aten.conv2d at .*test_onnx.py:{line_of(forward, 'self.conv')}\."
    with pytest.raises(numgap.TargetError, match=place):
        compare(Composed(forward, conv=conv(2, 2)).double(), torch.randn(1, 2, 4, 4).double())


def test_the_child_switches_telemetry_off_before_it_loads_the_runtime_and_needs_no_torch():
    script = """
import os, sys

def check(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        if os.environ.get("ORT_DISABLE_TELEMETRY") != "1":
            os._exit(1)

sys.addaudithook(check)
import numgap.targets.onnx.runner
print(*(name in sys.modules for name in ("onnxruntime", "torch", "executorch")))
"""
    environment = {k: v for k, v in os.environ.items() if k != "ORT_DISABLE_TELEMETRY"}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    )
    assert done.stdout.split() == ["True", "False", "False"]
