"""A reproducer on one screen."""

from __future__ import annotations

import shlex
from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.text import Text

from numgap.render.text import counted, facts, place, plain
from numgap.results.reproducer import VALUES, Reproducer


def reproducer(result: Reproducer, flags: str = "") -> RenderableType:
    """`flags` are the options that a next command has to repeat."""
    if result.status == "no_fault":
        return _no_fault(result, flags)
    size = counted(len(result.operators), "operator")
    label, style, meaning = {
        "reproduced": ("REPRODUCED", "bold green", f"{size}; the script fails without numgap"),
        "not_run": ("WRITTEN, NOT RUN", "bold yellow", f"{size}; the fault is simulated"),
        "not_found": ("NO REPRODUCER", "bold red", "the model has a fault; nothing was written"),
    }[result.status]
    parts: list[RenderableType] = [Text.assemble((label, style), f"   {meaning}")]
    parts += ["", plain(result.reason)] if result.reason else []
    for block in filter(None, (result.module, result.output)):
        parts += ["", Padding(plain(block), (0, 0, 0, 2))]
    return Group(*parts, "", facts(_facts(result)))


def _no_fault(result: Reproducer, flags: str) -> RenderableType:
    word = ("NO FAULT", "bold green")
    if result.verdict == "inconclusive":
        word, meaning = (
            ("INCONCLUSIVE", "bold yellow"),
            "too little was checked to rule out faults",
        )
        step = "follow the note, and run repro again"
    elif result.verdict == "match":
        meaning = f"the model matches on {result.target}"
        step = "if you have seen wrong results, return those inputs from samples()"
    else:
        meaning = "the loss comes from the number formats, which is no bug of the runtime"
        step = f"numgap fix {shlex.quote(result.model)} --target {result.target}{flags} --out DIR"
    headline = Text.assemble(word, "   ", plain(meaning))
    rows = [("files", "nothing was written"), *(("note", note) for note in result.notes)]
    return Group(headline, "", facts([*rows, ("next", step)]))


def _facts(result: Reproducer) -> Iterator[tuple[str, str]]:
    if finding := result.finding:
        line = f" at {place(finding.lines[0])}" if finding.lines else ""
        module = f"module {finding.module}" if finding.module else "the model"
        yield "fault", f"finding {result.number}, in {module}{line}"
    if result.needs:
        yield "needs", ", ".join(result.needs)
    if result.script:
        yield "kept", _kept(result)
    if result.carried:
        yield "copied", f"your own {', '.join(result.carried)}; read the script before you send it"
    for note in result.notes:
        yield "note", note
    if result.files:
        yield "files", ", ".join(result.files)


def _kept(result: Reproducer) -> str:
    if not result.kept:
        return "none of your tensors; only these operators, their shapes and the numbers above"
    tensors = (
        f"{kept.name} ({kept.kind}, {counted(kept.values, 'value')}"
        + (f", in {VALUES})" if kept.in_file else ")")
        for kept in result.kept
    )
    return f"YOUR OWN VALUES of {', '.join(tensors)}: random ones did not show the fault"
