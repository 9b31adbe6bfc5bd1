"""The command `inspect`."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from numgap.cli.options import Json, MethodName, MinSnr, Out, SourceFlag, TimeUnit, Top, Verbose
from numgap.cli.running import running, show, show_report
from numgap.errors import InputError
from numgap.results.verdict import add_unchecked, exit_status, unchecked_by_bar

_TABLES = ("op", "module", "line", "event")


def _file(text: str, *names: str) -> Any:
    return typer.Option(*names, metavar="FILE", help=text)


def inspect(
    etdump: Annotated[Path, typer.Argument(metavar="ETDUMP", help="What the runtime wrote.")],
    etrecord: Annotated[
        Path | None, _file("The program's record: gives modules and lines.")
    ] = None,
    buffer: Annotated[Path | None, _file("The debug buffer: its tensors are analysed.")] = None,
    by: Annotated[
        list[str] | None,
        typer.Option(metavar="TABLE", help="op, module, line or event. May be repeated."),
    ] = None,
    depth: Annotated[
        int | None, typer.Option(metavar="N", help="Count modules at this depth of their path.")
    ] = None,
    top: Top = 10,
    baseline: Annotated[
        Path | None, _file("An earlier dump: show what changed.", "--baseline", "--diff")
    ] = None,
    baseline_etrecord: Annotated[Path | None, _file("Its record, if that is another.")] = None,
    csv: Annotated[Path | None, _file("Write every row and event as CSV.")] = None,
    perfetto: Annotated[Path | None, _file("Write a trace for ui.perfetto.dev.")] = None,
    method: MethodName = None,
    time_scale: TimeUnit = "ns",
    delegate_time_scale: Annotated[
        str | None, typer.Option(metavar="UNIT", help="The unit of events inside delegates.")
    ] = None,
    metadata_parser: Annotated[
        str | None,
        typer.Option(metavar="FILE.py:NAME", help="A function that reads delegates' metadata."),
    ] = None,
    min_snr: MinSnr = None,
    out: Out = None,
    source: SourceFlag = True,
    trust: Annotated[
        bool, typer.Option("--trust", help="Go on although the files seem not to belong together.")
    ] = False,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Read an ExecuTorch dump: where the time went and, with its tensors, the accuracy."""
    if unknown := [name for name in by or () if name not in _TABLES]:
        raise InputError(f"There is no table by {unknown[0]!r}. Choose from: {', '.join(_TABLES)}.")
    if etrecord is None and ({"module", "line"} & set(by or ()) or depth):
        raise InputError("Modules and lines are only in the record. Give it with --etrecord.")
    if buffer is None and min_snr is not None:
        raise InputError("--min-snr is about tensors. Give it with --buffer.")
    if csv and perfetto and csv.resolve() == perfetto.resolve():
        raise InputError("--csv and --perfetto name the same file. Give each its own.")
    with running(verbose) as announce:
        from numgap.api import inspect as inspection
        from numgap.api.report_runs import without_source
        from numgap.api.storing import on_failure, store_command, withdraw_command
        from numgap.loading.named_function import load_function
        from numgap.results.stored import profile_files, run_folder
        from numgap.storage.atomic_file import check_replaceable
        from numgap.storage.output_folder import OutputFolder

        for path, mark in ((csv, profile_files.CSV_MARK), (perfetto, profile_files.TRACE_MARK)):
            if path is not None:
                check_replaceable(path.expanduser(), mark)
        folder = out and OutputFolder(out, "inspect", has_report=True)
        if folder:
            run_folder.check_writable(folder.path)
            folder.check()
        if buffer is not None:
            announce("Analysing")
        # A mistyped name leaves the earlier run alone.
        is_there = all(path.expanduser().exists() for path in (etdump, etrecord, buffer) if path)
        with on_failure(partial(withdraw_command, folder) if folder and is_there else None):
            profile = inspection.inspect(
                etdump,
                etrecord,
                buffer,
                baseline=baseline,
                baseline_etrecord=baseline_etrecord,
                method=method,
                depth=depth,
                time_scale=time_scale,
                delegate_time_scale=delegate_time_scale,
                metadata_parser=None if metadata_parser is None else load_function(metadata_parser),
                trust=trust,
                verbose=verbose,
            )
        if profile.comparison is not None:
            assert profile.comparison._outline is not None
            profile.comparison._outline.min_snr = min_snr
            add_unchecked(profile.comparison, unchecked_by_bar(profile.comparison, min_snr))
        shown = profile if source else without_source(profile)
        if csv is not None:
            shown.save_csv(csv)
        if perfetto is not None:
            shown.save_trace(perfetto)
        if folder:
            store_command(profile, folder, {}, source=source)
    comparison = profile.comparison
    if as_json:
        print(profile.to_json())
    else:
        from numgap.render import profile_screen, terminal

        written = [path for path in (csv, perfetto) if path]
        analysis = ["", terminal.comparison(comparison, min_snr)] if comparison else []
        show(profile_screen.profile(profile, by or _TABLES[:3], top or None, written), *analysis)
        show_report(out)
    raise typer.Exit(exit_status([comparison] if comparison else [], min_snr))
