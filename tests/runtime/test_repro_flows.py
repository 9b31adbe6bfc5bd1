"""Reproducers for users' own back ends and hooks, and what is said where there can be none."""

import json
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from closed_back_ends import Fusing, Stored, aten
from safetensors.torch import load_file
from support import CASES, Composed, run_numgap
from torch import nn

import numgap
from numgap.cli.running import show
from numgap.render.reproducer import reproducer

TRIGGER = 0.123456


class Fussy(Stored):
    """Gets a product wrong only where a weight has one value."""

    name = "fussy"

    def call(self, module, args, kwargs):
        for weight in module.parameters():
            weight.data = weight.masked_fill(weight == TRIGGER, 5)
        return module(*args, **kwargs)


class Twice(Stored):
    name = "twice"

    def optimize(self, graph):
        for node in graph.nodes:
            swapped = {aten.sin.default: aten.cos.default, aten.exp.default: aten.neg.default}
            node.target = swapped.get(node.target, node.target)


def run(folder, old="", new=""):
    script = folder / "edited.py"
    script.write_text((folder / "repro.py").read_text().replace(old, new))
    return subprocess.run([sys.executable, script], capture_output=True, text=True)


def test_the_script_exits_with_1_for_the_fault_alone(tmp_path):
    layers = {"first": nn.Linear(8, 8), "last": nn.Linear(8, 8)}
    model = Composed(lambda m, x: m.last(m.first(x).tanh() * 3), **layers)
    result = numgap.repro(model, torch.randn(4, 8), target=Fusing, out=tmp_path)
    assert (result.status, result.operators) == ("reproduced", ["aten.tanh", "aten.mul"])
    assert "fuse_badly" in result.carried and "fuse_badly" not in result.issue
    mended = run(tmp_path, "        fuse_badly(graph)", "        pass")
    assert (mended.returncode, mended.stdout.splitlines()[-1]) == (0, "OK: the results agree")
    assert run(tmp_path, "import torch\n", "import no_such_runtime\n").returncode == 2
    assert run(tmp_path, "torch.manual_seed(", "torch.gone(").returncode == 2


def test_only_the_tensor_that_the_fault_needs_is_kept_and_that_is_said(tmp_path, capsys):
    model = nn.Sequential(nn.Tanh(), nn.Linear(24, 24))
    model[1].weight.data[4, 4] = TRIGGER
    result = numgap.repro(model, torch.randn(2, 24), target=Fussy, out=tmp_path)
    assert result.status == "reproduced"
    assert [(kept.name, kept.in_file) for kept in result.kept] == [("weight", True)]
    assert load_file(tmp_path / "values.safetensors")["weight"][4, 4] == TRIGGER
    assert "kept from the original model" in result.issue
    show(reproducer(result))
    assert "YOUR OWN VALUES of weight" in capsys.readouterr().out


def test_a_fault_is_chosen_by_its_number():
    def forward(_, x):
        return x.sin(), x.exp()

    x = torch.randn(8)
    findings = numgap.compare(Composed(forward), x, target=Twice).findings
    result = numgap.repro(Composed(forward), x, target=Twice, finding=2)
    assert (result.status, result.faults, result.operators) == ("reproduced", 2, findings[1].ops)
    assert result.script and not result.files
    with pytest.raises(numgap.InputError, match=r"Finding 3 does not exist\. Choose a fault: 1, 2"):
        numgap.repro(Composed(forward), x, target=Twice, finding=3)


def test_a_lowering_that_cannot_be_copied_gives_no_script(tmp_path):
    threshold = 0.2

    def lower(exported):
        from executorch.exir import to_edge

        for parameter in exported.parameters():
            parameter.data[parameter.abs() < threshold] = 0
        return to_edge(exported)

    out = tmp_path / "out"
    result = numgap.repro(
        nn.Linear(4, 4), torch.randn(8, 4), target="portable", lower=lower, out=out
    )
    assert (result.status, result.operators) == ("not_found", ["aten.linear"])
    assert "your own lower()" in result.reason and "`threshold`" in result.reason
    assert not out.exists() and not result.script


@pytest.mark.skipif(sys.platform == "darwin", reason="Core ML runs here")
def test_a_core_ml_script_says_that_it_was_not_run():
    pytest.importorskip("coremltools")
    model = Composed(lambda _, x: F.softplus(x, threshold=1).tanh())
    result = numgap.repro(model, torch.randn(4, 8), target="coreml")
    assert (result.status, result.operators, result.output) == ("not_run", ["aten.softplus"], "")
    assert "NOT RUN" in result.script and "**Not run.**" in result.issue


def test_a_loss_of_precision_is_no_fault_and_nothing_is_written(tmp_path, capsys):
    result = numgap.repro(CASES / "fp16_rmsnorm_square.py", target="fp16", out=tmp_path / "out")
    assert (result.status, result.verdict) == ("no_fault", "precision")
    assert not (tmp_path / "out").exists()
    show(reproducer(result), has_paths=True)
    assert "numgap fix" in capsys.readouterr().out


def test_someone_elses_script_is_not_replaced(tmp_path):
    (tmp_path / "repro.py").write_text("mine")
    done = run_numgap("repro", "model.py", "--target", "fp16", "--out", tmp_path, "--json")
    assert done.returncode == 2
    assert "will not be replaced" in json.loads(done.stdout)["error"]["message"]
