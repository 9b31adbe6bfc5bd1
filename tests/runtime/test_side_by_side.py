"""Several targets in one command."""

import json

import pytest
import torch
from closed_back_ends import Stored
from support import CASES, run_numgap

import numgap

MODEL = CASES / "fp16_rmsnorm_square.py"


def test_one_table_holds_every_target(tmp_path):
    done = run_numgap("compare", MODEL, "--target", "fp16,bf16", "--out", tmp_path)
    rows = [line.split() for line in done.stdout.splitlines()]
    assert done.returncode == 1
    assert rows[:2] == [["fp16", "bf16"], ["verdict", "precision", "precision"]]
    assert rows[6][:4] == ["blocks.1.norm", "fp16_rmsnorm_square.py:16", "overflow", "100%"]
    assert numgap.load(tmp_path / "fp16").findings[0].cause == "overflow"
    assert numgap.load(tmp_path / "bf16").passes()


def test_json_holds_each_comparison():
    done = run_numgap("compare", MODEL, "--target", "bf16", "--target", "fp16", "--json")
    document = json.loads(done.stdout)
    assert [result["target"] for result in document["comparisons"]] == ["bf16", "fp16"]
    assert (document["format"], document["failures"], done.returncode) == (1, [], 1)


def test_a_target_that_fails_leaves_the_others_results():
    class Failing(Stored):
        def optimize(self, graph):
            raise KeyError("no such kernel")

    results = numgap.compare(torch.nn.Tanh(), torch.randn(8), target=[Failing, "bf16"])
    assert results["bf16"].passes() and not results.passes()
    assert [(f.target, f.stage, f.status) for f in results.failures] == [("stored", "build", 3)]
    with pytest.raises(numgap.InputError, match="no such kernel"):
        results["stored"]


def test_a_wrong_name_is_caught_before_any_work():
    with pytest.raises(numgap.InputError, match="Did you mean inductor"):
        numgap.compare("missing.py", target=["fp16", "inducter"])
