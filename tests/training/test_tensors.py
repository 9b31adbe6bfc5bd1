"""Which tensors a watcher sees, and that seeing them changes nothing."""

import copy
import gc
import io
import weakref

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from watching import (
    EIGHT,
    TENSORS,
    Net,
    assert_near,
    expected_table,
    logging,
    loss_of,
    one_step,
    reference,
    six_tensors,
    table,
    watch,
)

import numgap

EVERY_MODULE = {"layer_classes": ["Module"]}


def stats_of(logged, layer, tensor):
    return {stat: logged[layer, tensor, stat] for stat in EIGHT}


def near(*parts, rel=1e-5):
    return pytest.approx(reference(*parts), rel=rel)


def test_all_six_tensors_pool_over_micro_batches():
    model = Net()
    batches = [torch.randn(3, 5, 32), 4 + torch.randn(7, 32), torch.empty(0, 32)]
    expected = expected_table(six_tensors(model, *batches))
    assert_near(one_step(model, logging(), *batches), expected)


def test_rows_come_in_the_order_of_execution():
    logged = one_step(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), logging(), torch.randn(2, 4))
    order = list(dict.fromkeys(f"{layer} {tensor}" for layer, tensor, _ in logged))
    assert order[:7] == [f"{n} {t}" for n in "01" for t in TENSORS[:3]] + ["1 gradient"]
    assert order[-2:] == ["0 gradient", "0 wgrad"]


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv1d(4, 6, 3, padding="same", padding_mode="reflect"), (2, 4, 9)),
        (lambda: nn.Conv2d(4, 6, 3, stride=2, groups=2), (2, 4, 9, 9)),
        (lambda: nn.ConvTranspose2d(4, 6, 3, stride=2), (2, 4, 5, 5)),
        (lambda: nn.LayerNorm(9), (4, 9)),
        (lambda: nn.LazyLinear(3), (4, 9)),
    ],
)
def test_other_layers_with_weights(layer, shape):
    layer, x = layer(), torch.randn(shape, requires_grad=True)
    with watch(layer, logging()) as watcher:
        y = layer(x)
        dy = torch.randn_like(y)
        y.backward(dy)
        logged = table(watcher.step())
    values = [x, layer.weight, y, dy, x.grad, layer.weight.grad]
    for name, value in zip(TENSORS, values, strict=True):
        assert stats_of(logged, "", name) == near(value)


class Shared(nn.Module):
    """One input for two layers and the residual, and one weight for both."""

    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(8, 8), nn.Linear(8, 8)
        self.right.weight = self.left.weight

    def forward(self, x):
        return x + self.left(x) * self.right(x).tanh()


def test_each_layer_has_its_own_part_of_a_shared_gradient():
    model, x = Shared(), torch.randn(5, 8, requires_grad=True)
    expected = expected_table(six_tensors(model, x))
    assert_near(one_step(model, logging(), x), expected)


def test_autocasts_cached_weight_serves_each_call():
    model, x = Shared(), torch.randn(5, 8)
    expected = six_tensors(model, x, 2 * x)
    with watch(model, logging(["wgrad"], ["l1_norm"])) as watcher:
        with torch.autocast("cpu", torch.bfloat16):
            loss = loss_of(model(x)) + loss_of(model(2 * x))
        loss.backward()
        logged = table(watcher.step())
    for layer in ("left", "right"):
        norm = reference(*expected[layer, "wgrad"])["l1_norm"]
        assert logged[layer, "wgrad", "l1_norm"] == pytest.approx(norm, rel=0.02)


def test_an_output_that_is_changed_in_place_keeps_its_gradient():
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True), nn.Linear(8, 2))
    twin, x = copy.deepcopy(model), torch.randn(3, 4, 8)
    twin[1].inplace = False
    expected = six_tensors(twin, x)
    logged = one_step(model, logging(layers=EVERY_MODULE), x)
    for layer, tensor in [("0", "output"), ("0", "gradient"), ("0", "wgrad")]:
        assert stats_of(logged, layer, tensor) == near(*expected[layer, tensor], rel=1e-4)
    assert stats_of(logged, "1", "dgrad") == near(*expected["0", "gradient"])


class Gate(nn.Module):
    def forward(self, x, *, scale):
        return {"gated": x * x.sigmoid() * scale, "unused": x.exp(), "count": x.argmax()}


def test_any_module_has_inputs_outputs_and_gradients():
    gate, x, scale = Gate(), torch.randn(6, requires_grad=True), torch.rand(6, requires_grad=True)
    with watch(gate, logging()) as watcher:
        output = gate(x, scale=scale)
        loss_of(output["gated"]).backward()
        logged = table(watcher.step())
    expected = {
        "activation": x,
        "activation.1": scale,
        "output": output["gated"],
        "output.1": output["unused"],
        "gradient": 2 * (output["gated"] - 0.3),
        "dgrad": x.grad,
        "dgrad.1": scale.grad,
    }
    assert {tensor for _, tensor, _ in logged} == set(expected)
    for name, value in expected.items():
        assert stats_of(logged, "", name) == near(value)


@pytest.mark.parametrize("is_cross", [False, True])
def test_the_projections_of_multihead_attention(is_cross):
    attention = nn.MultiheadAttention(16, 2, batch_first=True)
    query, memory = torch.randn(2, 3, 16), torch.randn(2, 5, 16)
    memory = memory if is_cross else query
    with watch(attention, logging()) as watcher:
        output, _ = attention(query, memory, memory)
        loss_of(output).backward()
        logged = table(watcher.step())
    inputs = [query, memory] if is_cross else [query]
    assert stats_of(logged, "in_proj", "activation") == near(*inputs)
    assert stats_of(logged, "in_proj", "weight") == near(attention.in_proj_weight)
    assert stats_of(logged, "in_proj", "wgrad") == near(attention.in_proj_weight.grad)
    assert stats_of(logged, "out_proj", "output") == near(output)
    assert stats_of(logged, "out_proj", "wgrad") == near(attention.out_proj.weight.grad)


def test_a_parametrized_weight_is_not_computed_again():
    layer = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))
    twin, x = copy.deepcopy(layer), torch.randn(4, 8)
    logged = one_step(layer, logging(), x)
    weight = twin.weight
    weight.retain_grad()
    loss_of(nn.functional.linear(x, weight, twin.bias)).backward()
    assert stats_of(logged, "", "weight") == near(weight)
    assert stats_of(logged, "", "wgrad") == near(weight.grad)
    assert torch.equal(layer.parametrizations.weight[0]._u, twin.parametrizations.weight[0]._u)


class Checkpointed(Net):
    def __init__(self, is_reentrant):
        super().__init__()
        self.is_reentrant = is_reentrant

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=self.is_reentrant)
        return self.head(x)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_activation_checkpointing_does_not_count_twice(is_reentrant):
    plain, model, x = Net(), Checkpointed(is_reentrant), torch.randn(6, 32)
    model.load_state_dict(plain.state_dict())
    assert one_step(model, logging(), x, 2 * x) == one_step(plain, logging(), x, 2 * x)


def mixed_model():
    return nn.Sequential(
        nn.Conv1d(4, 8, 3),
        nn.BatchNorm1d(8),
        nn.ReLU(inplace=True),
        nn.Dropout(0.2),
        Shared(),
        nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
    )


def trained(model, after_step=lambda: None, dtype=None):
    torch.manual_seed(1)
    optimizer, kept = torch.optim.AdamW(model.parameters(), 0.01), []
    for _ in range(3):
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            loss = loss_of(model(torch.randn(3, 4, 10)))
        loss.backward()
        kept += [loss.detach(), *(p.grad.clone() for p in model.parameters())]
        optimizer.step()
        after_step()
    return [*kept, *model.state_dict().values(), torch.get_rng_state()]


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("layers", [None, EVERY_MODULE])
def test_watching_leaves_losses_and_gradients_bit_identical(dtype, layers):
    model = mixed_model()
    expected = trained(copy.deepcopy(model), dtype=dtype)
    config = logging(stats=[*EIGHT, "kurtosis", "exponent_histogram"], layers=layers)
    trial = {"enabled": True, "tensors": TENSORS[:2], "stats": ["mxfp8_mse"]}
    config["main"]["LogFp8TensorStats"] = trial
    rows = []
    with watch(model, config, sinks=rows.extend) as watcher:
        found = trained(model, watcher.step, dtype)
    assert {row.tensor for row in rows} >= set(TENSORS)
    assert all(map(torch.equal, found, expected))


def traces_on(model):
    hooks = [
        (name, key)
        for name, module in model.named_modules()
        for key, value in vars(module).items()
        if key == "forward" or (key.startswith("_") and "hooks" in key and value)
    ]
    return hooks + [name for name, p in model.named_parameters() if p._backward_hooks]


@pytest.mark.parametrize("fails", [False, True])
def test_leaving_the_block_removes_every_hook(fails):
    model = mixed_model()
    with pytest.raises(KeyboardInterrupt) if fails else torch.enable_grad():  # noqa: SIM117
        with watch(model, logging(layers=EVERY_MODULE), recipe="mxfp8") as watcher:
            trained(model, watcher.step)
            assert traces_on(model)
            if fails:
                raise KeyboardInterrupt
    assert traces_on(model) == []
    with pytest.raises(numgap.InputError, match="closed"):
        watcher.step()


def test_a_graph_from_inside_the_block_logs_nothing_after_it():
    model, rows = Net(), []
    with watch(model, logging(["gradient"]), sinks=rows.extend):
        loss = loss_of(model(torch.randn(2, 32)))
    loss.backward()
    assert rows == []


class Reads(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func.overloadpacket.__name__ in ("_local_scalar_dense", "nonzero", "equal")
        return func(*args, **(kwargs or {}))


class Negative(numgap.Feature):
    def inspect(self, tensor, context):
        return {"negative": (tensor < 0).sum()}


@pytest.mark.parametrize("recipe", ["fp8_delayed_scaling", "nvfp4"])
def test_no_operator_that_would_wait_for_a_device_runs_before_the_step_ends(recipe):
    model, config = Net(), logging(stats=[*EIGHT, "max_blockwise_dynamic_range"])
    operands = {"enabled": True, "tensors": TENSORS[:2]}
    config["main"] |= {"LogFp8TensorStats": operands | {"stats": ["mse"]}, "Negative": operands}
    with watch(model, config, recipe=recipe) as watcher, Reads() as reads:
        for _ in range(2):
            loss = loss_of(model(torch.randn(32, 32)))
            loss.backward()
            assert reads.count == 0
            assert {row.stat for row in watcher.step()} > {"mse", "negative"}
        loss.item()
    assert reads.count == 1


def test_no_tensor_is_kept_alive():
    model, outputs = Net(), []
    model.stem.register_forward_hook(lambda _, args, y: outputs.append(weakref.ref(y)))
    gc.disable()
    try:
        with watch(model, logging(layers=EVERY_MODULE)):
            loss_of(model(torch.randn(2, 32))).backward()
            model(torch.randn(2, 32))
            assert [output() for output in outputs] == [None, None]
    finally:
        gc.enable()


def test_a_copy_of_the_model_is_neither_watched_nor_simulated():
    model, x = mixed_model().eval(), torch.randn(3, 4, 10)
    plain, file = model(x), io.BytesIO()
    with watch(model, logging(), recipe="int4") as watcher:
        torch.save(model, file)
        file.seek(0)
        for twin in (copy.deepcopy(model), torch.load(file, weights_only=False)):
            assert torch.equal(twin(x), plain)
            nn.init.zeros_(twin[0].weight)
            assert not torch.equal(twin(x), plain)
        assert watcher.step() == []
        assert not torch.equal(model(x), plain)


def test_a_pause_records_nothing_and_inference_is_recorded():
    model, x = Net(), torch.randn(2, 32)
    with watch(model, logging(["activation"])) as watcher:
        with watcher.paused():
            model(100 * x)
        with torch.inference_mode():
            model(x)
        assert stats_of(table(watcher.step()), "stem", "activation") == near(x)


@pytest.mark.filterwarnings("ignore:numgap")
def test_batched_gradients_and_tracing_work_as_they_do_unwatched():
    model, x = Net(depth=1), torch.randn(32)
    expected = torch.autograd.functional.jacobian(model, x, vectorize=True)
    with watch(model, logging()):
        assert torch.equal(torch.autograd.functional.jacobian(model, x, vectorize=True), expected)
        assert torch.equal(torch.jit.trace(model, x)(x), model(x))


def test_a_sparse_gradient_is_passed_over_with_a_warning():
    table_of_words = nn.Embedding(9, 4, sparse=True)
    with pytest.warns(UserWarning, match="wgrad of '' is no plain float tensor"):
        logged = one_step(table_of_words, logging(), torch.tensor([1, 2]))
    assert {tensor for _, tensor, _ in logged} == {"weight", "output", "gradient"}


def test_an_error_in_the_model_comes_through_and_the_next_step_works():
    model = Net()
    with watch(model, logging(["output"], ["max"])) as watcher:
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            model(torch.randn(2, 5))
        model(torch.randn(2, 32))
        assert len(watcher.step()) == 6


def test_the_defaults_log_every_step_at_first_and_then_fewer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = Net(depth=0)
    with numgap.watch(model) as watcher:
        for _ in range(125):
            loss_of(model(torch.randn(2, 32))).backward()
            watcher.step()
    log = numgap.load_log("numgap-logs")
    assert {row.tensor for row in log.rows} == {
        "activation",
        "weight",
        "gradient",
        "loss",
        "grad",
        "grad.bias",
        "backward",
    }
    assert list(log.series("", "loss", "value")) == list(range(125))
    assert list(log.series("head", "gradient", "cur_amax")) == [*range(101), 120]
