"""The commands that read what is stored: `log`, `diff` and `report`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from numgap.cli.options import Json, SourceFlag, Verbose
from numgap.cli.running import running, show

_FOLDER = "What numgap.watch(log_dir=...) wrote, or one stats.jsonl."


def log(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help=_FOLDER)],
    as_json: Json = False,
) -> None:
    """Summarize a training log: its NaN, spikes and other events, and the tensors that grow."""
    with running(verbose=False):
        from numgap.results.training.log import load_log, summary_of

        summary = summary_of(load_log(folder))
    if as_json:
        print(summary.to_json())
    else:
        from numgap.render import training_log

        show(training_log.summary(summary))
    raise typer.Exit(0 if summary.first_nan is None else 1)


def diff(
    first: Annotated[Path, typer.Argument(metavar="A", help=_FOLDER)],
    second: Annotated[Path, typer.Argument(metavar="B", help="Another run's.")],
    rtol: Annotated[
        float | None,
        typer.Option(
            metavar="X",
            help="The gap allowed, relative to the tensor's scale. Default: by the runs' dtype.",
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Name the step, layer and tensor at which two training runs part."""
    with running(verbose=False):
        from numgap.training.logs.diff import diff_logs

        result = diff_logs(first, second, rtol=rtol)
    if as_json:
        print(result.to_json())
    else:
        from numgap.render import training_log

        show(training_log.difference(result))
    raise typer.Exit(0 if result.parting is None else 1)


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
