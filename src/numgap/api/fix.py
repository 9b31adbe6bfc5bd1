"""`numgap.fix`: searches for a recipe, and stores it with the repaired artefact."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numgap.api.report_runs import data_names_in
from numgap.api.request import Request, TargetChoice, quietly
from numgap.api.storing import on_failure, store_command
from numgap.errors import InputError
from numgap.pipeline.data.selection import held
from numgap.pipeline.options import DEFAULT_TIMEOUT, Options
from numgap.pipeline.recipe_check import parameter_count
from numgap.repair.bar import Bar, Budget
from numgap.results.recipe import Recipe
from numgap.results.stored import recipe_file
from numgap.storage.output_folder import OutputFolder
from numgap.storage.scratch import scratch_folder
from numgap.targets.base import Target

if TYPE_CHECKING:
    from torch.export import ExportedProgram
    from torch.nn import Module

    from numgap.loading.model_spec import ModelSpec
    from numgap.results.repair import Repair

_ENOUGH_SAMPLES, _HOLD_OUT = 8, 4


def fix(
    model: Module | ExportedProgram | str | os.PathLike[str],
    inputs: Any = None,
    *,
    target: TargetChoice,
    min_snr: float | None = None,
    min_metric: float | None = None,
    max_metric: float | None = None,
    min_top1: float | None = None,
    max_kl: float | None = None,
    task: str | None = None,
    stay_quantized: bool = False,
    max_growth: float | None = None,
    optimize: str = "size",
    out: str | os.PathLike[str] | None = None,
    quantize: str | None = None,
    samples: Iterable[Any] | None = None,
    dynamic_shapes: Any = None,
    quantizer: Any = None,
    lower: Callable[[ExportedProgram], Any] | None = None,
    metric: Callable[[Any, Any], Any] | None = None,
    strict: bool = False,
    cache: bool = True,
    timeout: float = DEFAULT_TIMEOUT,
    verbose: bool = False,
    autocast: bool = False,
    device: str | None = None,
    compute_units: str | None = None,
    data: Any = None,
    calibration: Any = None,
    column: str | None = None,
    preprocess: Callable[[Any], Any] | None = None,
    steps: int | None = None,
    method: str | None = None,
) -> Repair:
    """Find the cheapest changes that remove every fault and overflow and reach a bar, on `target`.

    With no bar and nothing of that kind, it mends the first finding. The result's `repaired` says
    whether it succeeded. The other arguments are those of `compare`.

    Args:
        min_snr: The SNR of the output to reach, in dB.
        min_metric: The value of `metric` to reach, if higher is better.
        max_metric: The same, if lower is better.
        min_top1: The fraction of predictions that must agree with the float model's.
        max_kl: The largest mean KL divergence from the float model, in nats.
        stay_quantized: Keep every layer in its scheme, or give it wider integers.
        max_growth: The most that the artefact may grow, in percent.
        optimize: What a change costs: `"size"` or `"latency"`.
        out: A folder for the artefact, `recipe.yaml` and `report.html`.

    Raises:
        InputError: The model, an input or an option cannot be used.
        TargetError: The target could not build or run the unchanged model.
    """
    return quietly(run_fix, **locals())


def run_fix(**arguments: Any) -> Repair:
    bar, budget = (
        kind(**{field.name: arguments.pop(field.name) for field in dataclasses.fields(kind)})
        for kind in (Bar, Budget)
    )
    assert isinstance(bar, Bar) and isinstance(budget, Budget)
    request = Request.of(**arguments)
    options = request.options
    target = request.one_target(
        "A repair is for one target. Name one, and run fix again for the next."
    )
    if budget.max_growth is not None and not target.exports:
        raise InputError(f"The target {target.name} writes no file. Leave out --max-growth.")
    out = options.out and OutputFolder(options.out, "fix", has_report=True)
    if out:
        out.check([recipe_file.NAME, recipe_file.TENSORS, *target.ships_as])
    with (
        request.opened(target) as spec,
        scratch_folder() as builds,
        on_failure(out.withdraw if out else None),
    ):
        from numgap.repair.data_rounds import fix_on_all_data
        from numgap.repair.report import report

        if bar.needs_metric and spec.metric is None:
            raise InputError(
                "The bar is for a metric, and the model has none. Define "
                "metric(reference, output) in the model file, or give --min-snr."
            )
        if bar.needs_task:
            spec = _with_logits(spec, options)
        if budget.stay_quantized and (
            options.quantize == "none" or not (options.quantize or spec.quantizer)
        ):
            raise InputError(
                "--stay-quantized is for a model that numgap quantizes. Give the float model, with "
                "--quantize or a quantizer()."
            )
        blank = _blank_recipe(spec, target, options)
        is_asked = bar.is_set or budget.is_set
        options = dataclasses.replace(options, recipe=blank, urgent_only=is_asked)
        fixing = fix_on_all_data(spec, target, options, builds, bar, budget)
        recipe = recipe_file.files_of(fixing.best.recipe) if out else {}
        files: dict[str, bytes | Path] = {**fixing.trials.files(fixing.best), **recipe}
        result = report(fixing, list(files) if out else [])
        if out:
            names = [] if options.source else data_names_in(result, options.workload)
            store_command(result, out, files, source=options.source, data_names=names)
    return result


def _with_logits(spec: ModelSpec, options: Options) -> ModelSpec:
    """A bar on predictions implies the task `classify`, unless another is named."""
    if spec.task == "embed" or options.workload.task == "none":
        raise InputError(
            "--min-top1 and --max-kl are for logits. Give --task classify or generate if the "
            "first output holds them, and else --min-snr."
        )
    return dataclasses.replace(spec, task=spec.task or "classify")


def _blank_recipe(spec: ModelSpec, target: Target, options: Options) -> Recipe:
    spec = held(spec)
    is_custom = spec.quantizer is not None and target.exports
    return Recipe(
        target=target.name,
        quantize=options.quantize or ("custom" if is_custom else None),
        autocast=options.settings.autocast,
        parameters=parameter_count(spec.model),
        samples=len(spec.samples) if spec.samples else None,
        hold_out=_HOLD_OUT if len(spec.samples or ()) >= _ENOUGH_SAMPLES else None,
    )
