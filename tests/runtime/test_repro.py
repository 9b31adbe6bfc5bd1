"""Each real fault shrinks to a few operators that fail in a fresh process without numgap."""

import json
from importlib.metadata import version

import pytest
from support import CASES

import numgap

EXPECTED = json.loads((CASES / "expected.json").read_text())
FAULTS = [name for name, case in EXPECTED.items() if case["cause"] not in ("overflow", "outliers")]
NEEDED = {
    "inductor_float_floor_divide": ["aten.floor_divide"],
    "inductor_history_shift": ["aten.clone", "aten.copy_"],
    "onnx_scatter_mean": ["aten.scatter_reduce"],
    "onnx_small_epsilon_dropped": ["aten.add"],
    "portable_channels_last_flip": ["aten.flip", "the memory layout"],
    "portable_delay_line_second_run": ["aten.copy_", "earlier calls"],
    "xnn_addmm_scales": ["aten.addmm"],
    "xnn_gelu_tanh": ["aten.gelu"],
    "xnn_length_branch_dynamic": ["dynamic shapes"],
    "xnn_linear_batchnorm_rank3": ["aten.linear", "aten.batch_norm"],
    "xnn_relu_then_hardtanh": ["aten.conv2d", "aten.relu", "aten.hardtanh"],
}
# A warm process would hide an import that a script lacks, so one script of each target starts cold.
COLD = {
    EXPECTED[name]["target"]: name for name in FAULTS if "only_on" not in EXPECTED[name]
}.values()


@pytest.mark.parametrize("name", FAULTS)
def test_a_case_yields_a_small_script_with_nothing_private(name, tmp_path, request):
    case = EXPECTED[name]
    if not version("executorch").startswith(case.get("only_on", "")):
        pytest.skip(f"shows on ExecuTorch {case['only_on']}: run `make test-executorch-1.4`")
    if case["target"] == "onnxruntime":
        pytest.importorskip("onnxruntime")
    if name not in COLD:
        request.getfixturevalue("warm_reproducers")
    result = numgap.repro(CASES / f"{name}.py", target=case["target"], out=tmp_path)
    assert (result.status, result.finding.module) == ("reproduced", case["module"]), result.reason
    assert 1 <= len(result.operators) <= 5
    assert set(NEEDED[name]) <= {*result.operators, *result.needs}
    assert result.output.endswith("FAIL: the results differ") and result.output in result.issue
    assert result.kept == [] and result.tolerance.noise <= 1 / 16
    assert "numgap" not in (tmp_path / "repro.py").read_text()
    assert f"| torch | {version('torch')} |" in (tmp_path / "issue.md").read_text()
    for written in tmp_path.iterdir():
        text = written.read_text()
        assert not any(secret in text for secret in (name, "blocks", str(CASES), str(tmp_path)))
