"""A Llama of transformers against a port that shares no names or layouts with it."""

import json
import runpy
import shutil

import pytest
import torch
from browsing import PHONE, opened, visit_every_view
from support import CASES, ROOT

import numgap
from numgap.cli.program import app

PORTS = CASES / "ports"
MISTAKES = {each["name"]: each for each in json.loads((PORTS / "llama_mistakes.json").read_bytes())}
# The line of the port that has the mistake, its cause, and a part of the explanation.
EXPECTED = {
    "epsilon": (12, "kernel", "epsilon is 1e-06, not 1e-05"),
    "rotary base": (16, "kernel", "those of the base 500000, not 10000"),
    "weights not interleaved": (20, "layout", "pairs other channels"),
    "order of repeated heads": (43, "kernel", "heads in another order"),
    "no causal mask": (45, "kernel", "has no mask"),
    "activation": (48, "kernel", "gelu in place of silu"),
    "gate and up swapped": (48, "layout", "swapped"),
    "one weight transposed": (46, "weights", "o_proj.weight is transposed"),
    "a weight not loaded": (12, "weights", "all ones"),
}


def planted(folder, *names):
    text = (PORTS / "llama_port.py").read_text()
    for mistake in map(MISTAKES.get, names):
        assert mistake["old"] in text
        text = text.replace(mistake["old"], mistake["new"])
    (folder / "llama_port.py").write_text(text)
    return shutil.copy(PORTS / "llama.py", folder), folder / "llama_port.py"


def compared(folder, *names, **options):
    model, port = planted(folder, *names)
    return numgap.compare(model, against=port, **options)


def is_in(finding, name):
    return any(f"{finding.module}.".startswith(f"{each}.") for each in MISTAKES[name]["modules"])


def test_the_port_matches_in_every_layer(tmp_path):
    result = compared(tmp_path)
    assert (result.verdict, result.findings, result.faithful) == ("match", [], True)
    assert result.matched.layers == result.matched.all_layers == 22


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_the_one_finding_with_a_line_on_both_sides(name, tmp_path):
    [finding] = compared(tmp_path, name).findings
    line, cause, text = EXPECTED[name]
    assert finding.fault and finding.verified and is_in(finding, name)
    assert finding.cause == cause and text in finding.explanation
    assert finding.share == pytest.approx(1, abs=0.05)
    assert "transformers" in finding.lines[0].file
    assert finding.other.lines[0].file.endswith("llama_port.py")
    assert finding.other.lines[0].line == line


@pytest.mark.parametrize(
    "names",
    [
        ("epsilon", "gate and up swapped", "one weight transposed"),
        ("rotary base", "order of repeated heads", "no causal mask"),
    ],
)
def test_three_mistakes_at_once_are_all_found(names, tmp_path):
    findings = compared(tmp_path, *names).findings
    for name in names:
        assert any(EXPECTED[name][2] in f.explanation and f.fault for f in findings), name
    assert len(findings) <= 3


def test_the_screen_the_run_folder_and_the_report_show_both_sides(tmp_path, capfd, browser):
    model, port = planted(tmp_path, "activation")
    command = ["compare", str(model), "--against", str(port), "--out", str(tmp_path / "run")]
    assert app(command, standalone_mode=False) == 1
    screen = " ".join(capfd.readouterr().out.split())
    assert "they part in 1 place, repeated in 3 layers" in screen
    assert "against stack.0" in screen and "llama_port.py:48" in screen and "next:" not in screen
    [finding] = numgap.load(tmp_path / "run").findings
    assert (finding.other.module, len(finding.repeats)) == ("stack.0", 2)
    with opened(browser, tmp_path / "run" / "report.html") as page:
        left, right = page.locator(".sides .blamed").all()
        assert "silu" in left.inner_text() and "F.gelu(gate)" in right.inner_text()
        assert left.bounding_box()["x"] < right.bounding_box()["x"]
    with opened(browser, tmp_path / "run" / "report.html", size=PHONE) as page:
        visit_every_view(page)


def test_without_source_nothing_of_the_other_side_is_stored(tmp_path):
    model, port = planted(tmp_path, "one weight transposed")
    command = ["compare", str(model), "--against", str(port), "--out", str(tmp_path / "run")]
    assert app([*command, "--no-source"], standalone_mode=False) == 1
    stored = (tmp_path / "run" / "result.json").read_text()
    assert "llama_port.py" in stored and str(tmp_path) not in stored and "F.linear" not in stored


def test_two_model_files_keep_their_own_neighbours(tmp_path):
    for folder, activation in (("old", "relu"), ("new", "tanh")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "layers.py").write_text(f"def bend(x):\n    return x.{activation}()\n")
        (tmp_path / folder / "net.py").write_text(
            "import layers, torch\n"
            "class Net(torch.nn.Module):\n"
            "    def forward(self, x):\n"
            "        return layers.bend(x * 2)\n"
            "def build():\n"
            "    return Net(), (torch.linspace(-2, 2, 64),)\n"
        )
    result = numgap.compare(tmp_path / "old" / "net.py", against=tmp_path / "new" / "net.py")
    assert "tanh in place of relu" in result.findings[0].explanation


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("family", ["encoder", "convolutional", "recurrent", "experts"])
def test_a_slice_of_the_benchmark(family, dtype, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks" / "ports")
    trials = runpy.run_path(ROOT / "benchmarks" / "ports" / "trials.py")
    right, wrong = (trials["run"](family, 2, dtype, is_right=each) for each in (True, False))
    assert right.verdict == ("match" if dtype is torch.float32 else "precision")
    assert wrong.is_first and wrong.is_explained and wrong.faults == 1
