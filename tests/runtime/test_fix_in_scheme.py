"""Repairs that stay quantized, checked on the real XNNPACK runtime."""

from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
import transformers
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime
from support import quick_quantizer
from torch import nn

import numgap
from numgap.results.recipe import FITTING


class Mobile(nn.Module):
    """Its stem's channels differ in size by 300 times, and the next layer makes up for that."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.norm = nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8)
        self.depthwise, self.gate = nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.Conv2d(8, 8, 1)
        self.mix, self.branch = nn.Conv2d(8, 12, 1), nn.Conv2d(12, 12, 3, padding=1)
        self.head = nn.Linear(12, 10)
        sizes = torch.logspace(0, 2.5, 8)
        self.norm.weight.data = 4 * sizes
        self.depthwise.weight.data *= 4 / sizes.view(-1, 1, 1, 1)
        self.head.weight.data *= 12
        self.eval()

    def forward(self, x):
        x = self.depthwise(F.hardswish(self.norm(self.stem(x)))).relu()
        x = self.mix(x * self.gate(x.mean((2, 3), keepdim=True)).sigmoid())
        return self.head(F.adaptive_avg_pool2d(x + self.branch(x), 1).flatten(1))


def images(count, seed):
    random = torch.Generator().manual_seed(seed)
    coarse = torch.randn(count, 3, 2, 2, generator=random)
    return [(image[None],) for image in F.interpolate(coarse, 10, mode="bilinear")]


def lower(exported):
    return to_edge_transform_and_lower(exported, partitioner=[XnnpackPartitioner()]).to_executorch()


def divergence(model, program, samples):
    """The mean KL divergence of a built program, without numgap."""
    method = Runtime.get().load_program(program).load_method("forward")
    with torch.no_grad():
        right = torch.cat([getattr(y := model(*each), "logits", y) for each in samples])
    seen = torch.cat([method.execute(each)[0].clone() for each in samples])
    right, seen = (logits.flatten(0, -2).log_softmax(-1) for logits in (right, seen))
    return F.kl_div(seen, right, reduction="batchmean", log_target=True).item()


def actions(result):
    return {change.action for change in result.changes}


@pytest.fixture(scope="module")
def mobile(tmp_path_factory):
    out, samples = tmp_path_factory.mktemp("mobile"), images(24, 1)
    how = {"samples": samples, "calibration": images(16, 0), "quantizer": quick_quantizer()}
    bars = {"max_kl": 0.01, "min_top1": 0.8, "stay_quantized": True}
    return numgap.fix(Mobile(), samples[0], target="xnnpack", out=out, **bars, **how), out, how


def test_unequal_channels_are_repaired_within_static_int8(mobile):
    result, out, how = mobile
    assert result.repaired and result.builds == 2
    assert {"migrate_scales", "fit_ranges", "fit_weights"} <= actions(result) <= set(FITTING)
    before, after = result.before_task, result.after_task
    assert after.predictions == 24 and before.kl_divergence > 5 * after.kl_divergence
    assert after.kl_interval[0] < after.kl_divergence < after.kl_interval[1]
    plain = divergence(Mobile(), out / "model.pte", how["samples"])
    assert plain == pytest.approx(after.kl_divergence, rel=0.01)
    assert divergence(Mobile(), out / "model.pte", images(24, 2)) < 0.02


def test_a_file_with_rescaled_channels_has_no_fault_against_the_float_model(mobile):
    _, out, how = mobile
    result = numgap.compare(Mobile(), how["samples"][0], against=out / "model.pte")
    assert result.verdict == "precision" and not any(site.fault for site in result.sites)


def test_a_ruined_output_is_blamed_on_the_rounding_that_ruins_it_alone():
    torch.manual_seed(0)
    first, second, head = nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 10)
    sizes = torch.tensor([1000.0] * 2 + [1.0] * 14)
    for tensor in (first.weight.data.T, first.bias.data):
        tensor *= sizes
    second.weight.data *= 3 / sizes
    # The small channels' offset is rounded away, which drives `second` far beyond its range.
    first.bias.data[2:] += 6
    second.bias.data -= 6 * second.weight.data[:, 2:].sum(1)
    head.weight.data *= 6
    layers = {"first": first, "second": second, "act": nn.SiLU(), "head": head}
    model, x = nn.Sequential(OrderedDict(layers)).eval(), torch.randn(64, 16)
    how = {"quantizer": quick_quantizer(), "task": "classify", "samples": [x]}
    result = numgap.compare(model, x, target="xnnpack", **how)
    assert (result.attribution.method, result.attribution.of) == ("alone", "metric")
    assert sum(site.share for site in result.sites) == pytest.approx(1)
    found = {finding.module: finding for finding in result.findings[:3]}
    assert "channels are unequal" in found["first"].explanation and found["first"].verified
    assert list(found) == ["first"] and min(site.share for site in result.sites) >= 0
    with torch.no_grad():
        hidden, step = first(x), found["first"].evidence["step"]
        rounded = ((hidden / step).round() * step).clamp(
            *(found["first"].evidence[f"range_{end}"] for end in ("low", "high"))
        )
        right, seen = model(x).log_softmax(-1), model[1:](rounded).log_softmax(-1)
    alone = F.kl_div(seen, right, reduction="batchmean", log_target=True).item()
    assert found["first"].evidence["alone_kl"] == pytest.approx(alone, rel=0.02)


def test_the_stored_recipe_gives_the_checked_build_with_every_layer_in_int8(mobile):
    _, out, how = mobile
    model, given = Mobile(), {"calibration": how["calibration"], "quantizer": how["quantizer"]}
    exported = numgap.apply_recipe(out, model, how["samples"][0], **given)
    layers = [n for n in exported.graph.nodes if "conv2d" in n.name or "linear" in n.name]
    assert len(layers) == 6
    assert all("dequantize" in operand.name for layer in layers for operand in layer.args[:2])
    assert lower(exported).buffer == (out / "model.pte").read_bytes()
    assert all(map(torch.equal, model.parameters(), Mobile().parameters()))


def test_compare_takes_the_recipe_and_blames_none_of_its_changes(mobile):
    fixed, out, how = mobile
    result = numgap.compare(
        Mobile(), how["samples"][0], target="xnnpack", recipe=out, task="classify", **how
    )
    assert (result.verdict, result.unmatched, result.faithful) == ("precision", [], True)
    assert result.task.kl_divergence == pytest.approx(fixed.after_task.kl_divergence)


def test_fitted_tensors_are_refused_for_other_weights(mobile):
    _, out, how = mobile
    model = Mobile()
    model.mix.weight.data[0] += 0.01
    with pytest.raises(numgap.InputError, match="fitted to other weights"):
        numgap.apply_recipe(out, model, how["samples"][0], quantizer=how["quantizer"])


def test_a_bar_out_of_reach_names_its_limit_and_only_then_the_scheme_is_left():
    samples = images(16, 1)
    how = {"target": "xnnpack", "samples": samples, "quantizer": quick_quantizer(), "min_snr": 48}
    staying = numgap.fix(Mobile(), samples[0], stay_quantized=True, **how)
    assert not staying.repaired and staying.after_snr_db > staying.before_snr_db + 10
    assert "--stay-quantized rules out" in staying.limit and " in " in staying.limit
    assert actions(staying).isdisjoint({"keep_float", "quantize_dynamically"})
    leaving = numgap.fix(Mobile(), samples[0], **how)
    assert leaving.repaired and leaving.limit is None
    assert {"migrate_scales", "keep_float"} <= actions(leaving)


@pytest.fixture(scope="module")
def language_model(tmp_path_factory):
    """It has tied embeddings, grouped-query attention, and a few large channels."""
    import tokenizers

    folder = tmp_path_factory.mktemp("llama")
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "vocab_size": 96}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(
        tie_word_embeddings=True, initializer_range=0.1, **heads, **sizes
    )
    model = transformers.LlamaForCausalLM(config).eval()
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data[::16] *= 8 if "layers" in name else 3
    model.save_pretrained(folder)
    letters = {chr(32 + index): index for index in range(96)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(letters, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


def test_int4_is_calibrated_on_the_models_own_text_and_widened_within_the_budget(language_model):
    given = {"data": ["A heron stood in the shallow end of the pond"], "steps": 3, "max_growth": 4}
    result = numgap.fix(language_model, target="xnnpack", quantize="int4", **given)
    assert result.repaired and result.summary.endswith("of the KL divergence is gone")
    assert any("sampled itself" in note for note in result.notes)
    assert actions(result) == {"migrate_scales", "fit_weights", "widen_weights"}
    assert result.before_bytes < result.after_bytes <= 1.0405 * result.before_bytes
    before, after = result.before_task, result.after_task
    assert after.predictions == 4 and after.kl_divergence < before.kl_divergence / 2
    assert (result.after_verdict, result.builds) == ("precision", 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_top1": 95}, "a fraction from 0 to 1"),
        ({"max_kl": 0}, "a positive number"),
        ({"max_growth": -1}, "a percentage"),
        ({"max_kl": 0.1, "task": "embed"}, "are for logits"),
        ({"stay_quantized": True}, "a model that numgap quantizes"),
        ({"max_growth": 5, "target": "fp16"}, "writes no file"),
    ],
)
def test_a_bar_or_budget_that_cannot_apply_is_refused(options, message):
    with pytest.raises(numgap.InputError, match=message):
        numgap.fix(Mobile(), images(1, 0)[0], **{"target": "xnnpack"} | options)
