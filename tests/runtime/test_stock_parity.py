"""The compat layer against ExecuTorch's own tools, on what the real runtime wrote."""

import inspect
import io

import pandas
import pytest
import torch
from executorch.devtools import Inspector as StockInspector
from executorch.devtools import backend_debug
from executorch.devtools import inspector as stock_module
from executorch.devtools.inspector import numerical_comparator as stock_comparators
from executorch.exir import to_edge_transform_and_lower
from executorch.exir.backend import utils as stock_backend
from recordings import Net, image, net, xnnpack

from numgap.compat import executorch as compat

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
KINDS = ["portable", "xnnpack", "quantized"]


@pytest.fixture(scope="module", params=KINDS)
def both(request):
    files = net(request.param)
    return files.ours(), files.stock()


def assert_same(ours, stock):
    if isinstance(stock, torch.Tensor):
        assert ours.dtype == stock.dtype and torch.equal(ours, stock)
    elif isinstance(stock, dict):
        assert_same(list(ours.items()), list(stock.items()))
    elif isinstance(stock, list | tuple):
        assert len(ours) == len(stock)
        for pair in zip(ours, stock, strict=True):
            assert_same(*pair)
    elif stock is None:
        assert ours is None
    elif pandas.isna(stock):
        assert pandas.isna(ours)
    else:
        # The stock one scales both ends of a delegate's event before it subtracts them.
        assert ours == (pytest.approx(stock, abs=1e-6) if isinstance(stock, float) else stock)


def assert_same_table(ours, stock):
    assert list(ours.columns) == list(stock.columns)
    for column in stock:
        assert_same(list(ours[column]), list(stock[column]))


@pytest.mark.parametrize(
    "name",
    [
        "__init__",
        "to_dataframe",
        "print_data_tabular",
        "save_data_to_tsv",
        "find_total_for_module",
        "get_exported_program",
        "calculate_numeric_gap",
    ],
)
def test_methods_take_the_same_arguments(name):
    ours, stock = (
        list(inspect.signature(getattr(owner, name)).parameters)
        for owner in (compat.Inspector, StockInspector)
    )
    assert ours[: len(stock)] == stock


def test_blocks_and_events(both):
    ours, stock = both
    assert [b.name for b in ours.event_blocks] == ["Default", "Execute"]
    for own, other in zip(ours.event_blocks, stock.event_blocks, strict=True):
        for name in ("name", "bundled_input_index", "run_output", "reference_output"):
            assert_same(getattr(own, name), getattr(other, name))
        assert_same_table(own.to_dataframe(), other.to_dataframe())
        for event, expected in zip(own.events, other.events, strict=True):
            assert_same(event.asdict(), expected.asdict())
            assert event.num_outputs == expected.num_outputs
            assert event.delegate_debug_metadatas == expected.delegate_debug_metadatas
            # The stock one gives the framework's events the handles of instruction 0.
            if "::" not in event.name:
                assert event.debug_handles == expected.debug_handles
                assert event.op_types == expected.op_types


@pytest.mark.parametrize("include_units", [False, True])
def test_dataframe(both, include_units):
    ours, stock = (one.to_dataframe(include_units, True) for one in both)
    assert len(stock) > 20
    assert_same_table(ours, stock)


def test_tsv(both):
    tables = []
    for one in both:
        one.save_data_to_tsv(text := io.StringIO())
        tables.append(pandas.read_csv(io.StringIO(text.getvalue()), sep="\t"))
    assert_same_table(*tables)


def test_a_profile_alone_from_bytes_in_other_units():
    files = net("xnnpack").run_again((image(),), (image(1),), tensors=False)
    scales = {
        "source_time_scale": stock_module.TimeScale.US,
        "target_time_scale": stock_module.TimeScale.MS,
        "delegate_time_scale_converter": lambda name, time: time * len(name),
    }
    given = {"etdump_data": files.etdump.read_bytes(), **scales}
    assert_same_table(
        compat.Inspector(**given).to_dataframe(), StockInspector(**given).to_dataframe()
    )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("module", ["L__self__", "norm", "blocks", "nowhere"])
def test_totals_of_modules_that_no_delegate_call_reaches_beyond(kind, module):
    ours, stock = net(kind).ours(), net(kind).stock()
    expected = stock.find_total_for_module(module)
    assert (expected == 0) == (module == "nowhere")
    assert ours.find_total_for_module(module) == pytest.approx(expected)


def test_exported_program(both):
    ours, stock = (one.get_exported_program() for one in both)
    assert str(ours.graph) == str(stock.graph)
    assert torch.equal(ours.module()(image()), stock.module()(image()))
    assert both[0].get_exported_program("other") is both[1].get_exported_program("other") is None


class Largest(stock_comparators.NumericalComparatorBase):
    def preprocessing(self, mapping):
        return {key: (handles, value * 2) for key, (handles, value) in mapping.items()}

    def element_compare(self, a, b):
        return (a - b).abs().max().item()


@pytest.mark.parametrize("graph", [None, "edge_dialect_exported_program"])
@pytest.mark.parametrize("distance", ["L1", "MSE", "snr", Largest], ids=str)
def test_numeric_gap(both, distance, graph):
    ours, stock = (
        one.calculate_numeric_gap(distance() if callable(distance) else distance, False, graph)
        for one in both
    )
    assert list(ours.columns) == list(stock.columns) and len(stock) >= 4
    for _, expected in stock.iterrows():
        # A delegate with several results has a row for each, and the stock one for the last.
        row = ours[ours.aot_debug_handle == expected.aot_debug_handle].iloc[-1]
        assert row.gap == pytest.approx(expected.gap, rel=1e-9)
        for column in ("aot_ops", "runtime_ops", "runtime_debug_handle", "stacktraces"):
            assert row[column] == expected[column]
        for column in ("aot_intermediate_output", "runtime_intermediate_output"):
            assert torch.equal(row[column].flatten(), expected[column].flatten())


def test_a_record_object_with_reference_outputs(capsys, tmp_path, monkeypatch):
    files = net("quantized")
    etrecord = files.program.get_etrecord()
    etrecord.update_reference_outputs([[Net()(image()).detach()]])
    answers = []
    for one, module in ((files.ours, compat), (files.stock, stock_module)):
        block = one(etrecord=etrecord).event_blocks[1]
        result = module.compare_results(block.reference_output, block.run_output)
        answers.append((result, capsys.readouterr().out))
    assert answers[0] == answers[1] and 20 < answers[0][0]["snr"][0] < 80

    monkeypatch.chdir(tmp_path)
    (tmp_path / "snr_output_plot.png").write_text("someone else's")
    for _ in range(2):
        compat.compare_results([image(), 1], [image() + 1, 1], ["snr"], plot=True)
    assert (tmp_path / "snr_output_plot.png").read_text() == "someone else's"
    assert (tmp_path / "snr_output_plot_2.png").read_bytes().startswith(b"\x89PNG")
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("kind", [*KINDS, "edge"])
def test_delegation_helpers(kind, capsys):
    if kind == "edge":
        exported = torch.export.export(Net(), (image(),))
        program = to_edge_transform_and_lower(exported, partitioner=xnnpack())
    else:
        program = net(kind).program
    module = program.exported_program().graph_module
    ours, stock = compat.get_delegation_info(module), backend_debug.get_delegation_info(module)
    assert ours.get_summary() == stock.get_summary()
    pandas.testing.assert_frame_equal(
        ours.get_operator_delegation_dataframe(), stock.get_operator_delegation_dataframe()
    )
    assert {name: vars(row) for name, row in ours.delegation_by_operator.items()} == {
        name: vars(row) for name, row in stock.delegation_by_operator.items()
    }
    compat.print_delegated_graph(module)
    assert capsys.readouterr().out == stock_backend.format_delegated_graph(module) + "\n"
    compat.print_delegation_info(module)
    assert capsys.readouterr().out.split()[-3:] == [
        "Total",
        str(stock.num_delegated_nodes),
        str(stock.num_non_delegated_nodes),
    ]
