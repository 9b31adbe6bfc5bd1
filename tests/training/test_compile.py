"""Watching a model that `torch.compile` runs."""

import copy
import math

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint
from watching import Block, Net, assert_near, logging, loss_of, one_step, section, table, watch

import numgap


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def run(model, x):
    model.zero_grad()
    loss = loss_of(model(x))
    loss.backward()
    return [loss.detach(), *(parameter.grad for parameter in model.parameters())]


def test_inductor_keeps_one_graph_and_the_same_bits():
    model, x = Net(depth=1), torch.randn(2, 3, 32)
    expected = one_step(model, logging(), x)
    backend = CompileCounterWithBackend("inductor")
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    plain = run(compiled, x)
    with watch(compiled, logging(freq=2)) as watcher:
        for step in range(4):
            assert all(map(torch.equal, run(compiled, x), plain))
            assert_near(table(watcher.step()), {} if step % 2 else expected, rel=1e-4)
    assert backend.frame_count == 2
    run(compiled, x)
    assert "numgap" not in backend.graphs[-1].print_readable(print_output=False)


class Varied(Net):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(32, 2)
        self.relu = nn.ReLU(inplace=True)
        nn.utils.parametrizations.weight_norm(self.head)

    def forward(self, x):
        x = self.relu(self.stem(x))
        x = self.attention(x, x, x, need_weights=False)[0]
        x = checkpoint(self.blocks[0], x, use_reentrant=False)
        return self.head(self.blocks[1](x))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_checkpoints_attention_and_any_module(backend):
    model, x = Varied(), torch.randn(2, 3, 32)
    config = logging(layers={"layer_classes": ["Linear", "LayerNorm", "Block"]})
    expected = one_step(model, config, x, 2 * x)
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    assert_near(one_step(compiled, config, x, 2 * x), expected, rel=1e-4)


def test_blocks_that_are_compiled_one_by_one_share_their_code():
    model, x = Net(depth=10), torch.randn(4, 32)
    expected = one_step(model, logging(), x)
    backend = CompileCounterWithBackend("aot_eager")
    for block in model.blocks:
        block.compile(fullgraph=True, backend=backend)
    assert_near(one_step(model, logging(), x), expected, rel=1e-4)
    assert backend.frame_count == 1


class Broken(Block):
    def forward(self, x):
        hidden = self.fc1(self.norm(x))
        torch._dynamo.graph_break()
        return x + self.fc2(self.act(hidden))


@pytest.mark.parametrize("limit", [1, 2, 8])
def test_graph_breaks_and_frames_that_fall_back_to_eager(limit):
    model, x = Net(), torch.randn(4, 32)
    model.blocks[0], model.blocks[1] = Broken(32), Broken(32)
    config = logging(layers={"layer_classes": ["Linear", "Block"]})
    expected = one_step(model, config, x)
    with torch._dynamo.config.patch(recompile_limit=limit):
        found = one_step(torch.compile(model, backend="aot_eager"), config, x)
    assert_near(found, expected, rel=1e-4)


class Halved(numgap.Feature):
    def inspect(self, tensor, context):
        return {"positive": (tensor > 0).float().mean()}

    def modify(self, tensor, context):
        return tensor / 2


def test_recipes_and_custom_features():
    model, x = Varied(), torch.randn(2, 3, 32)
    config = logging(stats=["l2_norm"])
    config["main"] |= section(Halved={"tensors": ["gradient"]})["main"]["transformer_engine"]
    expected = one_step(model, config, x, recipe="mxfp8")
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert one_step(compiled, config, x, recipe="mxfp8") == pytest.approx(expected, rel=1e-4)


def test_a_simulated_convolution():
    model, x = (
        nn.Sequential(nn.Conv1d(4, 4, 3, padding="same"), nn.Conv1d(4, 2, 3, 2)),
        torch.randn(2, 4, 9),
    )
    config = logging(stats=["max", "l2_norm"])
    expected = one_step(model, config, x, recipe="int4")
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert one_step(compiled, config, x, recipe="int4") == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("value", "origin"), [(3e38, "layer"), (math.nan, "weight")])
def test_the_first_nan(value, origin):
    model, x = Net(), torch.randn(4, 32)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with watch(compiled) as watcher:
        run(compiled, x)
        watcher.step()
        model.blocks[1].fc1.weight.data.fill_(value)
        model.blocks[1].norm.bias.data.fill_(1)
        twin = copy.deepcopy(model)
        run(compiled, x)
        watcher.step()
    with watch(twin, start_step=1) as eager:
        run(twin, x)
    for report in (watcher.first_nan, eager.first_nan):
        assert (report.step, report.layer, report.origin) == (1, "blocks.1.fc1", origin)
    assert watcher.first_nan.source == eager.first_nan.source


def test_an_exported_program_has_no_taps():
    model = Net()
    with watch(model):
        for strict in (False, True):
            assert (
                "numgap"
                not in torch.export.export(
                    model, (torch.randn(2, 32),), strict=strict
                ).graph_module.code
            )


@pytest.mark.parametrize("compiles_autograd", [False, True])
def test_a_training_step_that_is_compiled_whole(compiles_autograd, recwarn):
    model = Net(depth=0)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with torch._dynamo.config.patch(compiled_autograd=compiles_autograd), watch(model) as watcher:

        @torch.compile(backend="aot_eager")
        def take_step(x, factor):
            (loss_of(model(x)) * factor).sqrt().backward()
            optimizer.step()

        for factor in torch.tensor([1.0, 0.0]):
            take_step(torch.ones(2, 32), factor)
            rows = watcher.step()
    assert (watcher.first_nan.step, watcher.first_nan.direction) == (1, "backward")
    assert "loss" in {row.tensor for row in rows}
    assert not [str(each.message) for each in recwarn if "Dynamo" in str(each.message)]
