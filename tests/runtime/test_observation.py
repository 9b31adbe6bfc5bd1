"""Inner tensors from the real runtimes: each is found, read rightly and changes nothing."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from support import Composed, export, line_of
from torch import nn
from torch.export import Dim

import numgap


def batch_norm(kind, channels):
    norm = kind(channels)
    norm.running_mean.normal_()
    norm.running_var.uniform_(0.5, 2)
    return norm


def convolutional():
    """Every size is 8, so that only the structure can tell the layouts apart."""

    def forward(self, x):
        x = F.relu6(self.norm(self.conv(x)))
        y = F.interpolate(F.max_pool2d(x, 2, stride=2), scale_factor=2.0, mode="bilinear")
        x = F.hardswish(self.mix(torch.cat([x, y], 1)))
        x = x * torch.sigmoid(self.gate(x.mean((2, 3), keepdim=True)))
        return self.head(x).softmax(-1)

    model = Composed(
        forward,
        conv=nn.Conv2d(8, 8, 3, padding=1),
        norm=batch_norm(nn.BatchNorm2d, 8),
        mix=nn.Conv2d(16, 8, 1),
        gate=nn.Conv2d(8, 8, 1),
        head=nn.Linear(8, 8),
    )
    return model, (torch.randn(2, 8, 8, 8),), {}


def channels_last():
    model, (x,), _ = convolutional()
    return model, (x.to(memory_format=torch.channels_last),), {}


def sequence():
    def forward(self, x):
        a, b = F.silu(self.conv(x)).chunk(2, 1)
        return self.head(self.norm((a * b.tanh()).transpose(1, 2)))

    layers = {"conv": nn.Conv1d(4, 16, 3), "norm": nn.LayerNorm(8), "head": nn.Linear(8, 8)}
    return Composed(forward, **layers), (torch.randn(2, 4, 10),), {}


def attention():
    def forward(self, ids):
        x = self.embed(ids)
        q, k, v = self.qkv(x).view(1, -1, 3, 2, 8).permute(2, 0, 3, 1, 4).unbind(0)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return {"logits": self.head(x + y.transpose(1, 2).flatten(2)), "length": x.sum(1)}

    layers = {"embed": nn.Embedding(20, 16), "qkv": nn.Linear(16, 48), "head": nn.Linear(16, 20)}
    samples = [(torch.randint(20, (1, length)),) for length in (8, 5, 3)]
    options = {"samples": samples, "dynamic_shapes": (({1: Dim.AUTO},),)}
    return Composed(forward, **layers), samples[0], options


def branching():
    def forward(self, x):
        x = self.first(x).relu()
        x = torch.cond(x.sum() > 12, lambda x: x.sin() * 2, lambda x: x.cos() + 1, (x,))
        return tuple(self.second(x).cumsum(1).topk(2))

    model = Composed(forward, first=nn.Linear(8, 8), second=nn.Linear(8, 8))
    samples = [(torch.randn(4, 8) * scale,) for scale in (0.1, 9)]
    return model, samples[0], {"samples": samples}


class KeyCache(nn.Module):
    def __init__(self):
        super().__init__()
        self.key, self.query = nn.Linear(8, 8), nn.Linear(8, 8)
        self.register_buffer("keys", torch.zeros(4, 8))

    def forward(self, x, position):
        self.keys.index_copy_(0, position, self.key(x))
        with torch.no_grad():
            future = torch.arange(4) > position
        scores = (self.query(x) @ self.keys.T).masked_fill(future, float("-inf"))
        return scores.softmax(-1)


def stateful():
    samples = [(torch.randn(1, 8), torch.tensor([position])) for position in range(4)]
    return KeyCache().eval(), samples[0], {"samples": samples}


@pytest.mark.parametrize(
    ("make", "target", "joined"),
    [
        (convolutional, "xnnpack", [["conv2d", "batch_norm", "relu6"]]),
        (channels_last, "xnnpack", [["conv2d", "batch_norm", "relu6"]]),
        (convolutional, "portable", []),
        (sequence, "xnnpack", []),
        (attention, "xnnpack", []),
        (branching, "xnnpack", [["linear", "relu"], ["cond", "linear"]]),
        (stateful, "xnnpack", [["permute", "matmul"]]),
    ],
)
def test_float_models_match_and_only_fused_operators_share_a_site(make, target, joined):
    model, inputs, options = make()
    result = numgap.compare(model, inputs, target=target, **options)
    assert (result.verdict, result.faithful, result.unmatched) == ("match", True, [])
    names = [[op.rpartition(".")[2] for op in site.ops] for site in result.sites]
    assert [ops for ops in names if len(ops) > 1] == joined
    assert min(site.local.snr_db for site in result.sites) > 110


@pytest.mark.parametrize(
    ("make", "target", "scheme"),
    [
        (convolutional, "xnnpack", "int8"),
        (sequence, "portable", "int8"),
        (attention, "xnnpack", "int8-dynamic"),
        (stateful, "xnnpack", "int8"),
    ],
)
def test_quantized_models_lose_only_to_rounding(make, target, scheme):
    model, inputs, options = make()
    result = numgap.compare(model, inputs, target=target, quantize=scheme, **options)
    assert (result.verdict, result.faithful, result.unmatched) == ("precision", True, [])
    shares = {
        kind: sum(site.share for site in result.sites if site.kind == kind)
        for kind in ("weight", "activation")
    }
    assert min(shares.values()) > 0.02
    assert sum(shares.values()) == pytest.approx(1, abs=0.1)


def test_dynamic_ranges_are_taken_per_row_as_xnnpack_takes_them():
    rows = torch.randn(4, 32) * torch.tensor([[1.0], [10.0], [100.0], [1000.0]])
    result = numgap.compare(nn.Linear(32, 8), rows, target="xnnpack", quantize="int8-dynamic")
    [kernel] = [site for site in result.sites if site.kind == "kernel"]
    assert kernel.local.snr_db > 100


def test_inner_tensors_are_the_runtimes_own():
    def forward(self, x):
        hidden = torch.addmm(self.layer.bias, x, self.layer.weight, alpha=3)
        return hidden.tanh()

    model, x = Composed(forward, layer=nn.Linear(8, 8)), torch.randn(4, 8)
    result = numgap.compare(model, x, target="xnnpack")
    reference, expected, target = result.tensors(result.findings[0])
    product = x @ model.layer.weight.detach()
    torch.testing.assert_close(reference, model.layer.bias.detach() + 3 * product)
    torch.testing.assert_close(expected, reference)
    torch.testing.assert_close(target, model.layer.bias.detach() + product)


def test_all_faults_are_reported_in_one_run():
    def forward(self, x):
        x = torch.addmm(self.first.bias, x, self.first.weight, beta=4).tanh()
        x = F.hardtanh(F.relu(self.second(x)), -1.0, 1.0)
        return self.third(x)

    layers = {name: nn.Linear(8, 8) for name in ("first", "second", "third")}
    result = numgap.compare(Composed(forward, **layers), torch.randn(16, 8), target="xnnpack")
    assert {(f.cause, f.lines[0].line) for f in result.findings} == {
        ("kernel", line_of(forward, "addmm")),
        ("fusion", line_of(forward, "relu")),
    }
    assert all(finding.verified for finding in result.findings)
    assert sum(finding.share for finding in result.findings) == pytest.approx(1, abs=0.05)


def test_a_fault_is_found_among_int8_roundings():
    def forward(self, x):
        x = self.first(x).tanh()
        return self.last(torch.addmm(self.middle.bias, x, self.middle.weight, alpha=0.5))

    layers = {name: nn.Linear(8, 8) for name in ("first", "middle", "last")}
    model = Composed(forward, **layers)
    result = numgap.compare(model, torch.randn(16, 8), target="xnnpack", quantize="int8")
    assert [f.lines[0].line for f in result.findings if f.fault] == [line_of(forward, "addmm")]
    assert result.findings[0].fault


def test_a_buffer_that_loses_its_first_values_is_a_state_fault():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.full((4,), 5.0))

        def forward(self, x):
            self.total.add_(x)
            return self.total * 2

    [finding] = numgap.compare(Counter(), torch.randn(4), target="portable").findings
    assert finding.cause == "state" and "does not start with" in finding.explanation


def test_probes_that_break_the_program_are_found_and_dropped(monkeypatch):
    from numgap.targets.executorch.probing import planning
    from numgap.targets.executorch.probing.instrument import Probe

    def plan_with_a_bad_probe(*arguments):
        plan = plan_probes(*arguments)
        # Value 0 of the delegate is its input, which cannot also be an output.
        plan.probes["tanh"] = Probe(0, plan.probes["tanh"].instruction, is_inner=True)
        return plan

    plan_probes = planning.plan_probes
    monkeypatch.setattr(planning, "plan_probes", plan_with_a_bad_probe)
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    result = numgap.compare(model, torch.randn(2, 4), target="xnnpack", cache=False)
    assert (result.verdict, result.faithful) == ("match", True)
    assert [entry.partition(":")[0] for entry in result.unmatched] == ["tanh"]
    assert [site.ops for site in result.sites] == [["aten.linear"], ["aten.tanh", "aten.linear"]]


@pytest.mark.parametrize("name", ["xnnpack", "onnxruntime"])
def test_probing_in_several_passes_shows_the_same_tensors(name, monkeypatch, tmp_path):
    from numgap.targets.base import Job, Settings
    from numgap.targets.child import Child
    from numgap.targets.registry import find_target

    requests, request = [], Child.request
    monkeypatch.setattr(Child, "request", lambda *given: requests.append(1) or request(*given))
    model = Composed(lambda self, x: self.layer(x).tanh().exp().sigmoid(), layer=nn.Linear(64, 64))
    x = torch.randn(1024, 64)
    job = Job(export(model, x).float_program, tmp_path, None, 60, Settings(), variant=None)
    with find_target(name) as target:
        target.build(job)
        parts = target.run(dataclasses.replace(job, memory=0.5), [[x], [-x]])
        count = len(requests)
        whole = target.run(job, [[x], [-x]])
    assert count > len(requests) - count
    assert (parts.faithful, parts.unmatched, parts.kernels) == (True, [], whole.kernels)
    for own, other in zip(parts.calls, whole.calls, strict=True):
        assert own.tensors.keys() >= {"tanh", "exp", "sigmoid"}
        torch.testing.assert_close(own.tensors, other.tensors, atol=0, rtol=0)
