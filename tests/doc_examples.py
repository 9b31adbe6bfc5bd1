"""Runs a page's examples in an empty folder.

A block whose first line is `# NAME.py` or `# NAME.yaml` is a file. Files are written first, and the
blocks under a `<!-- runs first -->` come next, so that a page can begin with a command. The others
run in the page's order. A console block shows a part of the real output, with `...` for a gap.
"""

import re
import shlex
import sys

from numgap.cli.program import app

BLOCK = re.compile(r"^(<!-- runs first -->\n)?```(python|yaml|console)\n(.*?)^```", re.M | re.S)
FILE = re.compile(r"# ([\w/]+\.(?:py|yaml))\n")


def examples(page):
    """Returns each block's language and text, in the order in which they run."""
    blocks = BLOCK.findall(page.read_text("utf-8"))
    blocks.sort(key=lambda block: (not FILE.match(block[2]), not block[0]))
    return [(language, text) for _, language, text in blocks]


def comparable(text):
    """Drops what depends on the processor or on the terminal's width."""
    return " ".join(re.sub(r"[\d.]+ dB|(?<=SNR \(dB\)).*", "dB", text).split())


def assert_shows(output, shown):
    rest = comparable(output)
    for part in map(comparable, re.split(r"^ *\.\.\.$", shown, flags=re.M)):
        assert part in rest, f"The page shows\n{part}\nbut the output is\n{output}"
        rest = rest[rest.index(part) + len(part) :]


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
