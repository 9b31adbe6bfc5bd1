"""Puts the data of one run or several, the script and the styles into one file."""

from __future__ import annotations

import base64
import dataclasses
import hashlib
import html
import json
import re
import string
import zlib
from collections import defaultdict
from importlib import resources
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from numgap.render import training_log
from numgap.render.baseline import since_baseline
from numgap.render.page.blocks import Lines, blocks_of
from numgap.render.page.runs import run_data, screen_of, title_of
from numgap.render.side_by_side import side_by_side
from numgap.render.text import file_name, offscreen, plain
from numgap.results.report.contents import Contents, ReportRun, lines_in
from numgap.results.report.graph_summary import GraphSummary
from numgap.results.report.pictures import layer_label, series_label
from numgap.results.report.redaction import Redaction
from numgap.results.side_by_side import FORMAT, SideBySide
from numgap.results.source.provenance import SourceLine
from numgap.version import __version__

_ASSETS = resources.files(__package__) / "assets"
_MODULE_SYNTAX = re.compile(r"^import [^;]+;\n|^export ", re.MULTILINE)


def page(contents: Contents) -> str:
    redaction = Redaction(contents.runs, source=contents.has_source)
    runs = [run_data(run, redaction) for run in contents.runs]
    together = together_screen(contents)
    bulk = zlib.compress(_json([own for _, own in runs]).encode())
    data = {
        "runs": [own for own, _ in runs],
        "together": together and redaction.of(together_data(contents, together)),
        "hasSource": contents.has_source,
        "version": __version__,
    }
    # The browser wraps it. A path that was broken across lines here could not be taken out.
    screen = offscreen(together or screen_of(contents.runs[0]), width=10_000)
    layout, script = _text("vendor/dagre.min.js"), _script()
    return string.Template(_text("page.html")).substitute(
        version=__version__,
        title=html.escape(plain(redaction.text(title_of(contents.runs[0]))).plain),
        allowed=" ".join(map(_digest, (layout, script))),
        styles="".join(map(_text, _names(".css"))),
        screen=html.escape(redaction.text(screen)),
        # No text of the user's can close the element, or open a comment in it.
        data=_json(data).replace("<", "\\u003c"),
        bulk=base64.b64encode(bulk).decode(),
        licence=_text("vendor/dagre.LICENSE"),
        layout=layout,
        script=script,
    )


def together_screen(contents: Contents) -> RenderableType | None:
    """Returns the screen of several runs, which begins with the headline.

    None stands for one run.
    """
    if contents.log_diff:
        return training_log.difference(contents.log_diff)
    done = [(run.label, run.comparison) for run in contents.runs if run.comparison]
    if len(done) + len(contents.failures) < 2:
        return None
    named = [dataclasses.replace(result, target=label) for label, result in done]
    min_snr = (done[0][1]._outline or GraphSummary()).min_snr
    results = SideBySide(FORMAT, named[0].model, named, contents.failures)
    table = side_by_side(results, min_snr, with_baselines=not contents.change)
    since = [since_baseline(named[1], contents.change)] if contents.change else []
    models = ", ".join(dict.fromkeys(file_name(result.model) for result in named))
    headline = Text.assemble(("SIDE BY SIDE", "bold"), "   ", plain(models))
    return Group(headline, table, *since, *map(plain, contents.notes))


def together_data(contents: Contents, screen: RenderableType) -> dict[str, Any]:
    owners = _owners(contents.runs)
    headline, *blocks = blocks_of(screen, Lines(owners))
    at = contents.log_diff and contents.log_diff.parting
    return {
        "headline": headline["spans"],
        "blocks": blocks,
        "lines": list(owners.values()),
        "parting": at and [layer_label(at.layer, at.rank), series_label(at.tensor, at.stat)],
    }


def _owners(runs: list[ReportRun]) -> dict[SourceLine, tuple[int, int]]:
    """Returns the first run that has each line, and the line's number there.

    If the file was edited between the runs, a name may mean two lines, and then leads to neither.
    """
    owners: dict[SourceLine, tuple[int, int]] = {}
    texts: dict[SourceLine, set[str]] = defaultdict(set)
    for index, run in enumerate(runs):
        for number, line in enumerate(dict.fromkeys(lines_in(run))):
            owners.setdefault(line, (index, number))
            if source := run.sources.get(line.file):
                texts[line].update(filter(None, source.lines[line.line - 1 : line.line]))
    return {line: owner for line, owner in owners.items() if len(texts[line]) < 2}


def _script() -> str:
    """Returns the page's script.

    The modules share one scope here, which spares a bundler. `main.js` starts the page.
    """
    names = sorted(_names(".js"), key=lambda name: name == "main.js")
    return "\n".join(_MODULE_SYNTAX.sub("", _text(name)) for name in names)


def _names(suffix: str) -> list[str]:
    return sorted(file.name for file in _ASSETS.iterdir() if file.name.endswith(suffix))


def _text(name: str) -> str:
    return _ASSETS.joinpath(*name.split("/")).read_text(encoding="utf-8")


def _json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


def _digest(script: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
