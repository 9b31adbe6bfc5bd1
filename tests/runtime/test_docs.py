"""Runs each page's examples in order, in an empty folder."""

import re
import shlex

import pytest
from support import ROOT, run_numgap

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```(python|console)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def without_decibels(text):
    return re.sub(r"[\d.]+ dB", "dB", text)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda p: p.name)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for language, text in examples(page):
        first, _, rest = text.partition("\n")
        if language == "console":
            done = run_numgap(*shlex.split(first.removeprefix("$ numgap ")))
            assert done.returncode == 0, done.stderr
            assert without_decibels(rest) in without_decibels(done.stdout)
        elif file := re.fullmatch(r"# (\w+\.py)", first):
            (tmp_path / file[1]).write_text(text)
        else:
            exec(compile(text, page.name, "exec"), {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\(([^)#]+)", page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []
