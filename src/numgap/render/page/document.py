"""Puts the data of one run or several, the script and the styles into one file."""

from __future__ import annotations

import base64
import hashlib
import html
import json
import re
import string
import zlib
from importlib import resources
from typing import Any

from numgap.render.page.runs import run_data, screen_of, title_of
from numgap.render.page.together import together_data, together_parts
from numgap.render.text import offscreen, plain
from numgap.results.report.contents import Contents
from numgap.results.report.redaction import Redaction
from numgap.version import __version__

_ASSETS = resources.files(__package__) / "assets"
_MODULE_SYNTAX = re.compile(r"^import [^;]+;\n|^export ", re.MULTILINE)


def page(contents: Contents) -> str:
    redaction = Redaction(contents.runs, source=contents.has_source)
    runs = [run_data(run, redaction) for run in contents.runs]
    together = list(together_parts(contents))
    bulk = zlib.compress(_json([own for _, own in runs]).encode())
    data = {
        "runs": [own for own, _ in runs],
        "together": redaction.of(together_data(contents, together)) if together else None,
        "hasSource": contents.has_source,
        "version": __version__,
    }
    # The browser wraps it. A path that was broken across lines here could not be taken out.
    printed = [part for part, _ in together] or [screen_of(contents.runs[0])]
    screen = offscreen(*printed, width=10_000)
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
