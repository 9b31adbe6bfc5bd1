"""The command `fix`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from numgap.cli.options import DATA, SETTINGS, Json, Model, Verbose, with_options
from numgap.cli.running import running, show, show_report


@with_options(*DATA, "task", *SETTINGS, "source")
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
    min_top1: Annotated[
        float | None,
        typer.Option(metavar="X", help="The fraction of predictions that must stay the same."),
    ] = None,
    max_kl: Annotated[
        float | None, typer.Option(metavar="X", help="The highest KL divergence to accept.")
    ] = None,
    stay_quantized: Annotated[
        bool, typer.Option("--stay-quantized", help="Keep every layer in its scheme.")
    ] = False,
    max_growth: Annotated[
        float | None, typer.Option(metavar="PERCENT", help="The most that the file may grow.")
    ] = None,
    optimize: Annotated[
        str, typer.Option(metavar="COST", help="What to keep low: size or latency.")
    ] = "size",
    as_json: Json = False,
    verbose: Verbose = False,
    **shared: Any,
) -> None:
    """Find the cheapest changes that repair a model, and check them on the target."""
    out = out.expanduser()
    with running(verbose) as announce:
        from numgap.api.fix import run_fix

        shared |= {"model": model, "target": target, "out": out, "announce": announce}
        shared |= {"min_snr": min_snr, "min_metric": min_metric, "max_metric": max_metric}
        shared |= {"min_top1": min_top1, "max_kl": max_kl, "optimize": optimize}
        result = run_fix(stay_quantized=stay_quantized, max_growth=max_growth, **shared)
    if as_json:
        print(result.to_json())
    else:
        from numgap.render.repair import repair

        show(repair(result, out), has_paths=True)
        show_report(out)
    raise typer.Exit(0 if result.repaired else 1)
