"""Writes a Llama of transformers as a GGUF file, and has llama.cpp quantize it."""

import ctypes
import re

import gguf
import llama_cpp

NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


def write(model, path, *, base=None, permutes=True):
    config, head = model.config, model.model.layers[0].self_attn.head_dim
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(head)
    writer.add_rope_freq_base(base or config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    for name, weight in model.named_parameters():
        layer, part = re.fullmatch(r"(?:model\.layers\.(\d+)\.)?(.*)\.weight", name).groups()
        if permutes and NAMES[part] in ("attn_q", "attn_k"):
            # llama.cpp rotates neighbouring channels, and transformers the two halves of a head.
            weight = weight.unflatten(0, (-1, 2, head // 2)).transpose(1, 2).flatten(0, 2)
        stored = f"blk.{layer}.{NAMES[part]}" if layer else NAMES[part]
        writer.add_tensor(f"{stored}.weight", weight.detach().float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def quantize(source, kind):
    path, options = (
        source.with_suffix(f".{kind}.gguf"),
        llama_cpp.llama_model_quantize_default_params(),
    )
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    status = llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(options))
    assert status == 0
    return path
