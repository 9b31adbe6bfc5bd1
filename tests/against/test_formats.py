"""Bug or rounding: the same model with another attention, cache, batch, precision or quantizer."""

import copy

import pytest
import torch
import torchao.quantization as ao
import transformers
from support import Composed
from torch import nn
from torchao.quantization.granularity import PerGroup

import numgap
from numgap.testing import assert_matches

TOKENS = torch.randint(64, (1, 10), generator=torch.Generator().manual_seed(0))


def llama(attention="eager"):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 64}
    config = transformers.LlamaConfig(
        num_attention_heads=2, initializer_range=0.15, use_cache=False, **sizes
    )
    config._attn_implementation = attention
    return transformers.LlamaForCausalLM(config).eval()


def decoding(model, skips=0):
    def decode(tokens):
        step = model(tokens[:, :4], use_cache=True)
        logits = [step.logits]
        for place in range(4, tokens.shape[1]):
            given = {"past_key_values": step.past_key_values, "use_cache": True}
            position = torch.tensor([[place + skips]])
            step = model(tokens[:, place : place + 1], position_ids=position, **given)
            logits.append(step.logits)
        return torch.cat(logits, 1)

    return decode


def faults(result):
    return [finding for finding in result.findings if finding.fault]


def test_cached_decoding_matches_the_full_pass_and_leaves_the_model_alone():
    model = llama()
    result = assert_matches(model, TOKENS, against=decoding(model))
    assert result.verdict == "match" and result.matched.layers == result.matched.all_layers
    assert not any(module._forward_hooks for module in model.modules())


def test_a_position_that_is_wrong_only_while_decoding_is_named():
    [finding] = numgap.compare(llama(), TOKENS, against=decoding(llama("sdpa"), 1)).findings
    assert finding.module == "model.layers.0.self_attn"
    assert "1 later from position 4 on" in finding.explanation


@pytest.mark.parametrize("has_mask", [True, False])
def test_a_padded_batch_against_single_samples(has_mask):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = transformers.BertConfig(num_hidden_layers=2, initializer_range=0.2, **sizes)
    bert = transformers.BertModel(config, add_pooling_layer=False).eval()

    class Batched(nn.Module):
        def __init__(self):
            super().__init__()
            self.bert = bert

        def forward(self, tokens, attention_mask):
            return self.bert(tokens, attention_mask if has_mask else None)[0]

    def singly(tokens, mask):
        result = torch.zeros(*tokens.shape, 16)
        for row, length in enumerate(mask.sum(1).tolist()):
            result[row, :length] = bert(tokens[row : row + 1, :length])[0]
        return result

    inputs = torch.randint(99, (3, 9)), (torch.arange(9) < torch.tensor([[9], [4], [6]])).long()
    result = numgap.compare(Batched(), inputs, against=singly)
    assert result.matched.layers == 12
    assert [f.module for f in faults(result)] == ["bert.encoder.layer.0.attention.self"] * (
        not has_mask
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_is_rounding_on_either_side_and_hides_no_mistake(dtype):
    half = llama("sdpa").to(dtype)
    assert numgap.compare(llama(), TOKENS, against=half).verdict == "precision"
    assert not faults(numgap.compare(half, TOKENS, against=llama()))
    half.model.layers[1].self_attn.is_causal = False
    [finding] = faults(numgap.compare(llama(), TOKENS, against=half))
    assert finding.module == "model.layers.1.self_attn" and "no mask" in finding.explanation


@pytest.mark.parametrize(
    "config",
    [ao.Int8DynamicActivationInt8WeightConfig(), ao.IntxWeightOnlyConfig(torch.int4, PerGroup(32))],
    ids=["int8-dynamic", "int4"],
)
def test_torchaos_quantization_is_rounding_with_a_site_for_each_weight(config):
    model, quantized = llama(), llama("sdpa")
    ao.quantize_(quantized, config)
    with torch.no_grad():
        right, seen = model(TOKENS).logits, quantized(TOKENS).logits
    snr_db = 20 * (right.norm() / (seen - right).norm()).log10().item()
    for first, second in ((model, quantized), (quantized, model)):
        result = numgap.compare(first, TOKENS, against=second)
        assert (result.verdict, result.snr_db) == ("precision", pytest.approx(snr_db, abs=0.01))
        assert sum(site.kind == "weight" for site in result.sites) == 15
        assert sum(site.share for site in result.sites) == pytest.approx(1, abs=0.05)


def test_a_wrong_weight_is_no_rounding_although_it_is_quantized():
    quantized = llama()
    layers = quantized.model.layers
    layers[1].mlp.up_proj.weight.data = layers[0].mlp.up_proj.weight.data.clone()
    ao.quantize_(quantized, ao.Int8WeightOnlyConfig())
    [finding] = faults(numgap.compare(llama(), TOKENS, against=quantized))
    assert (finding.module, finding.cause) == ("model.layers.1.mlp.up_proj", "weights")
    assert "uses model.layers.0.mlp.up_proj.weight" in finding.explanation


def test_integers_that_a_module_scales_itself_are_a_rounded_weight():
    model = Composed(lambda m, x: m.linear(x).tanh(), linear=nn.Linear(32, 16, bias=False))
    scale = model.linear.weight.detach().abs().amax(1, keepdim=True) / 7
    integers = (model.linear.weight.detach() / scale).round().to(torch.int8)
    result = numgap.compare(
        model, torch.randn(8, 32), against=lambda x: (x @ (integers.float() * scale).T).tanh()
    )
    assert (result.verdict, result.findings[0].cause) == ("precision", "weight_rounding")
    for gain, verdict in ((1, "precision"), (2, "fault")):
        late = lambda x: (x @ integers.float().T * (scale.T * gain)).tanh()  # noqa: B023, E731
        assert numgap.compare(model, torch.randn(8, 32), against=late).verdict == verdict


def perceptron():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4)).eval()


def test_a_difference_that_cancels_is_no_fault():
    model, other = perceptron(), perceptron()
    model[1] = other[1] = nn.ReLU()
    other[0].weight.data *= 3
    other[0].bias.data *= 3
    other[2].weight.data /= 3
    assert numgap.compare(model, torch.randn(16, 8), against=other).verdict == "match"
    assert not faults(numgap.compare(model, torch.randn(16, 8), against=other.bfloat16()))


def test_outputs_are_paired_whatever_their_order_and_layout():
    model = Composed(lambda m, x: (m.net(x), x.exp(), m.net(x).argmax(-1)), net=perceptron())

    def other(x):
        return {"classes": model.net(x).argmax(-1), "logits": model.net(x).transpose(0, 1)}

    result = numgap.compare(model, torch.randn(3, 5, 8), against=other)
    assert (result.verdict, len(result.outputs)) == ("match", 2)
    last = numgap.compare(model, torch.randn(3, 5, 8), against=lambda x: model.net(x)[:, -1])
    assert (last.verdict, last.outputs[0].count) == ("match", 12)


@pytest.mark.parametrize(
    "kind", [tuple, lambda pair: dict(zip(("mean", "spread"), pair, strict=True))]
)
def test_outputs_that_are_swapped_are_a_fault(kind):
    model = Composed(lambda m, x: kind([m.net(x), m.net(x).exp()]), net=perceptron())
    result = numgap.compare(
        model, torch.randn(5, 8), against=lambda x: kind([model.net(x).exp(), model.net(x)])
    )
    assert result.verdict == "fault"


@pytest.mark.parametrize("bias", [0, 1])
def test_a_port_in_numpy_is_judged_by_its_output(bias):
    model = nn.Linear(8, 4).eval()
    weight, shift = (each.detach().numpy() for each in model.parameters())
    result = numgap.compare(
        model, torch.randn(9, 8), against=lambda x: x.numpy() @ weight.T + shift * bias
    )
    assert [f.cause for f in result.findings] == ["weights"] * (not bias)


def test_an_output_of_another_size_is_a_fault_beside_one_that_fits():
    model = Composed(lambda m, x: (m.net(x), x.exp()), net=perceptron())
    result = numgap.compare(model, torch.randn(5, 8), against=lambda x: (model.net(x), x.exp()[:2]))
    assert result.verdict == "fault" and "shape [2, 8]" in result.findings[0].explanation


def test_a_half_precision_checkpoint_and_torchs_own_quantizer_are_rounding():
    inputs = torch.randn(32, 8)
    dynamic = torch.ao.quantization.quantize_dynamic(perceptron(), {nn.Linear})
    for other in (perceptron().half().float(), perceptron().bfloat16().float(), dynamic):
        assert numgap.compare(perceptron(), inputs, against=other).verdict == "precision"


def test_weights_that_were_never_loaded_are_blamed_from_the_first_layer_on():
    model = perceptron()
    fresh = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4))
    [first, *_] = numgap.compare(model, torch.randn(32, 8), against=fresh).findings
    assert first.module == "0" and "loaded" in first.explanation


def test_a_data_set_finds_the_sample_that_shows_the_mistake(tmp_path):
    model, data = perceptron(), [torch.randn(4, 8) for _ in range(24)]
    data[17] = data[17] * 30

    def clamped(x):
        return model[2](model[1](model[0](x)).clamp(max=8))

    result = numgap.compare(model, data[0], against=clamped, data=data)
    assert (result.verdict, result.samples, result.data.worst[0].sample) == ("fault", 24, 17)
    assert result.findings[0].module == "1"


def test_a_baseline_notices_a_coarser_format(tmp_path):
    inputs = torch.randn(32, 8)
    numgap.compare(perceptron(), inputs, against=perceptron().half(), out=tmp_path)
    assert_matches(perceptron(), inputs, against=perceptron().half(), baseline=tmp_path)
    with pytest.raises(AssertionError, match=r"(?i)baseline"):
        assert_matches(perceptron(), inputs, against=perceptron().bfloat16(), baseline=tmp_path)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"against": perceptron(), "target": "fp16"}, numgap.InputError, "Leave out --target"),
        ({"against": "missing.onnx"}, numgap.InputError, "There is no file or folder"),
        ({"against": 3}, numgap.InputError, "is of type int"),
        ({"against": lambda x: (x[:, :3], x)}, numgap.InputError, "no output in common"),
        ({"against": lambda x: x @ x}, numgap.TargetError, "fails on the other side"),
        ({"against": nn.Sequential(nn.Dropout(), perceptron())}, numgap.InputError, "random"),
    ],
)
def test_what_cannot_be_compared_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        numgap.compare(copy.deepcopy(perceptron()), torch.randn(5, 8), **options)


@pytest.mark.parametrize(("right", "wrong"), [(nn.GELU, nn.ReLU), (nn.Tanh, nn.Hardtanh)])
def test_the_next_layer_of_the_same_size_is_not_taken_for_an_added_one(right, wrong):
    torch.manual_seed(0)
    first, second, last = nn.Linear(8, 16), nn.Linear(16, 16), nn.Linear(16, 4)
    model, other = (nn.Sequential(first, kind(), second, right(), last) for kind in (right, wrong))
    [finding] = numgap.compare(model.eval(), torch.randn(32, 8) * 2, against=other).findings
    assert (finding.module, finding.cause) == ("1", "kernel")
