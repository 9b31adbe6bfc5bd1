"""A causal language model as it ships: one program for prefill and decode, with a KV cache."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache
from transformers.pytorch_utils import Conv1D

from numgap.errors import InputError
from numgap.ir.inputs import Inputs
from numgap.loading.data.records import Arrays, DataRecord
from numgap.loading.hub.checkpoint import Checkpoint
from numgap.loading.hub.tokenizing import positions_of, token_count
from numgap.loading.model_spec import ModelSpec

# Of the logits' spread. Float32 sums in another order stay well below it.
_TOLERANCE = 1e-3
_KEPT_TEXTS = 1024
_OWN_TOKENS, _MOST_OWN_TEXTS = 2560, 128
_BUFFERS = {"keys": "key_cache", "values": "value_cache", "cumulative_length": "cumulative_length"}


class CachedDecoder(TorchExportableModuleWithStaticCache):
    def forward(self, input_ids: Tensor, start: Tensor) -> Tensor:  # type: ignore[override]
        # Casting or moving the model replaces its buffers, and the cache would keep the old ones.
        layers: list[Any] = self.static_cache.layers
        for index, layer in enumerate(layers):
            for name, buffer in _BUFFERS.items():
                if hasattr(self, f"{buffer}_{index}"):
                    setattr(layer, name, getattr(self, f"{buffer}_{index}"))
            layer.device = input_ids.device
        positions = torch.arange(input_ids.shape[1], device=input_ids.device) + start
        return super().forward(input_ids=input_ids, cache_position=positions)  # type: ignore[arg-type]


def language_model(
    checkpoint: Checkpoint, records: Sequence[DataRecord], steps: int, is_whole: bool
) -> ModelSpec:
    """Returns the model with a static cache if that gives its own logits, and else without
    a cache.
    """
    label, model, tokenizer = checkpoint.label, checkpoint.model, checkpoint.tokenizer
    room = positions_of(model) - steps
    if steps < 0 or room < 4:
        raise InputError(f"--steps is {steps}. Give 0 to {room + steps - 4}, for this model.")
    if any(isinstance(record, Arrays) for record in records):
        raise InputError(f"{label} takes prompts. Give texts as its data, or write a model file.")
    notes: list[str] = []
    length = max(token_count(tokenizer, records, room, notes), 4)

    def prompt_of(text: Any) -> Tensor:
        if not isinstance(text, str):
            raise InputError("the model takes texts.")
        if not (tokens := tokenizer(text, verbose=False).input_ids[:length]):
            raise InputError("the model takes texts that are not empty.")
        return torch.tensor([tokens])

    # As many tokens as any prompt reaches, since a window of attention shows only once it is full.
    size = model.get_input_embeddings().weight.shape[0]
    text = torch.randint(size, (1, length + steps), generator=torch.Generator().manual_seed(0))
    logits = checkpoint.checked_call({"input_ids": text}).logits
    if is_whole:

        @functools.lru_cache(_KEPT_TEXTS)
        def whole(prompt: str | None) -> tuple[Tensor]:
            tokens = prompt_of(prompt)
            return (_continued(model, tokens, steps, tokens.shape[1] + steps)["input_ids"],)

        def preprocess(prompt: Any) -> tuple[Tensor]:
            return whole(prompt if isinstance(prompt, str) else None)

        example = Inputs((text,), {})
        return ModelSpec(
            label,
            model,
            example,
            dynamic_shapes=({1: torch.export.Dim.AUTO},),
            preprocess=preprocess,
            task="classify",
            notes=tuple(notes),
        )
    decoder = _with_cache(_with_linear_layers(model), text, length, logits)
    if isinstance(decoder, str):
        notes.append(
            f"{decoder}, so each prompt and its {steps} tokens were compared in one call without a "
            "cache."
        )

        # Data is read several times, and decoding without a cache is slow.
        @functools.lru_cache(_KEPT_TEXTS)
        def continued(prompt: str | None) -> dict[str, Tensor]:
            return _continued(model, prompt_of(prompt), steps, length + steps)

        return ModelSpec(
            label,
            model,
            Inputs((), {"input_ids": text, "attention_mask": torch.ones_like(text)}),
            preprocess=lambda prompt: continued(prompt if isinstance(prompt, str) else None),
            own_texts=lambda: [
                Inputs((), {"input_ids": own, "attention_mask": torch.ones_like(own)})
                for own in _sampled(model, tokenizer, length + steps)
            ],
            task="classify",
            notes=tuple(notes),
        )
    return ModelSpec(
        label,
        decoder,
        Inputs((torch.zeros(1, length, dtype=torch.long), torch.tensor([0])), {}),
        dynamic_shapes=({1: torch.export.Dim("tokens", min=1, max=length)}, None),
        preprocess=lambda prompt: (prompt_of(prompt), torch.tensor([0])),
        unroll=functools.partial(_decoded, decoder, steps),
        own_texts=lambda: [
            Inputs((own, torch.tensor([0])), {})
            for own in _sampled(model, tokenizer, length + steps)
        ],
        task="generate",
        notes=tuple(notes),
    )


@torch.no_grad()
def _with_cache(model: Any, text: Tensor, length: int, logits: Tensor) -> CachedDecoder | str:
    """Returns a decoder that gives these logits for the text, or the reason why there is none."""
    model.generation_config = GenerationConfig(use_cache=True, cache_implementation="static")
    count = text.shape[1]
    try:
        decoder = CachedDecoder(model, batch_size=1, max_cache_len=count + 1).eval()
        private = _with_own_cache(decoder)
        for start, end in itertools.pairwise([0, *range(length, count + 1)]):
            cached = private(text[:, start:end], torch.tensor([start]))
            if not _agree(cached, logits[:, start:end]):
                return "With transformers' static cache the model gives other logits than its own"
    except Exception:
        return "The model's state does not fit transformers' static cache"
    return decoder


def _agree(cached: Tensor, own: Tensor) -> bool:
    # Medians, since the logits of forbidden tokens may be infinite.
    spread = float((own - own.median()).abs().nanmedian().nan_to_num())
    close = torch.isclose(cached, own, _TOLERANCE / 10, _TOLERANCE * spread, equal_nan=True)
    return cached.shape == own.shape and bool(close.all())


def _with_own_cache(decoder: CachedDecoder) -> CachedDecoder:
    return copy.deepcopy(decoder, {id(weight): weight for weight in decoder.parameters()})


def _with_linear_layers(model: Any) -> Any:
    """GPT-2's `Conv1D` is a transposed linear layer, which quantizers do not know."""
    # By path, so that each old weight is freed as soon as it is replaced.
    for path in [path for path, _ in model.named_modules()]:
        if isinstance(layer := model.get_submodule(path), Conv1D):
            linear = torch.nn.Linear(layer.nx, layer.nf, device="meta")
            linear.weight = torch.nn.Parameter(layer.weight.detach().T.contiguous())
            linear.bias = layer.bias
            model.set_submodule(path, linear)
    return model


@torch.no_grad()
def _decoded(decoder: CachedDecoder, steps: int, prompt: Inputs) -> list[Inputs]:
    """Returns the prefill, and then the float model's own greedy tokens, one a call."""
    private, calls = _with_own_cache(decoder), [prompt]
    for step in range(steps):
        token = private(*calls[-1].args)[:, -1:].argmax(-1)
        calls.append(Inputs((token, torch.tensor([prompt.args[0].shape[1] + step])), {}))
    return calls


@torch.no_grad()
def _sampled(model: Any, tokenizer: Any, length: int) -> tuple[Tensor, ...]:
    """Returns texts of the model's own, each a batch of one. Each starts at a random word."""
    count = min(max(_OWN_TOKENS // length, 8), _MOST_OWN_TEXTS)
    # Frequent words come early in a vocabulary, after its bytes and special tokens.
    first = torch.randint(len(tokenizer) // 64, len(tokenizer) // 4, (count, 1))
    special = tokenizer("").input_ids[:1] if tokenizer.bos_token_id is not None else []
    tokens = torch.cat([torch.tensor(special, dtype=torch.long).expand(count, -1), first], 1)
    fresh, cache = tokens, None
    while tokens.shape[1] < length:
        output = model(input_ids=fresh, past_key_values=cache, use_cache=True)
        cache = getattr(output, "past_key_values", None)
        drawn = torch.multinomial(output.logits[:, -1].softmax(-1), 1)
        tokens = torch.cat([tokens, drawn], 1)
        fresh = tokens if cache is None else drawn
    return tokens.split(1)


@torch.no_grad()
def _continued(model: Any, tokens: Tensor, steps: int, length: int) -> dict[str, Tensor]:
    """Returns the prompt and the float model's own greedy tokens, padded to the length."""
    for _ in range(steps):
        tokens = torch.cat([tokens, model(input_ids=tokens).logits[:, -1:].argmax(-1)], 1)
    places = torch.arange(length)
    # The text itself is the padding, which keeps the values there in their usual range.
    mask = (places < tokens.shape[1]).long()[None]
    return {"input_ids": tokens[:, places % tokens.shape[1]], "attention_mask": mask}
