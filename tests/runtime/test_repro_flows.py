"""Reproducers for users' own back ends and hooks, and what is said where there can be none."""

import json
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from closed_back_ends import Fusing, Stored, aten, fuse_badly
from safetensors.torch import load_file
from support import CASES, Composed, run_numgap
from torch import nn
from warm.python import warm_python

import numgap
from numgap.cli.running import show
from numgap.render.reproducer import reproducer
from numgap.reproducer import reproduce
from numgap.reproducer.minify.trial import is_alike
from numgap.reproducer.reproduce import ScriptOutcome

TRIGGER = 0.123456

pytestmark = pytest.mark.usefixtures("warm_reproducers")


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
    return subprocess.run([warm_python(), script], capture_output=True, text=True)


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


class NarrowFusing(Stored):
    """Works in bfloat16 without saying so, and has a fault as well."""

    name = "narrow-fusing"

    def optimize(self, graph):
        fuse_badly(graph)

    def call(self, module, args, kwargs):
        return module.bfloat16()(*(x.bfloat16() for x in args)).float()


def test_the_script_passes_once_a_back_end_with_a_hidden_format_is_mended(tmp_path):
    model = Composed(lambda _, x: x.tanh() * 3)
    result = numgap.repro(model, torch.randn(4, 8), target=NarrowFusing, out=tmp_path)
    assert result.status == "reproduced" and "bfloat16" in result.tolerance.basis
    assert run(tmp_path, "        fuse_badly(graph)", "        pass").returncode == 0


class Picky(Stored):
    """Gets a product with one number wrong, and the sine of anything above 2."""

    name = "picky"

    def call(self, module, args, kwargs):
        def product(x, factor):
            return x * (1 if round(float(factor), 6) == TRIGGER else factor)

        for node in module.graph.find_nodes(op="call_function", target=aten.mul.Tensor):
            node.target = product
        for node in module.graph.find_nodes(op="call_function", target=aten.sin.default):
            node.target = lambda x: x.clamp(max=2).sin()
        module.recompile()
        return module(*args, **kwargs)


@pytest.mark.parametrize("target", [Fusing, Picky])
def test_a_weight_taken_with_item_is_replaced_or_owned_up_to(target, monkeypatch):
    monkeypatch.setattr(reproduce, "run_alone", lambda *_: ScriptOutcome("", ""))
    gain = nn.Parameter(torch.tensor(TRIGGER))
    model = Composed(lambda m, x: x.tanh() * m.gain.item(), gain=gain)
    result = numgap.repro(model, torch.randn(4, 8), target=target)
    assert [kept.kind for kept in result.kept] == ["number"] * (target is Picky)
    assert ("0.12345" in result.module) == (target is Picky)


def test_a_neighbours_fault_is_not_taken_for_the_one_that_is_shrunk():
    x = torch.linspace(-2, 2, 256)
    whole = numgap.compare(Composed(lambda _, x: x.sin() * TRIGGER), x, target=Picky)
    other = numgap.compare(Composed(lambda _, x: x.sin() * 3), x * 2, target=Picky)
    assert is_alike(whole.findings[0], whole, whole.findings[0], whole)
    assert not is_alike(other.findings[0], other, whole.findings[0], whole)


def test_a_wrong_write_is_not_mistaken_for_first_values_that_are_not_loaded(monkeypatch):
    monkeypatch.setattr(reproduce, "run_alone", lambda *_: ScriptOutcome("", ""))

    def forward(m, x):
        y = x + m.older.view(2, 4)
        m.older.copy_(m.last.view(-1))
        m.last.copy_(x)
        return y

    model = Composed(forward)
    model.register_buffer("last", torch.randn(2, 4))
    model.register_buffer("older", torch.randn(8))
    samples = [(torch.randn(2, 4),) for _ in range(3)]
    options = {"target": "portable", "samples": samples}
    findings = numgap.compare(model, samples[0], **options).findings
    [number] = [n for n, f in enumerate(findings, 1) if "does not start" not in f.explanation]
    result = numgap.repro(model, samples[0], finding=number, **options)
    assert result.script and "earlier calls" in result.needs
    assert "does not start" not in result.issue and not result.kept


class Levelled(Stored):
    def __init__(self, level=0):
        self.level = level

    def optimize(self, graph):
        if self.level:
            fuse_badly(graph)


def test_a_target_is_not_remade_with_other_arguments():
    result = numgap.repro(Composed(lambda _, x: x.tanh() * 3), torch.randn(8), target=Levelled(2))
    assert result.status == "not_found" and "the argument `level`" in result.reason


def lower_with_seven_levels(exported):
    """A lowering whose 4-bit weights lose their lowest integers."""
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    module = exported.module()
    for node in module.graph.find_nodes(op="get_attr"):
        weight = module.state_dict().get(node.target)
        if weight is not None and hasattr(weight, "qdata"):
            weight.qdata.clamp_(min=-2)
        elif weight is not None and weight.dtype is torch.int8:
            weight.clamp_(min=-2)
    return to_edge_transform_and_lower(exported, partitioner=[XnnpackPartitioner()])


def test_a_fault_that_needs_int4_gets_a_script(tmp_path):
    torch.manual_seed(0)
    model = Composed(lambda m, x: m.layer(x), layer=nn.Linear(32, 1, bias=False))
    how = {"quantize": "int4", "lower": lower_with_seven_levels, "out": tmp_path}
    result = numgap.repro(model, torch.randn(1, 32), target="xnnpack", **how)
    assert (result.status, result.operators) == ("reproduced", ["aten.linear"]), result.reason
    assert "int4 quantization" in result.needs
    assert run(tmp_path, "min=-2", "min=-8").returncode == 0
