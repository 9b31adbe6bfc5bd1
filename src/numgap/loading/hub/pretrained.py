"""Loads `hf:NAME`, or a folder that `save_pretrained` wrote."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from numgap.errors import InputError, require, summarize
from numgap.loading.data import media
from numgap.loading.data.records import Arrays, Raw, Record
from numgap.loading.hub import natural
from numgap.loading.subject import Subject, as_inputs
from numgap.results.workload import Task

_MOST_TOKENS, _SECONDS_OF_SOUND = 512, 5


def load_pretrained(
    name: str, label: str, records: Sequence[Record], steps: int | None, uses_own: bool
) -> tuple[Subject, list[Record]]:
    """The model, and a few natural samples. The user's `records` set the length of its inputs."""
    require("transformers", extra="hf", purpose=f"Loading {label}")
    import transformers
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    config = _loaded(label, transformers.AutoConfig, name)
    model = _model(name, label, config)
    if type(model).__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values():
        from numgap.loading.hub.decoding import language_model

        tokenizer = _loaded(label, transformers.AutoTokenizer, name)
        own = natural.prompts()
        return language_model(label, model, tokenizer, [*records, *own * uses_own], steps), own
    if steps is not None:
        raise InputError(f"--steps is for a causal language model, which {label} is not.")
    notes: list[str] = []
    if config.is_encoder_decoder and model.main_input_name != "pixel_values":
        model = model.get_encoder()
        notes.append("Only the model's encoder was compared.")
    kind = model.main_input_name
    if kind == "input_ids":
        own, tokenizer = natural.sentences(), _loaded(label, transformers.AutoTokenizer, name)
        preprocess = _tokenizing(model, tokenizer, [*records, *own * uses_own], notes)
    elif kind == "pixel_values":
        own, processor = (
            natural.photographs(),
            _loaded(label, transformers.AutoImageProcessor, name),
        )
        preprocess = _taking("images", lambda image: processor(images=image, return_tensors="pt"))
    elif kind in ("input_features", "input_values"):
        own = natural.utterances()
        preprocess = _listening(_loaded(label, transformers.AutoFeatureExtractor, name))
    else:
        raise InputError(f"{label} takes {kind}, which numgap cannot make. Write a model file.")
    first = own[0].content if isinstance(own[0], Raw) else None
    example = preprocess(media.decode(first) if isinstance(first, Path) else first)
    if stored := next((record for record in records if isinstance(record, Arrays)), None):
        example = _like_stored(example, stored)
    subject = Subject(label, model, as_inputs(example), task=_task_of(model))
    return dataclasses.replace(subject, preprocess=preprocess, notes=tuple(notes)), own


def _task_of(model: Any) -> Task | None:
    head = type(model).__name__.partition("For")[2]
    if not head:
        return "embed"
    # One label is a score, as of a reranker or a regression.
    return None if "Classification" in head and model.config.num_labels == 1 else "classify"


def _model(name: str, label: str, config: Any) -> Any:
    import transformers

    is_timm = config.model_type == "timm_wrapper"
    fallback = transformers.AutoModelForImageClassification if is_timm else transformers.AutoModel
    kinds = [getattr(transformers, each, None) for each in config.architectures or ()]
    # Plain attention shows its scores, and is what a delegate can take.
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    model = _loaded(label, next(filter(None, kinds), fallback), name, **options)
    model.config.use_cache = False
    return model.eval()


def _loaded(label: str, kind: Any, name: str, **options: Any) -> Any:
    try:
        return kind.from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:
        raise InputError(
            f"transformers cannot load {label}: {summarize(error)}\nCheck the name and your "
            "connection. For a model with code of its own, write a model file."
        ) from error


def _tokenizing(
    model: Any, tokenizer: Any, records: Sequence[Record], notes: list[str]
) -> Callable[[Any], Any]:
    """Every text is padded to the length of the longest."""
    texts = [r.content for r in records if isinstance(r, Raw) and isinstance(r.content, str)]
    longest = max((len(tokenizer(text, verbose=False).input_ids) for text in texts), default=8)
    positions = getattr(model.config, "max_position_embeddings", _MOST_TOKENS)
    length = min(longest, tokenizer.model_max_length, positions, _MOST_TOKENS)
    if length < longest:
        notes.append(f"Texts were cut off after {length} tokens.")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    fixed = {"padding": "max_length", "truncation": True, "max_length": length}
    return _taking("texts", lambda text: tokenizer(text, return_tensors="pt", **fixed))


def _listening(extractor: Any) -> Callable[[Any], Any]:
    # Whisper's pads to 30 seconds by itself.
    length = getattr(extractor, "n_samples", _SECONDS_OF_SOUND * media.SAMPLING_RATE)
    fixed = {"padding": "max_length", "truncation": True, "max_length": length}
    rate = media.SAMPLING_RATE
    return _taking(
        "sounds", lambda s: extractor(s, sampling_rate=rate, return_tensors="pt", **fixed)
    )


def _taking(kind: str, process: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def preprocess(item: Any) -> Any:
        given = (
            "texts" if isinstance(item, str) else "sounds" if hasattr(item, "dtype") else "images"
        )
        if given != kind:
            raise InputError(f"the model takes {kind}, and not {given}.")
        return dict(process(item))

    return preprocess


def _like_stored(example: dict[str, torch.Tensor], stored: Arrays) -> dict[str, torch.Tensor]:
    """Tensors that the user has made set the sizes, and which inputs there are."""
    arrays = {key.strip().casefold(): array for key, array in stored.arrays.items()}
    arrays = {key: arrays[key] for key in example if key in arrays} or dict(
        zip(example, arrays.values(), strict=False)
    )
    shapes = {key: array.shape[1 - example[key].dim() :] for key, array in arrays.items()}
    return {key: example[key].new_ones(1, *shape) for key, shape in shapes.items()}
