"""What the page calls things, on models that are written in less usual ways."""

import json
import re

import pytest
import torch
from browsing import opened
from playwright.sync_api import expect
from support import CASES, Composed, quick_quantizer

import numgap


@pytest.fixture(scope="module")
def borrowed(tmp_path_factory):
    """The root uses another module's weight, and all the error arises at one operator."""
    torch.manual_seed(0)
    model = Composed(
        lambda self, x: torch.nn.functional.linear(x, self.fc.weight), fc=torch.nn.Linear(8, 8)
    )
    folder = tmp_path_factory.mktemp("run")
    numgap.compare(
        model, torch.randn(4, 8), target="xnnpack", quantizer=quick_quantizer(), out=folder
    )
    return folder / "report.html"


def test_each_of_an_operators_sites_has_a_name_of_its_own(browser, borrowed):
    with opened(browser, borrowed, "view=sites&site=linear") as page:
        expect(page.locator("main")).to_contain_text("fc.weight:weight")
        names = page.locator("aside .choices").first.locator("a")
        expect(names).to_have_text(["weight", "input", "kernel", "output"])


def test_the_graphs_scale_reaches_its_largest_operator(browser, borrowed):
    with opened(browser, borrowed, "view=graph") as page:
        share = page.text_content(".box[data-node=linear] .figure")
        expect(page.locator(".graph .legend")).to_contain_text(f"0 to {share}")


def test_charts_own_up_to_what_is_not_finite_and_to_pooled_samples(browser, tmp_path):
    model, x = Composed(lambda self, x: x * x), torch.tensor([[3.0, 417.0, 5.0, 309.0]])
    numgap.compare(model, x, samples=[x, x.repeat(2, 1)], target="fp16", out=tmp_path)
    with opened(browser, tmp_path / "report.html", "view=sites&site=mul") as page:
        expect(page.locator("aside")).to_contain_text("Values of 2 samples, the first of [1, 4]")
        expect(page.locator("aside")).to_contain_text("channel 1 is the first whose error is not")
    numgap.fix(model, x, target="fp16", out=tmp_path)
    with opened(browser, tmp_path / "report.html") as page:
        curve = page.get_by_role("img", name="Trade-off curve")
        expect(curve).to_contain_text("not finite")
        expect(curve).not_to_contain_text("dB")


def test_a_link_that_is_drawn_anew_keeps_the_keyboards_focus(browser, borrowed):
    with opened(browser, borrowed, "view=graph&site=linear") as page:
        for region, name in (
            ("main", "error"),
            ("aside", "input"),
            ("aside", "Show in the source"),
        ):
            page.locator(region).get_by_role("link", name=name, exact=True).press("Enter")
            expect(page.locator("a:focus")).to_have_text(re.compile(name.split()[-1], re.I))


def test_a_flat_curves_ticks_differ_and_a_nan_is_given_to_its_log(browser, tmp_path):
    for name, last in (("calm", 2.3129), ("wild", "NaN")):
        (tmp_path / name).mkdir()
        row = {"layer": "fc", "tensor": "weight", "stat": "l2_norm"}
        rows = (row | {"step": n, "value": x} for n, x in enumerate([2.3121, 2.3124, last]))
        (tmp_path / name / "stats.jsonl").write_text("".join(f"{json.dumps(r)}\n" for r in rows))
    report = numgap.report(tmp_path / "calm", tmp_path / "wild", out=tmp_path)
    with opened(browser, report) as page:
        expect(page.locator(".legend")).to_contain_text("NaN or infinite in wild")
        ticks = page.locator(".tick.end")
        expect(ticks).to_have_text(["2.3122", "2.3124", "2.3126", "2.3128"])


def test_the_exports_error_is_not_joined_to_the_first_operators(browser, tmp_path):
    model = CASES / "xnn_length_branch_dynamic.py"
    result = numgap.compare(model, target="onnxruntime", out=tmp_path)
    flowing = [site for site in result.sites if site.kind != "export"]
    with opened(browser, tmp_path / "report.html", "view=error") as page:
        assert page.get_attribute("path.total", "d").count("h0") == len(flowing) < len(result.sites)
