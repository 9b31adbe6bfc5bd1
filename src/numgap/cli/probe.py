"""The command `probe`."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from numgap.cli.options import DATA, Json, Model, Verbose, with_options
from numgap.cli.running import running, show


@with_options(*DATA, "pte")
def probe(
    model: Model,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder that goes to the device.")],
    target: Annotated[
        str | None, typer.Option(metavar="NAME", help="One of ExecuTorch's, such as xnnpack.")
    ] = None,
    modules: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN",
            help="Probe only these modules, such as 'layers.[0-3]'. May be repeated.",
        ),
    ] = None,
    as_json: Json = False,
    verbose: Verbose = False,
    **shared: Any,
) -> None:
    """Write a program that shows its inner tensors on a device, for compare --recorded."""
    out = out.expanduser()
    with running(verbose) as announce:
        from numgap.api.probe import run_probe

        kit = run_probe(out, modules or (), model=model, target=target, announce=announce, **shared)
    if as_json:
        print(kit.to_json())
        return
    from numgap.render.probe_kit import summary

    again = ["numgap", "compare", str(model), "--recorded", str(out)]
    for name in ("quantize", *DATA):
        again += [] if shared[name] is None else [f"--{name}", str(shared[name])]
    again += ["--strict"] if shared["strict"] else []
    show(summary(kit, out, shlex.join(again)), has_paths=True)
