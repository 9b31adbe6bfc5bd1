"""The program `numgap`. Nothing heavy is imported until a command runs."""

import atexit
import gc
import json
import os
import sys
from typing import Annotated, Any

import typer

from numgap.cli.compare import compare, demo
from numgap.cli.delegation import delegation
from numgap.cli.fix import fix
from numgap.cli.inspect import inspect
from numgap.cli.probe import probe
from numgap.cli.repro import repro
from numgap.cli.stored import diff, log, report
from numgap.errors import InputError, NumgapError
from numgap.storage.full_disk import is_full
from numgap.storage.garbage import collecting_rarely
from numgap.version import __version__

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

# Typer exports only this subclass of it.
_UsageError: Any = typer.BadParameter.__base__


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


def _statuses(failed: str, *, builds: bool = True) -> str:
    return f"Exit status: 0 fine; 1 {failed}; 2 bad input" + (
        "; 3 the target could not build or run." if builds else "."
    )


app.command(epilog=_statuses("a fault, an overflow, too low an SNR or inconclusive"))(compare)
app.command(epilog=_statuses("the bar is out of reach, or the source must change"))(fix)
app.command(epilog=_statuses("no reproducer was found"))(repro)
app.command(epilog=_statuses("a --require is not met"))(delegation)
app.command(epilog="Exit status: 0 written; 2 bad input; 3 the target could not build.")(probe)
app.command(
    epilog=_statuses("the tensors show a fault, an overflow or too low an SNR", builds=False)
)(inspect)
app.command(epilog=_statuses("the run has a first-NaN report", builds=False))(log)
app.command(epilog=_statuses("the runs part", builds=False))(diff)
app.command(epilog="Exit status: 0 written; 2 bad input.")(report)
app.command()(demo)


@collecting_rarely()
def main() -> None:
    atexit.register(_leave_quickly)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    as_json = "--json" in sys.argv[1:]
    try:
        # Typer's own display of a usage error ends the process, and would leave stdout empty.
        try:
            sys.exit(app(prog_name="numgap", standalone_mode=not as_json))
        finally:
            sys.stdout.flush()
    except NumgapError as error:
        _fail(error, as_json)
    except _UsageError as error:
        _fail(InputError(f"{error.format_message()} See numgap --help."), as_json)
    except OSError as error:
        if not is_full(error):
            raise
        # Or what is still buffered would fail again at exit, and change the status.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        message = f"Could not print the result: {error.strerror}. Free some space."
        _fail(InputError(message), as_json=False)


def _leave_quickly() -> None:
    """Skip the last collection, and the reports of extensions that then see their objects leak."""
    gc.freeze()
    sys.stderr.flush()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def _fail(error: NumgapError, as_json: bool) -> None:
    from numgap.render.text import plain

    print(f"error: {plain(str(error)).plain}", file=sys.stderr)
    if as_json:
        details = {"message": str(error), "stage": error.stage, "status": error.exit_status}
        print(json.dumps({"error": details}, indent=1))
    sys.exit(error.exit_status)
