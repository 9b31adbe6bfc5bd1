"""A causal language model as it ships: one program for prefill and decode, with a KV cache."""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache
from transformers.pytorch_utils import Conv1D

from numgap.errors import InputError, summarize
from numgap.loading.data.records import Arrays, Raw, Record
from numgap.loading.subject import Subject
from numgap.results.inputs import Inputs

_DEFAULT_STEPS, _LONGEST_PROMPT = 32, 256
_BUFFERS = {"keys": "key_cache", "values": "value_cache", "cumulative_length": "cumulative_length"}


class CachedDecoder(TorchExportableModuleWithStaticCache):
    def forward(self, input_ids: Tensor, start: Tensor) -> Tensor:  # type: ignore[override]
        # Casting the model replaces its buffers, and the cache would keep the old ones.
        layers: list[Any] = self.static_cache.layers
        for index, layer in enumerate(layers):
            for name, buffer in _BUFFERS.items():
                if hasattr(self, f"{buffer}_{index}"):
                    setattr(layer, name, getattr(self, f"{buffer}_{index}"))
        positions = torch.arange(input_ids.shape[1], device=input_ids.device) + start
        return super().forward(input_ids=input_ids, cache_position=positions)  # type: ignore[arg-type]


def language_model(
    label: str, model: Any, tokenizer: Any, records: Sequence[Record], steps: int | None
) -> Subject:
    steps = _DEFAULT_STEPS if steps is None else steps
    room = getattr(model.config, "max_position_embeddings", 2**31) - steps
    if steps < 0 or room < 4:
        raise InputError(f"--steps is {steps}. Give 0 to {room + steps - 4}, for this model.")
    if any(isinstance(record, Arrays) for record in records):
        raise InputError(f"{label} takes prompts. Give texts as its data, or write a model file.")
    texts = [r.content for r in records if isinstance(r, Raw) and isinstance(r.content, str)]
    longest = max((len(tokenizer(text, verbose=False).input_ids) for text in texts), default=0)
    length = min(max(longest, 4), room, _LONGEST_PROMPT)

    def preprocess(text: Any) -> tuple[Tensor, Tensor]:
        if not isinstance(text, str) or not (tokens := tokenizer(text).input_ids[:length]):
            raise InputError("the model takes texts that are not empty.")
        return torch.tensor([tokens]), torch.tensor([0])

    decoder = _with_cache(label, _with_linear_layers(model), length + steps + 1)
    return Subject(
        label,
        decoder,
        Inputs((torch.zeros(1, length, dtype=torch.long), torch.tensor([0])), {}),
        dynamic_shapes=({1: torch.export.Dim("tokens", min=1, max=length)}, None),
        preprocess=preprocess,
        unroll=functools.partial(_decoded, decoder, steps),
        task="generate",
        notes=(f"Prompts were cut off after {length} tokens.",) * (longest > length),
    )


def _with_cache(label: str, model: Any, length: int) -> CachedDecoder:
    model.generation_config = GenerationConfig(use_cache=True, cache_implementation="static")
    try:
        return CachedDecoder(model, batch_size=1, max_cache_len=length).eval()
    except Exception as error:
        raise InputError(
            f"transformers has no static cache for {label}: {summarize(error)}\nWrite a model file."
        ) from error


def _with_linear_layers(model: Any) -> Any:
    """GPT-2's `Conv1D` is a transposed linear layer, which quantizers do not know."""
    for path, layer in list(model.named_modules()):
        if isinstance(layer, Conv1D):
            linear = torch.nn.Linear(layer.nx, layer.nf, device="meta")
            linear.weight = torch.nn.Parameter(layer.weight.detach().T.contiguous())
            linear.bias = layer.bias
            model.set_submodule(path, linear)
    return model


@torch.no_grad()
def _decoded(decoder: CachedDecoder, steps: int, prompt: Inputs) -> list[Inputs]:
    """The prefill, and then the float model's own greedy tokens, one a call."""
    weights = {id(weight): weight for weight in decoder.parameters()}
    private, calls = copy.deepcopy(decoder, weights), [prompt]
    for step in range(steps):
        token = private(*calls[-1].args)[:, -1:].argmax(-1)
        calls.append(Inputs((token, torch.tensor([prompt.args[0].shape[1] + step])), {}))
    return calls
