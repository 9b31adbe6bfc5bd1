"""A repair says why it stopped, and a recipe does in a script what was checked."""

import pytest
import torch
from closed_back_ends import Narrow, Rewriting, Stored
from support import Composed
from torch import nn

import numgap
from numgap.errors import TargetError
from numgap.repair import faults, precision, trials
from numgap.repair.search import planner
from numgap.results.recipe import Address, Change, Recipe


def cancelling():
    def forward(model, x):
        return model.head((model.body(x) + 40) - 40)

    return Composed(forward, body=nn.Linear(16, 16), head=nn.Linear(16, 8)), torch.randn(16, 16)


@pytest.mark.parametrize("autocast", [False, True])
def test_the_search_passes_a_batch_norm(autocast):
    model = nn.Sequential(nn.Conv1d(4, 4, 3), nn.BatchNorm1d(4), nn.Conv1d(4, 4, 1)).eval()
    model[0].bias.data += 20
    model[1].running_mean += 20.1
    x = torch.randn(2, 4, 16)
    result = numgap.fix(model, x, target="bf16", autocast=autocast, min_snr=40)
    assert result.repaired and result.before_snr_db < 35
    assert {"0", "1"} <= {change.module for change in result.changes}


def test_a_fault_that_only_the_float_kernel_has_is_repaired_on_the_way():
    model = Composed(lambda m, x: nn.functional.hardtanh(m.conv(x).relu()), conv=nn.Conv2d(3, 8, 1))
    x = torch.randn(1, 3, 8, 8)
    result = numgap.fix(model, x, target="xnnpack", quantize="int8", min_snr=70)
    assert result.repaired and result.after_verdict == "match"
    assert [change.action for change in result.changes] == ["keep_float", "break_fusion"]


def test_a_search_that_runs_out_does_not_call_the_bar_out_of_reach(monkeypatch):
    model, x = cancelling()
    result = numgap.fix(model, x, target="bf16", min_snr=90)
    assert "out of reach" in result.summary and "--autocast" in result.notes[-1]
    monkeypatch.setattr(planner, "_MOST_ROUNDS", 1)
    result = numgap.fix(model, x, target="bf16", min_snr=90)
    assert not result.repaired and "search's limit" in result.summary


def test_remedies_that_were_not_tried_do_not_call_for_a_source_change(monkeypatch):
    monkeypatch.setattr(faults, "_MOST_BUILDS", 0)
    model = Composed(lambda model, x: torch.log(x.relu() + 1e-10))
    result = numgap.fix(model, torch.randn(4, 16), target="fp16")
    assert not result.repaired and "search's limit" in result.summary
    assert "Not every remedy" in result.unresolved[0].advice


def test_changes_that_do_not_build_are_named_as_the_obstacle(monkeypatch):
    monkeypatch.setattr(trials.Trials, "attempt", lambda self, changes: None)
    result = numgap.fix(*cancelling(), target="bf16", min_snr=40)
    assert not result.repaired and "does not build" in result.summary


def test_builds_that_fall_short_are_discarded(monkeypatch):
    discarded = []
    monkeypatch.setattr(trials.Trials, "discard", lambda self, trial: discarded.append(trial))
    monkeypatch.setattr(precision, "_SMALLEST_GAIN_DB", 1000)
    result = numgap.fix(*cancelling(), target="bf16")
    assert not result.changes and len(discarded) == result.builds - 1 > 0


def test_a_target_that_rounds_in_secret_is_not_called_float32():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh()).eval(), torch.randn(4, 8)
    result = numgap.fix(model, x, target=Narrow, min_snr=70)
    assert not result.repaired and "narrow format of its own" in result.summary


def test_a_miss_on_all_samples_is_told_beside_the_held_out_figure():
    model = Composed(lambda model, x: x - 40)
    samples = [torch.randn(64) + (0 if number % 4 == 3 else 40) for number in range(8)]
    result = numgap.fix(model, samples[0], samples=samples, target="bf16", min_snr=50)
    assert not result.repaired and result.after_snr_db > 50
    assert any(note.startswith("On all samples") for note in result.notes)


def test_a_repair_survives_a_failed_timing():
    class Untimed(Rewriting):
        def latency(self, job, sample):
            raise TargetError("The runtime is gone.")

    target = Untimed(torch.ops.aten.gelu.default, torch.relu)
    result = numgap.fix(nn.GELU().eval(), torch.randn(4, 8), target=target)
    assert result.repaired and result.after_latency_ms is None
    assert "Nothing was timed. The runtime is gone." in result.notes


def test_a_recipe_asks_for_the_samples_that_take_other_ways():
    def forward(model, x):
        for _ in range(len(x)):
            x = (x + 40) - 40
        return x

    model, samples = Composed(forward), [torch.randn(1, 64), torch.randn(2, 64)]
    recipe = numgap.fix(model, samples[0], samples=samples, target="bf16", min_snr=40).recipe
    with pytest.raises(numgap.InputError, match="give its 2 samples"):
        numgap.apply_recipe(recipe, model, samples[0])
    numgap.apply_recipe(recipe, model, samples[0], samples=samples)


def test_a_recipe_applies_to_the_module_inside_a_compiled_one():
    model, x = cancelling()
    compiled = torch.compile(model, backend="eager")
    recipe = numgap.fix(compiled, x, target="bf16", min_snr=40).recipe
    changed = numgap.apply_recipe(recipe, compiled, x).bfloat16()
    torch.testing.assert_close(changed(x.bfloat16()).float(), model(x), atol=0.02, rtol=0)


def layer():
    return nn.Sequential(nn.Linear(8, 8), nn.ReLU()).eval(), torch.randn(4, 8)


def roundings(exported):
    return [str(n.target) for n in exported.graph.nodes if "quantized" in str(n.target)]


def test_the_example_does_not_stand_in_for_the_samples_that_calibrated():
    with pytest.raises(numgap.InputError, match="checked with 5 samples"):
        numgap.apply_recipe(Recipe("xnnpack", quantize="int8", samples=5), *layer())
    dynamic = Recipe("xnnpack", quantize="int8-dynamic", samples=5)
    assert roundings(numgap.apply_recipe(dynamic, *layer()))


def test_a_scripts_quantizer_is_never_passed_over():
    from numgap.targets.registry import find_target

    quantizer = find_target("xnnpack").quantizer("int8")
    recipe = Recipe("stored", quantize="none")
    assert roundings(numgap.apply_recipe(recipe, *layer(), quantizer=quantizer, target=Stored))


def edited(*changes):
    listed = (Change(module, action, (Address(module, op),)) for module, action, op in changes)
    return Recipe("xnnpack", tuple(listed), "int8")


@pytest.mark.parametrize(
    ("action", "message"),
    [("keep_float", "is quantized with linear in 0"), ("widen_weights", "is no linear")],
)
def test_an_edit_that_would_do_nothing_is_refused(action, message):
    with pytest.raises(numgap.InputError, match=message):
        numgap.apply_recipe(edited(("1", action, "relu")), *layer())


def test_a_layer_is_rewritten_and_quantized_anew():
    recipe = edited(("0", "break_fusion", "linear"), ("0", "quantize_dynamically", "linear"))
    assert any("choose_qparams" in op for op in roundings(numgap.apply_recipe(recipe, *layer())))
