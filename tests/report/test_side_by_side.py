"""Several targets, or two runs, in one report."""

import pytest
from browsing import LAPTOP, PHONE, fragment, opened, show, visit_every_view, words
from playwright.sync_api import expect
from support import CASES

import numgap


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@pytest.fixture(scope="module")
def results(folder):
    """Only the second target overflows."""
    return numgap.compare(CASES / "fp16_rmsnorm_square.py", target=["bf16", "fp16"], out=folder)


@pytest.fixture
def report(results, folder):
    return folder / "report.html"


def test_the_folders_report_is_the_one_that_the_command_wrote(folder, report):
    written = report.read_bytes()
    assert numgap.report(folder).read_bytes() == written


@pytest.mark.parametrize("size", [LAPTOP, PHONE], ids=["laptop", "phone"])
def test_each_targets_figures_are_on_the_first_screen(browser, results, report, size):
    with opened(browser, report, size=size) as page:
        for text in (*(f"{each.snr_db:.1f}" for each in results.comparisons), "overflow 100%"):
            cell = page.get_by_role("cell", name=text).first
            expect(cell).to_be_in_viewport(ratio=1)
        assert "SNR (dB)" in visit_every_view(page)["together"]
        page.locator("header").get_by_role("link", name="fp16").click()
        expect(page.locator("h1")).to_contain_text(f"{results['fp16'].snr_db:.1f} dB")


def test_a_line_opens_the_target_whose_finding_it_is(browser, results, report):
    with opened(browser, report) as page:
        page.locator("tr", has_text="overflow").locator("a.place").click()
        expect(page.locator("header .choices [aria-current=true]")).to_have_text("fp16")
        expect(page.locator(".listing [aria-current] .note")).to_have_text("overflow")
        assert fragment(page)["site"] == results["fp16"].findings[0].site


def test_a_cell_opens_its_finding_and_a_heading_its_target(browser, results, report):
    second = results["bf16"].findings[1]
    with opened(browser, report, "run=1") as page:
        page.locator("tr", has_text=second.module).first.get_by_role("link", name="%").click()
        expect(page.locator(".detail")).to_contain_text(second.explanation)
        assert fragment(page) == {"run": "0", "view": "overview", "site": second.site}
        page.go_back()
        page.locator("th").get_by_role("link", name="fp16").click()
        expect(page.locator(".histogram line.limit")).to_have_count(2)
        expect(page.locator(".histogram")).to_contain_text("float16 largest 65504")


def test_a_site_that_got_worse_opens_in_the_later_run(browser, results, folder, tmp_path):
    with opened(browser, numgap.report(folder / "bf16", folder / "fp16", out=tmp_path)) as page:
        show(page, "together")
        assert "WORSE on fp16" in words(page.inner_text("main"))
        page.locator("tr", has_text="new overflow").get_by_role("link").click()
        state = fragment(page)
        assert (state["run"], state["site"]) == ("1", results["fp16"].findings[0].site)
