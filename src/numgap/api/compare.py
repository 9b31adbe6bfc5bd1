"""`numgap.compare`: runs a model on one target or several, and stores the result."""

from __future__ import annotations

import dataclasses
import os
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from numgap.api.report_runs import data_names_in, keep_sources
from numgap.api.request import Request, TargetChoice, quietly
from numgap.api.storing import ComparisonStore, on_failure
from numgap.errors import InputError, NumgapError
from numgap.pipeline.data.selection import held
from numgap.pipeline.options import DEFAULT_TIMEOUT, Options
from numgap.pipeline.other_sides import examine_program
from numgap.results import side_by_side
from numgap.results.side_by_side import Failure, SideBySide
from numgap.results.stored import run_folder
from numgap.targets.base import Target
from numgap.targets.open import OpenTarget
from numgap.targets.registry import find_target

if TYPE_CHECKING:
    from torch import Tensor
    from torch.export import ExportedProgram
    from torch.nn import Module

    from numgap.loading.model_spec import ModelSpec
    from numgap.results.comparison import Comparison
    from numgap.results.recipe import Recipe
if TYPE_CHECKING:
    from numgap.results.comparison import Comparison

_OF_THE_DATA = ("data", "calibration", "column", "steps", "method")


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
    against: Any = None,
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
    backward: bool = False,
    loss: Callable[[Any], Tensor] | None = None,
    arm_core: str | None = None,
) -> Comparison | SideBySide:
    """Run `model` on `target`, and find where and why its numbers part from eager PyTorch's.

    Args:
        model: A module, an exported program, `"hf:NAME"`, or the path of a model file, a `.pt2`
            file or a folder of transformers.
            Arguments given here take the place of a model file's functions.
        inputs: The example inputs: a tuple, a dict of keyword arguments or one tensor.
        target: A name such as `"xnnpack"`, or your own target's class. For a list of targets,
            the result is a `SideBySide`.
        against: In place of a target, a second implementation: a module, a function,
            `"hf:NAME"`, or the path of a model file, a `.onnx`, `.gguf` or `.pte` file or a folder
            of arrays.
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
        autocast: For `fp16`, `bf16` and `inductor`: run under `torch.autocast`, and do not cast
            the model.
        device: For those and `eager`: `"cpu"`, `"cuda"` or `"cuda:N"`.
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
        memory: The most megabytes that activations may take. The rest go to disk.
        group: A `torch.distributed` group, whose ranks all make this call and divide the data,
            or run the parallel model that `against` is.
        method: The module's method to compare, and that of `pte`.
        pte: A built program to probe. Nothing is lowered.
        recorded: The folder of `numgap.probe`, with what a device wrote into it.
        min_snr: The bar that the report shows. A run below it does not replace its baseline.
        backward: Also compare every parameter's gradient. For `eager`, `fp16`, `bf16`, `inductor`
            and a PyTorch model as `against`.
        loss: What the backward pass starts from, as `loss(output)`. By default it is a seeded
            random projection of the outputs.
        arm_core: For `portable` and `xnnpack`: a core to emulate, such as `"cortex-a76"`.

    Raises:
        InputError: The model, an input or an option cannot be used.
        TargetError: The target could not build or run the model.
    """
    return quietly(run_compare, **locals())


def run_compare(**arguments: Any) -> Comparison | SideBySide:
    """Of several targets, one that fails does not keep the others from running."""
    request = Request.of(**arguments)
    options, is_several = request.options, isinstance(request.target, list | tuple)
    targets = _several_targets(request) if is_several else [request.one_target()]
    if options.quantize and options.recipe is None:
        targets = [target.with_own_quantizer(options.quantize) for target in targets]
    stored = [_baseline_for(target, options.baseline, is_several) for target in targets]
    store = options.out and ComparisonStore(options.out, options.baseline, [*filter(None, stored)])
    if store:
        store.check([target.name for target in targets if is_several])
    # They are read at once: a mistake must not cost a build, and `out` may replace them.
    baselines = [(run_folder.load(folder), str(folder)) if folder else None for folder in stored]
    with request.opened(*targets) as spec, on_failure(store.withdraw if store else None):
        together = SideBySide(side_by_side.FORMAT, spec.name, [], [])
        for target, baseline in zip(targets, baselines, strict=True):
            try:
                together.comparisons.append(_compare_on(request, spec, target, baseline))
            except NumgapError as error:
                if not is_several:
                    raise
                failure = Failure(target.name, str(error), error.stage, error.exit_status)
                together.failures.append(failure)
    result = together if is_several else together.comparisons[0]
    # Only now is it known whether the run may replace its baseline.
    if store and not any(each._is_follower for each in together.comparisons):
        store.store(result, passes=result.passes(options.min_snr), source=options.source)
    return result


def _several_targets(request: Request) -> list[Target]:
    if request.options.workload.pte or request.options.workload.recorded:
        raise InputError("A built program is for one target. Name only that one.")
    if request.options.workload.against is not None:
        return [request.one_target()]
    if not request.target:
        raise InputError("The list of targets is empty. Name at least one.")
    return list({target.name: target for target in map(find_target, request.target)}.values())


def _baseline_for(target: Target, folder: Path | None, is_several: bool) -> Path | None:
    """A run on several targets has a folder for each. One target may be held to such a run too."""
    if folder is None:
        return None
    is_nested = not (folder / run_folder.RESULT).exists() and (folder / target.name).is_dir()
    return folder / target.name if is_several or is_nested else folder


def _compare_on(
    request: Request, spec: ModelSpec, target: Target, baseline: tuple[Comparison, str] | None
) -> Comparison:
    from numgap.analysis.aggregate.regressions import against_baseline
    from numgap.pipeline.model_warnings import examine_with_warnings

    options = request.options
    add_statistics = _inspecting(options)
    if isinstance(target, OpenTarget) and options.workload.task is None:
        spec = dataclasses.replace(spec, task=spec.task or target.task)
    if target.recorded_samples is not None:
        spec = held(spec, target.recorded_samples)
    result = (examine_program if options.workload.pte else examine_with_warnings)(
        spec, target, options
    )
    if baseline is not None:
        result.baseline = against_baseline(result, *baseline)
    with spec.undisturbed():
        add_statistics(result, spec.model)
    outline = keep_sources(result)
    outline.min_snr = options.min_snr
    outline.next_commands = list(_next_commands(result, request.model, target, options))
    texts = dataclasses.replace(result, sites=[], statistics=[])
    outline.data_names = data_names_in(texts, options.workload)
    return result


def _inspecting(options: Options) -> Callable[[Comparison, object], None]:
    """Reads the config at once, so that a mistake in it does not cost a build."""
    if options.watch is None:
        return lambda result, model: None
    from numgap.api.watch import load_config
    from numgap.training.captured import add_statistics

    config = load_config(options.watch, options.feature_dirs)
    return lambda result, model: add_statistics(result, config, model)


def _next_commands(
    result: Comparison, model: object, target: Target, options: Options
) -> Iterator[str]:
    """Yields the next commands: for the shell if the model is a file, and else in Python."""
    min_snr = options.min_snr
    has_accepted_loss = min_snr is not None or options.recipe or options.baseline
    if result.matched or not result.findings or (has_accepted_loss and result.passes(min_snr)):
        return
    # `fix` and `repro` run no backward pass and no emulator, and have no reference in float64.
    if options.backward or target.widens_reference or options.settings.arm_core:
        return
    recipe, settings = options.recipe, options.settings
    scheme = options.quantize or (recipe and recipe.quantize)
    # Under int4, `fix` changes no layer's precision.
    if scheme == "int4" and not any(finding.is_urgent for finding in result.findings):
        return
    chosen = {
        "quantize": scheme != "custom" and scheme,
        "autocast": settings.autocast or bool(recipe and recipe.autocast),
        "device": settings.device,
        "compute_units": settings.compute_units,
        "strict": options.strict,
    }
    # With several targets, a setting may have been for another.
    taken = ("quantize", "strict", *target.takes)
    shared: dict[str, object] = {"target": result.target} | {
        k: v for k, v in chosen.items() if v and k in taken
    }
    given = {key: getattr(options.workload, key) for key in _OF_THE_DATA}
    shared |= {
        key: value if isinstance(value, int) else str(value)
        for key, value in given.items()
        if isinstance(value, str | int | os.PathLike)
    }
    bar = {} if min_snr is None else {"min_snr": f"{min_snr:g}"}
    task = {"task": options.workload.task} if options.workload.task else {}
    yield _command("fix", model, shared | task | bar | {"out": "fixed"})
    # A reproducer is of the model as it is written.
    if result.verdict == "fault" and recipe is None:
        yield _command("repro", model, shared | {"out": "repro"})


def _command(name: str, model: object, arguments: Mapping[str, object]) -> str:
    if not isinstance(model, str | os.PathLike):
        listed = ", ".join(f"{key}={value!r}" for key, value in arguments.items())
        return f"numgap.{name}(model, inputs, {listed})  # and your other arguments"
    # A name that starts with a dash would be read as an option.
    words = ["numgap", name, "./" * str(model).startswith("-") + str(model)]
    for key, value in arguments.items():
        words += [f"--{key.replace('_', '-')}", *([] if value is True else [str(value)])]
    return shlex.join(words)
