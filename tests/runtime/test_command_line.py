"""The installed command, in a process of its own."""

import json
import subprocess
import sys

import pytest
from support import CASES, run_numgap

import numgap

NOISY = """
import os, torch
print("chatter from Python")
os.write(1, b"chatter from C")

def build():
    torch.manual_seed(0)
    layers = torch.nn.Sequential()
    layers.add_module("[red]\\x1b[2J", torch.nn.Linear(4, 4))
    return layers, (torch.randn(8, 4),)
"""

# ExecuTorch's kernel for a weight that is quantized at run time asserts on its scale's type.
ABORTING = """
import torch

class Model(torch.nn.Module):
    def forward(self, x, weight):
        return torch.nn.functional.linear(x, weight)

def build():
    return Model(), (torch.randn(2, 4), torch.randn(3, 4))
"""


def strict_json(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def test_help_does_not_import_torch():
    for arguments in (["--help"], ["compare", "--help"]):
        command = [sys.executable, "-X", "importtime", "-m", "numgap", *arguments]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
        assert "typer" in imported and "torch" not in imported
        assert "Usage" in done.stdout


def test_a_fault_gives_status_1_and_the_documented_keys(tmp_path):
    case = CASES / "xnn_addmm_scales.py"
    done = run_numgap("compare", case, "--target", "xnnpack", "--json", "--out", tmp_path)
    document = strict_json(done.stdout)
    assert (done.returncode, document["verdict"]) == (1, "fault")
    assert {"format", "snr_db", "faithful", "sites", "findings"} <= document.keys()
    finding = document["findings"][0]
    assert {"module", "ops", "stage", "cause", "share", "verified"} <= finding.keys()
    assert finding["lines"] == [{"file": str(case), "line": 16}]
    assert document["stages"][0]["snr_db"] == "Infinity"
    assert numgap.load(tmp_path).findings[0].module == "blocks.1.proj"


def test_noise_shows_only_under_verbose_and_min_snr_sets_the_status(tmp_path):
    (tmp_path / "noisy.py").write_text(NOISY)
    command = ["compare", tmp_path / "noisy.py", "--target", "xnnpack", "--quantize", "int8"]
    quiet = run_numgap(*command, "--min-snr", "20", "--sites", cold=True)
    assert quiet.returncode == 0 and "PRECISION LOSS" in quiet.stdout
    assert all(line.endswith(" ...") for line in quiet.stderr.splitlines())
    assert "Building for xnnpack ..." in quiet.stderr and "chatter" not in quiet.stdout
    assert r"[red]\x1b[2J" in quiet.stdout and "\x1b" not in quiet.stdout

    loud = run_numgap(*command, "--min-snr", "70", "--json", "--verbose")
    assert loud.returncode == 1 and strict_json(loud.stdout)["cached"]
    assert "chatter from Python" in loud.stderr and "chatter from C" in loud.stderr


def test_an_abort_of_the_runtime_gives_status_3_with_its_message(tmp_path):
    (tmp_path / "model.py").write_text(ABORTING)
    done = run_numgap(
        "compare", tmp_path / "model.py", "--target", "portable", "--quantize", "int8", "--json"
    )
    assert done.returncode == 3 and strict_json(done.stdout)["error"]["stage"] == "run"
    assert "SIGABRT" in done.stderr and "quantize_per_channel_out" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.py", "--target", "xnnpack"], "There is no file"),
        (["missing.py", "--target", "tpu"], "Choose from: bf16, coreml, eager, fp16"),
        (["missing.py"], "--target"),
        (["missing.py", "--target", "xnnpack", "--min-snr", "nan"], "not a number"),
    ],
)
def test_bad_input_gives_status_2_and_no_traceback(arguments, message):
    done = run_numgap("compare", *arguments, "--json", cold=True)
    assert done.returncode == 2 and message in strict_json(done.stdout)["error"]["message"]
    assert message in done.stderr and "Traceback" not in done.stderr
