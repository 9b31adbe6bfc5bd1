"""What the files in `--out` tell of the user's source, folders and data."""

import base64
import re
import shutil
import zlib

import numpy
import pytest
import typer
from support import ROOT

import numgap
from numgap.cli.delegation import delegation
from numgap.cli.fix import fix
from numgap.results.source.provenance import SourceLine

SOURCE = """
import torch

TOKEN = "secret-of-the-module"


class Square(torch.nn.Module):
    def log_in(self):
        return "secret-of-a-method"

    def forward(self, x):
        def unused():
            return "secret-of-an-inner-function"

        return self.last(x * x)  # text-that-ran


def build():
    password = "secret-of-build"
    model = Square()
    model.last = lambda x: x + 1
    return model, (torch.ones(1, 4),)
"""
PRIVATE = ("secret-of", "text-that-ran", "project-x", "patient")


@pytest.fixture
def model(tmp_path):
    path = tmp_path / "project-x" / "net.py"
    (path.parent / "patients" / "ward").mkdir(parents=True)
    path.write_text(SOURCE)
    for number, value in enumerate((3.0, 400.0)):
        name = path.parent / "patients" / "ward" / f"patient {number}).npy"
        numpy.save(name, numpy.linspace(1, value, 4, dtype="float32")[None])
    (path.parent / "patients" / "patient list.md").touch()
    return path


def told_by(folder):
    """Which of the private words each file holds."""
    told = {}
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        content = path.read_bytes()
        for packed in re.findall(rb'<script id="bulk"[^>]*>(.*?)</script>', content):
            content += zlib.decompress(base64.b64decode(packed))
        name = path.relative_to(folder).as_posix()
        told[re.sub(r"-\w{32}", "", name)] = [word for word in PRIVATE if word.encode() in content]
    return told


def test_a_run_stores_the_functions_that_ran_and_the_page_has_short_paths(model, tmp_path):
    result = numgap.compare(model, target="fp16", out=tmp_path / "out")
    assert told_by(tmp_path / "out") == {
        "result.json": ["project-x"],
        "tensors.safetensors": ["text-that-ran", "project-x"],
        "report.html": ["text-that-ran"],
    }
    kept = [line.strip() for line in result._outline.sources[str(model)].lines if line]
    assert kept[:2] == ["class Square(torch.nn.Module):", "def forward(self, x):"]
    assert kept[3:] == ["model.last = lambda x: x + 1"]


def test_no_source_covers_every_file_and_the_datas_names(command, model, tmp_path):
    data, out = model.with_name("patients"), tmp_path / "out"
    whole = numgap.compare(model, target=["fp16", "bf16"], data=data, out=tmp_path / "project-x")
    assert "patient" in whole["fp16"].to_json()
    options = ["--data", data, "--baseline", tmp_path / "project-x", "--out", out, "--no-source"]
    assert command("compare", model, "--target", "fp16,bf16", *options).exit_code == 1
    numgap.report(tmp_path / "project-x" / "fp16", out=out / "again.html", source=False)
    told = told_by(out)
    assert len(told) == 8 and not any(told.values()), told

    stored = numgap.load(out / "fp16")
    assert stored.findings[0].lines[0] == SourceLine("net.py", 15)
    with pytest.raises(numgap.InputError, match="stored with --no-source"):
        stored.tensors(stored.findings[0])
    assert numgap.compare(model, target="bf16", data=data, baseline=out).baseline.holds


@pytest.mark.parametrize(("function", "target"), [(fix, "onnxruntime"), (delegation, "portable")])
def test_no_source_covers_the_other_commands_files(model, tmp_path, monkeypatch, function, target):
    with pytest.raises(typer.Exit):
        function(model, target=target, out=tmp_path / "out", source=False)
    # Beside the model, where its bare name would lead to its text.
    monkeypatch.chdir(model.parent)
    numgap.report(tmp_path / "out", out=tmp_path / "out" / "again.html")
    told = told_by(tmp_path / "out")
    assert f"{function.__name__}.json" in told and not any(told.values()), told


def test_a_run_that_was_stored_with_whole_files_shows_only_the_functions_that_ran(tmp_path):
    run = shutil.copytree(ROOT / "tests" / "stored" / "format-1-with-graph", tmp_path / "run")
    [source] = numgap.load(run)._outline.sources.values()
    assert any(line.startswith("def build(") for line in source.lines)
    page = numgap.report(run).read_text("utf-8")
    assert "def forward(" in page and "def build(" not in page
