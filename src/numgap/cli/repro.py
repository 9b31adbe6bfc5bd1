"""The command `repro`."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from numgap.cli.options import Cache, Json, Quantize, Strict, Timeout, Verbose
from numgap.cli.running import guarded, show
from numgap.pipeline.options import DEFAULT_TIMEOUT, Options
from numgap.targets.base import Settings


def repro(
    model: Annotated[
        Path,
        typer.Argument(
            metavar="MODEL",
            help="A .pt2 file, or a Python file whose build() returns (model, example_inputs).",
        ),
    ],
    target: Annotated[str, typer.Option(metavar="NAME", help="One target, as for compare.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="For repro.py and issue.md.")],
    finding: Annotated[
        int | None,
        typer.Option(metavar="N", help="Which fault, as compare numbers them. Default: the first."),
    ] = None,
    quantize: Quantize = None,
    autocast: Annotated[
        bool,
        typer.Option("--autocast", help="fp16, bf16: use autocast, and do not cast the model."),
    ] = False,
    device: Annotated[
        str | None, typer.Option(metavar="NAME", help="fp16, bf16, inductor: cpu or cuda.")
    ] = None,
    compute_units: Annotated[
        str | None, typer.Option(metavar="UNITS", help="coreml: all, cpu, cpu-gpu or cpu-ne.")
    ] = None,
    strict: Strict = False,
    cache: Cache = True,
    timeout: Timeout = DEFAULT_TIMEOUT,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Shrink a fault to a script that the runtime's maintainers can run."""
    settings = Settings(autocast, device, compute_units)
    options = Options(quantize, strict, cache, timeout, out.expanduser(), settings=settings)

    def work(announce: Callable[[str], None]) -> Any:
        from numgap.repair.reproducer.command import run_repro

        return run_repro(model, None, target, replace(options, announce=announce), finding)

    result = guarded(work, verbose)
    if as_json:
        print(result.to_json())
    else:
        from numgap.render.reproducer import reproducer

        flags = f" --quantize {quantize}" * bool(quantize) + " --autocast" * autocast
        show(reproducer(result, flags), has_paths=True)
    raise typer.Exit(int(result.status == "not_found"))
