"""The command `report`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from numgap.cli.options import Json, SourceFlag, Verbose
from numgap.cli.running import running


def report(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="What --out or numgap.watch(log_dir=...) wrote.")
    ],
    other: Annotated[
        Path | None, typer.Argument(metavar="OTHER", help="A second run, to show beside the first.")
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Default: DIR/report.html; for two runs, ./report.html."),
    ] = None,
    source: SourceFlag = True,
    model_explorer: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Also write a graph and node data for Model Explorer."),
    ] = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Render a stored run or a training log as one HTML file."""
    with running(verbose):
        from numgap.api.report import report

        path = report(folder, other, out=out, source=source, model_explorer=model_explorer)
    written = {"report": str(path), "model_explorer": model_explorer and str(model_explorer)}
    if as_json:
        print(json.dumps({"format": 1} | written, indent=1))
    else:
        from numgap.render.text import plain

        for name, place in written.items():
            if place:
                print(f"{name.replace('_', ' ')}: {plain(place)}")
