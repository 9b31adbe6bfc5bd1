"""MiniLM with int8 linear layers, on the real XNNPACK runtime."""

import numpy
import pytest
from support import CASES

import numgap
from numgap.analysis import diagnosis
from numgap.analysis.attribute import shares
from numgap.ir.graph import Role

pytestmark = pytest.mark.pretrained


@pytest.fixture(scope="module")
def minilm():
    """The result, and the arguments with which its shares were worked out."""
    seen = []

    def divide(*arguments):
        seen.extend(arguments)
        return shares.attribute_error(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(diagnosis, "attribute_error", divide)
        return numgap.compare(CASES / "minilm_int8.py", target="xnnpack"), seen


def test_the_loss_is_put_down_to_the_feed_forward_outputs(minilm):
    result, _ = minilm
    assert (result.verdict, result.faithful, result.unmatched) == ("precision", True, [])
    assert 6 < result.snr_db < 12
    for finding in result.findings[:3]:
        assert finding.module.split(".")[4:] == ["output", "dense"]
        assert finding.cause == "outliers" and finding.verified
        assert finding.lines[0].file.endswith("modeling_bert.py")


def test_every_operator_belongs_to_a_site(minilm):
    result, (replay, *_) = minilm
    operators = {op.name for op in replay._measurement.graph.with_role(Role.CALL)}
    kernels = [site for site in result.sites if site.kind == "kernel"]
    assert len(operators) > 150
    assert operators == {operator.name for site in kernels for operator in site.operators}
    assert sum(site.kind == "weight" for site in result.sites) == 36


def test_shares_sum_to_one_and_agree_with_removing_each_site(minilm):
    result, (replay, error, count, _) = minilm
    by_gradient = [site.share for site in result.sites]
    by_removal = shares.by_intervention(replay, error, count, range(count))
    correlation = numpy.corrcoef(by_gradient, by_removal)[0, 1]
    print(f"sum {sum(by_gradient):.3f}, correlation {correlation:.3f} over {count} sites")
    assert result.attribution.method == "gradient"
    assert sum(by_gradient) == pytest.approx(1, abs=0.05) and correlation >= 0.95


def test_every_node_that_is_left_out_has_a_specific_reason_and_a_line(minilm):
    report = numgap.delegation(CASES / "minilm_int8.py", target="xnnpack")
    left = [node for node in report.nodes if not node.delegated]
    print(f"{len(left)} of {len(report.nodes)} nodes are left out")
    assert len(left) > 40 and report.left_out_ms > 0
    for node in left:
        assert node.cause in ("operator", "dtype", "constraint") and node.op in node.reason
        assert "transformers" in node.lines[0].file
    assert report.lines[0].splits >= 5


def test_six_changed_layers_bring_it_to_18_decibels(tmp_path):
    result = numgap.fix(CASES / "minilm_int8.py", target="xnnpack", min_snr=18, out=tmp_path)
    assert result.repaired and result.before_snr_db < 12 and result.after_snr_db >= 18
    assert len(result.changes) <= 6 and result.builds <= 3
    assert (tmp_path / "model.pte").stat().st_size == result.after_bytes
