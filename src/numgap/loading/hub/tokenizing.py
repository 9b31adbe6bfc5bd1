"""Finds how many tokens a model's texts need, and checks that its tokenizer knows them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from numgap.errors import InputError
from numgap.loading.data.records import DataRecord, Raw

# Attention's scores grow with the square of the length, and all of them are kept.
_MOST_TOKENS, _CHECKED_TEXTS = 2048, 32


def texts_of(records: Sequence[DataRecord]) -> list[str]:
    return [r.content for r in records if isinstance(r, Raw) and isinstance(r.content, str)]


def positions_of(model: Any) -> int:
    """Returns how many tokens the model has positions for."""
    config = getattr(model.config, "text_config", None) or model.config
    count = getattr(config, "max_position_embeddings", None) or 0
    for path, table in model.named_modules():
        # RoBERTa's positions begin after the index of padding.
        if path.endswith("position_embeddings") and isinstance(table, torch.nn.Embedding):
            count -= 0 if table.padding_idx is None else table.padding_idx + 1
            break
    return count if count > 0 else 2**31


def token_count(tokenizer: Any, records: Sequence[DataRecord], most: int, notes: list[str]) -> int:
    """Returns the token count of the longest text, or the `most` that the model takes."""
    texts = [r for r in records if isinstance(r, Raw) and isinstance(r.content, str)]
    counts = [(len(tokenizer(r.content, verbose=False).input_ids), r.name) for r in texts]
    longest, name = max(counts, default=(8, ""))
    if min(longest, most) > _MOST_TOKENS:
        raise InputError(
            f"{name} has {longest:,} tokens, and numgap makes inputs of {_MOST_TOKENS:,} at most. "
            "Shorten the texts, or tokenize them with preprocess(item) in a model file."
        )
    if longest > most:
        notes.append(f"Texts were cut off after {most} tokens, which is all that the model takes.")
    return min(longest, most)


def check_vocabulary(
    label: str, tokenizer: Any, texts: Sequence[str], *, are_built_in: bool
) -> None:
    """Refuses a tokenizer that does not know the texts' words.

    Without its files, transformers makes a tokenizer that has only special tokens.
    """
    texts = texts[:: len(texts) // _CHECKED_TEXTS + 1]
    known = (
        tokenizer.decode(tokenizer(text, verbose=False).input_ids, skip_special_tokens=True)
        for text in texts
    )
    kept, given = (sum(map(str.isalnum, "".join(each))) for each in (known, texts))
    # The user's own texts may rightly hold many unknown words.
    if not given or kept > given / 2 * are_built_in:
        return
    ordinary = tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys()
    if not any(map(str.isalnum, "".join(ordinary - set(tokenizer.all_special_tokens)))):
        raise InputError(
            f"{label} has no tokenizer files, so every word would be unknown. Save the tokenizer "
            "beside the model with its save_pretrained."
        )
    whose = "built-in English" if are_built_in else "data's"
    raise InputError(
        f"The tokenizer of {label} does not know the words of the {whose} texts. Give texts of "
        "the model's own kind with --data."
    )
