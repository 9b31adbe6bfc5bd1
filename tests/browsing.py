"""Opens a report in Chromium, and notes whatever a page must not do."""

import contextlib
import os
import shutil
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import pytest
from playwright.sync_api import Error, sync_playwright

LAPTOP, PHONE = {"width": 1280, "height": 768}, {"width": 390, "height": 800}


@contextlib.contextmanager
def chromium():
    """Starts the Chromium on the PATH, or else Playwright's own. Only CI fails without either."""
    names = (os.environ.get("NUMGAP_CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
    path = next(filter(None, map(shutil.which, names)), None)
    with sync_playwright() as playwright:
        try:
            browser = playwright.chromium.launch(executable_path=path, args=["--disable-quic"])
        except Error as error:
            if path:
                raise
            give_up = pytest.fail if os.environ.get("CI") else pytest.skip
            give_up(
                "The report's browser tests need Chromium. Run `playwright install chromium`, put "
                f"one on the PATH, or name it in NUMGAP_CHROMIUM. ({error.message.splitlines()[0]})"
            )
        yield browser
        browser.close()


@contextlib.contextmanager
def opened(browser, report, state="", *, size=LAPTOP, **options):
    """Fails if the page logs anything, throws, opens a dialog or asks for another resource."""
    address, trouble = Path(report).resolve().as_uri(), []

    def on_request(request):
        if request.url.partition("#")[0] != address and not request.url.startswith("data:"):
            trouble.append(f"request for {request.url}")

    with browser.new_context(viewport=size, offline=True, **options) as context:
        page = context.new_page()
        page.set_default_timeout(15_000)
        page.on("request", on_request)
        page.on("console", lambda message: trouble.append(f"{message.type}: {message.text}"))
        page.on("pageerror", lambda error: trouble.append(f"thrown: {error.stack}"))
        page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
        page.goto(f"{address}#{state}" if state else address)
        try:
            yield page
        finally:
            assert trouble == []


def views(page):
    page.wait_for_selector("nav a")
    return page.eval_on_selector_all("nav a", "tabs => tabs.map(tab => tab.dataset.view)")


def show(page, view):
    page.click(f"nav a[data-view={view}]")
    # A chart that a view makes late is drawn in the next frame. Polling an expression instead
    # would take eval, which the page's security policy forbids.
    page.wait_for_selector(".chart:empty", state="detached")


def fragment(page):
    return dict(parse_qsl(urlsplit(page.url).fragment))


def cut_cells(page):
    """Returns the texts of the table cells that reach beyond the card or panel that they are in."""
    return page.eval_on_selector_all(
        "td, th",
        """cells => cells.filter(cell => cell.scrollWidth > cell.clientWidth + 1
            || cell.getBoundingClientRect().right
                > cell.closest('.card, aside').getBoundingClientRect().right
        ).map(cell => cell.textContent)""",
    )


def visit_every_view(page):
    """Returns each view's text. None may be blank, be wider than the window, or cut a cell."""
    texts = {}
    for view in views(page):
        show(page, view)
        texts[view] = page.inner_text(".workspace")
        assert texts[view].strip()
        assert "undefined" not in texts[view] and "[object" not in texts[view]
        boxes = "[document.documentElement, document.querySelector('main')]"
        assert page.evaluate(f"{boxes}.every(box => box.scrollWidth <= box.clientWidth)"), view
        assert cut_cells(page) == [], view
    return texts


def words(text):
    return " ".join(text.split())
