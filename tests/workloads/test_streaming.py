"""Data sets on real runtimes."""

import json
import os
import subprocess

import numpy as np
import pytest
import torch
from browsing import opened, visit_every_view
from support import Composed, line_of, run_numgap
from torch import nn
from warm.python import warm_python

import numgap
from numgap.pipeline.data.run import DataRun

MODEL = """
import torch


def build():
    torch.manual_seed(0)
    layers = torch.nn.Linear(64, 32), torch.nn.ReLU(), torch.nn.Linear(32, 4)
    return torch.nn.Sequential(*layers).eval(), (torch.randn(1, 64),)
"""
ROWS = torch.randn(70, 64, generator=torch.Generator().manual_seed(1))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.hidden, self.head = nn.Linear(64, 32), nn.Linear(32, 4)

    def forward(self, x):
        x = self.hidden(x)
        x = torch.tanh(x / 4)
        return self.head(x)


def one_by_one(rows):
    return [(row[None],) for row in rows]


def int8(**options):
    how = {"target": "xnnpack", "quantize": "int8", "calibration": ROWS[:16]}
    return numgap.compare(Net().eval(), ROWS[:1], **how | options)


@pytest.mark.parametrize(
    "run", [int8, lambda **o: numgap.compare(Net(), ROWS[:1], target="bf16", **o)]
)
@pytest.mark.parametrize("shares", ["output", "metric"])
def test_streaming_gives_what_holding_every_sample_gives(run, shares):
    how = {"task": "classify", "shares": shares}
    streamed, held = run(data=ROWS[:40], **how), run(samples=one_by_one(ROWS[:40]), **how)
    assert (streamed.samples, streamed.verdict) == (40, held.verdict)
    assert len(streamed.data.examined) <= 8 and streamed.attribution.of == shares
    assert streamed.snr_db == pytest.approx(held.snr_db)
    assert streamed.task.first_difference == held.task.first_difference
    assert streamed.task.kl_divergence == pytest.approx(held.task.kl_divergence)
    for ours, theirs in zip(streamed.sites, held.sites, strict=True):
        assert ours.local.snr_db == pytest.approx(theirs.local.snr_db)
        assert ours.accumulated.mse == pytest.approx(theirs.accumulated.mse)
        assert ours.share == pytest.approx(theirs.share, abs=0.03)
    assert {(f.site, f.cause) for f in streamed.findings[:2]} <= {
        (f.site, f.cause) for f in held.findings
    }
    worst = streamed.data.worst[0].sample
    assert streamed.tensors(held.sites[-1], worst).target.equal(
        held.tensors(held.sites[-1], worst).target
    )


def test_data_that_calibration_has_not_seen_shows_its_clipping(browser, tmp_path):
    rows = ROWS.clone()
    rows[53] *= 9
    result = int8(data=rows, out=tmp_path)
    first = result.findings[0]
    assert (first.cause, first.module, result.data.worst[0].name) == (
        "clipping",
        "hidden",
        "data[53]",
    )
    low, high, step = (first.evidence[key] for key in ("range_low", "range_high", "step"))
    outside = (rows < low - step) | (rows > high + step)
    assert first.evidence["clipped_fraction"] == pytest.approx(outside.double().mean())
    assert numgap.load(tmp_path).data == result.data
    with opened(browser, tmp_path / "report.html") as page:
        assert "data[53]" in visit_every_view(page)["overview"]


def test_a_fault_in_one_sample_is_found_although_the_output_hardly_shows_it():
    def lower(exported):
        """A tanh that is a little off for large inputs, which only one sample has."""
        from executorch.exir import to_edge_transform_and_lower

        graph = exported.graph
        [tanh] = graph.find_nodes(op="call_function", target=torch.ops.aten.tanh.default)
        with graph.inserting_before(tanh):
            clamp = graph.call_function(torch.ops.aten.clamp.default, (tanh.args[0], -5.0, 5.0))
        clamp.meta = dict(tanh.meta)
        tanh.update_arg(0, clamp)
        exported.graph_module.recompile()
        return to_edge_transform_and_lower(exported)

    rows = ROWS.clone()
    rows[37] *= 30
    result = numgap.compare(Net().eval(), rows[:1], target="portable", lower=lower, data=rows)
    [finding] = result.findings
    assert result.verdict == "fault" and result.snr_db > 80
    assert finding.evidence["first_sample"] == 37
    assert finding.lines[0].line == line_of(Net.forward, "tanh")


def test_a_branch_that_export_froze_is_named_with_its_sample():
    model = Composed(lambda self, x: x.sin() if x.shape[0] < 5 else x.cos())
    batches = [torch.ones(6 if n == 21 else 3, 2) for n in range(30)]
    shapes = {"inputs": (({0: torch.export.Dim.AUTO},))}
    result = numgap.compare(
        model, torch.ones(3, 2), target="onnxruntime", data=batches, dynamic_shapes=shapes
    )
    assert result.findings[0].cause == "frozen_branch"
    assert "sample 21 (item 21)" in result.findings[0].explanation


def test_an_overflow_in_one_sample_leads():
    rows = ROWS.clone()
    rows[44, 3] = 300
    model = Composed(lambda self, x: x.square().mean(-1).sqrt())
    result = numgap.compare(model, rows[:1], target="fp16", data=rows)
    assert (result.findings[0].cause, result.data.worst[0].sample) == ("overflow", 44)
    assert not result.passes()


def test_a_model_with_state_gets_its_samples_in_order():
    model = Composed(lambda self, x: self.total.add_(x) * 1)
    model.register_buffer("total", torch.zeros(1, 64))
    result = numgap.compare(model, ROWS[:1], target="bf16", data=ROWS[:20])
    torch.testing.assert_close(result.tensors(result.sites[-1], 19).reference[0], ROWS[:20].sum(0))


def test_an_interrupted_run_resumes(monkeypatch):
    tallied, totals = [], DataRun._totals

    def counting(self, numbers, points):
        tallied.append(numbers.start)
        if tallied == [0, 16, 32, 48]:
            raise KeyboardInterrupt
        return totals(self, numbers, points)

    monkeypatch.setattr(DataRun, "_totals", counting)
    with pytest.raises(KeyboardInterrupt):
        int8(data=ROWS)
    other = int8(data=torch.cat([ROWS[:69], ROWS[:1]]))
    del tallied[:]
    resumed = int8(data=ROWS)
    assert tallied == [0, 48, 64] and resumed.notes.pop() == "It resumed after 48 samples."
    assert resumed == int8(data=ROWS) and not any("resumed" in note for note in other.notes)


def test_two_ranks_give_the_result_of_one(tmp_path):
    (tmp_path / "model.py").write_text(MODEL)
    np.save(tmp_path / "rows.npy", ROWS.double())
    command = ["compare", "model.py", "--target", "bf16", "--data", "rows.npy", "--task", "embed"]
    launcher = [warm_python(), "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    launcher += [
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "localhost:0",
        "--local-addr",
        "localhost",
    ]
    two = subprocess.run(
        [*launcher, "-m", "numgap", *command, "--json", "--out", "run"],
        cwd=tmp_path,
        env=os.environ,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert two.returncode == 0, two.stderr
    rounded = {"parse_float": lambda text: f"{float(text):.9g}"}
    one = run_numgap(*command, "--json", cwd=tmp_path)
    assert json.loads(two.stdout, **rounded) == json.loads(one.stdout, **rounded)
    assert numgap.load(tmp_path / "run").samples == 70


def test_padding_is_left_out_of_the_outputs_figures():
    class Padded(nn.Module):
        def forward(self, x, attention_mask):
            return (x * (1 + 999 * (1 - attention_mask[..., None])), x.sum((1, 2)) * 0)

    x, mask = torch.randn(2, 5, 8), torch.tensor([[1, 1, 1, 0, 0], [1, 1, 1, 1, 1]])
    result = numgap.compare(Padded(), (x, mask), target="bf16")
    kept = x[mask.bool()]
    assert result.outputs[0].max_abs == (kept.bfloat16() - kept).abs().max()
    assert sum(site.share for site in result.sites) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("method", ["gradient", "intervention"])
def test_shares_of_a_metric_go_to_what_the_metric_reads(method):
    def metric(reference, output):
        error = (output["small"] - reference["small"]).square().sum()
        return error if method == "gradient" else error.numpy().item()

    model = Composed(
        lambda self, x: {"large": 100 * self.large(x), "small": self.small(x)},
        large=nn.Linear(64, 8),
        small=nn.Linear(64, 8),
    )
    x = ROWS.bfloat16().float()
    plain, ours = (
        numgap.compare(model, x, target="bf16", metric=metric, shares=of)
        for of in ("output", "metric")
    )
    assert plain.findings[0].module != "small" == ours.findings[0].module
    assert ours.attribution.method == method and ours.findings[0].share == pytest.approx(
        1, abs=0.02
    )


def test_a_small_memory_changes_no_result(monkeypatch):
    from numgap.ir.store import TensorStore

    moved, write = [], TensorStore._write
    monkeypatch.setattr(TensorStore, "_write", lambda *both: moved.append(1) or write(*both))
    x = torch.randn(4096, 64)
    free, tight = (
        numgap.compare(Net().eval(), x, target="xnnpack", quantize="int8", memory=memory)
        for memory in (None, 14)
    )
    assert moved and (tight.sites, tight.findings, tight.faithful) == (
        free.sites,
        free.findings,
        True,
    )


def test_a_repair_takes_a_part_of_the_data_and_its_recipe_holds_on_all():
    how = {"target": "xnnpack", "quantize": "int8", "data": ROWS}
    repair = numgap.fix(Net().eval(), ROWS[:1], min_snr=40, **how)
    assert repair.repaired and repair.before_snr_db < 40 and repair.recipe.samples == 32
    checked = numgap.compare(Net().eval(), ROWS[:1], recipe=repair.recipe, **how)
    own = numgap.apply_recipe(repair.recipe, Net().eval(), ROWS[:1], data=ROWS).module()
    assert checked.snr_db > 38
    torch.testing.assert_close(
        own(ROWS[:1]), checked.tensors(checked.sites[-1]).target, atol=0.01, rtol=0
    )


def test_another_method_of_the_module():
    class Codec(Net):
        def encode(self, signal):
            return self.hidden(signal)

    result = numgap.compare(
        Codec(), ROWS[:1], target="bf16", method="encode", data={"signal": ROWS[:3]}
    )
    assert {site.module for site in result.sites} == {"hidden"}
    with pytest.raises(numgap.InputError, match="no method 'decode'"):
        numgap.compare(Codec(), ROWS[:1], target="bf16", method="decode")


def test_int4_is_what_torchao_makes_and_shows_what_the_weights_lose():
    from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_

    ours, model = (
        numgap.compare(Net().eval(), ROWS, target="xnnpack", quantize="int4"),
        Net().eval(),
    )
    quantize_(model, Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(32)))
    theirs = numgap.compare(model, ROWS, target="xnnpack")
    assert ours.tensors(ours.sites[-1]).target.equal(theirs.tensors(theirs.sites[-1]).target)
    assert (ours.verdict, ours.findings[0].cause) == ("precision", "weight_rounding")
    assert not ours._outline.next_commands


@pytest.mark.parametrize("outlier", [1, 3])
def test_shares_of_drawn_windows_are_those_of_all_and_miss_no_large_error(outlier, monkeypatch):
    rows = torch.randn(400, 64, generator=torch.Generator().manual_seed(2))
    rows[301:305] *= outlier
    drawn = int8(data=rows)
    monkeypatch.setattr("numgap.analysis.aggregate.prefilter._ONE_IN", 1)
    shares = {site.name: site.share for site in int8(data=rows).sites}
    assert {site.name: site.share for site in drawn.sites} == pytest.approx(shares, abs=0.03)
    assert any("shares are estimated" in note for note in drawn.notes)
