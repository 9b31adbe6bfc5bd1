"""The reports of training logs, repairs, delegations and dumps."""

import json
import re

import pytest
import recordings
import torch
from browsing import LAPTOP, PHONE, opened, show, visit_every_view, words
from playwright.sync_api import expect
from support import CASES, ROOT
from watching import Net

import numgap

OVERFLOW = CASES / "fp16_rmsnorm_square.py"


def train(folder, growth):
    torch.manual_seed(0)
    model, batch = Net(), torch.randn(4, 32)
    with numgap.watch(model, log_dir=folder) as watcher:
        for step in range(12):
            model.blocks[1].fc1.weight.data *= growth if step >= 4 else 1
            model(batch).sum().backward()
            watcher.step()
    return folder


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    return train(folder / "wild", 1e6), train(folder / "calm", 1)


@pytest.mark.parametrize("size", [LAPTOP, PHONE], ids=["laptop", "phone"])
def test_a_training_log_shows_its_first_nan_and_each_layers_curves(browser, logs, size):
    nan = numgap.load_log(logs[0]).first_nan
    with opened(browser, numgap.report(logs[0]), size=size) as page:
        assert list(visit_every_view(page)) == ["overview", "training", "source"]
        expect(page.locator("h1")).to_contain_text(f"FIRST NAN at step {nan.step}")
        expect(page.locator(".line:has(.note) .gutter")).to_have_text(str(nan.source.line))
        show(page, "training")
        expect(page.locator("circle.origin")).to_have_count(1)
        assert page.get_attribute("path.hatched", "d")

        page.get_by_label("Statistic").select_option("weight cur_amax")
        cells = page.locator("image.cells").bounding_box()
        # Of 12 steps and 6 layers.
        x, y = cells["x"] + cells["width"] * 5.5 / 12, cells["y"] + cells["height"] * 3.5 / 6
        page.mouse.move(x, y)
        layer, value = re.fullmatch(r"(.*)\nstep 5: (.*)", page.inner_text(".tip")).groups()
        rows = numgap.load_log(logs[0]).rows
        logged = {(row.step, row.layer, row.tensor, row.stat): row.value for row in rows}
        assert layer == "blocks.1.fc1"
        assert float(value) == pytest.approx(logged[5, layer, "weight", "cur_amax"], rel=1e-3)
        page.mouse.click(x, cells["y"] + 2)
        expect(page.locator(".card:has(.multiples) h2")).to_have_text("stem")


def test_two_logs_show_where_they_part(browser, logs, tmp_path):
    with opened(browser, numgap.report(*logs, out=tmp_path)) as page:
        expect(page.locator("h1")).to_contain_text("PARTED at step 4, in blocks.1.fc1")
        expect(page.locator("figure").first.locator("path.curve")).to_have_count(2)
        page.get_by_role("link", name="calm").click()
        expect(page.locator("h1")).to_contain_text("NO NAN REPORTED in 12 logged steps")
        visit_every_view(page)
    with opened(browser, numgap.report(numgap.diff_logs(*logs), out=tmp_path)) as page:
        expect(page.locator("h1")).to_contain_text("PARTED at step 4")


def test_a_log_without_rows(browser, tmp_path):
    numgap.watch(Net(), log_dir=tmp_path).close()
    with opened(browser, numgap.report(tmp_path)) as page:
        assert list(visit_every_view(page)) == ["overview"]


def test_a_repair_shows_its_trade_offs_and_the_changed_line(browser, tmp_path):
    result = numgap.fix(OVERFLOW, target="fp16", out=tmp_path)
    written = (tmp_path / "report.html").read_bytes()
    assert numgap.report(tmp_path).read_bytes() == written
    with opened(browser, tmp_path / "report.html") as page:
        expect(page.locator("h1")).to_contain_text("REPAIRED")
        curve = page.get_by_role("img", name="Trade-off curve")
        curve.hover(position={"x": curve.bounding_box()["width"] - 20, "y": 10})
        expect(page.locator(".tip")).to_contain_text(f"{result.trade_offs[-1].snr_db:.1f} dB")
        assert "keep_fp32 in blocks.1.norm" in visit_every_view(page)["source"]


@pytest.mark.parametrize("size", [LAPTOP, PHONE], ids=["laptop", "phone"])
def test_the_trade_off_curve_tells_built_from_simulated(browser, tmp_path, size):
    document = json.loads((ROOT / "tests" / "stored" / "fix-format-1" / "fix.json").read_text())
    steps = [
        {
            "changes": n,
            "snr_db": 9.0 + 5 * n,
            "metric": None,
            "added_bytes": n * 10**6,
            "built": n in (0, 4),
        }
        for n in range(5)
    ]
    (tmp_path / "fix.json").write_text(json.dumps(document | {"trade_offs": steps}))
    with opened(browser, numgap.report(tmp_path), size=size) as page:
        curve = page.get_by_role("img", name="Trade-off curve")
        curve.scroll_into_view_if_needed()
        expect(curve).to_be_in_viewport(ratio=0.99)
        expect(curve).to_contain_text("added size")
        built, simulated = (page.get_attribute(f".dots.{kind}", "d") for kind in ("local", "total"))
        assert (built.count("M"), simulated.count("M")) == (2, 3)
        x, y = map(float, re.match(r"M(\S+) (\S+?)h", simulated).groups())
        curve.hover(position={"x": x, "y": y})
        expect(page.locator(".tip")).to_have_text("1 change, simulated 14.0 dB, 1 MB more")
        visit_every_view(page)


def test_a_quantized_run_shows_its_range_its_times_and_what_was_left_out(browser, tmp_path):
    model = CASES / "int8_attention_mask.py"
    first = numgap.compare(model, target="xnnpack", quantize="int8", out=tmp_path).findings[0]
    with opened(browser, tmp_path / "report.html") as page:
        expect(page.locator(".histogram")).to_contain_text("int8 range")
        low = re.search(r"int8 range, (\S+) to", page.inner_text(".histogram"))[1]
        assert float(low) == pytest.approx(first.evidence["range_low"], rel=5e-3)
        texts = visit_every_view(page)
        assert "Not delegated: XNNPACK" in texts["source"] and "DELEGATED" in texts["delegation"]
        show(page, "graph")
        page.locator("main").get_by_role("link", name="time").click()
        expect(page.locator(".box.leaf").filter(has_text=" ms").first).to_be_attached()


def test_a_delegation_report(browser, command, tmp_path):
    files = recordings.net("xnnpack")
    done = command("delegation", files.etrecord, "--etdump", files.etdump, "--out", tmp_path)
    written = (tmp_path / "report.html").read_bytes()
    assert numgap.report(tmp_path).read_bytes() == written
    with opened(browser, tmp_path / "report.html") as page:
        assert words(done.stdout.splitlines()[0]) == words(page.inner_text("h1"))
        assert list(visit_every_view(page)) == ["overview", "graph", "source"]
        page.keyboard.type("/operator cumsum\n")
        expect(page.locator(".box[aria-current]")).to_contain_text("left out")
        expect(page.locator("aside .line.blamed")).to_contain_text("cumsum(1)")


@pytest.mark.parametrize("has_tensors", [False, True])
def test_a_dump_shows_its_profile(browser, command, tmp_path, has_tensors):
    files = recordings.net("xnnpack")
    buffer = ["--buffer", files.buffer] * has_tensors
    command("inspect", files.etdump, "--etrecord", files.etrecord, *buffer, "--out", tmp_path)
    written = (tmp_path / "report.html").read_bytes()
    assert numgap.report(tmp_path).read_bytes() == written
    with opened(browser, tmp_path / "report.html") as page:
        texts = visit_every_view(page)
        assert "aten.cumsum" in texts["profile" if has_tensors else "overview"]
        assert ("graph" in texts) == has_tensors
        show(page, "source")
        assert float(page.inner_text("a.line:has-text('cumsum') .margin")) > 0


@pytest.mark.parametrize(
    ("name", "verdict", "views"),
    [
        ("format-1", "FAULT", "overview error source sites"),
        ("format-1-with-graph", "FAULT", "overview error graph source sites delegation"),
        ("log-format-1", "FIRST NAN", "overview training source"),
        ("fix-format-1", "REPAIRED", "overview source"),
        ("delegation-format-1", "DELEGATED", "overview graph source"),
        ("inspect-format-1", "forward", "overview source"),
    ],
)
def test_every_stored_format_has_a_report(browser, tmp_path, name, verdict, views):
    with opened(browser, numgap.report(ROOT / "tests" / "stored" / name, out=tmp_path)) as page:
        expect(page.locator(".verdict")).to_contain_text(verdict)
        assert " ".join(visit_every_view(page)) == views
