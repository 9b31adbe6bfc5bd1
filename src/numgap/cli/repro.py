"""The command `repro`."""

from collections.abc import Callable
from dataclasses import replace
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
    Steps,
    Strict,
    Timeout,
    Verbose,
)
from numgap.cli.running import guarded, show
from numgap.loading.choices import Workload
from numgap.pipeline.options import DEFAULT_TIMEOUT, Options
from numgap.targets.base import Settings


def repro(
    model: Model,
    target: Annotated[str, typer.Option(metavar="NAME", help="One target, as for compare.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="For repro.py and issue.md.")],
    finding: Annotated[
        int | None,
        typer.Option(metavar="N", help="Which fault, as compare numbers them. Default: the first."),
    ] = None,
    quantize: Quantize = None,
    data: Data = None,
    calibration: Calibration = None,
    column: Column = None,
    steps: Steps = None,
    method: ModuleMethod = None,
    autocast: Autocast = False,
    device: Device = None,
    compute_units: ComputeUnits = None,
    strict: Strict = False,
    cache: Cache = True,
    timeout: Timeout = DEFAULT_TIMEOUT,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Shrink a fault to a script that the runtime's maintainers can run."""
    settings = Settings(autocast, device, compute_units)
    workload = Workload(data, calibration, column, steps=steps, method=method)
    options = Options(
        quantize, strict, cache, timeout, out.expanduser(), settings=settings, workload=workload
    )

    def work(announce: Callable[[str], None]) -> Any:
        from numgap.api.repro import run_repro

        return run_repro(model, None, target, replace(options, announce=announce), finding)

    result = guarded(work, verbose)
    if as_json:
        print(result.to_json())
    else:
        from numgap.render.reproducer import reproducer

        flags = f" --quantize {quantize}" * bool(quantize) + " --autocast" * autocast
        show(reproducer(result, flags), has_paths=True)
    raise typer.Exit(int(result.status == "not_found" or result.verdict == "inconclusive"))
