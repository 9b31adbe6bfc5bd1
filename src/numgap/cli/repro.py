"""The command `repro`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from numgap.cli.options import DATA, SETTINGS, Json, Model, Verbose, with_options
from numgap.cli.running import running, show


@with_options(*DATA, *SETTINGS)
def repro(
    model: Model,
    target: Annotated[str, typer.Option(metavar="NAME", help="One target, as for compare.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="For repro.py and issue.md.")],
    finding: Annotated[
        int | None,
        typer.Option(metavar="N", help="Which fault, as compare numbers them. Default: the first."),
    ] = None,
    as_json: Json = False,
    verbose: Verbose = False,
    **shared: Any,
) -> None:
    """Shrink a fault to a script that the runtime's maintainers can run."""
    with running(verbose) as announce:
        from numgap.api.repro import run_repro

        result = run_repro(
            finding, model=model, target=target, out=out, announce=announce, **shared
        )
    if as_json:
        print(result.to_json())
    else:
        from numgap.render.reproducer import reproducer

        quantize, autocast = shared["quantize"], shared["autocast"]
        flags = f" --quantize {quantize}" * bool(quantize) + " --autocast" * autocast
        show(reproducer(result, flags), has_paths=True)
    raise typer.Exit(int(result.status == "not_found" or result.verdict == "inconclusive"))
