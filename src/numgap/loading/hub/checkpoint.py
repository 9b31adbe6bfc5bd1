"""Loads a model and its processors through transformers, and checks that they are whole."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import transformers
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from numgap.errors import InputError, summarize


class Checkpoint:
    """What `save_pretrained` wrote. Each processor is loaded when it is first used."""

    def __init__(self, name: str, label: str) -> None:
        self.label, self._name = label, name
        advice = "Check the name and your connection. For a model with code of its own, write a "
        load = functools.partial(self._load, label, advice + "model file.")
        config = load(transformers.AutoConfig)
        named = (getattr(transformers, each, None) for each in config.architectures or ())
        known = next(filter(None, named), None)
        is_timm = config.model_type == "timm_wrapper"
        auto = transformers.AutoModelForImageClassification if is_timm else transformers.AutoModel
        # Plain attention shows its scores, and is what a delegate can take.
        options = {"dtype": torch.float32, "attn_implementation": "eager"}
        model, report = load(known or auto, output_loading_info=True, **options)
        if config.architectures and known is None and report["unexpected_keys"]:
            raise InputError(
                f"{label} is a {config.architectures[0]}, which transformers does not have, and a "
                f"{type(model).__name__} would leave out {_listed(report['unexpected_keys'])}. "
                "Load it with its own class in a model file."
            )
        self.model: Any = model.eval()
        self._missing = set(report["missing_keys"])
        for part in self._networks().values():
            part.config.use_cache, part.config.return_dict = False, True
        self._drop_missing_pooler()

    @functools.cached_property
    def tokenizer(self) -> Any:
        return self._processor("tokenizer", transformers.AutoTokenizer)

    @functools.cached_property
    def image_processor(self) -> Any:
        return self._processor("image processor", transformers.AutoImageProcessor)

    @functools.cached_property
    def feature_extractor(self) -> Any:
        return self._processor("feature extractor", transformers.AutoFeatureExtractor)

    @functools.cached_property
    def processor(self) -> Any:
        return self._processor("processor", transformers.AutoProcessor)

    def checked_call(self, inputs: Mapping[str, Any]) -> Any:
        """Returns the model's outputs.

        Refuses one that reads a random weight, or has an idle network.
        """
        with torch.no_grad(), _Reads() as reads:
            outputs = self.model(**inputs)
        tensors = self.model.state_dict(keep_vars=True)
        # Integers, such as positions, are computed when the model is made.
        floats = {key for key, tensor in tensors.items() if tensor.is_floating_point()}
        if random := [key for key in self._missing & floats if id(tensors[key]) in reads.ids]:
            raise InputError(
                f"{self.label} has no weights for {_listed(random)}, which transformers would "
                f"make up. Save the trained {type(self.model).__name__} whole, or name the class "
                "that was saved under architectures in its config.json."
            )
        for path, network in self._networks().items():
            weights = {id(weight) for weight in network.parameters()}
            if weights and not weights & reads.ids:
                raise InputError(
                    f"The {path} of {self.label} does not run on {', '.join(inputs)}, so it would "
                    "go unchecked. Give its inputs too, as arrays in --data or in a model file."
                )
        return outputs

    def _networks(self) -> dict[str, Any]:
        modules = self.model.named_modules()
        return {path: m for path, m in modules if isinstance(m, transformers.PreTrainedModel)}

    def _drop_missing_pooler(self) -> None:
        """Removes a pooler that has no weights.

        A bare encoder is often saved without its pooler, and then runs without it.
        """
        pooler = getattr(self.model, "pooler", None)
        keys = {f"pooler.{key}" for key in pooler.state_dict()} if pooler is not None else set()
        if keys and keys <= self._missing:
            self.model.pooler = None

    def _processor(self, part: str, kind: Any) -> Any:
        advice = f"Save the {part} beside the model with its save_pretrained."
        return self._load(f"the {part} of {self.label}", advice, kind)

    def _load(self, what: str, advice: str, kind: Any, **options: Any) -> Any:
        try:
            return kind.from_pretrained(self._name, trust_remote_code=False, **options)
        except Exception as error:
            raise InputError(
                f"transformers cannot load {what}: {summarize(error)}\n{advice}"
            ) from error


class _Reads(TorchFunctionMode):
    """Collects the tensors that are computed with. Asking for a dtype or a shape is no read."""

    def __init__(self) -> None:
        self.ids: set[int] = set()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if any(isinstance(leaf, torch.Tensor) for leaf in pytree.tree_leaves(result)):
            self.ids.update(map(id, pytree.tree_leaves((args, kwargs))))
        return result


def _listed(keys: Any) -> str:
    names = sorted(keys)
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")
