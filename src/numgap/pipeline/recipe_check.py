"""Checks that a recipe was made for this model and target, and takes over its options."""

from __future__ import annotations

import dataclasses
import hashlib
from typing import TYPE_CHECKING, Any

from numgap.errors import InputError
from numgap.pipeline.options import Options
from numgap.results.recipe import QUANTIZING, WIDENING, Recipe, misfit
from numgap.targets.base import Target

if TYPE_CHECKING:
    from numgap.loading.model_spec import ModelSpec


def following_recipe(spec: ModelSpec, target: Target, options: Options) -> Options:
    """Whether its operators are there is checked where they are changed."""
    if (recipe := options.recipe) is None:
        return options
    if recipe.target != target.name:
        raise misfit(f"it is for the target {recipe.target}, not for {target.name}")
    for change in recipe.changes:
        if change.action not in target.remedies:
            raise misfit(f"the target {target.name} has no action {change.action}")
    if options.settings.autocast and not recipe.autocast:
        raise misfit("it is for the cast model, not for autocast")
    if recipe.parameters not in (None, count := parameter_count(spec.model)):
        raise misfit(f"it is for {recipe.parameters:,} parameters, and this model has {count:,}")
    if recipe.weights not in (None, recipe.weights and weights_hash(spec.model)):
        raise misfit("its tensors were fitted to other weights")
    return dataclasses.replace(
        options,
        quantize=_scheme(recipe, spec, target, options.quantize),
        settings=dataclasses.replace(options.settings, autocast=recipe.autocast),
    )


def parameter_count(model: Any) -> int:
    """An exported program lists a tied weight under each of its names."""
    return sum({(p.data_ptr(), p.shape): p.numel() for p in model.parameters()}.values())


def weights_hash(model: Any) -> str:
    """It is the same for a module and for its exported program."""
    import torch

    plain = (p.detach() for p in model.parameters() if type(p) is torch.nn.Parameter)
    hashes = {hashlib.sha256(p.flatten().view(torch.uint8).numpy().data).digest() for p in plain}
    return hashlib.sha256(b"".join(sorted(hashes))).hexdigest()


def _scheme(recipe: Recipe, spec: ModelSpec, target: Target, given: str | None) -> str | None:
    if recipe.quantize not in (None, "none", "custom", *target.schemes):
        raise misfit(f"the target {target.name} has no quantization named {recipe.quantize!r}")
    scheme = given or (None if recipe.quantize == "custom" else recipe.quantize)
    used = scheme or ("custom" if spec.quantizer else "none")
    if recipe.quantize == "custom" and given is None and spec.quantizer is None:
        raise InputError("The recipe is for the model's own quantizer. Give that quantizer.")
    changes_quantization = recipe.with_action((*QUANTIZING, *WIDENING))
    if changes_quantization and (used == "none" or recipe.quantize not in (None, used)):
        raise misfit(f"it is for the quantization {recipe.quantize or 'of layers'}, not for {used}")
    return scheme
