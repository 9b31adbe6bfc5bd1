"""Opens a report in Chromium, and notes whatever a page must not do."""

import contextlib
import os
import shutil
from pathlib import Path

from playwright.sync_api import sync_playwright

LAPTOP, PHONE = {"width": 1366, "height": 768}, {"width": 390, "height": 800}


@contextlib.contextmanager
def chromium():
    names = (os.environ.get("NUMGAP_CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
    path = next(filter(None, map(shutil.which, names)), None)
    assert path, "Install Chromium (apt-get install chromium), or name it in NUMGAP_CHROMIUM."
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=["--disable-quic"])
        yield browser
        browser.close()


@contextlib.contextmanager
def opened(browser, report, fragment="", *, size=LAPTOP, **options):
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
        page.goto(f"{address}#{fragment}" if fragment else address)
        try:
            yield page
        finally:
            assert trouble == []


def views(page):
    page.wait_for_selector("nav a")
    return page.eval_on_selector_all("nav a", "tabs => tabs.map(tab => tab.dataset.view)")


def show(page, view):
    """Charts are drawn in the frame after their container got its width."""
    page.click(f"nav a[data-view={view}]")
    # Polling an expression takes eval, which the page's security policy forbids.
    page.wait_for_selector(".chart:empty", state="detached")


def visit_every_view(page):
    """Returns each view's text. None may be blank, or wider than the window."""
    texts = {}
    for view in views(page):
        show(page, view)
        texts[view] = page.inner_text(".workspace")
        assert texts[view].strip()
        assert "undefined" not in texts[view] and "[object" not in texts[view]
        boxes = "[document.documentElement, document.querySelector('main')]"
        assert page.evaluate(f"{boxes}.every(box => box.scrollWidth <= box.clientWidth)"), view
    return texts


def words(text):
    return " ".join(text.split())
