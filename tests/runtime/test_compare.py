"""`numgap.compare`: its inputs, hooks, results and refusals."""

import copy
import json
import math

import pytest
import torch
from support import CASES, Composed, compare_case, line_of
from torch import nn
from torch.export import Dim

import numgap
from numgap.cli import demo_model


def xnnpack_lowering(exported):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    return to_edge_transform_and_lower(exported, partitioner=[XnnpackPartitioner()])


def int8_quantizer():
    from numgap.targets.registry import find_target

    return find_target("xnnpack").quantizer("int8")


def test_the_model_and_inputs_are_left_as_they_were():
    class Busy(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
            self.register_buffer("seen", torch.zeros(2, 4))

        def forward(self, x):
            self.seen.add_(x.mul_(2))
            return self.norm(self.linear(x)) + self.seen

    model, x = Busy().eval(), torch.randn(2, 4)
    weights, original = copy.deepcopy(model.state_dict()), x.clone()
    random_state = torch.get_rng_state()
    result = numgap.compare(model, x, target="xnnpack", quantize="int8", samples=[x, x])
    assert result.verdict == "precision" and result.snr_db > 25
    assert x.equal(original) and torch.get_rng_state().equal(random_state)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_strict_export_gives_the_same_finding():
    result = numgap.compare(CASES / "xnn_addmm_scales.py", target="xnnpack", strict=True)
    usual = compare_case("xnn_addmm_scales", "xnnpack", None)
    assert [(f.module, f.lines) for f in result.findings] == [
        (f.module, f.lines) for f in usual.findings
    ]


@pytest.mark.parametrize(
    "finish",
    [lambda edge: edge, lambda edge: edge.to_executorch().buffer],
    ids=["edge program", "bytes"],
)
def test_the_users_own_lowering_is_observed(finish):
    def lower(exported):
        return finish(xnnpack_lowering(exported))

    result = numgap.compare(*demo_model.build(), target="portable", lower=lower)
    assert [(f.module, f.ops) for f in result.findings] == [("adapter", ["aten.addmm"])]
    assert not result.cached


def test_a_lowering_that_changes_the_model_is_caught():
    def lower(exported):
        for node in exported.graph.find_nodes(
            op="call_function", target=torch.ops.aten.sin.default
        ):
            node.target = torch.ops.aten.cos.default
        exported.graph_module.recompile()
        return xnnpack_lowering(exported)

    def forward(self, x):
        x = self.first(x)
        x = x.sin()
        return x.tanh()

    model = Composed(forward, first=nn.Linear(4, 4))
    [finding] = numgap.compare(model, torch.randn(2, 4), target="xnnpack", lower=lower).findings
    assert [line.line for line in finding.lines] == [line_of(forward, "x.sin")]


def test_a_quantizer_that_changes_the_model_is_blamed_at_its_own_stage():
    quantizer = int8_quantizer()

    def swap(module):
        for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default):
            node.target = torch.ops.aten.cos.default
        module.recompile()
        return module

    quantizer.transform_for_annotation = swap
    model = Composed(lambda self, x: self.layer(x.sin()), layer=nn.Linear(4, 4))
    result = numgap.compare(model, torch.randn(8, 4), target="xnnpack", quantizer=quantizer)
    first = result.findings[0]
    assert (result.verdict, first.stage, first.ops) == ("fault", "quantized", ["aten.sin"])
    assert first.share == pytest.approx(1, abs=0.05) and result.quantize == "custom"


def test_a_pt2_file_with_dynamic_shapes_can_be_quantized(tmp_path):
    model, inputs = demo_model.build()
    exported = torch.export.export(model, inputs, dynamic_shapes=({0: Dim("rows", max=16)},))
    torch.export.save(exported, tmp_path / "model.pt2")
    samples = [torch.randn(rows, 12) for rows in (16, 3)]
    result = numgap.compare(
        tmp_path / "model.pt2", target="xnnpack", quantize="int8-dynamic", samples=samples
    )
    first = result.findings[0]
    assert (first.module, first.lines[0].line) == ("adapter", line_of(demo_model.Adapter, "addmm"))


def test_a_model_that_is_already_quantized_says_what_its_reference_is():
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    x = torch.randn(8, 4)
    exported = torch.export.export(nn.Sequential(nn.Linear(4, 4), nn.Tanh()), (x,))
    prepared = prepare_pt2e(exported.module(), int8_quantizer())
    prepared(x)
    result = numgap.compare(convert_pt2e(prepared), x, target="xnnpack")
    assert result.verdict == "precision" and "already quantized" in result.notes[0]


def test_keyword_inputs_metric_and_comparator():
    class Scaled(nn.Module):
        def forward(self, x, *, scale, power):
            return {"y": (x * scale) ** power, "none": None}

    inputs = {"x": torch.randn(3), "scale": torch.tensor(2.0), "power": 2}
    result = numgap.compare(
        Scaled(),
        inputs,
        target="portable",
        samples=[dict(reversed(inputs.items()))],
        metric=lambda reference, output: (
            (output["y"] / reference["y"]).mean() + (output["none"] is None)
        ),
        comparator=lambda reference, target: reference.zero_().numel(),
    )
    assert result.verdict == "match" and result.metric == pytest.approx(2)
    assert {site.local.custom for site in result.sites} == {3}
    assert result.tensors(result.sites[0]).reference.any()


def test_a_second_run_reuses_the_build_until_a_weight_changes():
    model, x = nn.Linear(3, 5), torch.randn(2, 3)
    runs = [numgap.compare(model, x * scale, target="portable") for scale in (1, 2)]
    with torch.no_grad():
        model.weight[0, 0] += 1e-3
    with torch.inference_mode():
        runs.append(numgap.compare(model, x, target="portable"))
    assert [(run.cached, run.verdict) for run in runs] == [
        (False, "match"),
        (True, "match"),
        (False, "match"),
    ]


def test_a_stored_run_opens_whole(tmp_path):
    result = numgap.compare(*demo_model.build(), target="xnnpack", out=tmp_path / "run")
    stored = numgap.load(tmp_path / "run")
    assert json.loads(stored.to_json()) == json.loads(result.to_json())
    for site in result.sites:
        torch.testing.assert_close(stored.tensors(site), result.tensors(site), rtol=0, atol=0)
    frame = stored.to_dataframe()
    assert list(frame.site) == [site.name for site in result.sites]
    assert frame.loc[frame.share.idxmax(), ["module", "cause"]].tolist() == ["adapter", "kernel"]


class TestExportStage:
    def test_a_branch_on_python_state(self):
        class WarmUp(nn.Module):
            steps = 0

            def forward(self, x):
                self.steps += 1
                if self.steps > 1:
                    return x * 3
                return x * 2

        x = torch.randn(4)
        result = numgap.compare(nn.Sequential(WarmUp()), x, target="portable", samples=[x, x])
        [finding] = result.findings
        assert (finding.stage, finding.cause, finding.module) == ("exported", "frozen_branch", "0")
        assert finding.lines[0].line == line_of(WarmUp, "if self.steps")

    def test_state_in_a_python_attribute(self):
        class Ramp(nn.Module):
            gain = 1.0

            def forward(self, x):
                self.gain = self.gain * 2
                return x * self.gain

        model, x = nn.Sequential(nn.Tanh(), Ramp(), nn.Tanh()), torch.randn(4)
        [finding] = numgap.compare(model, x, target="portable", samples=[x, x]).findings
        assert (finding.cause, finding.module) == ("state", "1")
        assert "gain" in finding.explanation

    def test_a_sample_that_the_runtime_refuses_still_gets_its_finding(self):
        def forward(self, x):
            if x.shape[0] < 6:
                return x.sin()
            return x.cos()

        result = numgap.compare(
            Composed(forward),
            torch.randn(4),
            target="portable",
            samples=[torch.randn(4), torch.randn(9)],
            dynamic_shapes=(({0: Dim.AUTO},),),
        )
        [finding] = result.findings
        assert finding.lines[0].line == line_of(forward, "x.shape") and finding.verified
        assert result.verdict == "fault" and "cannot run the samples [1]" in result.notes[0]


class TestRefusals:
    x = torch.randn(2, 4)

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"target": "xnpack"}, "Did you mean xnnpack"),
            ({"quantize": "int3"}, "Choose from: int8, int8-dynamic"),
            ({"quantize": "int8", "quantizer": object()}, "Leave one out"),
            ({"quantizer": object()}, "Give a PT2E quantizer"),
            ({"samples": [torch.randn(3, 4)]}, r"shape\[0\] is 3, and export fixed it at 2"),
            ({"samples": [torch.randn(2, 5)]}, "fails in eager mode on sample 0"),
            ({"samples": [{"input": x}]}, "1 positional arguments"),
            ({"samples": []}, "no samples"),
            ({"samples": [x.to("meta")]}, "on the device meta"),
            ({"timeout": math.nan}, "positive number"),
            ({"lower": lambda exported: 3}, r"lower\(\) returned a value of type int"),
            ({"metric": lambda a, b: a}, "must return one number"),
        ],
    )
    def test_bad_input(self, options, message):
        with pytest.raises(numgap.InputError, match=message):
            numgap.compare(nn.Linear(4, 4), self.x, **{"target": "portable"} | options)

    def test_a_dynamic_size_that_the_model_fixes(self):
        def forward(self, x):
            return x / len(x)

        options = {"samples": [self.x[:1].repeat(3, 1)], "dynamic_shapes": (({0: Dim.AUTO},),)}
        with pytest.raises(numgap.InputError, match=f"py:{line_of(forward, 'len')} needs it"):
            numgap.compare(Composed(forward), self.x, target="portable", **options)

    def test_a_model_in_training_mode(self):
        with pytest.raises(numgap.InputError, match=r"Call model.eval\(\)"):
            numgap.compare(nn.Dropout(), self.x, target="portable")

    def test_a_model_that_does_not_export(self):
        def forward(self, x):
            return x if x.sum() > 0 else -x

        place = f"test_compare.py:{line_of(forward, 'x.sum')}"
        with pytest.raises(numgap.InputError, match=f"cannot export the model at .*{place}"):
            numgap.compare(Composed(forward), self.x, target="portable")

    def test_a_missing_extra(self, monkeypatch):
        monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
        with pytest.raises(numgap.InputError, match=r'pip install ".\[executorch\]"'):
            numgap.compare(nn.Linear(4, 4), self.x, target="xnnpack")

    def test_a_lowering_that_fails(self):
        with pytest.raises(numgap.TargetError, match="ZeroDivisionError") as caught:
            numgap.compare(nn.Linear(4, 4), self.x, target="portable", lower=lambda _: 1 / 0)
        assert caught.value.stage == "build"

    def test_a_kernel_that_the_runtime_lacks(self):
        with pytest.raises(numgap.TargetError, match="aten::sort") as caught:
            numgap.compare(Composed(lambda _, x: x.sort()[0]), self.x, target="portable")
        assert caught.value.stage == "load"

    def test_a_runtime_that_takes_too_long(self):
        def forward(self, x):
            return x @ x @ x @ x

        with pytest.raises(numgap.TargetError, match=r"sample 0.*no answer in 1.5 s") as caught:
            numgap.compare(Composed(forward), torch.eye(3000), target="portable", timeout=1.5)
        assert caught.value.stage == "run"
