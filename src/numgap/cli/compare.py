"""The commands `compare` and `demo`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from numgap.cli.launcher import is_follower, launched_group
from numgap.cli.options import DATA, SETTINGS, Json, MinSnr, Model, Out, Verbose, with_options
from numgap.cli.running import running, show, show_report
from numgap.results.verdict import exit_status


@with_options(*DATA, *SETTINGS, "task", "shares", "memory", "pte", "source")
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
    recorded: Annotated[
        Path | None, typer.Option(metavar="DIR", help="What a device made of numgap probe's files.")
    ] = None,
    min_snr: MinSnr = None,
    out: Out = None,
    baseline: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Exit with 1 if anything is worse than in this run."),
    ] = None,
    recipe: Annotated[
        Path | None, typer.Option(metavar="FILE", help="First apply this recipe of numgap fix.")
    ] = None,
    sites: Annotated[bool, typer.Option("--sites", help="Also list every site and step.")] = False,
    watch: Annotated[
        Path | None,
        typer.Option(metavar="CONFIG", help="Run its inspecting features on the sites' tensors."),
    ] = None,
    feature_dir: Annotated[
        list[Path] | None, typer.Option(metavar="DIR", help="Holds features of your own.")
    ] = None,
    as_json: Json = False,
    verbose: Verbose = False,
    **shared: Any,
) -> None:
    """Run a model on a target, and show where and why it parts from eager PyTorch."""
    names = [name.strip() for given in target or () for name in given.split(",") if name.strip()]
    shared |= {"model": model, "target": names if len(names) > 1 else next(iter(names), None)}
    shared |= {"recorded": recorded, "min_snr": min_snr, "baseline": baseline, "recipe": recipe}
    shared |= {"watch": watch, "feature_dirs": feature_dir}
    if is_follower():
        # It takes a part of the data. The first rank reports, and gives the exit status.
        if shared["data"] is not None:
            _run(verbose, **shared)
        return
    result = _run(verbose, out=out, **shared)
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
    from numgap.render.workload import steps

    several = getattr(result, "comparisons", None)
    results = several if several is not None else [result]
    tables = [part for each in results if sites for part in (terminal.sites(each), "")]
    for each in results:
        tables += [steps(each), ""] if sites and each.steps else []
        tables += [terminal.statistics(each), ""] if each.statistics else []
    screen = terminal.comparison if several is None else side_by_side
    show(*tables, screen(result, min_snr), has_paths=True)
    if results:
        elsewhere = results[0].baseline and results[0].baseline.stored_in
        show_report(Path(elsewhere) if elsewhere else out)
