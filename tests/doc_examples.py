"""Runs a page's examples in order, in an empty folder."""

import re
import shlex
import sys

from numgap.cli.program import app


def examples(page):
    return re.findall(r"^```(python|yaml|console)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def without_decibels(text):
    return re.sub(r"[\d.]+ dB|(?<=SNR \(dB\)).*", "dB", text)


def run_examples(page, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    # Several pages have a file of this name.
    monkeypatch.delitem(sys.modules, "model", raising=False)
    for language, text in examples(page):
        first, _, rest = text.partition("\n")
        if language == "console":
            # In this process, since a new one would spend most of its time on imports.
            capfd.readouterr()
            status = app(shlex.split(first.removeprefix("$ numgap ")), standalone_mode=False)
            assert status in (None, 0, 1)
            assert without_decibels(rest) in without_decibels(capfd.readouterr().out)
        elif file := re.fullmatch(r"# ([\w/]+\.(py|yaml))", first):
            (tmp_path / file[1]).parent.mkdir(exist_ok=True)
            (tmp_path / file[1]).write_text(text)
        else:
            exec(compile(text, page.name, "exec"), {})
    for picture in re.findall(r"!\[.*?\]\((?!docs/)(.+?)\)", page.read_text("utf-8")):
        assert (tmp_path / picture).read_bytes().startswith(b"\x89PNG")
