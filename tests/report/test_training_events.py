"""The report of a run whose activations spike, and in which one layer is all zeros."""

import pytest
import torch
from browsing import LAPTOP, PHONE, opened, visit_every_view
from playwright.sync_api import expect
from support import Composed
from torch import nn
from watching import train

import numgap

SPIKES, STEPS = [15, 25], 30
LAYERS = ["self_attention_query_projection", "dead", "small"]
ROW_COLOURS = """async image => {
    const picture = new Image();
    picture.src = image.getAttribute("href");
    await picture.decode();
    const context = new OffscreenCanvas(1, picture.height).getContext("2d");
    context.drawImage(picture, 0, 0);
    return [...context.getImageData(0, 0, 1, picture.height).data];
}"""


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    torch.manual_seed(0)
    folder, layers = tmp_path_factory.mktemp("log"), {name: nn.Linear(32, 4) for name in LAYERS}
    layers["dead"].weight.data.zero_()
    layers["small"].weight.data.mul_(1e-6)
    model = Composed(lambda _, x: sum(layer(x) for layer in layers.values()), **layers).train()

    def batch(step):
        return torch.linspace(-1, 1, 32)[None] * (1.435e14 if step in SPIKES else 1)

    still = torch.optim.SGD(model.parameters(), 0)
    watcher = train(model, STEPS, batch=batch, optimizer=still, log_dir=folder)
    assert [event.step for event in watcher.events] == SPIKES
    return numgap.report(folder)


@pytest.mark.parametrize("size", [LAPTOP, PHONE], ids=["laptop", "phone"])
def test_each_event_is_told_and_marked_at_its_step(browser, report, size):
    with opened(browser, report, size=size) as page:
        expect(page.locator("h1")).to_contain_text("SPIKE at step 15")
        events = page.locator("tr", has_text="spike").locator("td:first-child")
        expect(events).to_have_text(list(map(str, SPIKES)))
        visit_every_view(page)
        cells = page.locator("image.cells").bounding_box()
        for step, mark in zip(SPIKES, page.locator("path.event").all(), strict=True):
            box = mark.bounding_box()
            assert (box["x"] + 5 - cells["x"]) / cells["width"] * STEPS // 1 == step
            page.mouse.move(box["x"] + 5, box["y"] + 2)
            expect(page.locator(".tip")).to_contain_text(f"spike at step {step}")


@pytest.mark.parametrize("size", [LAPTOP, PHONE], ids=["laptop", "phone"])
def test_no_figure_and_no_step_is_cut_off(browser, report, size):
    with opened(browser, report, size=size) as page:
        row = page.locator("tr", has=page.get_by_text("1.435e+14", exact=True)).first
        # Not sideways, which a reader does not think of.
        page.locator("main").evaluate(
            "(main, y) => main.scrollBy(0, y)", row.bounding_box()["y"] - 400
        )
        for cell in row.locator("td").all():
            expect(cell).to_be_in_viewport(ratio=0.99)


def test_a_layer_of_zeros_has_another_colour_than_a_small_one(browser, report):
    with opened(browser, report, "view=training&series=weight+cur_amax") as page:
        expect(page.locator("text.mono")).to_have_text(LAYERS)
        colours = torch.tensor(page.locator("image.cells").evaluate(ROW_COLOURS)).reshape(-1, 4)
        large, dead, small = colours
        assert (dead - small).abs().max() > 100 and (dead - large).abs().max() > 100
        key = page.locator(".legend span", has_text="exactly zero").locator("i")
        expect(key).to_have_css("background-color", "rgb({}, {}, {})".format(*dead.tolist()))
