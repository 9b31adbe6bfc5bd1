"""Each real fault is repaired on its target, or gets the source change that it needs."""

import json
import runpy
from importlib.metadata import version

import pytest
import torch
from support import CASES

import numgap
from numgap.numerics.metrics import measure

EXPECTED = json.loads((CASES / "expected.json").read_text())
ACTIONS = {
    "fp16_rmsnorm_square": "keep_fp32",
    "inductor_float_floor_divide": "run_eagerly",
    "inductor_history_shift": "run_eagerly",
    "int8_attention_mask": "keep_float",
    "onnx_scatter_mean": "decompose",
    "onnx_small_epsilon_dropped": "decompose",
    "portable_channels_last_flip": "make_contiguous",
    "portable_delay_line_second_run": "break_fusion",
    "xnn_addmm_scales": "decompose",
    "xnn_gelu_tanh": "decompose",
    "xnn_linear_batchnorm_rank3": "break_fusion",
    "xnn_relu_then_hardtanh": "break_fusion",
}


def shipped(folder, target, model, example):
    """What a user runs after the repair."""
    if target == "onnxruntime":
        import onnxruntime

        session = onnxruntime.InferenceSession(folder / "model.onnx")
        name = session.get_inputs()[0].name
        return lambda x: torch.tensor(session.run(None, {name: x.numpy()})[0])
    if target in ("portable", "xnnpack"):
        from executorch.runtime import Runtime

        program = Runtime.get().load_program(folder / "model.pte")
        method = program.load_method("forward")
        return lambda x, program=program: method.execute([x])[0].clone()
    changed = numgap.apply_recipe(folder / "recipe.yaml", model, example)
    return torch.compile(changed) if target == "inductor" else lambda x: changed.half()(x.half())


@pytest.mark.parametrize("name", ACTIONS)
def test_the_files_that_are_written_give_the_reported_quality(name, tmp_path):
    case, path = EXPECTED[name], CASES / f"{name}.py"
    if not version("executorch").startswith(case.get("only_on", "")):
        pytest.skip(f"shows on ExecuTorch {case['only_on']}: run `make test-executorch-1.4`")
    result = numgap.fix(path, target=case["target"], quantize=case.get("quantize"), out=tmp_path)
    assert result.repaired and result.builds == 2
    [change] = result.changes
    assert (change.module, change.action) == (case["module"], ACTIONS[name])
    assert result.before_bytes and result.after_bytes
    assert result.before_latency_ms > 0 and result.after_latency_ms > 0

    file = runpy.run_path(path)
    model, example = file["build"]()
    run = shipped(tmp_path, case["target"], model, example)
    samples = file["samples"]() if "samples" in file else [example]
    with torch.no_grad():
        snr_db = measure([(model(x), run(x).float()) for (x,) in samples]).snr_db
    if result.after_verdict == "match":
        assert snr_db > 100
    else:
        assert snr_db == pytest.approx(result.after_snr_db, abs=0.1)
        assert snr_db > result.before_snr_db + 6


def test_a_frozen_branch_gets_a_source_change_that_works(tmp_path):
    path = CASES / "xnn_length_branch_dynamic.py"
    result = numgap.fix(path, target="xnnpack", out=tmp_path / "out")
    [left] = result.unresolved
    assert not result.repaired and not result.changes and result.builds == 1
    assert (left.module, left.lines[0].line, left.cause) == ("blocks.1.scale", 12, "frozen_branch")
    assert "torch.where" in left.advice and (tmp_path / "out" / "model.pte").exists()

    branch = "if x.shape[1] > 8:\n            return x * 0.5\n        return x"
    advised = "return torch.where(torch.full((), x.shape[1]) > 8, x * 0.5, x)"
    (tmp_path / "model.py").write_text(path.read_text().replace(branch, advised))
    assert numgap.compare(tmp_path / "model.py", target="xnnpack").verdict == "match"


def test_every_case_is_covered():
    assert EXPECTED.keys() - ACTIONS.keys() == {"xnn_length_branch_dynamic"}
