"""Healthy programs whose dumps are easy to misread, and foreign ones that are easy to accept."""

import functools

import pytest
import torch
from executorch.exir import ExecutorchBackendConfig
from recordings import attention, branching, build, net, record, xnnpack
from support import Composed
from torch import nn

import numgap
from numgap import InputError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def analyse(files):
    return numgap.inspect(files.etdump, files.etrecord, files.buffer).comparison


def assert_healthy(files, rows=1):
    assert analyse(files).verdict == "match"
    gaps = [gap for [gap] in files.ours().calculate_numeric_gap("SNR").gap]
    assert len(gaps) >= rows and min(gaps) > 100
    assert numgap.delegation(files.etrecord, etdump=files.etdump).time_ms > 0


def test_inputs_of_one_shape_are_not_swapped():
    model = Composed(lambda m, x, y: m.linear(y) - x, linear=nn.Linear(4, 4))
    x, y = torch.randn(2, 2, 4).clone().unbind()
    files = record(model, x, y, partitioner=xnnpack(), runs=[(x, y), (y, x), (x + 1, y * 2)])
    assert_healthy(files)
    assert analyse(files).samples == 3


def test_the_results_of_one_operator_are_not_swapped():
    model = Composed(lambda m, x, h, c: m.cell(x, (h, c)), cell=nn.LSTMCell(4, 4))
    assert_healthy(record(model, *(torch.randn(2, 4) for _ in range(3)), partitioner=xnnpack()), 2)


def test_kernels_that_partitioning_reorders():
    model = Composed(
        lambda m, x, memory: m.layer(x, memory),
        layer=nn.TransformerDecoderLayer(8, 2, 16, dropout=0.0, batch_first=True),
    )
    inputs = torch.randn(1, 3, 8), torch.randn(1, 5, 8)
    assert_healthy(record(model, *inputs, partitioner=xnnpack()), 10)


def test_an_output_that_is_a_number():
    assert_healthy(record(Composed(lambda m, x: (x.sin(), 3)), torch.randn(4)))


def test_a_cache_that_a_late_pass_updates_in_place():
    def forward(m, x, at):
        m.cache[at] = x
        return m.cache.tanh()

    model = Composed(forward)
    model.register_buffer("cache", torch.zeros(3, 4))
    inputs = torch.randn(1, 4), torch.tensor([1])
    config = ExecutorchBackendConfig(run_reinplace_pass=True)
    files = build(torch.export.export(model, inputs), inputs, config=config).run_again(inputs)
    events = numgap.inspect(files.etdump, files.etrecord).methods[0].events
    assert {event.name: event.ops for event in events}["index_put_"] == ["aten.index_put"]


def test_blockwise_int4_weights_are_no_fault():
    from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_

    model = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 32)).eval()
    config = Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(32))
    quantize_(model, config)
    assert analyse(record(model, torch.randn(4, 64), partitioner=xnnpack())).verdict == "precision"


def test_a_program_that_draws_random_numbers_has_a_report_and_no_comparison():
    model, x = Composed(lambda m, x: (x + torch.randn(4)).tanh()), torch.ones(4)
    with pytest.raises(InputError, match="draws random numbers"):
        analyse(record(model, x))
    assert numgap.delegation(model, x, target="xnnpack").left_out == 1


def test_a_run_outside_the_exported_sizes_is_not_called_checked():
    model = Composed(lambda m, x: x.tanh() if x.shape[0] > 8 else x.sigmoid())
    shapes, runs = (({0: torch.export.Dim.AUTO},),), [(torch.randn(n),) for n in (16, 6)]
    files = record(model, *runs[0], partitioner=xnnpack(), runs=runs, dynamic_shapes=shapes)
    result = analyse(files)
    assert result.verdict == "inconclusive" and "Export assumed" in result.unchecked[0]


@functools.cache
def activated(name):
    layers = [nn.Linear(4, 4), getattr(nn, name)(), nn.Linear(4, 4)]
    return record(nn.Sequential(*layers), torch.ones(2, 4), partitioner=xnnpack())


@pytest.mark.parametrize(
    ("own", "other"), [("Sigmoid", "ReLU"), ("ReLU", "Sigmoid"), ("Tanh", "Sigmoid")]
)
def test_another_activation_inside_one_delegate_is_foreign(own, other):
    with pytest.raises(InputError, match="kernels in XNNPACK"):
        numgap.inspect(activated(own).etdump, activated(other).etrecord)
    with pytest.raises(InputError, match="dump of the same build"):
        numgap.delegation(activated(other).program, etdump=activated(own).etdump)


@pytest.mark.parametrize("other", [lambda: net("quantized"), branching, attention])
def test_times_are_not_taken_from_another_programs_dump(other):
    for program in (net("xnnpack").program, net("xnnpack").pte):
        with pytest.raises(InputError, match="dump of the same build"):
            numgap.delegation(program, etdump=other().etdump)


def test_a_node_keeps_its_time_when_an_untaken_branch_has_its_operator():
    model = Composed(lambda m, x: torch.cond(x.sum() > 0, torch.erf, torch.cos, (x,)).erf())
    files = record(model, -torch.ones(3))
    for program in (files.program, files.etrecord):
        nodes = numgap.delegation(program, etdump=files.etdump).nodes
        assert [node.time_ms is not None for node in nodes if node.op == "aten.erf"] == [
            False,
            True,
        ]
