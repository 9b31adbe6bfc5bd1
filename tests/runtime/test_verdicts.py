"""A verdict claims only what was checked: what runs, the worst output, and enough samples."""

import copy
import subprocess
import sys

import pytest
import torch
from closed_back_ends import Stored
from support import Composed, line_of
from torch import nn
from torch.export import Dim

import numgap
from numgap.errors import TargetError


def snr_db(right, seen):
    return (20 * torch.log10(right.float().norm() / (seen.float() - right).norm())).item()


def scaled_product(model, x):
    return torch.addmm(model.linear.bias, x, model.linear.weight, alpha=0.1)


@pytest.mark.parametrize("target", ["fp16", "inductor"])
def test_the_reference_takes_the_attention_fast_path(target):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model = Composed(
        lambda m, x, mask: m.encoder(x, src_key_padding_mask=mask),
        encoder=nn.TransformerEncoder(layer, 1),
    )
    inputs = torch.randn(2, 5, 16), torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.no_grad():
        right = model(*inputs)
        if target == "fp16":
            seen = copy.deepcopy(model).half()(inputs[0].half(), inputs[1])
        else:
            seen = torch.compile(model)(*inputs)
    result = numgap.compare(model, inputs, target=target)
    assert min(result.snr_db, 100) == pytest.approx(min(snr_db(right, seen), 100), abs=0.5)
    assert result.passes() == (snr_db(right, seen) > 40)


def test_a_model_that_is_compiled_already_keeps_its_options():
    model, x = Composed(lambda m, x: x.bfloat16().float() * 3), torch.randn(64)
    assert numgap.compare(torch.compile(model), x, target="inductor").verdict == "fault"
    careful = torch.compile(model, options={"emulate_precision_casts": True}, dynamic=False)
    assert numgap.compare(careful, x, target="inductor").verdict == "match"


def test_an_exported_program_cannot_vouch_for_sizes_that_export_ruled_out():
    shapes = (({1: Dim.AUTO},),)
    program = torch.export.export(Composed(short), (torch.randn(1, 16),), dynamic_shapes=shapes)
    result = numgap.compare(program, target="onnxruntime", samples=[(torch.randn(1, 30),)])
    assert result.verdict == "inconclusive" and "Export assumed" in result.unchecked[0]
    data = [(torch.randn(1, 30 if number == 21 else 8),) for number in range(40)]
    result = numgap.compare(program, target="onnxruntime", data=data)
    assert result.verdict == "inconclusive" and "sample 21" in result.unchecked[0]


def test_casts_in_a_mixed_models_code_do_not_reach_the_reference():
    model = Composed(
        lambda m, x: m.last(m.wide(x.float()).half()),
        wide=nn.Linear(16, 16),
        last=nn.Linear(16, 4).half(),
    )
    x = torch.randn(8, 16).half()
    with torch.no_grad():
        truth = snr_db(copy.deepcopy(model.last).float()(model.wide(x.float())), model(x))
    result = numgap.compare(model, x, target="fp16")
    assert result.passes() and result.snr_db == pytest.approx(truth, abs=0.1)


def test_a_bar_on_a_model_that_torchao_has_quantized_is_inconclusive():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model, x = nn.Sequential(nn.Linear(32, 32)).eval(), torch.randn(4, 32)
    quantize_(model, Int8WeightOnlyConfig())
    assert numgap.compare(model, x, target="inductor").passes()
    result = numgap.compare(model, x, target="inductor", min_snr=40)
    assert result.verdict == "inconclusive" and "float model" in result.unchecked[0]
    assert not numgap.fix(model, x, target="inductor", min_snr=40).repaired


def test_a_closed_target_that_loses_a_write_to_an_input():
    class Copying(Stored):
        def call(self, module, args, kwargs):
            return module(*(x.clone() for x in args))

    def forward(model, x, cache):
        cache[:, 1] = x
        return cache.sum(1)

    inputs = torch.randn(1, 4), torch.randn(1, 3, 4)
    assert numgap.compare(Composed(forward), inputs, target=Stored).verdict == "match"
    result = numgap.compare(Composed(forward), inputs, target=Copying)
    assert result.verdict == "fault"
    assert result.findings[0].lines[0].line == line_of(forward, "cache[:, 1] =")


def test_one_wrong_boolean_among_many_is_no_match():
    x = torch.full((1000, 1000), 2.0) + torch.rand(1000, 1000)
    x[0, 0] = 1.001
    result = numgap.compare(Composed(lambda m, x: x > 1), x, target="bf16")
    assert result.verdict != "match"
    assert (result.outputs[0].wrong, result.outputs[0].count) == (1, 10**6)


def test_fix_holds_the_small_output_to_the_bar():
    middle = nn.Linear(16, 32)
    middle.bias.data[0] = 150
    model = Composed(
        lambda m, x: (m.box(x) * 2000 + 3000, m.scores(m.middle(x))),
        box=nn.Linear(16, 4),
        middle=middle,
        scores=nn.Linear(32, 4),
    )
    model.scores.weight.data[:, 0] = 0
    x = torch.randn(64, 16)
    repair = numgap.fix(model, x, target="xnnpack", quantize="int8", min_snr=30)
    assert repair.repaired and repair.before_snr_db < 20 and repair.changes
    rerun = numgap.compare(model, x, target="xnnpack", recipe=repair.recipe)
    assert min(output.snr_db for output in rerun.outputs) >= 30


def test_a_ruined_output_is_not_repaired():
    def forward(model, x):
        return (x + 1000) - 1000

    class Rough(Stored):
        precision = "bfloat16"

        def call(self, module, args, kwargs):
            return module(*(x.bfloat16() for x in args)).float()

    repair = numgap.fix(Composed(forward), torch.randn(4, 8), target=Rough)
    assert repair.after_snr_db < 10 and not repair.repaired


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
    subprocess.run([sys.executable, "run.py"], cwd=tmp_path, check=True)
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


def test_a_lowering_error_names_the_models_line():
    def forward(model, x):
        y = x.relu()
        return torch.linalg.matrix_exp(y) + 1

    with pytest.raises(TargetError) as caught:
        numgap.compare(Composed(forward), torch.randn(4, 4), target="xnnpack")
    assert f"test_verdicts.py:{line_of(forward, 'matrix_exp')}" in str(caught.value)


def test_within_a_site_the_guilty_operators_line_comes_first():
    def forward(model, x):
        y = x.transpose(0, 1)
        y = y.reshape(4, 8)
        return scaled_product(model, y)

    result = numgap.compare(
        Composed(forward, linear=nn.Linear(8, 8)), torch.randn(8, 4), target="xnnpack"
    )
    assert result.findings[0].lines[0].line == line_of(scaled_product, "addmm")
