"""Applies a recipe in the user's own script, by the steps that `fix` has checked."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from numgap.api.request import Request, quiet
from numgap.errors import InputError
from numgap.pipeline.data.selection import held
from numgap.pipeline.options import Options
from numgap.pipeline.recipe_check import following_recipe
from numgap.results.recipe import LOWERING, Recipe
from numgap.targets.base import Target
from numgap.targets.registry import find_target

if TYPE_CHECKING:
    from torch.export import ExportedProgram
    from torch.nn import Module

    from numgap.loading.model_spec import ModelSpec


def apply_recipe(
    recipe: str | os.PathLike[str] | Recipe,
    model: Module | ExportedProgram,
    inputs: Any = None,
    *,
    samples: Iterable[Any] | None = None,
    dynamic_shapes: Any = None,
    quantizer: Any = None,
    lower: Callable[[ExportedProgram], Any] | None = None,
    strict: bool = False,
    target: Target | type[Target] | None = None,
    data: Any = None,
    calibration: Any = None,
    column: str | None = None,
    preprocess: Callable[[Any], Any] | None = None,
) -> Any:
    """Returns the float `model` with a recipe's changes. The model itself stays as it is.

    For `fp16`, `bf16` and `inductor` it returns a module, to cast or compile as before. For the
    other targets it exports and quantizes, and returns the `ExportedProgram`, or what `lower`
    makes of that. The arguments are those of `compare`.

    Args:
        recipe: The path of a `recipe.yaml`, or the `recipe` of a result of `fix`.
        lower: Needed if the recipe keeps operators out of a delegate or, on Core ML, in float32.
        target: The class of a target of your own that is not registered.

    Raises:
        InputError: The recipe cannot be read, or does not fit the model.
    """
    return _apply(**locals())


def _apply(lower: Callable[[ExportedProgram], Any] | None, **arguments: Any) -> Any:
    request = Request.of(**arguments)
    if (recipe := request.options.recipe) is None:
        raise InputError("The recipe is None. Give the path of a recipe.yaml.")
    target = find_target(request.target or recipe.target)
    if isinstance(request.model, str | os.PathLike):
        raise InputError("The model is a path. Give the module or the exported program itself.")
    with request.loaded(target) as loaded:
        spec = held(loaded)
        options = following_recipe(spec, target, request.options)
        if not target.exports:
            return _changed_module(recipe, spec, lower)
        if lower is None and (needing := recipe.with_action(LOWERING)):
            raise InputError(
                f"The recipe's {needing[0].action} acts while the program is lowered. Give your "
                "lowering as a function of the exported program, in `lower`."
            )
        # The script's own quantizer takes the place of the scheme's.
        exported = _exported(recipe, spec, target, request.options if spec.quantizer else options)
        if lower is None:
            return exported
        with target.lowering(recipe.changes):
            return lower(exported)


def _changed_module(recipe: Recipe, spec: ModelSpec, lower: object) -> Module:
    import torch

    from numgap.passes.keep_fp32.module_changes import ModuleChanges

    if (
        not isinstance(spec.model, torch.nn.Module)
        or lower
        or spec.quantizer
        or spec.dynamic_shapes
    ):
        raise InputError(
            f"A recipe for {recipe.target} changes the module itself. Give the module and its "
            "inputs, and cast or compile what is returned."
        )
    changes = ModuleChanges(recipe.changes, [spec.example, *(spec.samples or ())])
    try:
        with spec.undisturbed():
            # What torch.compile returns wraps the module that fix checked.
            return changes(getattr(spec.model, "_orig_mod", spec.model))
    except InputError as error:
        if not _lacks_samples(recipe, spec):
            raise
        raise InputError(
            f"{error}\nOr give its {recipe.samples} samples in `samples`, if they take "
            "other ways through the model's code than the example inputs."
        ) from error


def _exported(recipe: Recipe, spec: ModelSpec, target: Target, options: Options) -> ExportedProgram:
    import torch

    from numgap.pipeline.exported_run import ExportedRun

    with quiet(), spec.undisturbed(), torch.inference_mode(False):
        _, program = ExportedRun(spec, target, options).prepare(compares=False)
        if _lacks_samples(recipe, spec) and program.layers and program.is_calibrated:
            raise InputError(
                f"The recipe was checked with {recipe.samples} samples, and the example inputs "
                "alone calibrate other ranges. Give the samples in `samples`."
            )
        return program.export()


def _lacks_samples(recipe: Recipe, spec: ModelSpec) -> bool:
    return not (spec.samples or spec.calibration) and (recipe.samples or 1) > 1
