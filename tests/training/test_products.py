"""Matrix products outside `nn.Linear`: experts, routers, attention, torchao and fused layers."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from watching import (
    assert_near,
    expected_table,
    logging,
    loss_of,
    one_step,
    section,
    six_tensors,
    table,
    watch,
)

import numgap
import numgap.compat.transformer_engine as debug_api

EXPERTS, ROWS, INPUTS, OUTPUTS = 3, 4, 32, 16
ENDS = torch.tensor([4, 8, 12], dtype=torch.int32)
FORMS = {
    "a loop": lambda x, w: torch.stack([F.linear(x[n], w[torch.tensor(n)]) for n in range(3)]),
    "unbind": lambda x, w: torch.stack([a @ b.T for a, b in zip(x, w.unbind(), strict=True)]),
    "bmm": lambda x, w: torch.bmm(x, w.transpose(1, 2)),
    "a cast": lambda x, w: x @ w.double().float().mT,
    "einsum": lambda x, w: torch.einsum("eoi,tei->eto", w, x.transpose(0, 1)),
    "grouped": lambda x, w: F.grouped_mm(x.flatten(0, 1), w.mT, offs=ENDS).view(3, 4, -1),
}


class Fused(nn.Module):
    def __init__(self, form):
        super().__init__()
        self.up, self.form = nn.Parameter(torch.randn(EXPERTS, OUTPUTS, INPUTS)), form

    def forward(self, x):
        return FORMS[self.form](x * 1, self.up).tanh()


class Separate(nn.Module):
    """The same experts as linear layers, under the names that numgap gives the fused ones."""

    def __init__(self, fused):
        super().__init__()
        self.up = nn.ModuleDict({f"gemm_{n}": nn.Linear(INPUTS, OUTPUTS, False) for n in range(3)})
        for layer, weight in zip(self.up.values(), fused.up, strict=True):
            layer.weight.data.copy_(weight)

    def forward(self, x):
        return torch.stack([f(part) for f, part in zip(self.up.values(), x, strict=True)]).tanh()


def tokens():
    return (torch.randn(EXPERTS, ROWS, INPUTS) / 8).requires_grad_()


@pytest.mark.parametrize("form", FORMS)
def test_each_expert_has_its_six_tensors_and_nothing_changes(form):
    model, x = Fused(form), tokens()
    [plain] = torch.autograd.grad(loss_of(model(x)), model.up)
    assert_near(
        one_step(model, logging(), x), expected_table(six_tensors(Separate(model), x)), 1e-4
    )
    assert torch.equal(plain, model.up.grad)


@pytest.mark.parametrize("form", FORMS)
def test_each_expert_is_cast_as_a_linear_layer_is(form):
    model, x, results = Fused(form), tokens(), []
    for each in (model, Separate(model)):
        with watch(each, recipe="fp8_current_scaling"):
            gradients = torch.autograd.grad(loss_of(y := each(x)), [x, *each.parameters()])
        results.append(torch.cat([tensor.flatten() for tensor in (y, *gradients)]))
    torch.testing.assert_close(*results)
    assert not torch.allclose(model(x).flatten(), results[0][: y.numel()], atol=1e-3)


@pytest.fixture(scope="module", params=["eager", "grouped_mm"])
def mixtral(request):
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 64}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 4}
    model = MixtralForCausalLM(MixtralConfig(**sizes, **heads))
    model.set_experts_implementation(request.param)
    return model


def test_a_recipe_reaches_mixtrals_experts_and_router_and_says_what_it_covers(
    mixtral, tmp_path, caplog
):
    block, x, ids = mixtral.model.layers[0].mlp, torch.randn(1, 16, 32), torch.randint(64, (2, 16))
    plain = block(x)
    with watch(mixtral, log_dir=tmp_path, recipe="nvfp4") as watcher:
        assert not torch.equal(plain, block(x))
        mixtral(ids, labels=ids).loss.backward()
        logged = table(watcher.step())
    expert = "model.layers.0.mlp.experts.down_proj.gemm_2"
    assert logged[expert, "weight", "max"] == block.experts.down_proj[2].max().item()
    assert {(expert, "gradient", "std"), ("model.layers.0.mlp.gate", "gradient", "std")} <= {
        *logged
    }
    coverage = numgap.load_log(tmp_path).coverage
    assert "8 of the model's 8 weight matrices, 100% by size" in coverage
    assert caplog.text.count(coverage) == 1


def test_what_a_recipe_leaves_out_is_named(tmp_path):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.rnn, self.last = nn.Linear(8, 8), nn.GRU(8, 8), nn.Linear(8, 8)

        def forward(self, x):
            return self.last(self.rnn(self.first(x))[0])

    config = section({"exact_layer_names": ["last"]}, DisableQuantizationLayer={})
    one_step(Mixed(), config, torch.randn(2, 8), recipe="int8", log_dir=tmp_path)
    assert numgap.load_log(tmp_path).coverage.startswith(
        "The simulation covers the products of 1 of the model's 4 weight matrices, 12.5% by size. "
        "NOT simulated: rnn.weight_ih_l0, rnn.weight_hh_l0, last.weight."
    )


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 32))

    def forward(self, x):
        return F.linear(2 * x, self.weight).softmax(-1).topk(2).values


def test_a_routers_tensors_are_those_of_its_product():
    model, x = nn.Sequential(Router()), torch.randn(5, 32)
    logged = one_step(model, logging(["activation", "output"], ["max"]), x)
    logits = F.linear(2 * x, model[0].weight)
    assert list(logged.values()) == [2 * x.max().item(), logits.max().item()]


class Functional(nn.Module):
    """It calls neither its linear layer nor a head, but takes their weights."""

    def __init__(self):
        super().__init__()
        self.table, self.mix, self.called = (
            nn.Embedding(9, 32),
            nn.Linear(32, 32),
            nn.Linear(32, 32),
        )

    def forward(self, ids):
        x = self.called(self.table(ids).to(self.called.weight.dtype))
        return (self.mix.weight @ x.mT).mT @ self.table.weight.T


def test_a_tied_head_and_a_childs_weight_are_products_too(tmp_path):
    model, ids = Functional(), torch.randint(9, (2, 5))
    logged = one_step(model, logging(["activation", "output"], ["l2_norm"]), ids)
    assert [key[0] for key in logged][::2] == ["called", "mix", "table.gemm"]
    assert logged["table.gemm", "output", "l2_norm"] == pytest.approx(model(ids).norm().item())
    assert logged["mix", "activation", "l2_norm"] == logged["called", "output", "l2_norm"]
    one_step(model, None, ids, recipe="int8", log_dir=tmp_path)
    assert "3 of the model's 3 weight" in numgap.load_log(tmp_path).coverage


class Opaque(torch.autograd.Function):
    """Hides a layer's insides as a fused kernel does, and may hand autograd a dummy `wgrad`."""

    @staticmethod
    def forward(ctx, function, *tensors):
        ctx.function, ctx.tensors = function, tensors
        with torch._C.DisableTorchFunction():
            return function(*tensors)

    @staticmethod
    def backward(ctx, gradient):
        leaves = [tensor.detach().requires_grad_() for tensor in ctx.tensors]
        with torch.enable_grad():
            gradients = list(torch.autograd.grad(ctx.function(*leaves), leaves, gradient))
        for index, tensor in enumerate(ctx.tensors):
            if hasattr(tensor, "main_grad"):
                tensor.main_grad += gradients[index]
                gradients[index] = torch.full_like(tensor, math.nan)
        return None, *gradients


class EngineLinear(nn.Module):
    """These have the attributes of Transformer Engine's layers."""

    def __init__(self, name=None):
        super().__init__()
        self.name, self.weight = name, nn.Parameter(torch.randn(32, 32) / 6)

    def forward(self, inp):
        return Opaque.apply(F.linear, inp, self.weight)


class LayerNormMLP(nn.Module):
    normalization, activation, eps, zero_centered_gamma = "RMSNorm", "swiglu", 1e-5, True

    def __init__(self):
        super().__init__()
        self.layer_norm_weight = nn.Parameter(torch.rand(32))
        self.fc1_weight, self.fc2_weight = (nn.Parameter(torch.randn(n, 32) / 6) for n in (64, 32))

    def forward(self, inp):
        def fused(x, gamma, first, second):
            gate, up = F.linear(F.rms_norm(x, [32], gamma + 1, 1e-5), first).chunk(2, -1)
            return F.linear(F.silu(gate) * up, second)

        return Opaque.apply(fused, inp, *self.parameters())


class LayerNormLinear(EngineLinear):
    def __init__(self):
        super().__init__()
        self.layer_norm_weight = nn.Parameter(torch.rand(32))

    def forward(self, inp):
        def fused(x, weight, gamma):
            return F.linear(F.layer_norm(x, [32], gamma), weight)

        return Opaque.apply(fused, inp, *self.parameters())


class GroupedLinear(nn.Module):
    num_gemms = 2

    def __init__(self):
        super().__init__()
        self.weight0, self.weight1 = (nn.Parameter(torch.randn(32, 32) / 6) for _ in range(2))

    def forward(self, inp, m_splits):
        def fused(x, *weights):
            return torch.cat(list(map(F.linear, x.split(m_splits), weights)))

        return Opaque.apply(fused, inp, *self.parameters())


class EngineModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.proj, self.mlp = LayerNormLinear(), EngineLinear(), LayerNormMLP()
        self.experts = GroupedLinear()

    def forward(self, x):
        return self.experts(self.mlp(self.proj(self.qkv(x))), [2, 4])


class PlainModel(nn.Module):
    def __init__(self, fused):
        super().__init__()

        def linear(weight):
            layer = nn.Linear(*weight.shape[::-1], bias=False)
            layer.weight.data.copy_(weight)
            return layer

        self.qkv, self.proj = linear(fused.qkv.weight), linear(fused.proj.weight)
        self.mlp = nn.ModuleDict(
            {"fc1": linear(fused.mlp.fc1_weight), "fc2": linear(fused.mlp.fc2_weight)}
        )
        self.experts = nn.ModuleDict(
            {f"gemm_{n}": linear(w) for n, w in enumerate(fused.experts.parameters())}
        )
        self.gammas = fused.qkv.layer_norm_weight.detach(), fused.mlp.layer_norm_weight.detach() + 1

    def forward(self, x):
        x = self.proj(self.qkv(F.layer_norm(x, [32], self.gammas[0])))
        gate, up = self.mlp.fc1(F.rms_norm(x, [32], self.gammas[1], 1e-5)).chunk(2, -1)
        parts = self.mlp.fc2(F.silu(gate) * up).split([2, 4])
        return torch.cat([f(part) for f, part in zip(self.experts.values(), parts, strict=True)])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("fuses_wgrad", [False, True])
def test_transformer_engines_layers_show_the_tensors_of_their_gemms(fuses_wgrad):
    model, x = EngineModel(), (100 * torch.randn(6, 32)).requires_grad_()
    for weight in (p for p in model.parameters() if fuses_wgrad and p.dim() == 2):
        weight.main_grad, weight.grad_added_to_main_grad = torch.zeros_like(weight), False
    with watch(model, logging()) as watcher:
        loss_of(model(x)).backward()
        logged = table(watcher.step())
    assert_near(logged, expected_table(six_tensors(PlainModel(model), x)), 1e-4)
    assert watcher.events == []


def test_a_script_that_never_names_its_model_is_watched_under_its_layers_own_names(
    tmp_path, capsys
):
    config = logging(["activation"], ["max"], {"layer_types": ["fc1"]})
    call = nn.Module.__call__
    debug_api.initialize(config, log_dir=tmp_path)
    try:
        debug_api.set_tensor_reduction_group(None, layer_name="fc1")
        debug_api.list_features()
        debug_api.explain_features("transformer_engine.FakeQuant")
        model = nn.Sequential(EngineLinear("fc1"), EngineLinear("fc2"))
        model(torch.full((1, 32), 3.0))
        debug_api.step()
    finally:
        debug_api.end_debug()
    assert numgap.load_log(tmp_path).rows == [numgap.Row(0, "fc1", "activation", "max", 3)]
    assert nn.Module.__call__ is call
    assert "'DisableFP8GEMM'" in (printed := capsys.readouterr().out)
    assert "quant_format" in printed


def test_a_feature_file_may_build_on_nvdlfw_inspects_logger(tmp_path):
    (tmp_path / "peak.py").write_text("""
from nvdlfw_inspect.debug_features.log_tensor_stats import LogTensorStats
from nvdlfw_inspect.logging import MetricLogger
from nvdlfw_inspect.registry import Registry, api_method
from nvdlfw_inspect.utils import append_parent_docstring, gather_along_first_dim

@Registry.register_feature(namespace="transformer_engine")
@append_parent_docstring(parent=LogTensorStats)
class Peak(LogTensorStats):
    @api_method
    def inspect_tensor_enabled(self, config, layer_name, tensor_name, iteration):
        return self._check_params(config, layer_name, iteration=iteration)

    @api_method
    def inspect_tensor(self, config, layer_name, tensor_name, tensor, iteration, tp_group):
        MetricLogger.log_scalar("peak", gather_along_first_dim(tensor, None)[0].max(), iteration)
""")
    model, config = nn.Linear(2, 2), section(Peak={"tensors": ["activation"], "freq": 2})
    with watch(model, config, feature_dirs=tmp_path) as watcher:
        rows = [(model(torch.ones(1, 2)), watcher.step())[1] for _ in range(3)]
    assert [[row.value for row in each] for each in rows] == [[1], [], [1]]


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_torchaos_float8_layers_log_what_their_real_casts_lose(recipe):
    import dataclasses

    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    settings = dataclasses.replace(Float8LinearConfig.from_recipe_name(recipe), emulate=True)
    model = convert_to_float8_training(nn.Sequential(nn.Linear(32, 16)), config=settings)
    x = torch.randn(16, 32) * torch.logspace(-6, 0, 16)[:, None]
    plain = model(x)
    config = section(
        LogFp8TensorStats={"tensors": ["activation", "gradient"], "stats": ["underflows%", "mse"]}
    )
    with watch(model, config) as watcher:
        loss_of(y := model(x)).backward()
        logged = table(watcher.step())
    scale = 448 / (x.abs().amax() if recipe == "tensorwise" else x.abs().amax(-1, True))
    scale = scale if recipe == "tensorwise" else scale.log2().floor().exp2()
    codes = (x * scale).to(torch.float8_e4m3fn).float()
    assert logged["0", "activation", "underflows%"] == 100 * (codes == 0).double().mean()
    assert logged["0", "activation", "mse"] == pytest.approx(
        (codes / scale - x).square().mean().item(), 1e-4
    )
    assert (("0", "gradient", "mse") in logged, torch.equal(y, plain)) == (True, True)


LOGITS = logging(["attention_logits"], ["max", "min", "mean"])


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_attention_logits_are_the_scaled_scores_that_the_mask_allows(mixtral, implementation):
    from transformers.models.mixtral.modeling_mixtral import apply_rotary_pos_emb

    model, ids = copy.deepcopy(mixtral), torch.randint(64, (2, 9))
    model.set_attn_implementation(implementation)
    plain = model(ids).logits
    with watch(model, LOGITS) as watcher:
        assert torch.equal(model(ids).logits, plain)
        logged = table(watcher.step())
    layer = model.model.layers[0]
    x = layer.input_layernorm(model.model.embed_tokens(ids))
    q, k = (
        f(x).view(2, 9, -1, 8).transpose(1, 2)
        for f in (layer.self_attn.q_proj, layer.self_attn.k_proj)
    )
    q, k = apply_rotary_pos_emb(q, k, *model.model.rotary_emb(x, torch.arange(9)[None]))
    scores = (q @ k.repeat_interleave(2, 1).mT / math.sqrt(8))[..., torch.ones(9, 9).tril().bool()]
    assert {key[0] for key in logged} == {"model.layers.0.self_attn"}
    assert list(logged.values()) == pytest.approx(
        [x.item() for x in (scores.max(), scores.min(), scores.mean())], 1e-4
    )


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("recipe", [None, "mxfp8"])
def test_the_logits_of_torchs_own_attention(need_weights, recipe):
    attention, x = nn.MultiheadAttention(32, 1, bias=False), torch.randn(6, 32)
    with watch(attention, LOGITS, recipe=recipe) as watcher:
        attention(x, x, x, need_weights=need_weights)
        largest = table(watcher.step())["", "attention_logits", "max"]
    q, k, _ = F.linear(x, attention.in_proj_weight).chunk(3, -1)
    assert largest == pytest.approx((q @ k.T).max().item() / math.sqrt(32), 0.1 if recipe else 1e-5)
    assert "forward" not in vars(attention)


def test_under_compile_a_fused_expert_is_said_to_be_left_out(tmp_path):
    model = nn.Sequential(Fused("bmm"), nn.Linear(OUTPUTS, 32), Router())
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    one_step(compiled, None, tokens(), recipe="int8", log_dir=tmp_path)
    assert "2 of the model's 3 weight matrices" in (coverage := numgap.load_log(tmp_path).coverage)
    assert "NOT simulated: 0.up." in coverage
