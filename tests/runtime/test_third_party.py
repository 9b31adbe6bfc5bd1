"""A delegate with an identifier map. Its record is real; the test writes its dump."""

import functools
import json

import pytest
import torch
from dumps import dump, logged, tensor, timed
from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
from executorch.exir.backend.utils import DelegateMappingBuilder, WhyNoPartitionReporter
from recordings import build
from support import line_of, run_numgap

import numgap
from numgap.compat.executorch import Inspector

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
X = torch.linspace(-2, 2, 16)


class Chain(torch.nn.Module):
    def forward(self, x):
        x = x.sin()
        x = x.exp()
        return x.tanh()


class Accelerator(BackendDetails):
    """Fuses the first two operators."""

    @staticmethod
    def preprocess(program, compile_specs):
        nodes = [node for node in program.graph.nodes if node.op == "call_function"]
        mapping = DelegateMappingBuilder()
        for identifier, own in zip(
            json.loads(compile_specs[0].value), (nodes[:2], nodes[2:]), strict=True
        ):
            if own:
                mapping.insert_delegate_mapping_entry(own, identifier=identifier)
        return PreprocessResult(b"blob", mapping.get_delegate_mapping())


class Takes(Partitioner):
    def __init__(self, identifiers, refused=()):
        super().__init__()
        self.identifiers, self.refused = identifiers, refused

    def partition(self, program):
        from executorch.exir.backend.compile_spec_schema import CompileSpec

        for node in program.graph.nodes:
            if node.op == "call_function" and node.name not in self.refused:
                node.meta["delegation_tag"] = "all"
            elif "tanh" in node.name:
                WhyNoPartitionReporter().report_reject(node, "no table for tanh")
        specs = [CompileSpec("identifiers", json.dumps(self.identifiers).encode())]
        return PartitionResult(program, {"all": DelegationSpec("Accelerator", specs)})


@functools.cache
def built(*identifiers):
    return build(torch.export.export(Chain(), (X,)), (X,), [Takes(identifiers)])


def timed_run(first, second, scale=1):
    inner = [
        timed(None, 0, 6000 // scale, 0, first, b'{"unit": "npu"}'),
        timed(None, 0, 2000 // scale, 0, second, b"\xff\x01"),
    ]
    return [
        *inner,
        timed("DELEGATE_CALL", 10**6, 10**6 + 9000),
        timed("Method::execute", 10**6, 10**6 + 9500),
    ]


@pytest.mark.parametrize(
    ("mapped", "logged_as"),
    [((0, 1), (0, 1)), ((1, 11), (1, 11)), (("op_1", "op_11"), ("op_1:Id3 (us)", "op_11"))],
)
def test_identifiers_lead_to_lines(mapped, logged_as):
    data, etrecord = dump(timed_run(*logged_as, scale=1000)), built(*mapped).etrecord
    [method] = numgap.inspect(data, etrecord, delegate_time_scale="us").methods
    _, fused, last = method.events
    assert (fused.ops, last.ops) == (["aten.sin", "aten.exp"], ["aten.tanh"])
    assert [line.line for line in last.lines] == [line_of(Chain, "tanh")]
    assert [fused.time.p50, last.time.p50] == pytest.approx([0.006, 0.002])
    assert (fused.metadata, last.metadata, last.backend) == ({"unit": "npu"}, "ff01", "Accelerator")
    events = Inspector(etdump_data=data, etrecord=etrecord).event_blocks[0].events
    assert [event.op_types for event in events[:2]] == [
        ["aten.sin.default", "aten.exp.default"],
        ["aten.tanh.default"],
    ]


@pytest.mark.parametrize("identifiers", [(0, 1), ("a", "b")])
def test_parsers_and_converters_act_as_in_the_stock_inspector(identifiers):
    from executorch.devtools import Inspector as StockInspector

    given = {
        "etdump_data": dump(*[timed_run(*identifiers)] * 2),
        "etrecord": str(built(*identifiers).etrecord),
        "delegate_metadata_parser": lambda raw: {"sizes": [len(item) for item in raw]},
        "delegate_time_scale_converter": lambda name, time: time / 8,
    }
    ours, stock = (kind(**given).to_dataframe(True, True) for kind in (Inspector, StockInspector))
    assert list(ours.columns) == list(stock.columns)
    for column in ("event_name", "raw", "sizes", "op_types", "delegate_backend_name"):
        assert list(ours[column][:2]) == list(stock[column][:2])


def test_events_in_another_unit_do_not_swamp_the_tables(tmp_path):
    data = dump([timed(None, 0, 10**7, 0, 0), *timed_run(0, 1)[1:]])
    profile = numgap.inspect(data, built(0, 1).etrecord)
    assert profile.methods[0].by_op[0].name == "Accelerator call"
    assert "--delegate-time-scale" in profile.notes[0]
    profile = numgap.inspect(data, built(0, 1).etrecord, delegate_time_scale=lambda i, n: n / 2e9)
    assert (profile.methods[0].by_op[0].name, profile.notes) == ("aten.sin + aten.exp", [])


def test_a_metadata_parser_on_the_command_line(tmp_path):
    (tmp_path / "run.etdump").write_bytes(dump(timed_run(0, 1)))
    (tmp_path / "meta.py").write_text("def parse(raw):\n    return {'last': raw[0][-1]}\n")
    done = run_numgap(
        "inspect", "run.etdump", "--metadata-parser", "meta.py:parse", "--json", cwd=tmp_path
    )
    assert json.loads(done.stdout)["methods"][0]["events"][2]["metadata"] == {"last": 1}


@pytest.mark.parametrize(("last", "verdict"), [(torch.tanh, "precision"), (torch.sigmoid, "fault")])
def test_tensors_from_inside_the_delegate_are_analysed(last, verdict, tmp_path):
    inner = X.half().sin().exp().float()
    result = last(inner).half().float()
    (tmp_path / "buffer").write_bytes(
        torch.cat([inner, result, X, result, result]).numpy().tobytes()
    )
    events = [logged(tensor([16], 64 * at), 0, own) for at, own in enumerate([0, 1, None, None])]
    data = dump([*events, *timed_run(0, 1), logged(tensor([16], 256, is_output=True))])
    found = numgap.inspect(data, built(0, 1).etrecord, tmp_path / "buffer").comparison
    assert found.verdict == verdict
    faults = [finding.lines[0].line for finding in found.findings if finding.fault]
    assert faults == [line_of(Chain, "tanh")] * (verdict == "fault")


def test_a_partitioners_own_reasons_are_passed_on():
    from executorch.exir import to_edge_transform_and_lower

    partitioner = Takes((0, 1), refused=("aten_sin_default", "aten_tanh_default"))
    report = numgap.delegation(
        Chain(),
        X,
        target="portable",
        lower=lambda exported: to_edge_transform_and_lower(exported, partitioner=[partitioner]),
    )
    assert [(node.delegated, node.cause, node.reason) for node in report.nodes] == [
        (False, "unknown", "Takes did not take it, and gave no reason."),
        (True, None, None),
        (False, "constraint", "Takes: no table for tanh"),
    ]
    assert report.time_ms is None and "Nothing was timed" in report.notes[0]


def test_a_pte_with_a_closed_delegate_has_no_coverage():
    report = numgap.delegation(built(0, 1).pte)
    assert report.coverage is None and not report.partitions[0].is_open
    with pytest.raises(numgap.InputError, match="no requirement can be checked"):
        report.passes("50%")
