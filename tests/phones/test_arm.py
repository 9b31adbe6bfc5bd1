"""ExecuTorch's aarch64 libraries under QEMU. `make test-phones` installs them and runs these."""

import json
import runpy

import pytest
import torch
from doc_examples import run_examples
from support import CASES, ROOT, Composed, line_of, quick_quantizer
from torch import nn

import numgap
from numgap.targets.executorch.arm.emulator import WHEEL_VARIABLE, emulated_runner
from numgap.targets.executorch.arm.runner import run_emulated
from numgap.targets.executorch.target import XnnpackTarget
from numgap.testing import check_target

A76 = {"target": "xnnpack", "arm_core": "cortex-a76"}


def test_the_page(tmp_path, monkeypatch, capfd):
    run_examples(ROOT / "docs" / "arm.md", tmp_path, monkeypatch, capfd)


def test_it_conforms(monkeypatch):
    from numgap.testing import conformance

    monkeypatch.setattr(conformance, "compare", lambda *a, **k: numgap.compare(*a, **A76 | k))
    check_target(XnnpackTarget)


def test_a_long_float16_layer_matches_on_x86_and_loses_its_precision_on_the_a76():
    def forward(m, x):
        hidden = m.long(x)
        return m.head(hidden.relu())

    model = Composed(forward, long=nn.Linear(8192, 16), head=nn.Linear(16, 4)).half()
    x = torch.randn(4, 8192).half()
    assert numgap.compare(model, x, target="xnnpack").verdict == "match"
    result = numgap.compare(model, x, **A76)
    first = result.findings[0]
    assert (result.verdict, result.simulated, first.module) == ("precision", True, "long")
    assert result.snr_db < 45 and first.lines[0].line == line_of(forward, "m.long")
    assert "adds its 8,192 terms in float16" in first.explanation


def test_an_older_core_finds_the_same_fault_in_the_same_place():
    case = CASES / "xnn_addmm_scales.py"
    [finding] = numgap.compare(case, target="xnnpack", arm_core="cortex-a53").findings
    assert (finding.module, finding.cause) == ("blocks.1.proj", "kernel")


def test_numbers_and_other_layouts_go_there_and_back():
    model = Composed(lambda m, x, y, n: (x.tanh(), (y > 0).sum().item(), y * n, None))
    x = torch.randn(1, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    result = numgap.compare(model, (x, torch.randn(6), 3), target="portable", arm_core="cortex-a76")
    assert result.verdict == "match"


@pytest.mark.parametrize("name", ["int8", "state"])
def test_a_probe_folder_comes_back_from_an_arm_core(name, tmp_path):
    if name == "int8":
        layers = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 2, 1)).eval()
        given = {"model": layers, "inputs": torch.randn(1, 3, 6, 6), "quantizer": quick_quantizer()}
    else:
        given = {"model": CASES / "portable_delay_line_second_run.py"}
    numgap.probe(**given, target="xnnpack", out=tmp_path)
    (tmp_path / "outputs").mkdir()
    kit = runpy.run_path(str(tmp_path / "run.py"))
    calls = json.loads((tmp_path / "probe.json").read_bytes())["calls"]
    samples = [
        [kit["read"](tmp_path / f"inputs/{n}-{i}.bin", x) for i, x in enumerate(call["inputs"])]
        for n, call in enumerate(calls)
    ]
    for program in ("plain", "probed"):
        path = str(tmp_path / f"{program}.pte")
        for n, outputs in enumerate(
            run_emulated(emulated_runner("cortex-a76"), path, None, samples)
        ):
            for i, output in enumerate(outputs):
                kit["write"](tmp_path / f"outputs/{program}-{n}-{i}.bin", output)
    recorded, direct = numgap.compare(**given, recorded=tmp_path), numgap.compare(**given, **A76)
    assert recorded.faithful and recorded.findings == direct.findings != []
    assert recorded.verdict == ("precision" if name == "int8" else "fault")


def test_what_is_missing_is_named_in_one_message_before_the_build(monkeypatch, tmp_path):
    model, x = nn.Linear(2, 2), torch.ones(1, 2)
    with pytest.raises(numgap.InputError, match="Did you mean cortex-a76"):
        numgap.compare(model, x, target="xnnpack", arm_core="cortex-A76")
    with pytest.raises(numgap.InputError, match="arm-core"):
        numgap.compare(model, x, target="fp16", arm_core="cortex-a76")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv(WHEEL_VARIABLE, str(tmp_path))
    with pytest.raises(
        numgap.InputError, match=r"(?s)apt-get install qemu.*pip install executorch"
    ):
        numgap.compare(model, x, **A76)
