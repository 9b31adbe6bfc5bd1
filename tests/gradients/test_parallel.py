"""A parallel model against the single one, on two gloo ranks."""

import json
import subprocess
from pathlib import Path

import pytest
from warm.python import warm_python

import numgap

SINGLE = """
import torch

def build():
    torch.manual_seed(0)
    return torch.nn.Linear(8, 4), (torch.randn(6, 8),)

def loss(output):
    return output.square().mean()
"""
PARALLEL = """
import single
import torch

def build():
    torch.distributed.init_process_group("gloo")
    model, inputs = single.build()
    return torch.nn.parallel.DistributedDataParallel(model), inputs

def loss(output):
    return output.square().sum() / 24
"""


def torchrun(*arguments, **options):
    command = [warm_python(), "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    given = [*command, *map(str, arguments)]
    return subprocess.run(given, capture_output=True, text=True, timeout=300, **options)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    done = torchrun(Path(__file__).with_name("two_ranks.py"), folder)
    assert done.returncode == 0, done.stderr
    return folder


def result_of(folder, name):
    first, second = (json.loads((folder / f"{name}.{rank}").read_text()) for rank in (0, 1))
    assert first == second
    return first


@pytest.mark.parametrize("name", ["ddp", "fsdp", "tp"])
def test_a_right_model_matches_with_its_dropout(folder, name):
    result = result_of(folder, name)
    assert result["verdict"] == "match" and len(result["gradients"]) == 7
    assert result["matched"]["layers"] == 3


@pytest.mark.parametrize(
    ("name", "module", "direction", "says"),
    [
        ("unsynchronized", "0", "backward", "never averaged"),
        ("doubled", "5", "backward", "5.weight 2 times as large"),
        ("by hand", "2", "backward", "an all-reduce is missing"),
        ("no reduction", "5", "forward", "its own term"),
        ("batch norm", "1", "forward", "SyncBatchNorm"),
    ],
)
def test_a_missing_or_doubled_reduction(folder, name, module, direction, says):
    [finding] = [each for each in result_of(folder, name)["findings"] if each["fault"]]
    assert (finding["module"], finding["direction"]) == (module, direction)
    assert finding["cause"] == "reduction" and says in finding["explanation"]


def test_no_rank_waits_for_one_that_has_failed(folder):
    assert "fails on rank 1" in (folder / "failing.1").read_text()
    assert "fails on rank 0" in (folder / "failing.0").read_text()


def test_the_command_reports_once_and_uses_the_other_sides_loss(tmp_path):
    (tmp_path / "single.py").write_text(SINGLE)
    (tmp_path / "parallel.py").write_text(PARALLEL)
    command = "compare single.py --against parallel.py --backward --json --out run"
    done = torchrun("-m", "numgap", *command.split(), cwd=tmp_path)
    result = json.loads(done.stdout)
    assert done.returncode == 1 and result["verdict"] == numgap.load(tmp_path / "run").verdict
    # Each rank divides by the whole batch's size, and DDP then averages.
    assert "0.5 times as large" in result["findings"][0]["explanation"]
    assert [each["snr_db"] for each in result["gradients"]] == pytest.approx([6.02] * 2, abs=0.01)
