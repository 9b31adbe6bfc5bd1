"""The links, the table of sites and the search, on a model whose layers share their lines."""

from pathlib import Path

import pytest
from browsing import PHONE, fragment, opened, show
from playwright.sync_api import expect

import numgap

MODEL = Path(__file__).with_name("layered_model.py")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("run")


@pytest.fixture(scope="module")
def result(folder):
    return numgap.compare(MODEL, target="bf16", out=folder)


@pytest.fixture
def report(result, folder):
    return folder / "report.html"


def column(page, number):
    return page.locator(f"main td:nth-child({number})").all_inner_texts()


def test_a_findings_line_opens_its_own_layer_and_the_stack_keeps_it(browser, result, report):
    first, second = result.findings[:2]
    assert first.lines[0] == second.lines[0] and first.module != second.module
    with opened(browser, report) as page:
        page.locator(".finding").nth(1).click()
        page.locator(".detail a.place").first.click()
        page.reload()
        expect(page.locator("aside h2")).to_have_text(second.module)
        assert fragment(page)["site"] == second.site

        caller = page.locator(".stack li", has_text="x = layer(x)")
        caller.get_by_role("link").click()
        expect(page.locator(".listing [aria-current]")).to_contain_text("x = layer(x)")
        expect(page.locator("aside h2")).to_have_text(second.module)
        expect(caller).to_be_in_viewport()
        page.click(f".listing a:has(.gutter:text-is('{second.lines[0].line}'))")
        expect(page.locator("aside h2")).to_have_text(second.module)

        # A tab's address is what a reader copies, long after the tab was drawn.
        page.hover("nav a[data-view=graph]")
        assert f"site={second.site}" in page.get_attribute("nav a[data-view=graph]", "href")

        show(page, "sites")
        row = page.locator("tr", has_text="layer.7.dense").last
        row.locator("a.place").click()
        expect(page.locator("aside h2")).to_have_text("layer.7.dense")


def test_the_first_click_on_a_heading_sorts_the_worst_first(browser, result, report):
    with opened(browser, report, "view=sites") as page:
        local = page.get_by_role("button", name="local SNR")
        expect(local).to_be_visible()
        unsorted = column(page, 3)
        worst = f"{min(site.local.snr_db for site in result.sites):.1f} dB"
        local.click()
        assert column(page, 3)[0] == worst
        local.click()
        assert column(page, 3)[-1] == worst
        local.click()
        assert column(page, 3) == unsorted
        page.get_by_role("button", name="share").click()
        assert column(page, 1)[0] == result.findings[0].module

        show(page, "error")
        page.get_by_role("button", name="worst local SNR").click()
        assert column(page, 4)[0] == worst


def test_the_filter_and_the_order_outlast_back_and_a_reload(browser, result, report):
    with opened(browser, report, "view=sites") as page:
        page.get_by_label("Filter the sites").fill("TANH layer.1")
        page.get_by_role("button", name="module").click(click_count=2)
        for leave_and_return in (lambda: (show(page, "error"), page.go_back()), page.reload):
            leave_and_return()
            expect(page.get_by_label("Filter the sites")).to_have_value("TANH layer.1")
            assert column(page, 1) == ["layer.11", "layer.10", "layer.1"]
        expect(page.get_by_role("status")).to_have_text(f"3 of {len(result.sites)} sites")


def test_a_filter_that_leaves_nothing_says_so(browser, report):
    with opened(browser, report, "view=sites") as page:
        page.get_by_label("Filter the sites").fill("<conv>")
        expect(page.locator("main")).to_contain_text("No site matches “<conv>”.")
        # A site that the search finds must not stay hidden behind the filter.
        page.get_by_label("Search").fill("site tanh_5")
        page.keyboard.press("Enter")
        expect(page.locator("tr[aria-current=true]")).to_contain_text("tanh_5")


def test_the_headings_stay_in_sight_and_one_key_away(browser, report):
    with opened(browser, report, "view=sites&site=tanh_11") as page:
        row = page.locator("tr[aria-current=true]")
        expect(row).to_be_in_viewport()
        expect(page.locator("tbody tr").first).not_to_be_in_viewport()
        expect(page.get_by_role("button", name="accumulated")).to_be_in_viewport(ratio=1)

        row.get_by_role("link").first.focus()
        page.keyboard.press("Shift+Tab")
        expect(page.locator("th button:focus")).to_have_text("line")
        for key in ("Tab", "ArrowDown", "Enter"):
            page.keyboard.press(key)
        assert fragment(page)["site"] == "sin_11"
        for key in ("Tab", "Tab"):
            page.keyboard.press(key)
        expect(page.get_by_label("Close the panel")).to_be_focused()


def test_the_search_leads_with_the_module_and_counts_what_it_leaves_out(browser, result, report):
    count = sum(site.module.startswith("layer.1") for site in result.sites)
    with opened(browser, report) as page:
        page.get_by_label("Search").fill("layer.1")
        options = page.get_by_role("option")
        expect(options.first).to_have_text("layer.1module")
        sites = options.filter(has=page.locator(".dim", has_text="site"))
        # Those of layer.10 and layer.11 come later.
        assert {name.split(".")[1] for name in sites.locator(".path").all_inner_texts()} == {"1"}
        options.filter(has_text=f"4 of {count} sites").click()
        expect(sites).to_have_count(count)
        options.first.click()
        assert fragment(page) == {"view": "graph", "module": "layer.1"}


def test_a_phones_first_screen_has_the_share_and_the_next_command(browser, report):
    with opened(browser, report, size=PHONE) as page:
        for part in (".share", ".command"):
            expect(page.locator(part).first).to_be_in_viewport(ratio=1)
        page.locator(".finding").nth(1).click()
        expect(page.locator(".detail .printed").first).to_be_in_viewport(ratio=1)
