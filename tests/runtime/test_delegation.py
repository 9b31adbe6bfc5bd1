"""The delegation report, from real lowerings."""

import functools
import json

import pytest
import torch
import torch.nn.functional as F
from executorch.exir import to_edge_transform_and_lower
from recordings import Block, Net, attention, branching, build, image, net, record, xnnpack
from support import Composed, line_of, run_numgap
from torch import nn

import numgap
from numgap import InputError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Refused(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)
        self.register_buffer("seen", torch.zeros(1))

    def forward(self, x, ids):
        self.seen.add_(x.amax())
        x = self.linear(x).cumsum(1)
        x = x.softmax(1)
        x = x[..., ::2].sigmoid()
        x = F.max_pool2d(x, 1, 2).tanh()
        x = x.mean()
        return x, ids * ids


INPUTS = (image(), torch.arange(4))
EXPECTED = [
    ("cumsum", "operator", "XNNPACK has no support for aten.cumsum."),
    ("softmax", "constraint", "dim must be the last dim, got dim = 1"),
    ("::2", "constraint", "SliceCopyConfig rules out `stride != 1`"),
    ("ids * ids", "dtype", "XNNPACK does not take aten.mul in int64."),
]


@functools.cache
def refused():
    return numgap.delegation(Refused().eval(), INPUTS, target="xnnpack")


def reasons_at(report, text):
    line = line_of(Refused, text)
    nodes = [n for n in report.nodes if n.delegated is False and n.lines[0].line == line]
    return [(node.cause, node.reason) for node in nodes]


def assert_explained(report):
    for text, cause, reason in EXPECTED:
        [(found_cause, found)] = reasons_at(report, text)
        assert found_cause == cause and reason in found


def test_each_node_has_its_own_reason_and_line():
    assert_explained(refused())
    [(_, pooling)] = reasons_at(refused(), "max_pool2d")
    assert "stride ([2, 2]) must be less than" in pooling and "decomposed" in pooling
    assert [cause for cause, _ in reasons_at(refused(), "seen.add_")] == ["operator", "runtime"]
    assert not {"getitem", "alloc"} & {node.op for node in refused().nodes}
    assert all(node.reason is None for node in refused().nodes if node.delegated)


def test_finished_programs_give_the_same_reasons():
    exported = torch.export.export(Refused().eval(), INPUTS)
    files = build(exported, INPUTS, xnnpack())
    with torch.no_grad():
        edge = to_edge_transform_and_lower(exported, partitioner=xnnpack())
    before = str(edge.exported_program().graph)
    for program in (files.program, files.etrecord, edge, edge.exported_program()):
        report = numgap.delegation(program)
        assert_explained(report)
        assert report.delegated == refused().delegated and report.time_ms is None
    timed = numgap.delegation(edge, INPUTS)
    assert timed.left_out_ms > 0 and str(edge.exported_program().graph) == before
    causes = {node.op: node.cause for node in numgap.delegation(files.pte).nodes}
    assert [causes[f"aten.{op}"] for op in ("cumsum", "mul", "_softmax")] == [
        "operator",
        "dtype",
        "unknown",
    ]


@pytest.mark.parametrize("files", [attention, lambda: net("quantized"), lambda: net("portable")])
def test_a_record_gives_the_counts_of_its_program(files):
    def counts(report):
        return [(count.op, count.delegated, count.left_out) for count in report.operators]

    truth = numgap.delegation(files().program, etdump=files().etdump)
    for etdump in (None, files().etdump):
        report = numgap.delegation(files().etrecord, etdump=etdump)
        assert counts(report) == counts(truth) and report.coverage == truth.coverage
    assert report.left_out_ms == pytest.approx(truth.left_out_ms) and truth.left_out_ms > 0
    assert [(row.source, row.splits) for row in report.lines] == [
        (row.source, row.splits) for row in truth.lines
    ]
    from_pte = numgap.delegation(files().pte, etdump=files().etdump)
    assert from_pte.time_ms == pytest.approx(truth.time_ms)


def test_lines_are_ranked_by_time_or_by_splits():
    def forward(m, x, wide):
        x = m.a(x).cumsum(0)
        x = m.b(x).cumsum(1).erf()
        return m.a(x), wide.topk(100_000).values

    model = Composed(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 4))
    inputs = (torch.randn(4, 4), torch.randn(200_000))
    by_time = numgap.delegation(model, inputs, target="xnnpack").lines
    assert (by_time[0].source.line, by_time[0].splits) == (line_of(forward, "wide.topk"), 0)
    by_splits = numgap.delegation(model, inputs, target="xnnpack", rank="splits").lines
    assert [(line.splits, line.nodes) for line in by_splits if line.nodes > 1] == [(1, 2)]
    assert [line.splits for line in by_splits] == [1, 1, 0]


def test_splits_are_counted_for_each_call_of_a_line():
    for program in (net("xnnpack").program, net("quantized").program):
        splits = {line.source.line: line.splits for line in numgap.delegation(program).lines}
        assert splits == {line_of(Block, "self.norm(hidden"): 2, line_of(Net, "cumsum"): 1}
    assert [line.splits for line in numgap.delegation(net("xnnpack").pte).lines] == [2, 1]


def test_data_is_followed_out_of_a_ptes_branches():
    nodes = {node.op: node for node in numgap.delegation(branching().pte).nodes}
    assert nodes["aten.tanh"].inputs in ([nodes["aten.sin"].name], [nodes["aten.cos"].name])


def test_the_users_own_partitioner_is_the_one_that_answers():
    from executorch.backends.xnnpack.partition.config import LinearConfig

    def lower(exported):
        return to_edge_transform_and_lower(exported, partitioner=xnnpack(configs=[LinearConfig]))

    report = numgap.delegation(Block(), image(), target="xnnpack", lower=lower)
    causes = {node.op: node.cause for node in report.nodes if not node.delegated}
    assert causes == {
        "aten.add": "configuration",
        "aten.native_layer_norm": "operator",
        "aten.sigmoid": "configuration",
    }


def test_roundings_and_branches_have_a_line_too():
    report = numgap.delegation(Block(), image(), target="portable", quantize="int8")
    assert report.coverage == 0 and {node.reason for node in report.nodes} == {
        "No partitioner was given."
    }
    assert all(node.lines for node in report.nodes)
    weights = [node.module for node in report.nodes if node.op.endswith("per_channel")]
    assert weights == ["first", "second"]

    model = Composed(lambda m, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)).tanh())
    report = numgap.delegation(model, torch.ones(3), target="xnnpack")
    inner = [node for node in report.nodes if node.inside]
    assert [(n.op, n.cause) for n in inner] == [("aten.sin", "branch"), ("aten.cos", "branch")]
    assert all(node.lines[0].file == __file__ for node in report.nodes)


def test_requirements():
    report = refused()
    percent = 100 * report.coverage
    assert report.passes(f"{percent}%", report.coverage, int(percent), "linear", "aten.tanh")
    assert len(report.unmet(percent + 1, "aten.cumsum", "1")) == 3
    # It was decomposed, so no node has its name.
    assert not report.passes("aten.max_pool2d") and not report.passes("softmax")
    for wrong, message in (("aten.lineer", "Did you mean aten.linear"), ("101", "Cannot require")):
        with pytest.raises(InputError, match=message):
            report.passes(wrong)


def test_a_refused_operator_inside_a_layer_fails_its_requirement():
    layer = nn.MultiheadAttention(4, 1).bfloat16()
    model = Composed(lambda m, x, y: (m.a(x), m.b(y, y, y)[0]), a=nn.Linear(4, 4), b=layer)
    inputs = torch.randn(2, 4), torch.randn(2, 4).bfloat16()
    files = build(torch.export.export(model, inputs), inputs, xnnpack())
    for program in (files.program, files.etrecord):
        report = numgap.delegation(program)
        assert [node.delegated for node in report.nodes if node.op == "aten.linear"] == [True]
        assert not report.passes("aten.linear")


def test_reasons_that_would_mislead_on_their_own():
    from executorch.exir import to_edge

    model = Composed(lambda m, x: torch.cat([F.max_pool2d(x, 2, 2)] * 2))
    pooling, joining = numgap.delegation(
        model, image(), target="xnnpack", lower=lambda ep: to_edge(ep).to_backend(*xnnpack())
    ).nodes
    assert "part of aten.max_pool2d" in pooling.reason and "to_edge always" in pooling.reason
    assert "given several times only once" in joining.reason


def test_time_in_branches_with_the_same_operator_is_not_lost():
    model = Composed(
        lambda m, x: torch.cond(x[0] > 0, lambda x: x.erf().sin(), lambda x: x.erf().cos(), (x,))
    )
    files = record(model, torch.ones(20_000))
    [run] = numgap.inspect(files.etdump).methods
    in_kernels = sum(event.time.p50 for event in run.events if event.name.endswith("out"))
    for program in (files.program, files.etrecord, files.pte):
        assert numgap.delegation(program, etdump=files.etdump).time_ms >= 0.999 * in_kernels


def test_a_foreign_dump_and_options_that_cannot_apply_are_refused():
    with pytest.raises(InputError, match="Give a dump of the same build"):
        numgap.delegation(net("xnnpack").pte, etdump=attention().etdump)
    with pytest.raises(InputError, match="already lowered"):
        numgap.delegation(net("xnnpack").pte, quantize="int8")
    with pytest.raises(InputError, match="--target xnnpack"):
        numgap.delegation(Block(), image())


MODEL = """
import torch
class Net(torch.nn.Module):
    def forward(self, x):
        return x.sigmoid().cumsum(0).tanh()
def build():
    return Net(), (torch.ones(3),)
"""


def test_the_command_and_a_cached_build_whose_lines_moved(tmp_path):
    (path := tmp_path / "model.py").write_text(MODEL)
    done = run_numgap("delegation", path, "--target", "xnnpack", "--require", "90%", "--graph")
    assert done.returncode == 1, done.stderr
    for text in (
        "2 of 3 nodes are delegated, and 90% are required.",
        "  partition 1 on XnnpackBackend",
        "    %2 = aten.tanh(%1) -> float32[3]  model.py:5",
        "model.py:5  XNNPACK has no support for aten.cumsum.",
    ):
        assert text in done.stdout
    path.write_text("\n\n" + MODEL)
    done = run_numgap("delegation", path, "--target", "xnnpack", "--require", "tanh", "--json")
    node = json.loads(done.stdout)["nodes"][1]
    assert done.returncode == 0 and node["time_ms"] > 0
    assert {key: node[key] for key in ("op", "module", "lines", "delegated", "reason")} == {
        "op": "aten.cumsum",
        "module": "",
        "lines": [{"file": str(path), "line": 7}],
        "delegated": False,
        "reason": "XNNPACK has no support for aten.cumsum.",
    }
