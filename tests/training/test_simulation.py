"""Recipes, and the features that change or measure their casts."""

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors import safe_open
from torch import nn
from torch.utils.checkpoint import checkpoint
from watching import Net, logging, loss_of, one_step, section, watch

import numgap
from numgap.numerics.casts import scaled
from numgap.numerics.casts.elements import E4M3, E5M2, INT4, INT8

DELAYED, CURRENT = "fp8_delayed_scaling", "fp8_current_scaling"
RECIPES = [DELAYED, CURRENT, "fp8_block_scaling", "mxfp8", "nvfp4", "int8", "int4"]


def fp8(x, kind=ml_dtypes.float8_e4m3fn, amax=None):
    """Per-tensor scaling, from the definition."""
    x, largest = x.detach().numpy(), np.float32(ml_dtypes.finfo(kind).max)
    scale = largest / np.float32(np.abs(x).max() if amax is None else amax)
    codes = np.clip(x * scale, -largest, largest).astype(kind).astype(np.float32)
    return torch.from_numpy(codes * (np.float32(1) / scale))


def e5m2(x):
    return fp8(x, ml_dtypes.float8_e5m2)


class Case:
    def __init__(self):
        self.layer = nn.Linear(64, 96)
        self.x = torch.randn(160, 64) * torch.logspace(-2, 2, 160)[:, None]
        self.w, self.b = self.layer.weight.detach(), self.layer.bias.detach()
        self.dy = torch.randn(160, 96) * torch.logspace(-3, 0, 96)

    def run(self, scale=1):
        self.layer.zero_grad()
        x = (scale * self.x).requires_grad_()
        y = self.layer(x)
        y.backward(self.dy)
        return y.detach(), x.grad, self.layer.weight.grad

    def watched(self, config=None, **options):
        with watch(self.layer, config, **options):
            return self.run()

    def products(self, x, w, dy):
        """From the operands' casts, each along the axis that its GEMM sums over."""
        return (
            nn.functional.linear(x(self.x), w(self.w), self.b),
            dy(self.dy) @ w(self.w.T).T,
            dy(self.dy.T) @ x(self.x.T).T,
        )


def same(tensor):
    return tensor


def assert_equal(found, expected):
    for left, right in zip(found, expected, strict=True):
        torch.testing.assert_close(left, right, rtol=0, atol=1e-6 * float(right.abs().max()))


def decoded(cast, *settings):
    return lambda matrix: cast(matrix, *settings).dequantized()


@pytest.mark.parametrize(
    ("recipe", "casts"),
    [
        (CURRENT, [fp8, fp8, e5m2]),
        ({"name": CURRENT, "fp8_format": "E4M3"}, [fp8] * 3),
        ("mxfp8", [decoded(scaled.mxfp8, E4M3)] * 3),
        (
            "fp8_block_scaling",
            [decoded(scaled.power_of_two_blocks, E4M3, (n, 128)) for n in (1, 128, 1)],
        ),
        ("int8", [decoded(scaled.integer, INT8, None)] * 3),
        ("int4", [decoded(scaled.integer, INT4, (1, 32))] * 3),
    ],
)
def test_a_recipe_casts_each_operand_of_each_gemm(recipe, casts):
    case = Case()
    assert_equal(case.watched(recipe=recipe), case.products(*casts))
    assert torch.allclose(case.layer.bias.grad, case.dy.sum(0))


def test_nvfp4_rounds_gradients_at_random_and_without_bias():
    case = Case()
    state, runs = torch.get_rng_state(), []
    with watch(case.layer, recipe="nvfp4") as watcher:
        for _ in range(40):
            runs.append(case.run())
            watcher.step()
    assert torch.equal(state, torch.get_rng_state())
    x, w = decoded(scaled.nvfp4), decoded(scaled.nvfp4, (16, 16))
    y, dx, _ = case.products(x, w, same)
    assert_equal([runs[0][0]], [y])
    mean = torch.stack([run[1] for run in runs]).mean(0)
    assert (mean - dx).norm() < 0.3 * (runs[0][1] - dx).norm()
    rotated = scaled.nvfp4(case.x.T, hadamard=True).dequantized()
    mean = torch.stack([run[2] for run in runs]).mean(0)
    assert (mean - case.dy.T @ rotated.T).norm() < 0.5 * (mean - case.dy.T @ case.x).norm()
    assert_equal(case.watched(recipe="nvfp4"), runs[0])


def test_delayed_scaling_takes_its_range_from_earlier_steps():
    case = Case()
    recipe = {"name": DELAYED, "amax_history_len": 2, "margin": 1}
    config = section(LogFp8TensorStats={"tensors": ["activation"], "stats": ["overflows%"]})
    amax, weight = float(case.x.abs().max()), fp8(case.w, amax=2 * case.w.abs().max())
    with watch(case.layer, config, recipe=recipe) as watcher:
        case.run()
        watcher.step()
        for scale, earlier in [(8, 1), (1, 8), (1, 8), (1, 1)]:
            expected = fp8(scale * case.x, amax=2 * earlier * amax) @ weight.T + case.b
            assert_equal(case.run(scale)[:1], [expected])
            beyond = ((scale * case.x).abs() > 2 * earlier * amax).double().mean()
            assert watcher.step()[0].value == pytest.approx(100 * beyond.item())


@pytest.mark.parametrize("name", ["DisableQuantizationGEMM", "DisableFP8GEMM"])
def test_a_disabled_gemm_runs_unquantized(name):
    case = Case()
    quantized, plain = case.products(fp8, fp8, e5m2), case.run()
    found = case.watched(section(**{name: {"gemms": ["dgrad"]}}), recipe=CURRENT)
    assert_equal(found, [quantized[0], plain[1], quantized[2]])


@pytest.mark.parametrize("name", ["DisableQuantizationLayer", "DisableFP8Layer"])
def test_a_disabled_layer_is_the_models_own(name):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), torch.randn(4, 8)
    hidden = model[0](x)
    with watch(model, section({"exact_layer_names": ["0"]}, **{name: {}}), recipe="int4"):
        assert torch.equal(model[0](x), hidden)
        assert not torch.allclose(model[1](x), nn.functional.linear(x, *model[1].parameters()))


def test_per_tensor_scaling_swaps_delayed_for_current():
    case = Case()
    config = section(PerTensorScaling={"gemms": ["fprop"], "tensors": ["activation"]})
    y, *_ = case.watched(config, recipe=DELAYED)
    assert_equal([y], [fp8(case.x) @ fp8(case.w, amax=448).T + case.b])
    with pytest.raises(numgap.InputError, match="takes the place of delayed scaling"):
        watch(case.layer, config, recipe="mxfp8")
    with pytest.warns(UserWarning, match="does nothing"):
        assert_equal(case.watched(config), case.run())


@pytest.mark.parametrize(
    ("name", "cast"),
    [
        ("FP8E4M3", fp8),
        ("FP8E5M2", e5m2),
        ("MXFP8E4M3", decoded(scaled.mxfp8, E4M3)),
        ("MXFP8E5M2", decoded(scaled.mxfp8, E5M2)),
        ("BLOCKFP8E5M2", decoded(scaled.power_of_two_blocks, E5M2, (1, 128))),
        ("NVFP4", decoded(scaled.nvfp4)),
        ("INT8", decoded(scaled.integer, INT8, None)),
        ("INT4", decoded(scaled.integer, INT4, (1, 32))),
    ],
)
def test_fake_quant_works_in_every_format_the_mxfp8_ones_included(name, cast):
    case = Case()
    config = section(FakeQuant={"gemms": ["wgrad"], "tensors": ["gradient"], "quant_format": name})
    y, dx, _ = case.run()
    assert_equal(case.watched(config), [y, dx, cast(case.dy.T) @ case.x])


def test_fake_quant_runs_its_gemm_unquantized_and_each_gemm_has_its_own_settings():
    case = Case()
    gemms = [
        {"gemm": "fprop", "tensors": ["weight"]},
        {"gemm": "dgrad", "tensors_struct": [{"tensor": "weight", "quant_format": "FP8E5M2"}]},
    ]
    config = section(FakeQuant={"gemms_struct": gemms, "quant_format": "FP8E4M3"})
    wgrad = case.products(*[decoded(scaled.integer, INT8, None)] * 3)[2]
    expected = [case.x @ fp8(case.w).T + case.b, case.dy @ e5m2(case.w), wgrad]
    assert_equal(case.watched(config, recipe="int8"), expected)


def test_inspection_sees_inputs_before_modification_and_results_after():
    case = Case()
    with watch(case.layer, logging(stats=["l2_norm"]), recipe="int4") as watcher:
        y, dx, dw = case.run()
        logged = [row.value for row in sorted(watcher.step(), key=lambda row: row.tensor)]
    expected = [case.x, dx, case.dy, y, case.w, dw]
    assert logged == pytest.approx([float(tensor.double().norm()) for tensor in expected], 1e-5)


class Conv1D(nn.Module):
    """Laid out as Hugging Face's is."""

    def __init__(self, linear):
        super().__init__()
        self.nf, self.bias = linear.out_features, linear.bias
        self.weight = nn.Parameter(linear.weight.detach().T.contiguous())

    def forward(self, x):
        return torch.addmm(self.bias, x, self.weight)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_transposed_layer_and_a_pointwise_convolution_equal_a_linear_one(recipe):
    case = Case()
    y, dx, dw = case.watched(recipe=recipe)
    linear, case.layer = case.layer, Conv1D(case.layer)
    assert_equal(case.watched(recipe=recipe), [y, dx, dw.T])
    case.x, case.dy = case.x.T[None], case.dy.T[None]
    for kind, weight in [(nn.Conv1d, case.w), (nn.ConvTranspose1d, case.w.T)]:
        case.layer = kind(64, 96, 1)
        case.layer.load_state_dict({"weight": weight[..., None], "bias": linear.bias})
        found = case.watched(recipe=recipe)
        wgrad = dw if kind is nn.Conv1d else dw.T
        assert_equal(found, [y.T[None], dx.T[None], wgrad[..., None]])


def gradients(model, x, call=None):
    model.zero_grad()
    loss_of((call or model)(x)).backward()
    return [parameter.grad for parameter in model.parameters()]


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_a_recipe_covers_convolutions_and_attention(dtype):
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, padding="same", padding_mode="circular", dilation=2),
        nn.ReLU(inplace=True),
        nn.Conv2d(8, 8, 3, stride=2, groups=4, bias=False),
        nn.Flatten(2),
        nn.Linear(16, 16),
        nn.ReLU(inplace=True),
        nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True),
    )
    x, target = torch.randn(4, 3, 9, 9), torch.randn(4, 8, 16)

    def call(x):
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            return model(x) + target

    plain = gradients(model, x, call)
    with watch(model, recipe="int8") as watcher:
        simulated = gradients(model, x, call)
    assert {"6.self_attn.in_proj", "6.self_attn.out_proj"} < set(watcher.layers)
    for found, expected in zip(simulated, plain, strict=True):
        assert 0 < (found - expected).norm() < 0.25 * expected.norm()


@pytest.mark.parametrize("recipe", [DELAYED, "nvfp4"])
def test_neither_checkpointing_nor_logging_changes_a_simulation(recipe):
    model, x = Net(), torch.randn(16, 32)
    config = section(LogFp8TensorStats={"tensors": ["gradient"], "stats": ["mse"]})
    results = []
    for settings, call in [
        (None, model),
        (config, lambda x: checkpoint(model, x, use_reentrant=False)),
    ]:
        with watch(model, settings, recipe=recipe) as watcher:
            gradients(model, x, call)
            watcher.step()
            results.append(gradients(model, x, call))
    assert all(map(torch.equal, *results))


class Adapted(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.extra = nn.Parameter(torch.randn(8, 8))

    def forward(self, x):
        return super().forward(x) + nn.functional.linear(x, self.extra)


class ByOperator(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T


def test_a_subclass_has_only_its_own_product_simulated():
    layer, x = Adapted(), torch.randn(4, 8)
    with watch(layer, recipe=CURRENT):
        expected = fp8(x) @ fp8(layer.weight).T + layer.bias + x @ layer.extra.T
        assert_equal([layer(x).detach()], [expected.detach()])
    other = ByOperator(8, 8)
    with watch(other, recipe=CURRENT):
        assert_equal([other(x).detach()], [fp8(x) @ fp8(other.weight).T])
    other.forward = lambda x: (x[:, None] * other.weight).sum(-1)
    with watch(other, recipe=CURRENT), pytest.warns(UserWarning, match="NOT simulated"):
        other(x)


def test_fp8_statistics_pool_as_if_each_micro_batch_had_its_own_scale():
    layer = nn.Linear(4, 4)
    batches = [torch.tensor([[448.0, 1e-4, -0.0, 3.1]]), torch.tensor([[7.0, 1e-9, 1e-9, 1]] * 3)]
    stats = ["underflows%", "mse", "scale_inv_min", "scale_inv_max"]
    config = section(LogFp8TensorStats={"tensors": ["activation"], "stats": stats})
    logged = one_step(layer, config, *batches, recipe=CURRENT)
    mse = torch.cat([fp8(x).double() - x for x in batches]).square().mean().item()
    assert list(logged.values()) == pytest.approx([100 * 7 / 16, mse, 1 / 64, 1], 1e-5)


def test_a_trial_cast_needs_no_recipe():
    case = Case()
    stats = ["mxfp8_mse_columnwise", "fp8_block_scaling_mse", "fp8_current_scaling_mse", "mse"]
    config = section(LogFp8TensorStats={"tensors": ["activation"], "stats": stats})
    with pytest.warns(UserWarning, match="skips 'mse'"):
        logged = one_step(case.layer, config, case.x)
    casts = [
        scaled.mxfp8(case.x.T, E4M3).dequantized().T,
        scaled.power_of_two_blocks(case.x, E4M3, (128, 128)).dequantized(),
        fp8(case.x),
    ]
    assert list(logged.values()) == pytest.approx(
        [(x - case.x).square().mean().item() for x in casts], 1e-5
    )


def test_mxfp8_logs_its_exponent_bytes_and_the_smallest_skips_zero_blocks():
    layer = nn.Linear(32, 4)
    stats = ["scale_inv_min", "scale_inv_max"]
    config = section(LogFp8TensorStats={"tensors": ["activation"], "stats": stats})
    batches = [torch.full((1, 32), value) for value in (448.0, 0.0, 449.0)]
    assert list(one_step(layer, config, *batches, recipe="mxfp8").values()) == [127, 128]


def test_nvfp4_statistics_have_their_prefix_and_skip_other_layers():
    case = Case()
    config = section(LogNvfp4TensorStats={"tensors": ["weight"], "stats": ["underflows%", "mse"]})
    logged = one_step(case.layer, config, case.x, recipe="nvfp4")
    cast = scaled.nvfp4(case.w, (16, 16)).dequantized()
    assert logged == {
        ("", "weight", "nvfp4_underflows%"): pytest.approx(
            100 * (cast == 0).double().mean().item()
        ),
        ("", "weight", "nvfp4_mse"): pytest.approx((cast - case.w).square().mean().item(), 1e-5),
    }
    with pytest.warns(UserWarning, match="recipe='nvfp4'"):
        assert one_step(case.layer, config, case.x, recipe="mxfp8") == {}


@pytest.mark.parametrize(
    ("recipe", "stat", "message"),
    [
        ("mxfp8", "overflows%", "only under fp8_delayed_scaling"),
        (None, "mxfp8_overflows%", "only under fp8_delayed_scaling"),
        (CURRENT, "mse_columnwise", "needs blocks"),
        (CURRENT, "fp8_delayed_scaling_mse", "needs a history"),
        (CURRENT, "underflows", "Did you mean 'underflows%'"),
    ],
)
def test_statistics_that_a_recipe_does_not_have(recipe, stat, message):
    config = section(LogFp8TensorStats={"tensors": ["weight"], "stats": [stat]})
    with pytest.raises(numgap.InputError, match=message):
        watch(Net(), config, recipe=recipe)


def test_blockwise_dynamic_range_looks_both_ways_at_activations_only():
    layer, x = nn.Linear(2, 2, bias=False), torch.tensor([[1.0, 2], [64, 64]])
    layer.weight.data = torch.eye(2)
    stats = [{"max_blockwise_dynamic_range": {"block_size": 2}}]
    logged = one_step(layer, logging(["activation", "output"], stats), x, torch.zeros(2, 2))
    name = "max_blockwise_dynamic_range_block_size_2_dims_1"
    assert logged == {
        ("", "activation", f"{name}_max_over_orientations"): 6,
        ("", "output", name): 1,
    }
    with pytest.raises(numgap.InputError, match="activation of '' in step 0"):
        one_step(layer, logging(["activation"], ["max_blockwise_dynamic_range"]), x)


def test_dumps_are_safetensors_and_keep_every_micro_batch(tmp_path):
    model, x = Net(depth=1), torch.randn(4, 32)
    settings = {"high_precision_tensor": True, "quantized_tensor": True, "start_step": 1}
    config = section(
        {"layer_types": ["stem", "fc1"]}, DumpTensors={"tensors": ["activation"]} | settings
    )
    with watch(model, config, log_dir=tmp_path, recipe=CURRENT) as watcher:
        for _ in range(2):
            model(x), model(2 * x)
            watcher.step()
    [folder] = (tmp_path / "tensor_dumps" / "rank_0").iterdir()
    assert folder.name == "iter_000001"
    assert {path.name for path in folder.iterdir()} == {
        f"{layer}_activation{n}.safetensors"
        for layer in ("stem", "blocks_0_fc1")
        for n in ("", ".1")
    }
    with safe_open(folder / "stem_activation.1.safetensors", "pt") as file:
        assert torch.equal(file.get_tensor("high_precision"), 2 * x)
        assert torch.equal(file.get_tensor("quantized"), fp8(2 * x))
        assert torch.equal(
            file.get_tensor("codes").float() * file.get_tensor("scale_inv"), fp8(2 * x)
        )
        assert (file.metadata()["format"], file.metadata()["simulated"]) == ("1", CURRENT)


def test_a_simulated_log_says_so(tmp_path):
    model = Net()
    config = section(FakeQuant={"quant_format": "INT8", "gemms": ["fprop"]})
    watcher = watch(model, config, log_dir=tmp_path, recipe="mxfp8")
    with watcher, pytest.raises(numgap.InputError, match="Another watcher"):
        watch(model, recipe="int8")
    assert numgap.load_log(tmp_path).simulated == ["the recipe mxfp8", "the feature FakeQuant"]


def test_statistics_describe_the_cast_that_the_gemm_took():
    layer, x = nn.Linear(4, 4), torch.tensor([[1e-4, 2e-4, -3e-4, 4.48e-4]])
    stats = {"tensors": ["activation"], "stats": ["underflows%", "scale_inv_max"]}
    config = section(PerTensorScaling={"tensors": ["activation"]}, LogFp8TensorStats=stats)
    assert list(one_step(layer, config, x, recipe=DELAYED).values()) == pytest.approx([0, 1e-6])


def test_a_listed_gemm_runs_unquantized_even_without_a_listed_tensor():
    case = Case()
    settings = {"gemms": ["fprop", "dgrad"], "tensors": ["activation"], "quant_format": "INT8"}
    assert_equal(case.watched(section(FakeQuant=settings), recipe="int4")[1:2], case.run()[1:2])


def test_a_dump_is_what_autocast_gave_the_gemm_and_a_resumed_run_sets_older_ones_aside(tmp_path):
    layer = nn.Linear(64, 64, bias=False)
    config = section(DumpTensors={"tensors": ["weight"], "quantized_tensor": True})
    for _ in range(2):
        layer.reset_parameters()
        watcher = watch(layer, config, log_dir=tmp_path, recipe="mxfp8", start_step=3)
        with watcher, torch.autocast("cpu", torch.bfloat16):
            used = layer(torch.eye(64)).T
    folder = tmp_path / "tensor_dumps" / "rank_0"
    assert {path.name for path in folder.iterdir()} == {"iter_000003", "superseded_1_iter_000003"}
    with safe_open(folder / "iter_000003" / "_weight.safetensors", "pt") as file:
        assert torch.equal(file.get_tensor("quantized"), used)
