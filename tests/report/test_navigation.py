"""A fusion fault's report, used as a reader would."""

import re
from pathlib import Path

import pytest
from browsing import LAPTOP, PHONE, fragment, opened, show, visit_every_view, words
from playwright.sync_api import expect
from support import CASES

import numgap

MODEL = CASES / "xnn_relu_then_hardtanh.py"


@pytest.fixture(scope="module")
def run(tmp_path_factory, command):
    folder = tmp_path_factory.mktemp("run")
    done = command("compare", MODEL, "--target", "xnnpack", "--min-snr", 40, "--out", folder)
    assert done.exit_code == 1 and f"report: {folder / 'report.html'}" in done.stdout
    return folder, done.stdout


@pytest.fixture
def report(run):
    return run[0] / "report.html"


@pytest.mark.parametrize("size", [LAPTOP, PHONE], ids=["laptop", "phone"])
def test_from_a_finding_to_its_node_its_histogram_and_its_line(browser, report, size):
    with opened(browser, report, size=size) as page:
        page.click(".finding")
        page.get_by_label("Show in the graph").click()
        node = page.locator(".box[aria-current]")
        expect(node).to_have_attribute("data-node", "relu_1")
        expect(node).to_be_in_viewport()
        expect(page.locator(".box.member")).to_have_count(3)
        fused = page.locator("rect.outline.kernel").last.bounding_box()
        assert fused["y"] < node.bounding_box()["y"] < fused["y"] + fused["height"]

        # The relu is lost, so only the target has negative values.
        histogram = page.locator("aside").get_by_role("img", name="Histogram")
        histogram.hover(position={"x": 60, "y": 80})
        expect(page.locator(".tip")).to_contain_text(
            re.compile(r"^-0.*float model 0, target [1-9]", re.S)
        )

        page.get_by_label("Show in the source").click()
        line = page.locator(".listing [aria-current]")
        expect(line).to_be_in_viewport()
        expect(line).to_have_text(
            re.compile(r"^10\d\.\d%15\s*x = F.relu\(self.conv\(x\)\)wrong fusion$")
        )
        visit_every_view(page)


def test_the_first_screen_says_all_that_the_terminal_says(browser, run, report):
    with opened(browser, report) as page:
        for part in ("h1", ".finding", ".line.blamed", ".evidence", ".command", ".histogram"):
            expect(page.locator(part).first).to_be_in_viewport(ratio=1)
        shown, row = words(page.inner_text("body")), words(page.inner_text(".finding"))
    headline, findings, details, facts, _, commands = run[1].split("\n\n")
    details = re.sub(r"\S+/", "", details)
    said = [*headline.splitlines(), *details.splitlines()[1:], *facts.splitlines()]
    # The page has paths from the working folder, or else only their last name.
    short = str(MODEL.relative_to(Path.cwd())) if MODEL.is_relative_to(Path.cwd()) else MODEL.name
    said += commands.replace(str(MODEL), short).replace("next: ", "").splitlines()
    assert len(said) > 10 and [line for line in said if words(line) not in shown] == []
    assert row.startswith(words(findings.splitlines()[1]).rpartition(" ")[0])


def test_the_table_of_sites_has_the_results_figures(browser, run, report):
    sites = {site.name: site for site in numgap.load(run[0]).sites}
    with opened(browser, report, "view=sites") as page:
        expect(page.locator("tbody tr")).to_have_count(len(sites))
        for row in page.locator("tbody tr").all_inner_texts():
            _, share, local, _, name, kernel, _ = row.split("\t")
            assert float(share[:-1]) == pytest.approx(100 * sites[name].share, abs=0.051)
            assert local == f"{sites[name].local.snr_db:.1f} dB".replace("inf dB", "exact")
            assert kernel == sites[name].kernel


def test_the_selection_is_kept_in_the_fragment(browser, report):
    with opened(browser, report, "view=source") as page:
        page.click(".listing a.line:has-text('F.relu(self.conv')")
        assert fragment(page) == {"view": "source", "line": f"{MODEL.name}:15"}
        show(page, "sites")
        page.reload()
        expect(page.locator("tr[aria-current=true]")).to_contain_text("blocks.1.act")
        expect(page.locator("aside h2")).to_have_text("blocks.1.act")
        page.go_back()
        expect(page.locator(".listing [aria-current] .gutter")).to_have_text("15")


def test_a_fragment_of_another_report_is_harmless(browser, report):
    state = "view=training&run=7&site=x&line=y:1&colour=z&module=%&depth=-x&sort-sites=y"
    with opened(browser, report, state) as page:
        assert "blocks.1.act" in visit_every_view(page)["overview"]


def test_a_click_in_the_error_plot_selects_the_site(browser, report):
    with opened(browser, report, "view=error") as page:
        ring = page.locator("circle.ring").bounding_box()
        page.mouse.click(ring["x"] + 7, ring["y"] + 7)
        expect(page.locator("aside h2")).to_have_text("blocks.1.act")
        expect(page.locator("main tr[aria-current=true]")).to_contain_text("blocks.1.act")
        page.locator("input[type=range]").fill("1")
        assert page.locator("main tbody a").all_inner_texts()[0] == "blocks"
        page.reload()
        expect(page.locator("main tbody a").first).to_have_text("blocks")


def test_modules_open_on_a_click_and_the_colours_change(browser, report):
    with opened(browser, report, "view=graph") as page:
        page.get_by_label("Fold every module").click()
        expect(page.locator(".box.open")).to_have_count(0)
        blocks = page.get_by_role("button", name=re.compile("^blocks "))
        expect(blocks).to_contain_text(re.compile(r"fault · 10\d\.\d%"))
        for colour, figure in (("error", "-8.3 dB"), ("delegate", "delegated")):
            page.locator("main").get_by_role("link", name=colour).click()
            expect(blocks).to_contain_text(figure)
        expect(page.locator("rect.outline.partition")).to_have_count(1)
        blocks.click()
        expect(page.get_by_role("button", name=re.compile(r"^blocks\.\d "))).to_have_count(3)


def test_it_works_by_keyboard(browser, report):
    with opened(browser, report) as page:
        page.wait_for_selector("nav a")
        page.keyboard.type("/blocks.2.pre")
        page.keyboard.press("Enter")
        expect(page.locator(".box[aria-current]")).to_have_attribute("data-node", "conv2d_6")
        page.keyboard.type("n5")
        assert fragment(page) == {"view": "sites", "site": "tanh_2"}
        page.keyboard.type("j3")
        page.keyboard.press("Escape")
        expect(page.locator("aside")).to_be_hidden()
        page.locator("[data-node=relu_1]").press("Enter")
        expect(page.locator("aside h2")).to_have_text("blocks.1.act")


def test_the_theme_follows_the_system_until_it_is_switched_and_outlasts_a_reload(browser, report):
    def is_dark(page):
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        return int(re.search(r"\d+", colour)[0]) < 128

    with opened(browser, report, color_scheme="dark") as page:
        assert is_dark(page)
        page.get_by_label("Switch the theme").click()
        assert not is_dark(page)
        page.reload()
        page.wait_for_selector("nav a")
        assert not is_dark(page) and fragment(page) == {}


def test_without_scripts_it_shows_the_terminals_text(browser, report):
    with opened(browser, report, java_script_enabled=False) as page:
        assert "loses the relu" in page.inner_text("body")


def test_a_notebook_shows_the_same_page(browser, run, tmp_path):
    cell = tmp_path / "notebook.html"
    cell.write_text(numgap.load(run[0])._repr_html_(), encoding="utf-8-sig")
    with opened(browser, cell) as page:
        frame = page.frame_locator("iframe")
        frame.get_by_label("Show in the graph").click()
        expect(frame.locator(".box[aria-current]")).to_have_attribute("data-node", "relu_1")
