"""The command `delegation`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from numgap.cli.options import Json, MethodName, Out, TimeUnit, Top, Verbose, with_options
from numgap.cli.running import running, show, show_report


@with_options("source")
def delegation(
    model: Annotated[
        Path,
        typer.Argument(metavar="MODEL", help="A model file, a .pt2 or .pte file, or an ETRecord."),
    ],
    target: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="xnnpack or portable. A lowered program needs none."),
    ] = None,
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
    as_json: Json = False,
    verbose: Verbose = False,
    **shared: Any,
) -> None:
    """Show which nodes a delegate takes, why it leaves the others, and what they cost."""
    with running(verbose) as announce:
        from numgap.api.delegation import run_delegation
        from numgap.results.delegation import read_requirement

        for item in require or ():
            read_requirement(item)
        shared |= {"model": model, "target": target, "out": out, "announce": announce}
        result = run_delegation(etdump, time_scale, method, rank, **shared)  # type: ignore[arg-type]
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
