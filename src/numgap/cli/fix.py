"""The command `fix`."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from numgap.cli.options import (
    Autocast,
    Cache,
    Calibration,
    Column,
    ComputeUnits,
    Data,
    Device,
    Json,
    Model,
    ModuleMethod,
    Quantize,
    SourceFlag,
    Steps,
    Strict,
    Timeout,
    Verbose,
)
from numgap.cli.running import guarded, show, show_report
from numgap.loading.choices import Workload
from numgap.pipeline.options import DEFAULT_TIMEOUT, Options
from numgap.repair.bar import Bar
from numgap.targets.base import Settings


def fix(
    model: Model,
    target: Annotated[str, typer.Option(metavar="NAME", help="One of compare's targets.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the artefact, recipe and report.")],
    min_snr: Annotated[
        float | None, typer.Option(metavar="DB", help="The output's SNR to reach.")
    ] = None,
    min_metric: Annotated[
        float | None, typer.Option(metavar="X", help="The lowest value of metric() to accept.")
    ] = None,
    max_metric: Annotated[
        float | None, typer.Option(metavar="X", help="The highest value of metric() to accept.")
    ] = None,
    optimize: Annotated[
        str, typer.Option(metavar="COST", help="What to keep low: size or latency.")
    ] = "size",
    quantize: Quantize = None,
    data: Data = None,
    calibration: Calibration = None,
    column: Column = None,
    steps: Steps = None,
    method: ModuleMethod = None,
    autocast: Autocast = False,
    device: Device = None,
    compute_units: ComputeUnits = None,
    source: SourceFlag = True,
    strict: Strict = False,
    cache: Cache = True,
    timeout: Timeout = DEFAULT_TIMEOUT,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Find the cheapest changes that repair a model, and check them on the target."""
    out = out.expanduser()
    bar, settings = Bar(min_snr, min_metric, max_metric), Settings(autocast, device, compute_units)

    def work(announce: Callable[[str], None]) -> Any:
        from numgap.api.fix import run_fix

        workload = Workload(data, calibration, column, steps=steps, method=method)
        options = Options(
            quantize,
            strict,
            cache,
            timeout,
            out,
            None,
            announce,
            settings,
            source=source,
            workload=workload,
        )
        return run_fix(model, None, target, options, bar, optimize)

    result = guarded(work, verbose)
    if as_json:
        print(result.to_json())
    else:
        from numgap.render.repair import repair

        show(repair(result, out), has_paths=True)
        show_report(out)
    raise typer.Exit(0 if result.repaired else 1)
