"""Applies a recipe in the user's own script, by the steps that `fix` has checked."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from numgap.api.quiet import quiet
from numgap.api.request import Request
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
    """The float `model` with a recipe's changes. The model itself stays as it is.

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
    with request.loaded(target) as spec:
        return _applied(recipe, held(spec), target, lower, request.options.strict)


def _applied(
    loaded: Recipe,
    spec: ModelSpec,
    chosen: Target,
    lower: Callable[[ExportedProgram], Any] | None,
    strict: bool,
) -> Any:
    import torch

    model, quantizer = spec.model, spec.quantizer
    options = following_recipe(spec, chosen, Options(strict=strict, recipe=loaded))
    lacks_samples = not (spec.samples or spec.calibration) and (loaded.samples or 1) > 1
    if not chosen.exports:
        from numgap.passes.keep_fp32.module_changes import ModuleChanges

        if not isinstance(model, torch.nn.Module) or lower or quantizer or spec.dynamic_shapes:
            raise InputError(
                f"A recipe for {chosen.name} changes the module itself. Give the module and its "
                "inputs, and cast or compile what is returned."
            )
        # What torch.compile returns wraps the module that fix checked.
        module = getattr(model, "_orig_mod", model)
        calls = [spec.example, *(spec.samples or ())]
        try:
            with spec.undisturbed():
                return ModuleChanges(loaded.changes, calls)(module)
        except InputError as error:
            if not lacks_samples:
                raise
            raise InputError(
                f"{error}\nOr give its {loaded.samples} samples in `samples`, if they take "
                "other ways through the model's code than the example inputs."
            ) from error
    if lower is None and (needing := loaded.with_action(LOWERING)):
        raise InputError(
            f"The recipe's {needing[0].action} acts while the program is lowered. Give your "
            "lowering as a function of the exported program, in `lower`."
        )
    from numgap.pipeline.exported_run import ExportedRun

    if quantizer is not None:
        # The script's own quantizer takes the place of the scheme's.
        options = Options(strict=strict, recipe=loaded)
    with quiet(), spec.undisturbed(), torch.inference_mode(False):
        _, program = ExportedRun(spec, chosen, options).prepare(compares=False)
        if lacks_samples and program.layers and program.is_calibrated:
            raise InputError(
                f"The recipe was checked with {loaded.samples} samples, and the example inputs "
                "alone calibrate other ranges. Give the samples in `samples`."
            )
        exported = program.export()
    if lower is None:
        return exported
    with chosen.lowering(loaded.changes):
        return lower(exported)
