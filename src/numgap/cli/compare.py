"""The commands `compare` and `demo`."""

from __future__ import annotations

import contextlib
import datetime
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from numgap.cli.options import DATA, SETTINGS, Json, MinSnr, Model, Out, Verbose, with_options
from numgap.cli.running import running, show, show_report
from numgap.results.verdict import exit_status

_OWN = ("against", "pte", "recorded", "baseline", "recipe", "watch", "feature_dirs")
# A rank that finds its build in the cache waits for those that must make it.
_PATIENCE = datetime.timedelta(hours=12)


@with_options(*DATA, *SETTINGS, "source", *_OWN, "task", "shares", "memory")
def compare(
    model: Model,
    target: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="portable, xnnpack, coreml, openvino, onnxruntime, inductor, fp16 or bf16. "
            "Several, as in fp16,bf16, are shown side by side.",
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
    if is_follower():
        # It takes a part of the data. The first rank reports, and gives the exit status.
        if shared["data"] is not None:
            _run(verbose, min_snr=min_snr, **shared)
        return
    result = _run(verbose, min_snr=min_snr, out=out, **shared)
    _show(result, as_json, min_snr, sites, out)
    results = getattr(result, "comparisons", [result])
    if not as_json:
        _suggest(results)
    raise typer.Exit(exit_status(results, min_snr, getattr(result, "failures", ())))


def demo(out: Out = None, as_json: Json = False, verbose: Verbose = False) -> None:
    """Find a real fault of the XNNPACK delegate in a small built-in model."""
    model = Path(__file__).with_name("demo_model.py")
    _show(_run(verbose, model=model, target="xnnpack", out=out), as_json, None, False, out)


def _run(verbose: bool, **arguments: Any) -> Any:
    with running(verbose) as announce:
        from numgap.api.compare import run_compare

        with launched_group(is_wanted=arguments.get("data") is not None) as group:
            return run_compare(announce=announce, group=group, **arguments)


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
        tables += [terminal.statistics(each), ""] if each.statistics else []
    screen = terminal.comparison if several is None else side_by_side
    show(*tables, screen(result, min_snr), has_paths=True)
    if results:
        elsewhere = results[0].baseline and results[0].baseline.stored_in
        show_report(Path(elsewhere) if elsewhere else out)


def is_follower() -> bool:
    return _is_launched() and os.environ.get("RANK", "0") != "0"


@contextlib.contextmanager
def launched_group(*, is_wanted: bool) -> Iterator[Any]:
    if not (is_wanted and _is_launched()):
        yield None
        return
    import torch.distributed

    torch.distributed.init_process_group("gloo", timeout=_PATIENCE)
    try:
        yield torch.distributed.group.WORLD
    finally:
        torch.distributed.destroy_process_group()


def _is_launched() -> bool:
    """Returns whether `torchrun` started this process.

    A cluster may set RANK for jobs that have nothing to do with each other.
    """
    return "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"
