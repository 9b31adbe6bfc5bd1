"""Runs each page's examples in order, in an empty folder."""

import json
import os
import re
import subprocess
import tomllib

import pytest
from doc_examples import examples, run_examples
from support import CASES, ROOT, run_numgap
from warm.python import warm_python

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
# tests/phones runs these.
OF_PHONES = ("arm", "litert", "qualcomm")


def marked(page):
    downloads = any("hf:" in text for _, text in examples(page))
    return pytest.param(page, id=page.name, marks=[pytest.mark.pretrained] * downloads)


@pytest.mark.parametrize(
    "page", [marked(page) for page in PAGES if examples(page) and page.stem not in OF_PHONES]
)
@pytest.mark.usefixtures("warm_reproducers")
def test_examples(page, tmp_path, monkeypatch, capfd):
    run_examples(page, tmp_path, monkeypatch, capfd)


def test_the_readmes_picture_has_a_script(tmp_path):
    run, picture = ROOT / "tests" / "stored" / "format-1-with-graph", tmp_path / "report.png"
    script = ROOT / "docs" / "screenshot.py"
    subprocess.run([warm_python(), script, run, "--out", picture], check=True)
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_the_guides_entry_point_registers_its_target(tmp_path):
    guide = ROOT / "docs" / "reference" / "writing-a-target.md"
    (tmp_path / "onnx_reference.py").write_text(examples(guide)[0][1])
    [table] = re.findall(r"^```toml\n(.*?)^```", guide.read_text("utf-8"), re.M | re.S)
    [(group, entries)] = tomllib.loads(table)["project"]["entry-points"].items()
    # What installing the package would write.
    installed = tmp_path / "onnx_reference-1.0.dist-info"
    installed.mkdir()
    (installed / "METADATA").write_text("Name: onnx-reference\nVersion: 1.0\n")
    listed = [f"{name} = {place}" for name, place in entries.items()]
    (installed / "entry_points.txt").write_text("\n".join([f"[{group}]", *listed]))
    command = ["compare", CASES / "onnx_scatter_mean.py", "--target", "onnx-reference", "--json"]
    done = run_numgap(*command, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert json.loads(done.stdout)["findings"][0]["module"] == "blocks.1.pool"


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.M | re.S)


def anchors(page):
    """Returns the names that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    goal = page.parent / path if path else page
    return goal.exists() and (not anchor or anchor in anchors(goal))


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\(([^)]+)\)", prose(page))
    assert [link for link in links if not leads_somewhere(page, link)] == []
