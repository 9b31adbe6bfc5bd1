"""Models on which a verdict is easy to get wrong, through the command line, and their twins."""

import json
import runpy
import shlex
import subprocess

import numpy
import pytest
import torch
from pinning import assert_pinned
from support import CASES
from typer.testing import CliRunner
from warm.python import warm_python

import numgap
from numgap.cli.program import app
from numgap.errors import InputError

VERDICTS = CASES / "verdicts"
EXPECTED = json.loads((VERDICTS / "expected.json").read_text())


@pytest.fixture(autouse=True)
def rare_data(tmp_path, monkeypatch):
    rows = numpy.random.default_rng(0).integers(0, 100, (200, 8))
    rows[138, 3] = -3
    monkeypatch.chdir(tmp_path)
    numpy.save("rare.npy", rows)


def compare(path, options):
    command = ["compare", str(path), *shlex.split(options), "--json"]
    return CliRunner().invoke(app, command, catch_exceptions=False)


@pytest.mark.parametrize("name", EXPECTED)
def test_the_verdict_the_line_and_the_cause(name):
    case, path = EXPECTED[name], VERDICTS / f"{name}.py"
    try:
        outcome = compare(path, case["options"])
    except InputError as refusal:
        assert refusal.exit_status in case.get("status", ()), refusal
        assert any(f"{path.name}:{line}" in str(refusal) for line in case["lines"])
        return
    assert outcome.exit_code in case.get("status", (0, 1))
    result = json.loads(outcome.stdout)
    assert result["verdict"] in case.get("verdicts", ("precision", "fault", "inconclusive"))
    assert outcome.exit_code == 1 or result["verdict"] == "precision"
    if {"lines", "causes", "says"} & set(case):
        first = result["findings"][0]
        assert first["lines"][0]["file"] == str(path)
        assert first["lines"][0]["line"] in case["lines"]
        assert first["cause"] in case.get("causes", [first["cause"]])
        assert case.get("says", "") in first["explanation"]
    # This kernel reads stray memory, so no two runs agree.
    if name != "fp16_warp_coordinates":
        assert_pinned("verdicts", name, result)


@pytest.mark.parametrize("name", sorted(path.stem for path in VERDICTS.glob("healthy/*.py")))
def test_the_healthy_twin_passes(name):
    outcome = compare(VERDICTS / "healthy" / f"{name}.py", EXPECTED[name]["options"])
    assert outcome.exit_code == 0, outcome.output


@pytest.mark.parametrize("name", [name for name, case in EXPECTED.items() if "repaired_db" in case])
def test_the_repair_restores_the_output(name):
    repair = numgap.fix(VERDICTS / f"{name}.py", target=EXPECTED[name]["options"].split()[1])
    assert repair.repaired and repair.after_snr_db >= EXPECTED[name]["repaired_db"]


def test_fix_sees_the_rare_sample_and_checks_all_the_data():
    repair = numgap.fix(VERDICTS / "rare_sample.py", target="portable", data="rare.npy")
    assert repair.before_verdict == "fault"
    rerun = numgap.compare(
        VERDICTS / "rare_sample.py", target="portable", data="rare.npy", recipe=repair.recipe
    )
    assert repair.repaired == rerun.passes()


@pytest.mark.usefixtures("warm_reproducers")
def test_repro_sees_the_rare_sample():
    reproducer = numgap.repro(VERDICTS / "rare_sample.py", target="portable", data="rare.npy")
    assert (reproducer.status, reproducer.operators) == ("reproduced", ["aten.remainder"])


def test_a_device_gets_the_rare_sample(tmp_path):
    model = VERDICTS / "rare_sample.py"
    kit = numgap.probe(model, target="portable", data="rare.npy", out="kit")
    assert 32 < kit.samples <= 40
    assert subprocess.run([warm_python(), "run.py"], cwd="kit").returncode == 0
    assert numgap.compare(model, data="rare.npy", recorded="kit").verdict == "fault"


@pytest.mark.pretrained
def test_flan_t5s_first_overflow_is_blamed_and_repaired():
    path = CASES / "flan_t5.py"
    first = numgap.compare(path, target="fp16").findings[0]
    assert (first.module, first.cause) == (
        "t5.encoder.block.6.layer.1.DenseReluDense.wo",
        "overflow",
    )
    repair = numgap.fix(path, target="fp16")
    assert repair.repaired and repair.after_snr_db >= 55
    model, inputs = runpy.run_path(str(path))["build"]()
    with torch.no_grad():
        right = model(*inputs)
        error = numgap.apply_recipe(repair.recipe, model, inputs).half()(*inputs) - right
    assert 20 * torch.log10(right.norm() / error.norm()) >= 55


@pytest.mark.pretrained
def test_flan_t5_as_transformers_loads_it_in_float16():
    case = runpy.run_path(str(CASES / "flan_t5.py"))
    result = numgap.compare(
        case["Seq2Seq"](torch.float16).eval(), case["build"]()[1], target="fp16"
    )
    assert result.passes() and result.snr_db > 60
