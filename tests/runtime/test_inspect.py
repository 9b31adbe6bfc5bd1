"""`numgap inspect`, on what the real runtime wrote."""

import collections
import json
import os
import runpy
import subprocess
import sys

import pytest
import torch
from recordings import (
    Block,
    Branching,
    Net,
    attention,
    branching,
    build,
    image,
    net,
    quantized,
    record,
    xnnpack,
)
from support import CASES, Composed, line_of, run_numgap
from torch import nn

import numgap
from numgap.devtools.etdump.recording import Recording
from numgap.formats.executorch.pte_method import read_instructions
from numgap.frontend.export.inlined_graph import OpenedGraph
from numgap.frontend.export.node_provenance import op_name

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
BUILDS = [attention, lambda: net("xnnpack"), lambda: net("quantized")]


def link_of(files):
    [[link]] = Recording(files.etdump, files.etrecord, None).links.values()
    return link


@pytest.mark.parametrize("kind", ["portable", "xnnpack", "quantized"])
def test_times_by_module_and_line(kind):
    [method] = numgap.inspect(net(kind).etdump, net(kind).etrecord).methods
    modules = {row.name: row for row in method.by_module}
    assert modules["blocks.1.norm"].delegated == 0 and modules["blocks.1.norm"].time.p50 > 0
    assert modules["conv"].delegated == (kind != "portable") and "blocks.0.second" in modules
    lines = {row.name.rpartition(":")[2]: row for row in method.by_line}
    assert lines[str(line_of(Block, "self.norm(hidden"))].calls >= 4
    for rows in (method.by_op, method.by_module, method.by_line):
        assert sum(row.share for row in rows) == pytest.approx(1, abs=0.02)
    [shallow] = numgap.inspect(net(kind).etdump, net(kind).etrecord, depth=1).methods
    assert {r.name for r in shallow.by_module if r.name[0] != "("} == {"conv", "blocks"}


@pytest.mark.parametrize("files", BUILDS)
def test_nodes_are_placed_in_the_partitions_that_hold_them(files):
    link = link_of(files())
    graph = OpenedGraph(files().program.exported_program().graph)
    for call, number in zip(graph.calls, sorted(link.method.delegates), strict=True):
        held = [op_name(node) for node, nesting in graph.nodes.items() if nesting.call is call]
        placed = [node.op for node in link.placement.members(number)]
        assert collections.Counter(placed) == collections.Counter(o for o in held if o != "getitem")


@pytest.mark.parametrize("files", BUILDS)
def test_xnnpack_kernels_are_tied_as_the_delegates_own_data_says(files):
    link, checked = link_of(files()), 0
    for call in (i for i in read_instructions(files().pte.read_bytes()) if i.blob):
        step = link.block.instructions[call.instruction.number]
        for kind, prefix in (
            ("FullyConnected", "Fully"),
            ("Add", "Add"),
            ("Sigmoid", ("Sigmoid", "Invalid Unary")),
        ):
            handles = [node.debug_handle for node in call.blob.nodes if node.kind == kind]
            tied = [link.inner_nodes(step, name) for name in step.inner if name.startswith(prefix)]
            assert [node.handle for [node] in tied] == handles
            checked += len(handles)
    assert checked >= 8


def test_a_kernel_that_could_be_of_two_operators_is_not_tied():
    def forward(m, x):
        x = m.conv(x).permute(0, 1, 3, 2)
        return x.permute(0, 2, 1, 3).sigmoid()

    files = record(Composed(forward, conv=nn.Conv2d(2, 3, 3)), image(), partitioner=xnnpack())
    events = numgap.inspect(files.etdump, files.etrecord).methods[0].events
    transposes = [event for event in events if event.name.startswith("Transpose")]
    assert len(transposes) > 2 and not any(event.ops or event.lines for event in transposes)
    assert [e.ops for e in events if e.kind == "inner" and e.ops] == [
        ["aten.convolution"],
        ["aten.sigmoid"],
    ]


def test_the_paths_of_a_branch_make_one_profile():
    files, x = branching(), torch.ones(3, 4)
    profile = numgap.inspect(files.etdump, files.etrecord, files.buffer, samples=[x, -x, x])
    [method] = profile.methods
    calls = {row.name: row.calls for row in method.by_op}
    assert method.runs == 3 and [calls[f"aten.{op}"] for op in ("sin", "cos", "tanh")] == [
        2 / 3,
        1 / 3,
        1,
    ]
    [tanh] = [event for event in method.events if event.ops == ["aten.tanh"]]
    assert tanh.lines[0].line == line_of(Branching, "tanh")
    assert profile.comparison.verdict == "match"


def test_quantization_loss_is_divided_and_is_no_fault():
    files = net("quantized")
    result = numgap.inspect(files.etdump, files.etrecord, files.buffer).comparison
    assert result.verdict == "precision" and not result.unmatched
    assert sum(site.share for site in result.sites) == pytest.approx(1, abs=0.05)


def test_dynamic_quantization_is_no_fault():
    inputs = (image(),)
    exported = quantized(torch.export.export(Net().blocks, inputs), inputs, "int8-dynamic")
    files = build(exported, inputs, xnnpack()).run_again(inputs)
    assert (
        numgap.inspect(files.etdump, files.etrecord, files.buffer).comparison.verdict == "precision"
    )


def test_a_real_fault_is_found_in_the_recorded_tensors(tmp_path):
    model, inputs = runpy.run_path(str(CASES / "xnn_addmm_scales.py"))["build"]()
    files = record(model, *inputs, partitioner=xnnpack())
    expected = json.loads((CASES / "expected.json").read_text())["xnn_addmm_scales"]
    arguments = [files.etdump, "--etrecord", files.etrecord, "--buffer", files.buffer]
    done = run_numgap("inspect", *arguments, "--json", "--out", tmp_path)
    finding = json.loads(done.stdout)["comparison"]["findings"][0]
    assert done.returncode == 1 and "ignores addmm's" in finding["explanation"]
    assert finding["lines"][0]["line"] == expected["line"]
    assert numgap.load(tmp_path).findings[0].module == finding["module"] == expected["module"]


def test_the_screen_fits_and_the_files_are_written(tmp_path):
    files, base = net("quantized"), net("xnnpack")
    done = run_numgap(
        *("inspect", files.etdump, "--etrecord", files.etrecord, "--by", "line", "--by", "event"),
        *("--baseline", base.etdump, "--baseline-etrecord", base.etrecord),
        *("--csv", "p.csv", "--perfetto", "p.json"),
        cwd=tmp_path,
        env=os.environ | {"COLUMNS": "80"},
    )
    assert done.returncode == 0 and max(map(len, done.stdout.splitlines())) <= 80
    assert (
        "the baseline took" in done.stdout
        and f"recordings.py:{line_of(Net, 'cumsum')}" in done.stdout
    )
    assert "forward,module,blocks.0.norm," in (tmp_path / "p.csv").read_text()
    spans = [
        e for e in json.loads((tmp_path / "p.json").read_text())["traceEvents"] if e["ph"] == "X"
    ]
    runs = [span for span in spans if span["name"] == "forward"]
    kernels = [span for span in spans if span["cat"] in ("operator", "inner")]
    assert len(runs) == 3 and all(
        any(run["ts"] <= kernel["ts"] <= run["ts"] + run["dur"] for run in runs)
        for kernel in kernels
    )


def test_reading_a_profile_imports_neither_torch_nor_executorch():
    files = net("xnnpack")
    script = f"""
import sys, numgap
from numgap.cli import main
from numgap.compat.executorch import Inspector
files = {str(files.etdump)!r}, {str(files.etrecord)!r}
inspector = Inspector(files[0], etrecord=files[1])
assert len(inspector.to_dataframe()) > 20 and inspector.find_total_for_module("conv") > 0
Inspector(files[0], etrecord=files[1], debug_buffer_path={str(files.buffer)!r}).print_data_tabular()
sys.argv = ["numgap", "inspect", files[0], "--etrecord", files[1]]
try:
    main()
finally:
    print(sorted({{"torch", "executorch", "numpy"}} & set(sys.modules)))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.splitlines()[-1] == "['numpy']", done.stderr
