"""GGUF files on the real llama.cpp. `make test-llama-cpp` installs it and runs these."""

import gguf_files
import pytest
import torch
import transformers

import numgap

TOKENS = torch.randint(300, (1, 20), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 256,
        "intermediate_size": 512,
        "num_hidden_layers": 2,
        "vocab_size": 300,
    }
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(initializer_range=0.06, use_cache=False, **sizes, **heads)
    return transformers.LlamaForCausalLM(config).eval()


def compared(model, folder, kind, **mistake):
    path = gguf_files.write(model, folder / "model.gguf", **mistake)
    return numgap.compare(model, TOKENS, against=gguf_files.quantize(path, kind) if kind else path)


def test_in_float32_the_float16_cache_is_all_that_rounds(model, tmp_path):
    result = compared(model, tmp_path, None)
    assert result.verdict == "precision" and result.snr_db > 55 and result.faithful
    attention = (site for site in result.sites if site.kernel and "FLASH_ATTN" in site.kernel)
    assert sum(site.share for site in attention) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_K_M", "Q2_K"])
def test_each_quantized_weight_is_a_site(model, kind, tmp_path):
    result = compared(model, tmp_path, kind)
    assert (result.verdict, result.matched.layers) == ("precision", 15)
    assert sum(site.kind == "weight" for site in result.sites) == 16
    assert sum(site.share for site in result.sites) == pytest.approx(1, abs=0.05)
    assert result.task.predictions == 20 and result.task.kl_divergence > 0


@pytest.mark.parametrize(
    ("mistake", "text"),
    [({"base": 5e5}, "base 500000, not 10000"), ({"permutes": False}, "pairs other channels")],
)
def test_a_converters_mistake_is_blamed_on_the_attention(model, mistake, text, tmp_path):
    [finding] = [f for f in compared(model, tmp_path, "Q4_K_M", **mistake).findings if f.fault]
    assert finding.module == "model.layers.0.self_attn" and text in finding.explanation
    assert finding.other.names[0] in ("Qcur-0", "Kcur-0")


def test_files_and_inputs_that_do_not_fit_are_refused(model, tmp_path):
    path = gguf_files.write(model, tmp_path / "model.gguf")
    with pytest.raises(numgap.InputError, match="one text at a time"):
        numgap.compare(model, TOKENS.repeat(2, 1), against=path)
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(numgap.InputError, match="Give a whole GGUF file"):
        numgap.compare(model, TOKENS, against=path)


@pytest.mark.pretrained
def test_smollm2_in_four_bits(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    path = gguf_files.quantize(gguf_files.write(model, tmp_path / "model.gguf"), "Q4_K_M")
    result = numgap.compare(f"hf:{name}", against=path, data=["The ferry leaves at"], steps=8)
    assert (result.verdict, result.matched.layers) == ("precision", 211)
