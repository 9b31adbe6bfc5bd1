"""Folders that an earlier version's commands wrote still serve as inputs. Never edit them."""

import runpy

import pytest
import torch
from support import ROOT

import numgap
from numgap.results.stored.any_folder import open_stored

STORED = ROOT / "tests" / "stored" / "commands-format-1"
MODEL = STORED / "model.py"


@pytest.mark.parametrize(
    ("folder", "target", "quantize"),
    [
        ("baseline", "xnnpack", None),
        ("baseline", "bf16", None),
        ("baseline-int8", "xnnpack", "int8"),
    ],
)
def test_every_site_of_a_baseline_is_found_again(folder, target, quantize):
    result = numgap.compare(MODEL, target=target, quantize=quantize, baseline=STORED / folder)
    since = result.baseline
    assert (since.holds, since.added, since.removed) == (True, [], [])
    names = [site.name for site in numgap.load(since.folder).sites]
    assert names == [site.name for site in result.sites] and since.matched == len(names) > 2


def test_a_recipe_still_makes_the_repair_that_it_made():
    repair = open_stored(STORED / "fixed").result
    assert (repair.before_verdict, repair.after_verdict) == ("fault", "match")
    assert numgap.compare(MODEL, target="xnnpack", recipe=STORED / "fixed").verdict == "match"
    model, inputs = runpy.run_path(str(MODEL))["build"]()
    exported = numgap.apply_recipe(STORED / "fixed", model, inputs)
    torch.testing.assert_close(exported.module()(*inputs), model(*inputs))
    assert not any("alpha" in node.kwargs for node in exported.graph.nodes)


def test_a_devices_outputs_still_fit_the_models_graph():
    result = numgap.compare(MODEL, recorded=STORED / "probe")
    assert (result.verdict, result.faithful, result.unmatched) == ("fault", True, [])
    assert result.findings[0].ops == ["aten.addmm"] and "alpha" in result.findings[0].explanation
