"""The commands. Nothing heavy is imported until one runs."""

import atexit
import gc
import json
import math
import os
import sys
import traceback
from pathlib import Path
from typing import Annotated, Any

import typer

from numgap.errors import InputError, NumgapError, TargetError, summarize
from numgap.pipeline.options import DEFAULT_TIMEOUT, Options
from numgap.version import __version__

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

# Typer exports only this subclass of it.
_UsageError: Any = typer.BadParameter.__base__

Json = Annotated[bool, typer.Option("--json", help="Print one JSON document and nothing else.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Show other libraries' output.")]
Out = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Store the run here, for numgap.load.")
]


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"numgap {__version__}")
        raise typer.Exit


@app.callback()
def numgap(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Find the operator and source line where a PyTorch model's numbers go wrong."""


@app.command(
    epilog="Exit status: 0 fine; 1 a fault, an overflow or below --min-snr; 2 bad input; "
    "3 the target could not build or run."
)
def compare(
    model: Annotated[
        Path,
        typer.Argument(
            metavar="MODEL",
            help="A .pt2 file, or a Python file whose build() returns (model, example_inputs).",
        ),
    ],
    target: Annotated[str, typer.Option(metavar="NAME", help="portable or xnnpack.")],
    quantize: Annotated[
        str | None,
        typer.Option(metavar="SCHEME", help="int8, int8-dynamic or none; replaces quantizer()."),
    ] = None,
    min_snr: Annotated[
        float | None, typer.Option(metavar="DB", help="Exit with 1 if the output's SNR is lower.")
    ] = None,
    out: Out = None,
    sites: Annotated[bool, typer.Option("--sites", help="Also list every site.")] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Export with strict=True.")] = False,
    cache: Annotated[bool, typer.Option(help="Reuse and keep builds.")] = True,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="For loading the program, or one sample.")
    ] = DEFAULT_TIMEOUT,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Run a model on a target, and show where and why it parts from eager PyTorch."""
    if min_snr is not None and math.isnan(min_snr):
        raise InputError("--min-snr is not a number. Give a level in dB, such as 20.")
    out = out and out.expanduser()
    options = Options(target, quantize, strict, cache, timeout, out)
    result = _run(model, options, verbose)
    _show(result, as_json, min_snr, sites, out)
    raise typer.Exit(0 if result.passes(min_snr) else 1)


@app.command()
def demo(out: Out = None, as_json: Json = False, verbose: Verbose = False) -> None:
    """Find a real fault of the XNNPACK delegate in a small built-in model."""
    out = out and out.expanduser()
    result = _run(Path(__file__).with_name("demo_model.py"), Options("xnnpack", out=out), verbose)
    _show(result, as_json, None, False, out)


def _run(model: Path, options: Options, verbose: bool) -> Any:
    from dataclasses import replace

    from numgap.cli.streams import diverted, progress

    with diverted(verbose) as console, progress(console, animated=not verbose) as announce:
        from numgap.pipeline.compare import run_comparison

        try:
            return run_comparison(model, None, replace(options, announce=announce))
        except NumgapError:
            if verbose:
                traceback.print_exc()
            raise
        except Exception as error:
            traceback.print_exc()
            # Status 1 would claim a finding.
            raise TargetError(
                f"numgap itself failed with {summarize(error)}\n"
                "Run with --verbose for the traceback, and report it as a bug.",
                "numgap",
            ) from error


def _show(result: Any, as_json: bool, min_snr: float | None, sites: bool, out: Path | None) -> None:
    if as_json:
        print(result.to_json())
        return
    from rich.console import Console

    from numgap.render import terminal

    console = Console(highlight=False)
    if not console.is_terminal:
        # Logs have no width, and a path broken across lines cannot be searched for.
        console.width = max(console.width, 160)
    with console.capture() as captured:
        if sites:
            console.print(terminal.sites(result), "")
        console.print(terminal.comparison(result, min_snr))
        if out is not None:
            console.print(terminal.plain(f"Stored in {out}; open it with numgap.load."))
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def main() -> None:
    # A run is short and mostly imports and traces, so collections cost much and free little.
    gc.disable()
    atexit.register(_leave_quickly)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    as_json = "--json" in sys.argv[1:]
    try:
        # Typer's own display of a usage error ends the process, and would leave stdout empty.
        sys.exit(app(prog_name="numgap", standalone_mode=not as_json))
    except NumgapError as error:
        _fail(error, as_json)
    except _UsageError as error:
        _fail(InputError(f"{error.format_message()} See numgap --help."), as_json)


def _leave_quickly() -> None:
    """Skip the last collection, and the reports of extensions that then see their objects leak."""
    gc.freeze()
    sys.stderr.flush()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def _fail(error: NumgapError, as_json: bool) -> None:
    from numgap.render.terminal import plain

    print(f"error: {plain(str(error)).plain}", file=sys.stderr)
    if as_json:
        details = {"message": str(error), "stage": error.stage, "status": error.exit_status}
        print(json.dumps({"error": details}, indent=1))
    sys.exit(error.exit_status)
