"""Turns a text, an image or a sound into a model's inputs, with the model's own processors."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy
import torch

from numgap.errors import InputError
from numgap.loading.data import media
from numgap.loading.data.records import DataKind, DataRecord, Raw
from numgap.loading.hub import natural
from numgap.loading.hub.checkpoint import Checkpoint
from numgap.loading.hub.tokenizing import positions_of, texts_of, token_count

Preprocess = Callable[[Any], dict[str, Any]]

_PARAMETERS: dict[DataKind, set[str]] = {
    "images": {"pixel_values", "image_patches", "flattened_patches"},
    "sounds": {"input_features", "input_values", "audio_input_features"},
    "texts": {"input_ids"},
}
_SHORTEST_SOUND, _LONGEST_SOUND = 1, 60
# These heads make the decoder's tokens from the encoder's.
_OWN_TOKENS = ("ForSequenceClassification", "ForQuestionAnswering")


def parameters_of(model: Any) -> list[str]:
    return list(inspect.signature(model.forward).parameters)


def kinds_of(model: Any) -> list[DataKind]:
    """Returns the kinds of data that the model takes. It is given one of each in every call."""
    names = {model.main_input_name, *parameters_of(model)}
    return [kind for kind, own in _PARAMETERS.items() if own & names]


def item_of(record: DataRecord) -> Any:
    assert isinstance(record, Raw)
    return media.decode(record.content) if isinstance(record.content, Path) else record.content


def preprocessing(
    checkpoint: Checkpoint, records: Sequence[DataRecord], notes: list[str]
) -> Preprocess:
    """Returns a function whose inputs are as long as the longest of the `records` needs."""
    kinds = kinds_of(checkpoint.model)
    process: Callable[[Any], Any]
    if len(kinds) > 1:
        process = _combining(checkpoint, kinds, records, notes)
    elif kinds == ["texts"]:
        tokenizer = checkpoint.tokenizer
        fixed = _text_options(checkpoint.model, tokenizer, records, notes)
        process = functools.partial(tokenizer, return_tensors="pt", **fixed)
    elif kinds == ["images"]:
        process = functools.partial(checkpoint.image_processor, return_tensors="pt")
    else:
        process = _listening(checkpoint.feature_extractor, records, notes)

    def preprocess(item: Any) -> dict[str, Any]:
        if (given := _kind_of(item)) not in kinds:
            raise InputError(f"the model takes {' or '.join(kinds)}, and not {given}.")
        return dict(process(item))

    return preprocess


def _kind_of(item: Any) -> DataKind:
    return "texts" if isinstance(item, str) else "sounds" if hasattr(item, "dtype") else "images"


def _text_options(
    model: Any, tokenizer: Any, records: Sequence[DataRecord], notes: list[str]
) -> dict[str, Any]:
    most = min(positions_of(model), tokenizer.model_max_length)
    length = token_count(tokenizer, records, most, notes)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    # A decoder's classifier finds the last token by it, and would read the padding.
    if getattr(model.config, "pad_token_id", 0) is None:
        model.config.pad_token_id = tokenizer.pad_token_id
    return {"padding": "max_length", "truncation": True, "max_length": length}


def _sound_length(extractor: Any, records: Sequence[DataRecord], notes: list[str]) -> int:
    """Returns the length of the longest sound, or the one that the model always takes, as Whisper
    does.
    """
    paths = [r.content for r in records if isinstance(r, Raw) and isinstance(r.content, Path)]
    sounds = [(len(media.decode(p)), p) for p in paths if p.suffix.lower() in media.SOUNDS]
    longest, path = max(sounds, default=(0, None))
    rate = media.SAMPLING_RATE
    if fixed := getattr(extractor, "n_samples", None):
        if longest > fixed:
            notes.append(
                f"Sounds were cut off after {fixed / rate:g} seconds, which is all that the model "
                "takes."
            )
        return int(fixed)
    if longest > _LONGEST_SOUND * rate:
        raise InputError(
            f"{path} lasts {longest / rate:.1f} seconds, and numgap makes inputs of "
            f"{_LONGEST_SOUND} at most. Cut it into pieces, or write a model file."
        )
    return max(longest, _SHORTEST_SOUND * rate)


def _of_length(sound: numpy.ndarray[Any, Any], length: int) -> numpy.ndarray[Any, Any]:
    return numpy.pad(sound[:length], (0, max(length - len(sound), 0)))


def _listening(
    extractor: Any, records: Sequence[DataRecord], notes: list[str]
) -> Callable[[Any], Any]:
    length = _sound_length(extractor, records, notes)
    extract = functools.partial(extractor, sampling_rate=media.SAMPLING_RATE, return_tensors="pt")
    if hasattr(extractor, "n_samples") or "input_features" not in extractor.model_input_names:
        return functools.partial(extract, padding="max_length", truncation=True, max_length=length)
    # Other extractors of features count their length in frames.
    return lambda sound: extract(_of_length(sound, length))


def _combining(
    checkpoint: Checkpoint, kinds: list[DataKind], records: Sequence[DataRecord], notes: list[str]
) -> Callable[[Any], Any]:
    """Returns a function that pairs each sample with built-in ones of the other kinds."""
    model, processor = checkpoint.model, checkpoint.processor
    if not hasattr(processor, "get_attributes") and not hasattr(processor, "attributes"):
        raise InputError(
            f"{checkpoint.label} takes {' and '.join(kinds)}, and has no processor for both. Save "
            "the processor beside the model with its save_pretrained."
        )
    # CLIP and its kind score each text against each image; others read one of each together.
    is_contrastive = hasattr(model, "get_text_features") and not model.can_generate()
    others = {
        kind: [item_of(record) for record in natural.samples(kind)[: None if is_contrastive else 1]]
        for kind in kinds
    }
    length = 0
    if "sounds" in kinds:
        extractor = getattr(processor, "feature_extractor", None)
        length = _sound_length(extractor, [*records, *natural.utterances()], notes)

    def process(item: Any, **options: Any) -> Any:
        items = others | {_kind_of(item): [item]}
        given = {"images": items.get("images"), "text": items.get("texts")}
        if "texts" in items and not is_contrastive:
            given["text"] = [_prompt(processor, kinds, text) for text in items["texts"]]
        if "sounds" in items:
            given["audio"] = [_of_length(sound, length) for sound in items["sounds"]]
            options["audio_kwargs"] = {"sampling_rate": media.SAMPLING_RATE}
        given = {key: value for key, value in given.items() if value is not None}
        return processor(**given, return_tensors="pt", **options)

    if "texts" not in kinds:
        return process
    tokenizer, every = processor.tokenizer, [*records, *natural.sentences()]
    fixed = _text_options(model, tokenizer, every, notes)
    if not is_contrastive:
        # The tokens that stand for an image or a sound come on top, and must not be cut off.
        text = max(texts_of(every), key=lambda text: len(tokenizer(text, verbose=False).input_ids))
        fixed = {"padding": "max_length", "max_length": process(text)["input_ids"].shape[1]}
    return functools.partial(process, text_kwargs=fixed)


def _prompt(processor: Any, kinds: list[DataKind], text: str) -> str:
    """Returns the text with a place for each other input, unless it has one."""
    parts = [{"images": "image", "sounds": "audio"}[kind] for kind in kinds if kind != "texts"]
    marks = [m for part in parts if isinstance(m := getattr(processor, f"{part}_token", None), str)]
    if any(mark in text for mark in marks):
        return text
    if getattr(processor, "chat_template", None):
        content = [*({"type": part} for part in parts), {"type": "text", "text": text}]
        turns = [{"role": "user", "content": content}]
        chat = str(processor.apply_chat_template(turns, add_generation_prompt=True, tokenize=False))
        # The tokenizer would add a second token for the beginning.
        tokenizer = processor.tokenizer
        adds_it = tokenizer.bos_token_id in tokenizer("").input_ids
        return chat.removeprefix(tokenizer.bos_token) if adds_it else chat
    return "".join(marks) + text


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
    """Returns the start token and the float model's greedy choices, or without a head the next
    numbers.
    """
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
