"""A program of ExecuTorch's `export_llm`, against the float checkpoint that it was made from."""

import json
import subprocess

import pytest
import torch
from executorch.examples.models.llama.llama_transformer import construct_transformer
from executorch.examples.models.llama.model_args import ModelArgs
from warm.python import warm_python

import numgap

SIZES = {
    "dim": 64,
    "n_layers": 1,
    "n_heads": 2,
    "n_kv_heads": 1,
    "vocab_size": 128,
    "multiple_of": 32,
}
# In a process of its own, since it patches ExecuTorch and registers operators.
EXPORT = """
from executorch.examples.models.llama.export_llama_lib import export_llama
from executorch.extension.llm.export.config.llm_config import LlmConfig
import executorch.kernels.quantized

config = LlmConfig()
config.base.params, config.base.checkpoint = "params.json", "float.pth"
config.model.use_kv_cache = config.model.use_sdpa_with_kv_cache = True
config.export.max_seq_length = config.export.max_context_length = 16
config.backend.xnnpack.enabled = True
config.quantization.qmode, config.quantization.group_size = "8da4w", 32
config.quantization.embedding_quantize, config.export.output_name = "4,32", "llama.pte"
export_llama(config)
"""


def test_its_loss_is_that_of_the_rounded_weights(tmp_path):
    cached = {"use_kv_cache": True, "enable_dynamic_shape": True, "max_context_len": 16}
    model = construct_transformer(ModelArgs(**SIZES, **cached, max_seq_len=16)).eval()
    torch.save(model.state_dict(), tmp_path / "float.pth")
    (tmp_path / "params.json").write_text(json.dumps(SIZES))
    subprocess.run([warm_python(), "-c", EXPORT], cwd=tmp_path, check=True, capture_output=True)
    texts = [([2, 3, 4, 9], 0), ([28], 4), ([35], 5)]
    calls = [(torch.tensor([text]), {"input_pos": torch.tensor([at])}) for text, at in texts]
    result = numgap.compare(model, calls[0], samples=calls, against=tmp_path / "llama.pte")
    assert (result.verdict, result.matched.layers, result.matched.all_layers) == ("precision", 8, 8)
    weights = {site.module: site for site in result.sites if site.kind == "weight"}
    assert len(weights) == 9 and weights["tok_embeddings"].lines[0].file.endswith("transformer.py")
    assert sum(site.share for site in weights.values()) == pytest.approx(1, abs=0.1)
    assert 14 < result.snr_db < 24
