"""What the page does with the user's names, source and values."""

import base64
import json
import re
import zlib

import pytest
from browsing import opened, show, visit_every_view

import numgap

MODULE = "<img src=x onerror=alert(1)>$title"
COMMENT = "# </script><script>alert(2)</script><!-- &amp; 日本語 \u2028 hush-hush"
SOURCE = f"""
import torch


class Square(torch.nn.Module):
    def forward(self, x):
        return x * x  {COMMENT}


def build():
    model = torch.nn.Sequential()
    model.add_module({MODULE!r}, Square())
    return model, (torch.tensor([[3.0, 417.0, 309.0], [5.0, 6.0, 7.0]]),)
"""


@pytest.fixture
def model(tmp_path):
    path = tmp_path / "private plans" / "<b>net&.py"
    path.parent.mkdir()
    path.write_text(SOURCE, encoding="utf-8")
    return path


def everything_in(report):
    text = report.read_text("utf-8")
    packed = re.search(r'<script id="bulk"[^>]*>(.*?)</script>', text)[1]
    return text + zlib.decompress(base64.b64decode(packed)).decode()


def test_markup_in_names_and_source_stays_text(browser, model, tmp_path):
    numgap.compare(model, target="fp16", out=tmp_path)
    with opened(browser, tmp_path / "report.html") as page:
        page.click(".finding")
        for view, text in visit_every_view(page).items():
            assert MODULE in text and COMMENT in text, view
            show(page, view)
            assert page.locator("img, body script, b:has-text('net&')").count() == 0
        page.keyboard.type("/onerror")
        assert MODULE in page.inner_text("#matches")
        assert page.title().startswith(model.name)
    with opened(browser, tmp_path / "report.html", java_script_enabled=False) as page:
        assert MODULE in page.inner_text("#screen")


def test_no_source_leaves_out_the_text_the_folders_and_the_values(
    browser, command, model, tmp_path, monkeypatch
):
    secrets = ["hush-hush", "private plans", tmp_path.name, "9.548e+04"]
    done = command("compare", model, "--target", "fp16", "--out", tmp_path, "--no-source")
    assert done.exit_code == 1, done.stderr
    numgap.compare(model, target="fp16", out=tmp_path / "whole")
    whole = everything_in(tmp_path / "whole" / "report.html")
    assert [secret for secret in secrets if secret in whole] == ["hush-hush", "9.548e+04"]
    again = numgap.report(tmp_path / "whole", out=tmp_path / "again.html", source=False)
    # Beside the model, where its bare name would lead to its text.
    monkeypatch.chdir(model.parent)
    later = numgap.report(tmp_path, out=tmp_path / "later.html")
    for report in (tmp_path / "report.html", again, later):
        assert [secret for secret in secrets if secret in everything_in(report)] == []
    with opened(browser, again) as page:
        page.click(".finding")
        texts = visit_every_view(page)
    assert f"{model.name}:7" in texts["overview"] and "--no-source" in texts["source"]


def test_a_run_keeps_the_source_that_it_ran(browser, model, tmp_path):
    numgap.compare(model, target="fp16", out=tmp_path)
    model.write_text("# rewritten\n" * 20)
    with opened(browser, numgap.report(tmp_path)) as page:
        assert "return x * x" in page.inner_text(".line.blamed")


def test_a_file_as_windows_saves_it_has_the_same_lines(browser, model, tmp_path):
    model.write_bytes(SOURCE.replace("\n", "\r\n").replace("    ", "\t").encode("utf-8-sig"))
    numgap.compare(model, target="fp16", out=tmp_path)
    with opened(browser, tmp_path / "report.html") as page:
        assert page.text_content(".line.blamed").split(None, 1) == ["7", f"return x * x  {COMMENT}"]


def test_a_stored_run_cannot_pull_another_kind_of_file_into_the_page(model, tmp_path):
    numgap.compare(model, target="fp16", out=tmp_path)
    (tmp_path / "notes.txt").write_text("a password\n" * 9)
    document = json.loads((tmp_path / "result.json").read_text())
    document["findings"][0]["lines"][0]["file"] = str(tmp_path / "notes.txt")
    (tmp_path / "result.json").write_text(json.dumps(document))
    text = everything_in(numgap.report(tmp_path))
    assert "notes.txt" in text and "a password" not in text


def test_no_source_holds_for_a_failed_target_and_a_path_that_is_long_or_quoted(
    tmp_path, monkeypatch
):
    path = tmp_path / ("Ann's secret plans " * 12).strip() / "net.py"
    path.parent.mkdir()
    path.write_text(SOURCE.replace("x * x", "x * x if x.sum().item() > 0.54321 else x"), "utf-8")
    monkeypatch.chdir(tmp_path)
    results = numgap.compare(path, target=["fp16", "portable"])
    assert "0.54321" in results.failures[0].message
    for result in (results, results["fp16"]):
        text = everything_in(numgap.report(result, source=False))
        assert "numgap fix net.py --target fp16" in text
        assert "secret" not in text and "0.54321" not in text


def test_a_line_that_was_edited_between_two_runs_never_leads_to_the_other_text(
    browser, model, tmp_path
):
    def run(name, code):
        model.write_text(SOURCE.replace("return x * x", code), encoding="utf-8")
        return numgap.compare(model, target="fp16", out=tmp_path / name)

    calm = run("calm", "return x / 7")
    wild = run("wild", "x = x * x\n        return x * 2")
    moved = run("moved", "pass\n        return x * x")
    with opened(browser, numgap.report(calm, wild, out=tmp_path)) as page:
        # The table's line is that of the overflow, and not of the first run's rounding.
        page.locator("main").get_by_role("link", name=f"{model.name}:7").first.click()
        assert "x = x * x" in page.inner_text(".listing [aria-current]")
    with opened(browser, numgap.report(calm, moved, out=tmp_path), "run=1") as page:
        page.locator("main").get_by_role("link", name=f"{model.name}:7").first.click()
        assert "return x / 7" in page.inner_text(".listing [aria-current]")
        show(page, "together")
        page.locator("main").get_by_role("link", name=f"{model.name}:8").first.click()
        assert "return x * x" in page.inner_text(".listing [aria-current]")
