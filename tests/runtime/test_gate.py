"""The gate for users' CI: `assert_matches`, baselines, and the commands that a screen suggests."""

import json
import shlex
import subprocess
import sys

import pytest
import torch
from closed_back_ends import Fusing, Stored
from support import CASES, Composed, run_numgap
from torch import nn

import numgap
from numgap.testing import assert_matches

OVERFLOWING, HEALTHY = (CASES / folder / "fp16_rmsnorm_square.py" for folder in ("", "healthy"))


def layers(*first):
    torch.manual_seed(0)
    body = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh())
    return Composed(lambda m, x: m.body(m.first(x)), first=nn.Sequential(*first), body=body)


def inputs(seed=0):
    return (torch.randn(16, 32, generator=torch.Generator().manual_seed(seed)),)


def worse(result):
    return [(change.module, change.reason) for change in result.baseline.worse]


def test_a_loss_passes_unless_it_is_below_the_bar():
    assert assert_matches(layers(), inputs(), target="bf16").verdict == "precision"
    with pytest.raises(AssertionError, match=r"PRECISION LOSS.*\nThat is below --min-snr 70"):
        assert_matches(layers(), inputs(), target="bf16", min_snr=70)


def test_the_message_is_the_diagnosis_in_plain_text(monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    with pytest.raises(AssertionError) as failure:
        assert_matches(OVERFLOWING, target="fp16")
    message = str(failure.value)
    assert "blocks.1.norm" in message and "overflow" in message and "\x1b" not in message
    assert "fp16_rmsnorm_square.py:16" in message
    assert [entry.path.name for entry in failure.traceback.filter(failure)] == ["test_gate.py"]


def test_each_target_in_a_list_must_pass():
    assert len(assert_matches(HEALTHY, target=["fp16", "bf16"]).comparisons) == 2
    with pytest.raises(AssertionError, match="On fp16:\nPRECISION LOSS") as failure:
        assert_matches(OVERFLOWING, target=["bf16", "fp16"])
    assert "On bf16" not in str(failure.value)
    assert str(failure.value).startswith("The model fails on fp16.\n")


class Refusing(Stored):
    def compile(self, exported, folder):
        raise RuntimeError("no such operator")


@pytest.mark.parametrize("target", [Refusing, [Refusing, "bf16"]])
def test_a_target_that_cannot_build_does_not_pass(target):
    with pytest.raises(AssertionError, match="no such operator"):
        assert_matches(layers(), inputs(), target=target)


def test_other_roundings_of_the_same_size_are_not_worse(tmp_path):
    def forward(self, x):
        return self.layer(x).tanh().mean(-1).square().sum().exp() + x

    model = Composed(forward, layer=nn.Linear(32, 32))
    numgap.compare(model, inputs(), target="bf16", out=tmp_path)
    for seed in range(1, 21):
        result = assert_matches(model, inputs(seed), target="bf16", baseline=tmp_path)
        assert result.baseline.matched == len(result.sites)


def test_sites_are_matched_although_an_edit_shifts_their_names(tmp_path):
    stored = numgap.compare(layers(), inputs(), target="fp16", out=tmp_path)
    result = assert_matches(layers(nn.ReLU()), inputs(), target="fp16", baseline=tmp_path)
    assert [site.module for site in result.baseline.added] == ["first.0"]
    shifted = numgap.compare(layers(nn.Tanh()), inputs(), target="fp16", baseline=tmp_path)
    assert (shifted.baseline.matched, shifted.baseline.removed) == (len(stored.sites), [])
    assert worse(shifted) == [("first.0", "new")]


def test_only_the_site_whose_error_grew_is_named(tmp_path):
    options, model = {"target": "xnnpack", "quantize": "int8-dynamic"}, layers()
    numgap.compare(model, inputs(), out=tmp_path, **options)
    with torch.no_grad():
        model.body[2].weight[:, 0] = 0.02
        model.body[2].weight[:, 1:] *= 0.001
    with pytest.raises(AssertionError, match=r"^WORSE.*1 site got worse") as failure:
        assert_matches(model, inputs(), baseline=tmp_path, **options)
    assert "body.2  weight of linear  more error" in str(failure.value)


def test_a_new_fault_is_named_and_a_changed_target_is_noted(tmp_path):
    model = Composed(
        lambda m, x: m.last(m.first(x).tanh() * 3), first=nn.Linear(32, 32), last=nn.Linear(32, 4)
    )
    numgap.compare(model, inputs(), target=Stored, out=tmp_path)
    result = numgap.compare(model, inputs(), target=Fusing, baseline=tmp_path)
    assert worse(result) == [("", "fault")] and result.baseline.output_worse
    assert result.baseline.notes == ["The target was stored, and is now fusing."]


def test_another_models_baseline_is_refused_and_left_alone(tmp_path):
    numgap.compare(HEALTHY, target="fp16", out=tmp_path)
    before = (tmp_path / "result.json").read_bytes()
    with pytest.raises(numgap.InputError, match="is of another model"):
        numgap.compare(layers(), inputs(), target="fp16", baseline=tmp_path, out=tmp_path)
    assert (tmp_path / "result.json").read_bytes() == before


@pytest.mark.parametrize("option", ["baseline", "recipe"])
def test_what_is_missing_is_noticed_before_the_model_is_loaded(option, tmp_path):
    with pytest.raises(numgap.InputError, match="absent"):
        numgap.compare(tmp_path / "model.py", target="fp16", **{option: tmp_path / "absent"})


def test_each_target_has_its_own_baseline(tmp_path):
    numgap.compare(HEALTHY, target=["fp16", "bf16"], out=tmp_path)
    results = numgap.compare(OVERFLOWING, target=["fp16", "bf16"], baseline=tmp_path)
    assert ("blocks.1.norm", "overflow") in worse(results["fp16"])
    assert results["bf16"].baseline.folder == str(tmp_path / "bf16")
    assert assert_matches(HEALTHY, target="bf16", baseline=tmp_path).baseline.holds


def test_the_command_keeps_a_failing_run_away_from_its_baseline(tmp_path):
    numgap.compare(HEALTHY, target="fp16", out=tmp_path)
    folders = ["--baseline", tmp_path, "--out", tmp_path]
    done = run_numgap("compare", HEALTHY, "--target", "bf16", *folders, "--json")
    document = json.loads(done.stdout)
    assert done.returncode == 1 and document["baseline"]["output_worse"]
    assert document["baseline"]["snr_db"] > document["snr_db"] + 10
    assert numgap.load(document["baseline"]["stored_in"]).baseline.worse[0].reason == "error"
    again = run_numgap("compare", HEALTHY, "--target", "bf16", *folders)
    assert again.returncode == 1 and numgap.load(tmp_path).target == "fp16"
    assert f"report: {tmp_path / 'rejected' / 'report.html'}" in again.stdout


def test_the_suggested_command_can_be_pasted(tmp_path):
    model = tmp_path / "my model's file.py"
    model.write_text(OVERFLOWING.read_text())
    done = run_numgap("compare", model, "--target", "fp16", "--min-snr", "40")
    options = ["--target", "fp16", "--min-snr", "40", "--out", "fixed"]
    last = done.stdout.splitlines()[-1]
    assert shlex.split(last) == ["next:", "numgap", "fix", str(model), *options]


def test_a_small_output_that_got_worse_is_not_drowned_by_a_large_one(tmp_path):
    heads = {"wide": nn.Linear(32, 512), "small": nn.Linear(32, 32)}

    def shifted(by):
        return Composed(lambda m, x: (m.wide(x) * 100, m.small(x) + by - by), **heads)

    numgap.compare(shifted(0.5), inputs(), target="fp16", out=tmp_path)
    assert_matches(shifted(0.5), inputs(1), target="fp16", baseline=tmp_path)
    with pytest.raises(AssertionError, match=r"^WORSE   on fp16, output 1 fell from 6\d"):
        assert_matches(shifted(30.0), inputs(), target="fp16", baseline=tmp_path, out=tmp_path)
    fallen = numgap.load(tmp_path / "rejected").baseline.worse_outputs
    assert [change.index for change in fallen] == [1]


def test_a_renamed_or_wrapped_module_is_still_held_to_its_baseline(tmp_path):
    model = layers()
    stored = numgap.compare(model, inputs(), target="fp16", out=tmp_path)
    model.body.insert(2, nn.Dropout().eval())
    for same in (model, nn.Sequential(model)):
        result = assert_matches(same, inputs(), target="fp16", baseline=tmp_path)
        assert result.baseline.matched == len(stored.sites)
    coarser = numgap.compare(model, inputs(), target="bf16", baseline=tmp_path)
    assert ("body.3", "error") in worse(coarser)


@pytest.mark.parametrize("bar", ["40", float("nan")])
def test_a_bar_that_is_no_number_is_refused_before_the_model_is_loaded(bar):
    with pytest.raises(numgap.InputError, match="Give a number of dB"):
        assert_matches("absent.py", target="fp16", min_snr=bar)


def test_the_assertion_needs_no_import_of_its_own():
    code = "import numgap; numgap.testing.assert_matches; numgap.targets.ClosedTarget"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_repair_is_no_worse_than_the_run_that_it_repaired(tmp_path):
    model = CASES / "fp16_rmsnorm_square.py"
    numgap.compare(model, target="fp16", out=tmp_path)
    recipe = numgap.fix(model, target="fp16").recipe
    assert (
        numgap.compare(model, target="fp16", recipe=recipe, baseline=tmp_path).baseline.worse == []
    )
