"""The commands `compare` and `demo`."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from numgap.cli.launcher import is_follower, launched_group
from numgap.cli.options import (
    Autocast,
    Cache,
    Calibration,
    Column,
    ComputeUnits,
    Data,
    Device,
    Json,
    MemoryBound,
    MinSnr,
    Model,
    ModuleMethod,
    Out,
    Quantize,
    Shares,
    SourceFlag,
    Steps,
    Strict,
    TaskName,
    Timeout,
    Verbose,
)
from numgap.cli.running import guarded, show, show_report
from numgap.loading.choices import Workload
from numgap.pipeline.options import DEFAULT_TIMEOUT, Options
from numgap.results.verdict import exit_status
from numgap.targets.base import Settings


def compare(
    model: Model,
    target: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="portable, xnnpack, coreml, openvino, onnxruntime, inductor, fp16 or bf16. "
            "Several, as in fp16,bf16, are shown side by side.",
        ),
    ] = None,
    quantize: Quantize = None,
    data: Data = None,
    calibration: Calibration = None,
    column: Column = None,
    task: TaskName = None,
    steps: Steps = None,
    shares: Shares = "output",
    memory: MemoryBound = None,
    pte: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Probe this program, and build none.")
    ] = None,
    recorded: Annotated[
        Path | None, typer.Option(metavar="DIR", help="What a device made of numgap probe's files.")
    ] = None,
    method: ModuleMethod = None,
    min_snr: MinSnr = None,
    out: Out = None,
    source: SourceFlag = True,
    baseline: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Exit with 1 if anything is worse than in this run."),
    ] = None,
    recipe: Annotated[
        Path | None, typer.Option(metavar="FILE", help="First apply this recipe of numgap fix.")
    ] = None,
    sites: Annotated[bool, typer.Option("--sites", help="Also list every site and step.")] = False,
    autocast: Autocast = False,
    device: Device = None,
    compute_units: ComputeUnits = None,
    watch: Annotated[
        Path | None,
        typer.Option(metavar="CONFIG", help="Run its inspecting features on the sites' tensors."),
    ] = None,
    feature_dir: Annotated[
        list[Path] | None, typer.Option(metavar="DIR", help="Holds features of your own.")
    ] = None,
    strict: Strict = False,
    cache: Cache = True,
    timeout: Timeout = DEFAULT_TIMEOUT,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Run a model on a target, and show where and why it parts from eager PyTorch."""
    from numgap.results.stored.recipe_file import as_recipe

    out = out and out.expanduser()
    settings = Settings(autocast, device, compute_units)
    options = Options(
        quantize,
        strict,
        cache,
        timeout,
        out,
        settings=settings,
        watch=watch,
        feature_dirs=feature_dir,
        recipe=as_recipe(recipe),
        baseline=baseline and baseline.expanduser(),
        min_snr=min_snr,
        source=source,
        workload=Workload(data, calibration, column, task, steps, method, pte, recorded),
        shares=shares,
        memory=memory,
    )
    names = [name.strip() for given in target or () for name in given.split(",") if name.strip()]
    if is_follower():
        # It takes a part of the data. The first rank reports, and gives the exit status.
        if data is not None:
            _run(model, names, replace(options, out=None), verbose)
        return
    result = _run(model, names, options, verbose)
    _show(result, as_json, min_snr, sites, out)
    results = getattr(result, "comparisons", [result])
    if not as_json:
        _suggest(results)
    raise typer.Exit(exit_status(results, min_snr, getattr(result, "failures", ())))


def demo(out: Out = None, as_json: Json = False, verbose: Verbose = False) -> None:
    """Find a real fault of the XNNPACK delegate in a small built-in model."""
    out = out and out.expanduser()
    model = Path(__file__).with_name("demo_model.py")
    _show(_run(model, ["xnnpack"], Options(out=out), verbose), as_json, None, False, out)


def _run(model: Path, targets: list[str], options: Options, verbose: bool) -> Any:
    def work(announce: Callable[[str], None]) -> Any:
        from numgap.api.compare import run_comparison, run_side_by_side

        with launched_group(is_wanted=options.workload.data is not None) as group:
            announced = replace(options, announce=announce, group=group)
            if len(targets) > 1:
                return run_side_by_side(model, None, targets, announced)
            return run_comparison(model, None, next(iter(targets), None), announced)

    return guarded(work, verbose)


def _suggest(results: list[Any]) -> None:
    from numgap.render.text import plain

    commands = [line for each in results for line in each._outline.next_commands]
    if commands:
        # Past rich, which would break a long command across lines.
        print("", *(f"next: {plain(command)}" for command in commands), sep="\n")


def _show(result: Any, as_json: bool, min_snr: float | None, sites: bool, out: Path | None) -> None:
    if as_json:
        print(result.to_json())
        return
    from numgap.render import terminal
    from numgap.render.side_by_side import side_by_side
    from numgap.render.workload import steps

    several = getattr(result, "comparisons", None)
    results = several if several is not None else [result]
    tables = [part for each in results if sites for part in (terminal.sites(each), "")]
    for each in results:
        tables += [steps(each), ""] if sites and each.steps else []
        tables += [terminal.statistics(each), ""] if each.statistics else []
    screen = terminal.comparison if several is None else side_by_side
    show(*tables, screen(result, min_snr), has_paths=True)
    if results:
        elsewhere = results[0].baseline and results[0].baseline.stored_in
        show_report(Path(elsewhere) if elsewhere else out)
