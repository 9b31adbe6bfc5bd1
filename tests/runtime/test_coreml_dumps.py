"""Dumps from Apple devices. The records are real; the dumps are written to the runtime's layout."""

import csv
import functools
import io
import json
import random

import pytest
import torch
import torch.nn.functional as F
from coreml_support import partitioner
from dumps import dump, logged, tensor, timed
from recordings import build
from rich.console import Console
from support import line_of
from torch import nn

import numgap
from numgap.compat.executorch import Inspector
from numgap.errors import InputError
from numgap.formats.executorch.pte import PteFile
from numgap.render import profile_screen
from numgap.targets.coreml.partitions import read_partitions
from numgap.targets.coreml.simulator.interpreter import Interpreter

X = torch.randn(1, 4, 4, 4, generator=torch.Generator().manual_seed(0))
SCALAR_TYPES = {torch.float32: "FLOAT", torch.int32: "INT"}


class Net(nn.Module):
    def __init__(self, threshold):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.norm, self.head = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.Linear(4, 4)
        self.threshold = threshold
        self.eval()

    def forward(self, x):
        x = self.conv(x)
        x = self.norm(x)
        x = x.permute(0, 2, 3, 1).tanh().permute(0, 3, 1, 2)
        x = F.softplus(x * 3, threshold=self.threshold)
        left, right = x.chunk(2, 1)
        x = self.head(F.hardswish(left) - right)
        return x + x.argmax(-1, keepdim=True)


@functools.cache
def built(threshold=20, after_partitioning=False):
    exported = torch.export.export(Net(threshold), (X,))
    files = build(exported, (X,), [partitioner()], after_partitioning=after_partitioning)
    [partition] = read_partitions(PteFile(files.pte.read_bytes()))
    ops = [op for op in partition.function.operations if op.kind != "const"]
    return files.etrecord, partition, {f"{op.outputs[0].name}:{op.kind}": op for op in ops}


def around(inner):
    return [*inner, timed("DELEGATE_CALL", 0, 10**6), timed("Method::execute", 0, 10**6 + 500)]


def profiled(seed):
    """Each operation's part of a prediction, in an order of the run's own."""
    events, start = [], 1000
    for symbol, op in built()[2].items():
        cost, unit = (0.5, "NE") if op.kind == "conv" else (0.02, "CPU")
        metadata = {
            "preferredComputeUnit": unit,
            "supportedComputeUnits": ["CPU", "NE"],
            "outputNames": [output.name for output in op.outputs],
            "operatorName": op.kind,
            "estimatedCost": cost,
        }
        end = start + int(cost * 10**6)
        events.append(timed(None, start, end, 0, symbol, json.dumps(metadata).encode()))
        start = end
    random.Random(seed).shuffle(events)
    return around(events)


def with_tensors(folder, *build_options, runs=2):
    """For each handle the first output of its last operation, with float16 as float32."""
    etrecord, partition, ops = built(*build_options)
    last = {partition.handles[symbol][0]: symbol for symbol in ops if symbol in partition.handles}
    wanted = {symbol: ops[symbol].outputs[0].name for symbol in last.values()}
    values = Interpreter(partition.function).run({"x": X}, {*wanted.values(), *partition.outputs})
    buffer = bytearray()

    def stored(value, **options):
        value = value.float() if value.is_floating_point() else value
        entry = tensor(value.shape, len(buffer), SCALAR_TYPES[value.dtype], **options)
        buffer.extend(value.contiguous().numpy().tobytes())
        buffer.extend(bytes(-len(buffer) % 64))
        return entry

    def run(seed):
        symbols = random.Random(seed).sample(list(wanted), len(wanted))
        inner = [logged(stored(values[wanted[symbol]]), 0, symbol) for symbol in symbols]
        output = values[partition.outputs[0]]
        arguments = [logged(stored(value)) for value in (X, output)]
        return [*around([*inner, *arguments]), logged(stored(output, is_output=True))]

    (folder / "run.etdump").write_bytes(dump(*map(run, range(runs))))
    (folder / "run.bin").write_bytes(buffer)
    return folder / "run.etdump", etrecord, folder / "run.bin"


@pytest.mark.parametrize("has_record", [True, False])
def test_runs_in_any_order_make_one_profile_of_estimates(has_record):
    profile = numgap.inspect(dump(*map(profiled, range(3))), built()[0] if has_record else None)
    [method] = profile.methods
    inner = [event for event in method.events if event.kind == "inner"]
    assert (method.runs, [event.name for event in inner]) == (3, list(built()[2]))
    assert [event.estimated for event in method.events] == [e in inner for e in method.events]
    units = {row.name: row.time.p50 for row in method.by_compute_unit}
    assert units == pytest.approx({"Neural Engine": 0.5, "CPU": 0.02 * (len(inner) - 1)})
    assert method.by_op[0].name == ("aten.conv2d" if has_record else "conv (in a delegate)")
    assert ["estimates" in note for note in profile.notes] == [True]


def test_a_convolution_keeps_its_line_although_it_has_the_norms_handle(tmp_path):
    profile = numgap.inspect(dump(profiled(0)), built()[0])
    [conv] = [event for event in profile.methods[0].events if event.name.endswith(":conv")]
    assert (conv.module, conv.compute_unit) == ("conv", "Neural Engine")
    assert [line.line for line in conv.lines] == [line_of(Net, "self.conv(x)")]
    screen = Console(file=io.StringIO(), width=160)
    screen.print(profile_screen.profile(profile, ["op", "event"], None))
    assert "compute unit (estimated)" in screen.file.getvalue()
    assert "(estimated, on Neural Engine)" in screen.file.getvalue()
    profile.save_csv(tmp_path / "times.csv")
    rows = csv.DictReader((tmp_path / "times.csv").read_text().splitlines())
    assert [row["name"] for row in rows if row["compute_unit"] == "Neural Engine"] == [conv.name]


@pytest.mark.parametrize("threshold", [20, 1])
def test_tensors_are_tied_to_their_lines(threshold, tmp_path):
    found = numgap.inspect(*with_tensors(tmp_path, threshold)).comparison
    faults = [finding.lines[0].line for finding in found.findings if finding.fault]
    assert faults == [line_of(Net, "softplus")] * (threshold == 1)
    kernels = {site.kernel for site in found.sites}
    assert {f"Core ML {op}" for op in ("conv", "split", "linear", "reduce_argmax")} <= kernels
    assert [text.partition(" ")[0] for text in found.unmatched] == [
        "aten_tanh_default_cast_fp16:tanh"
    ]


def test_a_record_taken_after_partitioning_serves_too(tmp_path):
    found = numgap.inspect(*with_tensors(tmp_path, 1, True), samples=[(X,)] * 2).comparison
    assert [f.lines[0].line for f in found.findings if f.fault] == [line_of(Net, "softplus")]


def test_symbols_of_another_program_are_refused():
    stray = logged(tensor([4], 0), 0, "aten_gelu_default_cast_fp16:gelu")
    with pytest.raises(InputError, match="gelu, which the record's Core ML program does not have"):
        numgap.inspect(dump([stray, *profiled(0)]), built()[0])


def test_the_stock_inspector_reads_the_same_times():
    from executorch.devtools import Inspector as StockInspector

    given = {
        "etdump_data": dump(*[profiled(0)] * 2),
        "etrecord": str(built()[0]),
        "delegate_metadata_parser": lambda raw: {
            "unit": json.loads(raw[0])["preferredComputeUnit"]
        },
    }
    ours, stock = (kind(**given).to_dataframe(True, True) for kind in (Inspector, StockInspector))
    count = len(built()[2])
    for column in ("event_name", "unit", "delegate_debug_identifier", "is_delegated_op"):
        assert list(ours[column][:count]) == list(stock[column][:count])
    assert [raw[1] for raw in ours["raw"]] == pytest.approx([raw[1] for raw in stock["raw"]])
    assert set(stock["unit"][:count]) == {"NE", "CPU"}


def test_the_stock_inspector_reads_the_same_tensors(tmp_path):
    from executorch.devtools import Inspector as StockInspector

    etdump, etrecord, buffer = map(str, with_tensors(tmp_path, runs=1))

    def read(kind):
        [block] = kind(etdump, etrecord=etrecord, debug_buffer_path=buffer).event_blocks
        return {
            event.delegate_debug_identifier: (event.debug_data[0].tolist(), event.debug_handles)
            for event in block.events
            if event.delegate_debug_identifier
        }

    ours, stock = read(Inspector), read(StockInspector)
    assert len(stock) >= 8
    assert ours == stock
