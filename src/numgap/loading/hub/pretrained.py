"""Loads `hf:NAME`, or a folder that `save_pretrained` wrote."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from numgap.errors import InputError, summarize
from numgap.loading.data.records import Arrays, DataRecord, StoredArray
from numgap.loading.hub import natural
from numgap.loading.hub.checkpoint import Checkpoint
from numgap.loading.hub.preprocessing import (
    item_of,
    kinds_of,
    needs_decoder_tokens,
    parameters_of,
    preprocessing,
    with_decoder_tokens,
)
from numgap.loading.hub.tokenizing import check_vocabulary, texts_of
from numgap.loading.model_spec import ModelSpec, as_inputs
from numgap.results.workload import Task

_DEFAULT_STEPS = 32
# Inputs of a kind that numgap cannot make, and without which a model still runs.
_OTHER_INPUTS = {"bbox", "entity_ids", "input_boxes", "visual_embeds", "xpath_tags_seq"}


class Pretrained:
    def __init__(self, name: str, label: str) -> None:
        self._checkpoint = Checkpoint(name, label)
        self._label, model = label, self._checkpoint.model
        self.kinds = kinds_of(model)
        if not self.kinds:
            raise InputError(
                f"{label} takes {model.main_input_name}, which numgap cannot make. Write a model "
                "file."
            )
        is_causal = type(model).__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
        self._decodes = is_causal and self.kinds == ["texts"]
        self.own = natural.prompts() if self._decodes else natural.samples(self.kinds[0])
        """A few natural samples, for when the user gives none."""

    def spec(
        self, records: Sequence[DataRecord], steps: int | None, *, is_whole: bool = False
    ) -> ModelSpec:
        """Returns the model with its example and its preprocessing.

        The `records` that will be run set the length of the inputs. With `is_whole`, a language
        model takes each text in one call, as a second implementation expects it.
        """
        has_decoder = self._decodes or needs_decoder_tokens(self._checkpoint.model)
        if steps is not None and not has_decoder:
            raise InputError(f"--steps is for a model that decodes, which {self._label} does not.")
        steps = _DEFAULT_STEPS if steps is None else steps
        try:
            if self._decodes:
                from numgap.loading.hub.decoding import language_model

                return language_model(self._checkpoint, records, steps, is_whole)
            return self._single_call(records, steps)
        except InputError:
            raise
        except Exception as error:
            self.check_texts(records)
            raise InputError(
                f"{self._label} does not run on the {' and '.join(self.kinds)} that its processors "
                f"make: {summarize(error)}\nWrite a model file that gives it its inputs."
            ) from error

    def check_texts(self, records: Sequence[DataRecord]) -> None:
        """Refuses a tokenizer that would make unknown tokens of the records' texts."""
        if "texts" not in self.kinds or all(isinstance(record, Arrays) for record in records):
            return
        given = texts_of([record for record in records if record not in self.own])
        texts = given or texts_of(natural.sentences())
        check_vocabulary(self._label, self._checkpoint.tokenizer, texts, are_built_in=not given)

    def _single_call(self, records: Sequence[DataRecord], steps: int) -> ModelSpec:
        model = self._checkpoint.model
        notes: list[str] = []
        preprocess = preprocessing(self._checkpoint, records, notes)
        if needs_decoder_tokens(model):
            if steps < 0:
                raise InputError(f"--steps is {steps}. Give 0 or more.")
            preprocess = with_decoder_tokens(model, preprocess, steps)
        # The user's first sample, since the sizes of the inputs may depend on its kind.
        first = records[0] if len(self.kinds) > 1 else self.own[0]
        example = preprocess(item_of(self.own[0] if isinstance(first, Arrays) else first))
        if stored := next((record for record in records if isinstance(record, Arrays)), None):
            example = _stored_example(model, example, stored)
        if lacking := sorted(_OTHER_INPUTS.intersection(parameters_of(model)) - example.keys()):
            raise InputError(
                f"{self._label} also takes {lacking[0]}, which numgap cannot make. Give all inputs "
                "as arrays in --data, or write a model file."
            )
        task = _task_of(model, self._checkpoint.checked_call(example))
        if len(self.kinds) > 1 and not stored:
            notes.append(
                f"The model takes {' and '.join(self.kinds)}, so each sample went with built-in "
                "ones of the other kind."
            )
        inputs = as_inputs(example)
        return ModelSpec(
            self._label, model, inputs, preprocess=preprocess, task=task, notes=tuple(notes)
        )


def _task_of(model: Any, outputs: Any) -> Task | None:
    name, first = next(iter(outputs.items())) if isinstance(outputs, Mapping) else ("", None)
    head = re.search(r"For[A-Z]\w*", type(model).__name__)
    if "logits" not in name:
        return None if head else "embed"
    # One label is a score, as of a reranker. A map's classes are not in its last dimension.
    return "classify" if first is not None and first.dim() < 4 and first.shape[-1] > 1 else None


def _stored_example(model: Any, made: dict[str, Tensor], stored: Arrays) -> dict[str, Tensor]:
    """Returns the first stored sample. It sets the sizes, and which inputs there are.

    `made` is what the model's processors make of a built-in sample.
    """
    parameters = [name for name in parameters_of(model) if "label" not in name]
    # The order of `forward` holds for arrays without names, and a tokenizer's is another.
    usual = sorted(made, key=lambda key: (parameters + list(made)).index(key))
    arrays = {key.strip().casefold(): array for key, array in stored.arrays.items()}
    named = {key: arrays[key] for key in dict.fromkeys(usual + parameters) if key in arrays}
    arrays = named or dict(zip(usual, arrays.values(), strict=False))
    known = next((key for key in arrays if key in made), None)
    # Dimensions that count samples, or -1 if the batch's is left out.
    outer = len(arrays[known].shape) - made[known].dim() if known else 0
    example = {
        key: _first(stored.name, array, outer, made.get(key)) for key, array in arrays.items()
    }
    if "attention_mask" in example and not example["attention_mask"].any():
        raise InputError(
            f"In {stored.name}, the array that is taken for attention_mask has only zeros. Store "
            f"each input under its name: {', '.join(usual)}."
        )
    return example


def _first(name: str, array: StoredArray, outer: int, made: Tensor | None) -> Tensor:
    if made is not None:
        outer = len(array.shape) - made.dim()
    if outer not in (-1, 0, 1) or 0 in array.shape:
        raise InputError(
            f"{name} has an array of the shape {list(array.shape)}, which fits no input of the "
            "model. Store each input under its name, with a row for each sample."
        )
    first = array.read(...)[None] if outer < 0 or not array.shape else array.read(slice(0, 1))
    first = first[0] if outer > 0 else first
    if made is not None:
        return first.to(made.dtype)
    if first.is_floating_point():
        return first.float()
    return first if first.dtype == torch.bool else first.long()
