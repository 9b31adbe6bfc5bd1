"""The commands `compare` and `demo`."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from numgap.cli.options import Cache, Json, MinSnr, Out, Quantize, Strict, Timeout, Verbose
from numgap.cli.running import guarded, show
from numgap.pipeline.options import DEFAULT_TIMEOUT, Options


def compare(
    model: Annotated[
        Path,
        typer.Argument(
            metavar="MODEL",
            help="A .pt2 file, or a Python file whose build() returns (model, example_inputs).",
        ),
    ],
    target: Annotated[str, typer.Option(metavar="NAME", help="portable or xnnpack.")],
    quantize: Quantize = None,
    min_snr: MinSnr = None,
    out: Out = None,
    sites: Annotated[bool, typer.Option("--sites", help="Also list every site.")] = False,
    strict: Strict = False,
    cache: Cache = True,
    timeout: Timeout = DEFAULT_TIMEOUT,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Run a model on a target, and show where and why it parts from eager PyTorch."""
    out = out and out.expanduser()
    options = Options(target, quantize, strict, cache, timeout, out)
    result = _run(model, options, verbose)
    _show(result, as_json, min_snr, sites, out)
    raise typer.Exit(0 if result.passes(min_snr) else 1)


def demo(out: Out = None, as_json: Json = False, verbose: Verbose = False) -> None:
    """Find a real fault of the XNNPACK delegate in a small built-in model."""
    out = out and out.expanduser()
    result = _run(Path(__file__).with_name("demo_model.py"), Options("xnnpack", out=out), verbose)
    _show(result, as_json, None, False, out)


def _run(model: Path, options: Options, verbose: bool) -> Any:
    def work(announce: Callable[[str], None]) -> Any:
        from numgap.pipeline.compare import run_comparison

        return run_comparison(model, None, replace(options, announce=announce))

    return guarded(work, verbose)


def _show(result: Any, as_json: bool, min_snr: float | None, sites: bool, out: Path | None) -> None:
    if as_json:
        print(result.to_json())
        return
    from numgap.render import terminal

    listed = [terminal.sites(result), ""] if sites else []
    show(*listed, terminal.comparison(result, min_snr, out), has_paths=True)
