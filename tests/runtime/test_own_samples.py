"""Where the given samples cannot show a fault, numgap makes some that can, or says so."""

import collections
import subprocess
import types

import pytest
import torch
from support import Composed, line_of
from torch import nn
from torch.export import Dim
from warm.python import warm_python

import numgap


def scaled_product(model, x):
    return torch.addmm(model.linear.bias, x, model.linear.weight, alpha=0.1)


def test_constant_token_ids_are_varied():
    def forward(model, ids):
        return model.table((ids - 5) % 7 + 7)

    model, ids = Composed(forward, table=nn.Embedding(14, 4)), torch.full((2, 16), 5)
    result = numgap.compare(model, ids, target="portable")
    assert result.verdict == "fault" and result.findings[0].ops[-1] == "aten.remainder"
    assert any("numgap added sample 1" in note for note in result.notes)


def test_a_constant_example_that_cannot_be_varied_is_inconclusive():
    def forward(model, x):
        torch._assert_async((x == 0).all())
        return x + 1

    result = numgap.compare(Composed(forward), torch.zeros(4, 4), target="fp16")
    assert result.verdict == "inconclusive" and not result.passes()
    assert numgap.repro(Composed(forward), torch.zeros(4, 4), target="fp16").notes


def test_state_gets_a_second_call():
    def forward(model, x):
        model.total += x
        return model.total * 2

    model = Composed(forward, total=nn.Buffer(torch.zeros(4)))
    result = numgap.compare(model, torch.randn(4), target="onnxruntime")
    assert (result.verdict, result.findings[0].cause) == ("fault", "state")


def short(model, x):
    return x.tanh() if x.shape[1] < 20 else x.sigmoid()


def long(model, x):
    return x.tanh() if x.shape[1] > 3 else x.sigmoid()


def even(model, x):
    return x.tanh() if x.shape[1] % 2 == 0 else x.sigmoid()


@pytest.mark.parametrize("target", ["onnxruntime", "portable"])
@pytest.mark.parametrize("forward", [short, long, even])
@pytest.mark.parametrize("lengths", [None, range(4, 16, 2)])
def test_a_branch_on_a_size_that_no_sample_has(target, forward, lengths):
    model, shapes = Composed(forward), (({1: Dim.AUTO},),)
    data = lengths and [(torch.randn(1, length),) for length in lengths]
    result = numgap.compare(
        model, torch.randn(1, 16), target=target, dynamic_shapes=shapes, data=data
    )
    assert (result.verdict, result.findings[0].cause) == ("fault", "frozen_branch")
    assert result.findings[0].lines[0].line == line_of(forward, "tanh")


@pytest.mark.parametrize("forward", [short, long])
def test_a_declared_range_that_the_onnx_exporter_narrows(forward):
    shapes = (({1: Dim("length", max=100)},),)
    result = numgap.compare(
        Composed(forward), torch.randn(1, 16), target="onnxruntime", dynamic_shapes=shapes
    )
    assert (result.verdict, result.findings[0].cause) == ("fault", "frozen_branch")
    assert result.findings[0].lines[0].line == line_of(forward, "tanh")


def test_a_dynamic_size_without_a_branch_still_matches():
    model, shapes = Composed(lambda m, x: m.linear(x), linear=nn.Linear(8, 8)), (({0: Dim.AUTO},),)
    result = numgap.compare(model, torch.randn(4, 8), target="onnxruntime", dynamic_shapes=shapes)
    assert (result.verdict, result.samples) == ("match", 1)


def test_a_device_cannot_vouch_for_a_constant_example(tmp_path):
    model, x = Composed(scaled_product, linear=nn.Linear(8, 8)), torch.zeros(4, 8)
    kit = numgap.probe(model, x, target="xnnpack", out=tmp_path)
    assert any("constant" in note for note in kit.notes)
    subprocess.run([warm_python(), "run.py"], cwd=tmp_path, check=True)
    assert numgap.compare(model, x, recorded=tmp_path).verdict == "inconclusive"


def test_a_given_program_gets_other_values_than_zeros(tmp_path):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    model, x = Composed(scaled_product, linear=nn.Linear(8, 8)), torch.zeros(4, 8)
    edge = to_edge_transform_and_lower(
        torch.export.export(model, (x,)), partitioner=[XnnpackPartitioner()]
    )
    (tmp_path / "model.pte").write_bytes(edge.to_executorch().buffer)
    assert numgap.compare(model, x, pte=tmp_path / "model.pte").verdict == "fault"


def test_an_exported_program_cannot_vouch_for_sizes_that_export_ruled_out():
    shapes = (({1: Dim.AUTO},),)
    program = torch.export.export(Composed(short), (torch.randn(1, 16),), dynamic_shapes=shapes)
    result = numgap.compare(program, target="onnxruntime", samples=[(torch.randn(1, 30),)])
    assert result.verdict == "inconclusive" and "Export assumed" in result.unchecked[0]
    data = [(torch.randn(1, 30 if number == 21 else 8),) for number in range(40)]
    result = numgap.compare(program, target="onnxruntime", data=data)
    assert result.verdict == "inconclusive" and "sample 21" in result.unchecked[0]


def test_constant_data_is_inconclusive():
    model, data = Composed(lambda m, x: x.tanh() + 1), torch.zeros(20, 16)
    assert numgap.compare(model, data[:1], target="fp16", data=data).verdict == "inconclusive"
    data[13, 2] = 1
    assert numgap.compare(model, data[:1], target="fp16", data=data).passes()


@pytest.mark.parametrize("step", [lambda x: (x * 400).square().sqrt(), lambda x: x + 2048 - 2048])
def test_what_zeros_hide_counts_beside_an_input_that_varies(step):
    model, inputs = Composed(lambda m, x, c: step(x) + c / 10), (torch.zeros(64), torch.randn(2, 1))
    assert not numgap.compare(model, inputs, target="fp16").passes()


def test_a_lone_zero_is_varied():
    model = Composed(lambda m, x, t: x + t * (1 if torch.onnx.is_in_onnx_export() else 1000))
    inputs = torch.randn(8), torch.zeros(1)
    assert numgap.compare(model, inputs, target="onnxruntime").verdict == "fault"


def test_a_lost_write_that_leaves_zeros_as_they_are():
    def forward(model, x, state):
        y = x + state
        state.mul_(0.9)
        return y

    result = numgap.compare(
        Composed(forward), (torch.randn(8), torch.zeros(8)), target="onnxruntime"
    )
    assert [(finding.cause, finding.fault) for finding in result.findings] == [("state", True)]


def averaging(model, x):
    model.memory.append(x)
    return torch.stack(list(model.memory)).mean(0)


def counting(model, x):
    model.memory["calls"] += 1
    return x / 2 if model.memory["calls"] > 3 else x * 2


def positioning(model, x):
    y = x + model.memory.position
    model.memory.position += 1
    return y


@pytest.mark.parametrize(
    ("forward", "memory", "write"),
    [
        (averaging, [], "append"),
        (averaging, collections.deque(maxlen=3), "append"),
        (counting, {"calls": 0}, None),
        (positioning, types.SimpleNamespace(position=0), "+= 1"),
    ],
)
def test_python_state_shows_with_one_sample(forward, memory, write):
    model = Composed(forward, memory=memory)
    [finding] = numgap.compare(model, torch.randn(4, 8), target="onnxruntime").findings
    assert finding.fault
    if write:
        assert (finding.cause, finding.lines[0].line) == ("state", line_of(forward, write))


def test_an_attribute_that_no_output_reads_is_no_state():
    def forward(model, x):
        model.last = x.tanh()
        return model.last * 2

    result = numgap.compare(Composed(forward), torch.randn(4, 8), target="onnxruntime")
    assert (result.verdict, result.samples) == ("match", 1)


@pytest.mark.parametrize(
    "tied", [torch.ones(8).long(), torch.zeros(8).bool(), torch.tensor([0.5]), torch.tensor([8])]
)
def test_tied_inputs_that_no_reordering_can_separate(tied):
    model = Composed(lambda m, x, a, b: x * a + b)
    [finding] = numgap.compare(model, (torch.randn(8), tied, tied), target="onnxruntime").findings
    assert finding.fault and "one tensor" in finding.explanation


def both_large(model, x):
    is_large = x.shape[0] > 32 and x.shape[1] > 32
    return (nn.functional.avg_pool1d(x, 2) if is_large else x).amax(1)


def smaller_large(model, x):
    return (nn.functional.avg_pool1d(x, 2) if min(x.shape) > 32 else x).amax(1)


def product_large(model, x):
    return x.tanh() if x.shape[0] * x.shape[1] > 1500 else x.sigmoid()


def truncating(model, x):
    return (x[:, -32:] if x.shape[1] > 32 else x).amax(1)


def nested(model, x):
    if x.shape[1] > 16:
        return x.relu() / (2 if x.shape[1] > 64 else 1)
    return x.relu()


@pytest.mark.parametrize(
    ("forward", "dim"),
    [
        *((forward, None) for forward in (both_large, smaller_large, truncating, nested)),
        (product_large, 40),
    ],
)
def test_a_branch_that_the_nearest_size_does_not_show(forward, dim):
    dims = {axis: Dim(f"size{axis}", max=dim) if dim else Dim.AUTO for axis in (0, 1)}
    result = numgap.compare(
        Composed(forward), torch.randn(6, 11), target="onnxruntime", dynamic_shapes=((dims,),)
    )
    assert (result.verdict, result.findings[0].cause) == ("fault", "frozen_branch")


def test_a_branch_beyond_the_declared_sizes_is_no_fault():
    dims = {0: Dim("rows", max=32), 1: Dim("columns", max=32)}
    for forward in (both_large, truncating, product_large):
        result = numgap.compare(
            Composed(forward), torch.randn(6, 11), target="onnxruntime", dynamic_shapes=((dims,),)
        )
        assert result.verdict == "match"
