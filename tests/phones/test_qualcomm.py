"""Qualcomm's back end on its emulator. `make test-phones` installs it and runs these."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from doc_examples import run_examples
from support import ROOT, Composed, line_of, run_numgap
from torch import nn
from torch.nn import functional as F

import numgap
from numgap.targets.child import Child
from numgap.targets.qnn import sdk, target
from numgap.testing import check_target

HEALTHY = Path(__file__).with_name("qualcomm_healthy.py")


@pytest.fixture(scope="module", autouse=True)
def shared_emulator():
    child = Child("numgap.targets.qnn.runner")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(target, "Child", lambda module: child)
        yield
    child.stop()


def with_libraries():
    folder = sdk.find_libraries()
    return os.environ | {"LD_LIBRARY_PATH": str(folder.resolve())}


def layers():
    torch.manual_seed(0)
    conv = [nn.Conv2d(3, 8, 3), nn.ReLU()]
    head = [nn.Linear(6, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 5), nn.Softmax(-1)]
    return nn.Sequential(*conv, *head).eval(), torch.randn(1, 3, 8, 8)


def with_selu(m, x):
    hidden = m.first(x)
    hidden = F.selu(hidden)
    return m.last(hidden)


def faulty():
    """The lowering drops the factor of selu."""
    torch.manual_seed(0)
    return Composed(with_selu, first=nn.Linear(8, 8), last=nn.Linear(8, 4)), torch.randn(4, 8)


def test_the_page(tmp_path, monkeypatch, capfd):
    run_examples(ROOT / "docs" / "qualcomm.md", tmp_path, monkeypatch, capfd)


def test_it_conforms():
    check_target("qnn")


@pytest.mark.parametrize("scheme", [None, "int8", "16a8w"])
def test_each_layer_of_a_healthy_model_is_read_from_the_dump(scheme, monkeypatch):
    monkeypatch.setattr(target.PortableTarget, "_look_into_closed", None)
    result = numgap.compare(*layers(), target="qnn", quantize=scheme)
    assert (result.verdict, result.faithful, result.simulated) == ("precision", True, True)
    assert {site.module for site in result.sites} >= {"0", "2", "3", "4", "5", "6"}
    assert any("emulator" in note for note in result.notes)


def test_a_fused_hardswish_that_reads_past_the_clipping_is_no_fault():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Conv2d(3, 8, 1), nn.Hardswish()).eval(), torch.randn(1, 3, 16, 16)
    samples = [(x,), (x * 1.5,), (x,)]
    result = numgap.compare(model, x, samples=samples, target="qnn", quantize="int8")
    assert result.verdict == "precision"


def in_int8_with_clipping(function, as_data=False, **modules):
    """The quantizer averages the samples' ranges, so the second sample does not fit."""
    samples = [(torch.randn(2, 2, 16) * size,) for size in (0.5, 2, 1)]
    given = {"calibration": samples, "data": samples * 12} if as_data else {"samples": samples}
    model = Composed(function, **modules)
    return numgap.compare(model, samples[0], target="qnn", quantize="int8", **given)


@pytest.mark.parametrize("as_data", [False, True])
def test_a_recurrent_layer_that_the_lowering_leaves_in_float_is_not_said_to_clip(as_data):
    torch.manual_seed(0)
    result = in_int8_with_clipping(lambda m, x: m.gru(x)[0], as_data, gru=nn.GRU(16, 4))
    assert result.snr_db > 60
    [finding] = result.findings
    assert (finding.module, finding.cause, finding.fault) == ("gru", "rounding", False)
    assert finding.share == pytest.approx(1, abs=0.02)
    assert min(site.local.snr_db for site in result.sites) > 60
    assert any("leaves out 1 of" in note for note in result.notes)


def test_a_portable_kernel_is_blamed_only_for_the_pair_that_the_next_layer_keeps():
    torch.manual_seed(0)

    def with_six_dimensions(m, x):
        return m.head(x.reshape(2, 2, 2, 2, 2, 2).tanh().reshape(4, 16))

    result = in_int8_with_clipping(with_six_dimensions, head=nn.Linear(16, 4))
    shares = {site.name: site.share for site in result.sites}
    assert shares["tanh:input"] == 0 and shares["tanh:output"] > 0.1
    assert min(shares.values()) > -0.02


def test_a_users_own_lowering_gets_no_false_fault_on_any_target():
    assert numgap.compare(HEALTHY, target="qnn").verdict == "precision"
    done = run_numgap("compare", HEALTHY, "--target", "portable", cold=True, env=with_libraries())
    assert done.stdout.startswith("PRECISION LOSS") and "emulator" in done.stdout


def test_a_fault_of_the_lowering_has_its_line_and_a_script_that_shows_it(tmp_path):
    made = numgap.repro(*faulty(), target="qnn", out=tmp_path)
    assert made.status == "reproduced"
    assert made.finding.lines[0].line == line_of(with_selu, "F.selu")
    environment = {name: x for name, x in os.environ.items() if name != "QNN_SDK_ROOT"}
    done = subprocess.run([sys.executable, *tmp_path.glob("*.py")], env=environment, cwd=tmp_path)
    assert done.returncode == 1


def test_a_probe_folder_shows_the_inside_of_the_delegate(tmp_path):
    numgap.probe(*faulty(), target="qnn", out=tmp_path)
    subprocess.run([sys.executable, tmp_path / "run.py"], env=with_libraries(), check=True)
    result = numgap.compare(*faulty(), recorded=tmp_path)
    [finding] = (finding for finding in result.findings if finding.fault)
    assert result.faithful and finding.ops == ["aten.selu"]
    built = numgap.compare(*faulty(), pte=tmp_path / "plain.pte")
    assert built.verdict == "fault" and built.against.endswith("plain.pte")


def test_delegation_names_what_the_back_end_leaves_out():
    model = Composed(lambda m, x: m.layer(x).erf().fmod(0.3).cosh(), layer=nn.Linear(4, 4))
    found = numgap.delegation(model, torch.randn(2, 4), target="qnn")
    counts = {each.op: (each.delegated, each.left_out) for each in found.operators}
    assert counts["aten.linear"] == (1, 0) and any(left for _, left in counts.values())


def test_fix_gives_16_bits_to_the_layers_that_need_them(tmp_path):
    def forward(m, x):
        return m.last(m.after(m.wide(m.first(x))))

    torch.manual_seed(0)
    model = Composed(forward, **{n: nn.Linear(16, 16) for n in ("first", "wide", "after", "last")})
    with torch.no_grad():
        model.wide.bias[0], model.after.weight[:, 0] = 100, 0
    samples = [(torch.randn(64, 16),) for _ in range(4)]
    repair = numgap.fix(
        model, samples[0], samples=samples, target="qnn", quantize="int8", min_snr=22, out=tmp_path
    )
    assert repair.repaired and repair.before_snr_db < 20
    assert {(c.module, c.action) for c in repair.changes} == {
        ("wide", "widen_activations"),
        ("after", "widen_activations"),
    }


def test_nothing_is_downloaded_for_a_missing_sdk(monkeypatch, tmp_path):
    monkeypatch.setenv("QNN_SDK_ROOT", str(tmp_path))
    with pytest.raises(numgap.InputError, match=r"QNN_SDK_ROOT has no .*libQnnHtp\.so"):
        numgap.compare(*layers(), target="qnn")
    monkeypatch.delenv("QNN_SDK_ROOT")
    monkeypatch.setitem(sys.modules, "onnxruntime_qnn", None)
    with pytest.raises(numgap.InputError, match=r"\[qnn\]"):
        numgap.compare(*layers(), target="qnn")
