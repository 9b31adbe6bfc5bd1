"""Gives the decoder of an encoder-decoder model tokens to run on."""

from __future__ import annotations

from typing import Any

import torch

from numgap.loading.hub.preprocessing import Preprocess, parameters_of

# These heads make the decoder's tokens from the encoder's.
_OWN_TOKENS = ("ForSequenceClassification", "ForQuestionAnswering")


def needs_decoder_tokens(model: Any) -> bool:
    takes_them = "decoder_input_ids" in parameters_of(model)
    return takes_them and not type(model).__name__.endswith(_OWN_TOKENS)


def with_decoder_tokens(model: Any, preprocess: Preprocess, steps: int) -> Preprocess:
    def extended(item: Any) -> dict[str, Any]:
        inputs = preprocess(item)
        mask = inputs.get("attention_mask")
        # Outputs of the mask's shape are not counted where it pads, and the decoder's must be.
        count = steps + (mask is not None and mask.shape[1] == steps + 1)
        return inputs | {"decoder_input_ids": _decoder_tokens(model, inputs, count)}

    return extended


@torch.no_grad()
def _decoder_tokens(model: Any, inputs: dict[str, Any], steps: int) -> torch.Tensor:
    """The start token and the float model's greedy choices, or without a head the next numbers."""
    decoder = model.config.get_text_config(decoder=True)
    starts = (
        getattr(config, name, None)
        for name in ("decoder_start_token_id", "bos_token_id", "pad_token_id")
        for config in (getattr(model, "generation_config", None), model.config, decoder)
    )
    tokens = torch.tensor([[next((start for start in starts if start is not None), 0)]])
    if not model.can_generate():
        return (tokens + torch.arange(steps + 1)) % int(decoder.vocab_size)
    encoded = model.get_encoder()(**inputs)
    ends = torch.tensor(model.generation_config.eos_token_id or []).flatten()
    for _ in range(steps):
        logits = model(**inputs, encoder_outputs=encoded, decoder_input_ids=tokens).logits
        tokens = torch.cat([tokens, logits[:, -1:].argmax(-1)], 1)
        if tokens[0, -1] in ends:
            break
    # A text that has ended begins again, so that every sample has as many tokens.
    return tokens[:, torch.arange(steps + 1) % tokens.shape[1]]
