"""Runs a page's examples in an empty folder.

A block whose first line is `# NAME.py` or `# NAME.yaml` is a file. Files are written first, and the
blocks under a `<!-- runs first -->` come next, so that a page can begin with a command. The others
run in the page's order. A console block shows a part of the real output, with `...` for a gap.
"""

import re
import shlex
import sys

import pytest

from numgap.cli.program import app

BLOCK = re.compile(r"^(<!-- runs first -->\n)?```(python|yaml|console)\n(.*?)^```", re.M | re.S)
FILE = re.compile(r"# ([\w/]+\.(?:py|yaml))\n")
DECIBELS = re.compile(r"(-?[\d.]+) dB")
ROUNDING_DB = 100  # Above this, a figure is only float32's rounding.


def examples(page):
    """Returns each block's language and text, in the order in which they run."""
    blocks = BLOCK.findall(page.read_text("utf-8"))
    blocks.sort(key=lambda block: (not FILE.match(block[2]), not block[0]))
    return [(language, text) for _, language, text in blocks]


def comparable(text):
    """Returns the text without its decibels and its layout, and then the decibels."""
    text = re.sub(r"(?<=SNR \(dB\)).*", lambda row: re.sub(r"\d(?= |$)", r"\g<0> dB", row[0]), text)
    figures = [min(float(figure), ROUNDING_DB) for figure in DECIBELS.findall(text)]
    return " ".join(DECIBELS.sub("@dB", text).split()), figures


def assert_shows(output, shown):
    rest, figures = comparable(output)
    for text in re.split(r"^ *\.\.\.$", shown, flags=re.M):
        part, expected = comparable(text)
        message = f"The page shows\n{text}\nbut the output is\n{output}"
        assert part in rest, message
        before, rest = rest[: rest.index(part)], rest[rest.index(part) + len(part) :]
        figures = figures[before.count("@dB") :]
        # Another processor rounds a little differently.
        assert figures[: len(expected)] == pytest.approx(expected, abs=2), message
        figures = figures[len(expected) :]


def run_examples(page, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for language, text in examples(page):
        if language == "console":
            command, _, shown = text.partition("\n")
            # In this process, since a new one would spend most of its time on imports.
            capfd.readouterr()
            status = app(shlex.split(command.removeprefix("$ numgap ")), standalone_mode=False)
            assert status in (None, 0, 1)
            assert_shows(capfd.readouterr().out, shown)
        elif file := FILE.match(text):
            path = tmp_path / file[1]
            path.parent.mkdir(exist_ok=True)
            path.write_text(text)
            # Another page may have a file of this name.
            monkeypatch.delitem(sys.modules, path.stem, raising=False)
        else:
            exec(compile(text, page.name, "exec"), {})
    for picture in re.findall(r"!\[.*?\]\((?!docs/)(.+?)\)", page.read_text("utf-8")):
        assert (tmp_path / picture).read_bytes().startswith(b"\x89PNG")
