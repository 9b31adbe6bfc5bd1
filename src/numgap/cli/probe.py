"""The command `probe`."""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from numgap.cli.options import (
    Cache,
    Calibration,
    Column,
    Data,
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
from numgap.results.probe_kit import ProbeKit


def probe(
    model: Model,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder that goes to the device.")],
    target: Annotated[
        str | None, typer.Option(metavar="NAME", help="xnnpack, openvino or portable.")
    ] = None,
    quantize: Quantize = None,
    modules: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN",
            help="Probe only these modules, such as 'layers.[0-3]'. May be repeated.",
        ),
    ] = None,
    pte: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Probe this program, and build none.")
    ] = None,
    method: ModuleMethod = None,
    data: Data = None,
    calibration: Calibration = None,
    column: Column = None,
    steps: Steps = None,
    strict: Strict = False,
    cache: Cache = True,
    timeout: Timeout = DEFAULT_TIMEOUT,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Write a program that shows its inner tensors on a device, for compare --recorded."""
    out = out.expanduser()

    def work(announce: Callable[[str], None]) -> ProbeKit:
        from numgap.api.probe import run_probe

        workload = Workload(data, calibration, column, steps=steps, method=method, pte=pte)
        options = Options(quantize, strict, cache, timeout, announce=announce, workload=workload)
        return run_probe(model, None, target, out, modules or (), options)

    kit = guarded(work, verbose)
    if as_json:
        print(kit.to_json())
        return
    from numgap.render.probe_kit import summary

    again = ["numgap", "compare", str(model), "--recorded", str(out)]
    shared = {"quantize": quantize, "method": method, "data": data, "calibration": calibration}
    for name, value in (shared | {"column": column, "steps": steps}).items():
        again += [] if value is None else [f"--{name}", str(value)]
    again += ["--strict"] if strict else []
    show(summary(kit, out, shlex.join(again)), has_paths=True)
