"""The command `delegation`."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from numgap.cli.options import (
    Cache,
    Json,
    MethodName,
    Out,
    Quantize,
    SourceFlag,
    Strict,
    Timeout,
    TimeUnit,
    Top,
    Verbose,
)
from numgap.cli.running import guarded, show, show_report
from numgap.pipeline.options import DEFAULT_TIMEOUT, Options


def delegation(
    model: Annotated[
        Path,
        typer.Argument(metavar="MODEL", help="A model file, a .pt2 or .pte file, or an ETRecord."),
    ],
    target: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="xnnpack or portable. A lowered program needs none."),
    ] = None,
    quantize: Quantize = None,
    require: Annotated[
        list[str] | None,
        typer.Option(
            metavar="WHAT",
            help="Exit with 1 below a coverage such as 90%, or if an operator such as "
            "aten.linear is left out. May be repeated.",
        ),
    ] = None,
    graph: Annotated[
        bool, typer.Option("--graph", help="Also print the graph, with its delegates opened.")
    ] = False,
    rank: Annotated[
        str, typer.Option(metavar="BY", help="Order the lines by time or by splits.")
    ] = "time",
    top: Top = 10,
    etdump: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Take the times from this dump.")
    ] = None,
    time_scale: TimeUnit = "ns",
    method: MethodName = None,
    out: Out = None,
    source: SourceFlag = True,
    strict: Strict = False,
    cache: Cache = True,
    timeout: Timeout = DEFAULT_TIMEOUT,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Show which nodes a delegate takes, why it leaves the others, and what they cost."""
    out = out and out.expanduser()

    def work(announce: Callable[[str], None]) -> Any:
        from numgap.api.delegation import run_delegation
        from numgap.api.storing import on_failure, store_command
        from numgap.pipeline.delegation.timing import Timer
        from numgap.results.delegation import read_requirement
        from numgap.storage.output_folder import OutputFolder

        for item in require or ():
            read_requirement(item)
        folder = out and OutputFolder(out, "delegation", has_report=True)
        if folder:
            folder.check()
        options = Options(quantize, strict, cache, timeout, announce=announce)
        timer = Timer(etdump, time_scale, method)
        with on_failure(folder.withdraw if folder and model.exists() else None):
            result = run_delegation(model, None, target, options, timer, rank)  # type: ignore[arg-type]
        if folder:
            store_command(result, folder, {}, source=source)
        return result

    result = guarded(work, verbose)
    unmet = result.unmet(*require or ())
    if as_json:
        result.notes += unmet
        print(result.to_json())
    else:
        from numgap.render import delegation_screen

        opened = [delegation_screen.graph(result), ""] if graph else []
        show(*opened, delegation_screen.summary(result, top or None, unmet))
        show_report(out)
    raise typer.Exit(1 if unmet else 0)
