"""The reports of `--against` and `--backward`."""

import pytest
from browsing import LAPTOP, PHONE, opened, show, visit_every_view
from playwright.sync_api import expect
from support import CASES, ROOT

import numgap

SIZES = pytest.mark.parametrize("size", [LAPTOP, PHONE], ids=["laptop", "phone"])


@pytest.fixture(scope="module")
def ported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("port")
    model, port = ROOT / "tests" / "report" / "layered_model.py", folder / "port.py"
    port.write_text(model.read_text().replace(".tanh()", ".sigmoid()"))
    numgap.compare(model, against=port, out=folder)
    return folder / "report.html"


@pytest.fixture(scope="module")
def differentiated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("backward")
    model = CASES / "gradients" / "norm_backward.py"
    return numgap.compare(model, target="eager", backward=True, out=folder), folder / "report.html"


@SIZES
def test_a_port_shows_both_sides_and_leads_to_its_own_line(browser, ported, size):
    with opened(browser, ported, size=size) as page:
        expect(page.locator(".subject")).to_have_text("layered_model.py against port.py")
        blamed = page.locator(".sides .blamed")
        expect(blamed).to_contain_text([".tanh()", ".sigmoid()"])
        left, right = (side.bounding_box()["x"] for side in blamed.all())
        assert (left < right) == (size == LAPTOP)
        expect(page.locator(".histogram .legend span")).to_have_text(["reference", "other side"])

        page.locator(".sides").get_by_role("link", name="port.py").first.click()
        line = page.locator(".listing [aria-current]")
        expect(line).to_contain_text(".sigmoid()")
        expect(line.locator(".note")).to_have_text("another formula")
        expect(page.locator(".files [aria-current=true]")).to_be_in_viewport(ratio=1)
        expect(page.locator("aside h2")).to_have_text("layer.0")
        visit_every_view(page)


@SIZES
def test_a_wrong_gradient_shows_its_line_its_pass_and_each_gradient(browser, differentiated, size):
    result, report = differentiated
    with opened(browser, report, "filter=backward+fault", size=size) as page:
        expect(page.locator(".finding")).to_contain_text("wrong gradient (backward)")
        expect(page.locator(".line.blamed")).to_contain_text("return scale * grad")
        expect(page.locator(".histogram")).to_contain_text("float64 model")
        visit_every_view(page)
        show(page, "sites")
        expect(page.locator("td .pill")).to_have_text(["backward", "fault"])

        show(page, "gradients")
        page.get_by_role("button", name="SNR").click()
        page.reload()
        worst_first = sorted(result.gradients, key=lambda each: round(each.snr_db, 1))
        expect(page.locator("td:first-child")).to_have_text([each.name for each in worst_first])
