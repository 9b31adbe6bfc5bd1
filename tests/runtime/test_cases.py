"""Real faults of unmodified runtimes, and their healthy twins."""

import json
from importlib.metadata import version

import pytest
from browsing import opened, visit_every_view
from pinning import assert_pinned
from support import CASES, compare_case

import numgap

EXECUTORCH = version("executorch")
EXPECTED = json.loads((CASES / "expected.json").read_text())


def is_lossy(case):
    return "quantize" in case or case["target"] == "fp16"


@pytest.mark.parametrize("name", EXPECTED)
def test_first_finding_names_the_module_line_and_cause(name):
    case = EXPECTED[name]
    if not EXECUTORCH.startswith(case.get("only_on", "")):
        pytest.skip(f"shows on ExecuTorch {case['only_on']}: run `make test-executorch-1.4`")
    result = compare_case(name, case["target"], case.get("quantize"))
    first = result.findings[0]
    assert (first.module, first.cause) == (case["module"], case["cause"])
    assert (str(CASES / f"{name}.py"), case["line"]) in [(s.file, s.line) for s in first.lines]
    assert first.verified and first.share > 0.8
    assert result.faithful and not result.unmatched
    assert result.verdict == ("precision" if is_lossy(case) else "fault")
    assert [f for f in result.findings[1:] if f.fault or not is_lossy(case)] == []
    assert_pinned("cases", name, json.loads(result.to_json()))


@pytest.mark.parametrize("name", EXPECTED)
def test_healthy_twin_has_no_fault(name):
    case = EXPECTED[name]
    result = compare_case(f"healthy/{name}", case["target"], case.get("quantize"))
    assert result.verdict == ("precision" if is_lossy(case) else "match")
    assert result.passes() and result.faithful and not result.unmatched
    assert_pinned("cases", f"healthy/{name}", json.loads(result.to_json()))


@pytest.mark.skipif(not EXECUTORCH.startswith("1.6"), reason="needs the release that mends them")
@pytest.mark.parametrize("name", [name for name, case in EXPECTED.items() if "only_on" in case])
def test_mended_faults_are_not_reported(name):
    result = compare_case(name, EXPECTED[name]["target"], None)
    assert result.verdict == "match" and not result.unmatched


@pytest.mark.parametrize("name", EXPECTED)
def test_the_report_leads_to_the_blamed_line_and_operator(name, browser, tmp_path):
    case = EXPECTED[name]
    result = compare_case(name, case["target"], case.get("quantize"))
    with opened(browser, numgap.report(result, out=tmp_path)) as page:
        for finding in result.findings[:1]:
            # A branch that export left out has no operator.
            if finding.cause != "frozen_branch":
                page.get_by_label("Show in the graph").click()
                assert page.locator(".box.leaf[aria-current]").count() == 1
            page.get_by_label("Show in the source").click()
            line = page.inner_text(".listing [aria-current] .gutter")
            assert int(line) == finding.lines[0].line
        visit_every_view(page)


def test_each_finding_names_its_stage():
    frozen = compare_case("xnn_length_branch_dynamic", "xnnpack", None)
    assert frozen.findings[0].stage == "exported"
    assert [(s.name, s.verdict) for s in frozen.stages] == [
        ("exported", "fault"),
        ("target", "match"),
    ]
    masked = compare_case("int8_attention_mask", "xnnpack", "int8")
    assert masked.findings[0].stage == "quantized"
    assert [stage.name for stage in masked.stages] == ["exported", "quantized", "target"]


def test_a_fault_in_state_reaches_the_output_only_from_the_second_call():
    result = compare_case("portable_delay_line_second_run", "portable", None)
    [head] = [site for site in result.sites if site.module == "head"]
    first_call, second_call = (result.tensors(head, sample) for sample in (0, 1))
    assert (first_call.target - first_call.reference).abs().max() < 1e-5
    assert (second_call.target - second_call.reference).abs().max() > 1e-2
