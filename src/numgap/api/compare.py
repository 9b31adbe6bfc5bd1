"""The comparison's front door."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from numgap.api.data_names import data_names_in
from numgap.api.next_steps import next_commands
from numgap.api.quiet import quiet
from numgap.api.report_runs import keep_sources
from numgap.api.storing import ComparisonStore, on_failure
from numgap.errors import InputError, NumgapError
from numgap.loading.choices import Workload
from numgap.pipeline.data.selection import held
from numgap.pipeline.opening import amending, opened_spec, undisturbed
from numgap.pipeline.options import DEFAULT_TIMEOUT, Options
from numgap.results import side_by_side
from numgap.results.side_by_side import Failure, SideBySide
from numgap.results.stored import run_folder
from numgap.results.stored.recipe_file import as_recipe
from numgap.targets.base import AnyTarget, Settings, Target
from numgap.targets.registry import find_target

if TYPE_CHECKING:
    from torch import Tensor
    from torch.export import ExportedProgram
    from torch.nn import Module

    from numgap.loading.model_spec import ModelSpec
    from numgap.results.comparison import Comparison
    from numgap.results.recipe import Recipe

TargetChoice = str | AnyTarget | type[AnyTarget]


@overload
def compare(
    model: Any, inputs: Any = None, *, target: TargetChoice | None = None, **options: Any
) -> Comparison: ...


@overload
def compare(
    model: Any, inputs: Any = None, *, target: list[Any] | tuple[Any, ...], **options: Any
) -> SideBySide: ...


def compare(  # type: ignore[misc]  # the overloads leave the options to this signature
    model: Module | ExportedProgram | str | os.PathLike[str],
    inputs: Any = None,
    *,
    target: TargetChoice | list[TargetChoice] | tuple[TargetChoice, ...] | None = None,
    quantize: str | None = None,
    samples: Iterable[Any] | None = None,
    dynamic_shapes: Any = None,
    quantizer: Any = None,
    lower: Callable[[ExportedProgram], Any] | None = None,
    metric: Callable[[Any, Any], Any] | None = None,
    comparator: Callable[[Tensor, Tensor], Any] | None = None,
    strict: bool = False,
    out: str | os.PathLike[str] | None = None,
    cache: bool = True,
    timeout: float = DEFAULT_TIMEOUT,
    verbose: bool = False,
    autocast: bool = False,
    device: str | None = None,
    compute_units: str | None = None,
    watch: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    feature_dirs: Any = None,
    recipe: Recipe | str | os.PathLike[str] | None = None,
    baseline: str | os.PathLike[str] | None = None,
    data: Any = None,
    calibration: Any = None,
    column: str | None = None,
    preprocess: Callable[[Any], Any] | None = None,
    task: str | None = None,
    steps: int | None = None,
    shares: str = "output",
    memory: float | None = None,
    group: Any = None,
    method: str | None = None,
    pte: str | os.PathLike[str] | None = None,
    recorded: str | os.PathLike[str] | None = None,
    min_snr: float | None = None,
) -> Comparison | SideBySide:
    """Run `model` on `target`, and find where and why its numbers part from eager PyTorch's.

    Args:
        model: A module, an exported program, `"hf:NAME"`, or the path of a model file, a `.pt2`
            file or a folder of transformers.
            Arguments given here take the place of a model file's functions.
        inputs: The example inputs: a tuple, a dict of keyword arguments or one tensor.
        target: A name such as `"xnnpack"`, or your own target's class. For a list of targets,
            the result is a `SideBySide`.
        quantize: `"int8"`, `"int8-dynamic"`, or `"none"` to pass over a model file's quantizer.
        samples: Inputs to feed in order to one loaded program. They also calibrate the quantizer.
        dynamic_shapes: What `torch.export.export` takes.
        quantizer: A PT2E quantizer.
        lower: Takes the exported program and lowers it for ExecuTorch.
        metric: Scores the model's outputs, as `metric(reference, output)`.
        comparator: Scores each site's tensors, as `comparator(reference, target)`.
        strict: Export with `strict=True`.
        out: A folder for `report.html`, and the result for `numgap.load`.
        cache: Reuse and keep builds.
        timeout: Seconds that the runtime may take to load the program or to run one sample.
        verbose: Let other libraries' warnings and logs through.
        autocast: For `fp16` and `bf16`: run under `torch.autocast`, and do not cast the model.
        device: For those and `inductor`: `"cpu"`, `"cuda"` or `"cuda:N"`.
        compute_units: For `coreml` on macOS: `"all"`, `"cpu"`, `"cpu-gpu"` or `"cpu-ne"`.
        watch: A config of `numgap.watch`, whose inspecting features fill `statistics`.
        feature_dirs: Folders or files with features of your own.
        recipe: The changes that `numgap.fix` found, or the path of its `recipe.yaml`.
        baseline: A folder that `out` named earlier. The result's `baseline` says what got worse.
        data: Samples to stream: a file, a folder, a `DataLoader` or any other iterable.
        calibration: Other samples of the same kinds, for the quantizer.
        column: The name of the texts in CSV or JSON Lines.
        preprocess: Makes the inputs of one call of a text, an image or a sound.
        task: `"classify"`, `"embed"`, `"generate"` or `"none"`: how to read the first output.
        steps: The tokens that an `hf:` language model or encoder-decoder decodes.
        shares: `"metric"` divides the change in `metric`, or in the task's loss, among the sites.
        memory: Megabytes for the tensors that are held at once.
        group: A `torch.distributed` group, whose ranks all make this call and divide the data.
        method: The module's method to compare, and that of `pte`.
        pte: A built program to probe. Nothing is lowered.
        recorded: The folder of `numgap.probe`, with what a device wrote into it.
        min_snr: The bar that the report shows. A run below it does not replace its baseline.

    Raises:
        InputError: The model, an input or an option cannot be used.
        TargetError: The target could not build or run the model.
    """
    folder = None if out is None else Path(out).expanduser()
    built = [None if path is None else Path(path) for path in (pte, recorded)]
    settings = Settings(autocast, device, compute_units)
    options = Options(
        quantize,
        strict,
        cache,
        timeout,
        folder,
        comparator,
        settings=settings,
        watch=watch,
        feature_dirs=feature_dirs,
        recipe=as_recipe(recipe),
        baseline=None if baseline is None else Path(baseline).expanduser(),
        min_snr=min_snr,
        workload=Workload(data, calibration, column, task, steps, method, *built),
        shares=shares,
        memory=memory,
        group=group,
    )
    hooks = {"dynamic_shapes": dynamic_shapes, "lower": lower, "metric": metric}
    hooks["preprocess"] = preprocess
    amend = amending(inputs, quantize, samples=samples, quantizer=quantizer, **hooks)
    with quiet(verbose):
        if isinstance(target, list | tuple):
            return run_side_by_side(model, inputs, target, options, amend)
        return run_comparison(model, inputs, target, options, amend)


def run_comparison(
    model: object,
    inputs: object,
    choice: TargetChoice | None,
    options: Options,
    amend: Callable[[ModelSpec], ModelSpec] = lambda spec: spec,
) -> Comparison:
    target = _target_for(choice, options.workload)
    stored = options.baseline
    # It may be what a run on several targets wrote.
    if stored and not (stored / "result.json").exists() and (stored / target.name).is_dir():
        stored /= target.name
    store = _store_for(options, [stored])
    add_baseline = _holding_to(stored)
    with (
        opened_spec(model, inputs, [target], options, amend) as spec,
        on_failure(store.withdraw if store else None),
    ):
        if isinstance(target, Target) and target.recorded_samples is not None:
            spec = held(spec, target.recorded_samples)
        result = _compare_on(model, spec, target, options, add_baseline)
    if store:
        store.store(result, passes=result.passes(options.min_snr), source=options.source)
    return result


def run_side_by_side(
    model: object,
    inputs: object,
    choices: Sequence[TargetChoice],
    options: Options,
    amend: Callable[[ModelSpec], ModelSpec] = lambda spec: spec,
) -> SideBySide:
    """A target that fails does not keep the others from running."""
    if options.workload.pte or options.workload.recorded:
        raise InputError("A built program is for one target. Name only that one.")
    targets = list({target.name: target for target in map(find_target, choices)}.values())
    if not targets:
        raise InputError("The list of targets is empty. Name at least one.")
    stored = [options.baseline and options.baseline / target.name for target in targets]
    store = _store_for(options, stored, [target.name for target in targets])
    checks = list(map(_holding_to, stored))
    with (
        opened_spec(model, inputs, targets, options, amend) as spec,
        on_failure(store.withdraw if store else None),
    ):
        results = SideBySide(side_by_side.FORMAT, spec.name, [], [])
        for target, add_baseline in zip(targets, checks, strict=True):
            try:
                results.comparisons.append(_compare_on(model, spec, target, options, add_baseline))
            except NumgapError as error:
                failure = Failure(target.name, str(error), error.stage, error.exit_status)
                results.failures.append(failure)
    # Only now is it known whether the run may replace its baseline.
    if store:
        store.store(results, passes=results.passes(options.min_snr), source=options.source)
    return results


def _store_for(
    options: Options, held_to: Sequence[Path | None], targets: Sequence[str] = ()
) -> ComparisonStore | None:
    if options.out is None:
        return None
    store = ComparisonStore(options.out, options.baseline, list(filter(None, held_to)))
    store.check(targets)
    return store


def _target_for(choice: TargetChoice | None, workload: Workload) -> AnyTarget:
    if not (workload.pte or workload.recorded):
        if choice is None:
            raise InputError("No target is named. Give one, such as --target xnnpack.")
        return find_target(choice)
    from numgap.pipeline.prebuilt_targets import standing_in

    pte, recorded = (path and path.expanduser() for path in (workload.pte, workload.recorded))
    name = choice if choice is None or isinstance(choice, str) else choice.name
    return standing_in(name, pte=pte, recorded=recorded, method=workload.method)


def _compare_on(
    model: object,
    spec: ModelSpec,
    target: AnyTarget,
    options: Options,
    add_baseline: Callable[[Comparison], None],
) -> Comparison:
    add_statistics = _inspecting(options)
    from numgap.pipeline.model_warnings import examine_with_warnings

    result = examine_with_warnings(spec, target, options)
    add_baseline(result)
    with undisturbed(spec):
        add_statistics(result, spec.model)
    outline = keep_sources(result)
    outline.min_snr = options.min_snr
    outline.next_commands = list(next_commands(result, model, target, options))
    texts = dataclasses.replace(result, sites=[], statistics=[])
    outline.data_names = data_names_in(texts, options.workload)
    return result


def _holding_to(folder: Path | None) -> Callable[[Comparison], None]:
    """Reads the baseline at once: a mistake must not cost a build, and `out` may replace it."""
    if folder is None:
        return lambda result: None
    from numgap.analysis.aggregate.regressions import against_baseline

    stored = run_folder.load(folder)

    def add_baseline(result: Comparison) -> None:
        result.baseline = against_baseline(result, stored, str(folder))

    return add_baseline


def _inspecting(options: Options) -> Callable[[Comparison, object], None]:
    """Reads the config at once, so that a mistake in it does not cost a build."""
    if options.watch is None:
        if options.feature_dirs:
            raise InputError("Features run only where a config names them. Give one to watch.")
        return lambda result, model: None
    from numgap.api.watch import load_config
    from numgap.training.captured import add_statistics

    config = load_config(options.watch, options.feature_dirs)
    return lambda result, model: add_statistics(result, config, model)
