"""Where the stock Inspector is wrong or raises, ours gives the right result or a clear error."""

import functools
import io
import math
import shutil

import pytest
import torch
from recordings import Net, attention, branching, build, image, net, record, xnnpack
from support import Composed, line_of
from torch import nn

import numgap
from numgap import InputError
from numgap.compat.executorch import (
    Inspector,
    L1Comparator,
    MSEComparator,
    SNRComparator,
    compare_results,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def worst(table):
    return max(gap for gaps in table.gap for gap in gaps)


def analyse(files, **changes):
    given = {"etrecord": files.etrecord, "buffer": files.buffer} | changes
    return numgap.inspect(files.etdump, **given).comparison


def test_nan_is_not_taken_for_zero():
    # XNNPACK's pooling drops NaN.
    x = torch.zeros(1, 1, 4, 4)
    x[0, 0, 0, 0] = math.nan
    files = record(nn.MaxPool2d(2, 2), x, partitioner=xnnpack())
    assert not math.isnan(worst(files.stock().calculate_numeric_gap("L1")))
    [[gap]] = files.ours().calculate_numeric_gap("L1").gap
    assert math.isnan(gap)
    assert math.isnan(compare_results([x], [x.nan_to_num()], ["mse"])["mse"][0])


@pytest.mark.parametrize("comparator", [L1Comparator, MSEComparator, SNRComparator])
def test_shapes_do_not_broadcast(comparator):
    assert math.isnan(comparator().element_compare(torch.ones(3, 1), torch.ones(1, 3)))
    with pytest.raises(ValueError, match="shapes"):
        compare_results([torch.ones(3, 1)], [torch.ones(1, 3)], ["mse"])


def test_a_missing_buffer_gives_no_gaps_and_no_zeros():
    inspector = net("portable").ours(debug_buffer_path=None)
    [logged] = inspector.event_blocks[1].events[0].debug_data
    assert not isinstance(logged, torch.Tensor) and logged.shape == (1, 2, 8, 8)
    with pytest.raises(InputError, match="Give the debug buffer"):
        inspector.calculate_numeric_gap("MSE")
    with pytest.raises(InputError, match="debug_buffer_path"):
        compare_results([image()], inspector.event_blocks[1].run_output)


def test_a_missing_record_gives_no_gaps():
    with pytest.raises(InputError, match="Give the record"):
        net("portable").ours(etrecord=None).calculate_numeric_gap("MSE")


BUILDS = {
    "portable": lambda: net("portable"),
    "xnnpack": lambda: net("xnnpack"),
    "quantized": lambda: net("quantized"),
    "attention": attention,
    "branching": branching,
}
PAIRS = [(a, b) for a in BUILDS for b in BUILDS if a != b]


@pytest.mark.parametrize(("own", "other"), PAIRS)
def test_the_record_of_another_program_is_refused_without_any_tensor(own, other):
    with pytest.raises(InputError, match="is not the record of the program that wrote"):
        Inspector(BUILDS[own]().etdump, etrecord=BUILDS[other]().etrecord)


@pytest.mark.parametrize(("own", "other"), PAIRS)
def test_the_buffer_of_another_program_is_refused(own, other):
    with pytest.raises(InputError, match=r"not the debug buffer|not of the same model|No run"):
        BUILDS[own]().ours(debug_buffer_path=BUILDS[other]().buffer).calculate_numeric_gap("L1")


@pytest.mark.parametrize(
    ("layers", "sign"),
    [
        ([nn.Linear(4, 6), nn.Sigmoid()], r"logged float32\[2, 5\]"),
        ([nn.Linear(4, 5), nn.Tanh()], "ran sigmoid.out, and the record has aten.tanh"),
        ([nn.Linear(4, 5)], "ran sigmoid.out, and the record has nothing"),
        ([nn.Linear(4, 5), nn.Sigmoid(), nn.Tanh()], "never ran"),
    ],
)
def test_a_record_of_a_slightly_different_model_is_refused(layers, sign):
    x = torch.randn(2, 4)
    other = build(torch.export.export(nn.Sequential(*layers), (x,)), (x,))
    with pytest.raises(InputError, match=sign.replace(r"\[2, 5\]", r"\[\d, 5\]")):
        small().ours(etrecord=other.etrecord)
    profile = numgap.inspect(small().etdump, other.etrecord, trust=True)
    assert "TRUSTED AGAINST THE EVIDENCE" in profile.notes[0]


@functools.cache
def small():
    return record(nn.Sequential(nn.Linear(4, 5), nn.Sigmoid()), torch.randn(2, 4))


@pytest.mark.parametrize("kind", ["portable", "xnnpack"])
def test_a_record_with_other_weights_is_refused(kind):
    with pytest.raises(InputError, match="not of the same model"):
        net(kind).ours(etrecord=net(kind, seed=1).etrecord).calculate_numeric_gap("L1")


def test_the_buffer_of_a_run_on_other_inputs_is_refused_unless_it_holds_them():
    others = [(image(5),)] * 3
    with pytest.raises(InputError, match=r"aten.conv2d at recordings.py:\d+ .* cannot tell"):
        analyse(net("portable").run_again(*others))
    assert analyse(net("xnnpack").run_again(*others)).verdict == "match"


def test_a_buffer_that_is_short_blank_or_written_again_is_refused(tmp_path):
    files, path = net("portable"), tmp_path / "buffer"
    path.write_bytes(files.buffer.read_bytes()[:2000])
    with pytest.raises(InputError, match="cut short"):
        files.ours(debug_buffer_path=path)
    path.write_bytes(bytes(2**20))
    with pytest.raises(InputError, match="only zeros"):
        files.ours(debug_buffer_path=path)
    shutil.copy(files.buffer, path)
    inspector = files.ours(debug_buffer_path=path)
    path.write_bytes(b"short")
    with pytest.raises(InputError, match="written again"):
        inspector.to_dataframe()


def test_runs_with_different_inputs():
    runs = [(image(3),), (image(0),), (image(4),)]
    files = net("portable").run_again(*runs)
    inspector = files.ours()
    block = inspector.event_blocks[1]
    for run, inputs in enumerate(runs):
        torch.testing.assert_close(block.run_output_of(run), [Net()(*inputs)])
    table = inspector.calculate_numeric_gap("MSE")
    assert table.attrs["run"] == 1 and worst(table) < 1e-10
    result = analyse(files)
    assert (result.verdict, result.samples) == ("inconclusive", 1)
    assert "Left out runs 0, 2" in result.unchecked[0]
    assert analyse(files, samples=runs).samples == 3
    assert analyse(net("xnnpack").run_again(*runs)).samples == 3


def test_runs_with_different_shapes():
    model = Composed(lambda m, x: m.linear(x).cumsum(0).tanh(), linear=nn.Linear(4, 4))
    runs = [(torch.randn(size, 4),) for size in (2, 5, 3)]
    shapes = (({0: torch.export.Dim("rows", max=8)},),)
    files = record(model, *runs[1], partitioner=xnnpack(), runs=runs, dynamic_shapes=shapes)
    inspector = files.ours()
    assert [len(inspector.event_blocks[1].run_output_of(run)[0]) for run in range(3)] == [2, 5, 3]
    table = inspector.calculate_numeric_gap("MSE")
    assert [len(t) for t in table.runtime_intermediate_output] == [5] * 3 and worst(table) < 1e-10
    result = analyse(files)
    assert (result.verdict, result.samples) == ("match", 3)


def test_several_methods():
    x, long = torch.randn(2, 4), torch.randn(6, 4)
    encoder = Composed(lambda m, x: m.encoder(x).tanh(), encoder=nn.Linear(4, 4))
    decoder = Composed(lambda m, x: m.decoder(x).cumsum(0), decoder=nn.Linear(4, 4))
    methods = {"encode": (encoder, x), "decode": (decoder, x), "prefill": (decoder, long)}
    exported = {name: torch.export.export(m, (given,)) for name, (m, given) in methods.items()}
    built = build(exported, None, constant_methods={"size": 4})
    order = ["decode", "encode", "prefill", "decode"]
    runs = [(methods[name][1],) for name in order]
    files = built.run_again(*runs, methods=order)
    profile = numgap.inspect(files.etdump, files.etrecord)
    assert {m.name: m.runs for m in profile.methods} == {"decode": 2, "encode": 1, "prefill": 1}
    assert "encoder" in [row.name for row in profile.methods[1].by_module]
    assert files.ours().get_exported_program().keys() == methods.keys()
    for name, last in (("encode", "tanh"), ("prefill", "cumsum")):
        table = files.ours(method=name).calculate_numeric_gap("MSE")
        assert last in table.aot_ops.iloc[-1][0] and worst(table) < 1e-10
    assert {node.method for node in numgap.delegation(files.etrecord).nodes} == methods.keys()

    # Without tensors, nothing tells the two that differ only in shape apart.
    timed = built.run_again(*runs, methods=order, tensors=False)
    profile = numgap.inspect(timed.etdump, timed.etrecord)
    assert [m.name for m in profile.methods] == ["decode or prefill", "encode"]
    assert "--method" in profile.notes[0]
    alone = built.run_again((x,), methods=["decode"], tensors=False)
    for program in (files.etrecord, files.pte):
        with pytest.raises(InputError, match="decode or prefill"):
            numgap.delegation(program, etdump=alone.etdump)
        nodes = numgap.delegation(program, etdump=alone.etdump, method="decode").nodes
        assert {node.method for node in nodes if node.time_ms} == {"decode"}


def test_paths_may_be_path_objects():
    files = net("xnnpack")
    inspector = Inspector(files.etdump, etrecord=files.etrecord, debug_buffer_path=files.buffer)
    assert worst(inspector.calculate_numeric_gap("MSE")) < 1e-10


def test_a_truncated_dump_gives_a_clear_error():
    with pytest.raises(InputError, match=r"cut short: it has 3,000 of its [\d,]+ bytes"):
        Inspector(etdump_data=net("portable").etdump.read_bytes()[:3000])


@pytest.mark.parametrize("graph", [None, "edge_dialect_exported_program"])
def test_rows_are_in_execution_order_and_layer_norms_have_theirs(graph):
    inspector = net("quantized").ours()
    table = inspector.calculate_numeric_gap("SNR", reference_graph=graph)
    events = [event.name for event in inspector.event_blocks[1].events if event.debug_data]
    assert [ops[-1] for ops in table.runtime_ops] == [n for n in events if n != "OPERATOR_CALL"]
    norms = [row for row in table.itertuples() if "layer_norm" in row.runtime_ops[-1]]
    assert [row.runtime_intermediate_output.shape for row in norms] == [(1, 16, 8)] * 2
    assert min(gap for gaps in table.gap for gap in gaps) > 25


def test_every_result_of_a_delegate_meets_its_own_operator():
    table = attention().ours().calculate_numeric_gap("MSE")
    assert len(table) >= 10 and worst(table) < 1e-10


def test_the_printed_table_fits_the_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    inspector = net("xnnpack").run_again(*[(image(),)] * 300, tensors=False).ours()
    inspector.print_data_tabular(text := io.StringIO())
    assert max(map(len, text.getvalue().splitlines())) <= 120
    assert f"{inspector.event_blocks[1].events[-1].perf_data.p50:.4g}" in text.getvalue()


def test_a_channels_last_tensor_keeps_its_layout():
    x = torch.randn(1, 3, 4, 5).to(memory_format=torch.channels_last)
    files = record(nn.ReLU(), x)
    assert torch.equal(files.ours().event_blocks[1].run_output[0], x.relu())


def test_a_module_is_not_charged_with_its_whole_delegate_call():
    inspector = net("xnnpack").ours()
    events = {(e._instruction_id, e.name): e for e in inspector.event_blocks[1].events}
    [kernel] = [e for (i, name), e in events.items() if i == 0 and name.startswith("Convolution")]
    assert inspector.find_total_for_module("conv") == pytest.approx(kernel.perf_data.avg)
    assert kernel.perf_data.avg < events[0, "DELEGATE_CALL"].perf_data.avg


def test_a_record_made_after_partitioning_still_gives_lines_and_gaps():
    files = record(Net(), image(), partitioner=xnnpack(), after_partitioning=True)
    profile = numgap.inspect(files.etdump, files.etrecord, files.buffer)
    [conv] = [event for event in profile.methods[0].events if event.ops == ["aten.convolution"]]
    assert (conv.module, conv.lines[0].line) == ("conv", line_of(Net, "self.conv(x)"))
    result = profile.comparison
    assert result.snr_db > 100 and len(result.sites) >= 7
    assert result.verdict == "inconclusive" and "no exported program" in result.unchecked[0]
    table = files.ours().calculate_numeric_gap("MSE")
    assert len(table) == 7 and worst(table) < 1e-10
    report, truth = numgap.delegation(files.etrecord), numgap.delegation(files.program)
    assert report.operators == truth.operators
