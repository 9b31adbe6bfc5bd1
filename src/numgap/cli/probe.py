"""The command `probe`."""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from numgap.cli.options import Cache, Json, Model, Quantize, Strict, Timeout, Verbose
from numgap.cli.running import guarded, show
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
    method: Annotated[
        str | None, typer.Option(metavar="NAME", help="The method of --pte. Default: forward.")
    ] = None,
    strict: Strict = False,
    cache: Cache = True,
    timeout: Timeout = DEFAULT_TIMEOUT,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Write a program that shows its inner tensors on a device, for compare --recorded."""
    out = out.expanduser()

    def work(announce: Callable[[str], None]) -> ProbeKit:
        from numgap.pipeline.probing import probed_target, run_probe

        options = Options(quantize, strict, cache, timeout, announce=announce)
        chosen = probed_target(target, pte, method)
        return run_probe(model, None, chosen, out, modules or (), options)

    kit = guarded(work, verbose)
    if as_json:
        print(kit.to_json())
        return
    from numgap.render.probe_kit import summary

    again = ["numgap", "compare", str(model), "--recorded", str(out)]
    again += ["--quantize", quantize] if quantize else []
    again += ["--strict"] if strict else []
    show(summary(kit, out, shlex.join(again)), has_paths=True)
