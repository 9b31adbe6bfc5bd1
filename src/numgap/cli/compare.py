"""The commands `compare` and `demo`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from numgap.cli.launching import is_follower, launched_group, wait_for_report
from numgap.cli.options import DATA, SETTINGS, Json, MinSnr, Model, Out, Verbose, with_options
from numgap.cli.running import running, show, show_report
from numgap.results.verdict import exit_status
from numgap.targets.registry import target_names

_OWN = ("against", "pte", "recorded", "baseline", "recipe", "watch", "feature_dirs", "backward")


@with_options(*DATA, *SETTINGS, "arm_core", "source", *_OWN, "task", "shares", "memory")
def compare(
    model: Model,
    target: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help=f"{', '.join(target_names())}. Several, as in fp16,bf16, are shown side by side.",
        ),
    ] = None,
    min_snr: MinSnr = None,
    out: Out = None,
    sites: Annotated[bool, typer.Option("--sites", help="Also list every site and step.")] = False,
    as_json: Json = False,
    verbose: Verbose = False,
    **shared: Any,
) -> None:
    """Run a model on a target, and show where and why it parts from eager PyTorch."""
    names = [name.strip() for given in target or () for name in given.split(",") if name.strip()]
    shared |= {"model": model, "target": names if len(names) > 1 else next(iter(names), None)}
    is_parallel = shared["data"] is None and str(shared["against"]).endswith(".py")
    if is_follower() and not is_parallel and shared["data"] is None:
        return
    with launched_group(is_wanted=is_parallel or shared["data"] is not None) as group:
        # A later rank takes its part of the data, or of a parallel model. The first one reports.
        result = _run(
            verbose, min_snr=min_snr, out=None if is_follower() else out, group=group, **shared
        )
        results = getattr(result, "comparisons", [result])
        if not is_follower():
            _show(result, as_json, min_snr, sites, out)
            if not as_json:
                _suggest(results)
            sys.stdout.flush()
        wait_for_report(group if is_parallel else None)
    if is_parallel or not is_follower():
        raise typer.Exit(exit_status(results, min_snr, getattr(result, "failures", ())))


def demo(out: Out = None, as_json: Json = False, verbose: Verbose = False) -> None:
    """Find a real fault of the XNNPACK delegate in a small built-in model."""
    model = Path(__file__).with_name("demo_model.py")
    _show(_run(verbose, model=model, target="xnnpack", out=out), as_json, None, False, out)


def _run(verbose: bool, **arguments: Any) -> Any:
    with running(verbose) as announce:
        from numgap.api.compare import run_compare

        steps = {} if is_follower() else {"announce": announce}
        return run_compare(**steps, **arguments)


def _suggest(results: list[Any]) -> None:
    from numgap.render.text import plain

    commands = [line for each in results for line in each._outline.next_commands]
    if commands:
        # Past rich, which would break a long command across lines.
        print("", *(f"next: {plain(command)}" for command in commands), sep="\n")


def _show(result: Any, as_json: bool, min_snr: float | None, sites: bool, out: Path | None) -> None:
    if as_json:
        print(result.to_json())
        return
    from numgap.render import terminal
    from numgap.render.side_by_side import side_by_side

    several = getattr(result, "comparisons", None)
    results = several if several is not None else [result]
    tables = [part for each in results if sites for part in (terminal.sites(each), "")]
    for each in results:
        tables += [terminal.steps(each), ""] if sites and each.steps else []
        tables += [terminal.gradients(each), ""] if sites and each.gradients else []
        tables += [terminal.statistics(each), ""] if each.statistics else []
    screen = terminal.comparison if several is None else side_by_side
    show(*tables, screen(result, min_snr), has_paths=True)
    if results:
        elsewhere = results[0].baseline and results[0].baseline.stored_in
        show_report(Path(elsewhere) if elsewhere else out)
