"""Scripts rely on the flags and JSON keys. Add to them on purpose, and never take away."""

import dataclasses
import json
import typing
from pathlib import Path

import typer
import yaml
from support import ROOT, run_numgap

import numgap
from numgap.cli.program import app
from numgap.results.training.log import LogSummary
from numgap.results.training.log_folder import LogManifest, Reports

PINNED = yaml.safe_load(Path(__file__).with_name("public_commands.yaml").read_text())
DOCUMENTS = {
    "compare": numgap.Comparison,
    "side by side": numgap.SideBySide,
    "fix": numgap.Repair,
    "repro": numgap.Reproducer,
    "probe": numgap.ProbeKit,
    "delegation": numgap.Delegation,
    "inspect": numgap.Profile,
    "log": LogSummary,
    "diff": numgap.LogDiff,
    "watch.json": LogManifest,
    "first_nan.json": Reports,
}


def flags():
    program = typer.main.get_command(app)
    return {
        name: sorted(flag for each in command.params for flag in (*each.opts, *each.secondary_opts))
        for name, command in {"numgap": program, **program.commands}.items()
    }


def parts_of(hint):
    yield hint
    for inner in typing.get_args(hint):
        yield from parts_of(inner)


def keys():
    """Of each object, under the first path that leads to its kind. Its words follow a key."""
    found, paths = {}, {kind: name for name, kind in DOCUMENTS.items()}
    waiting = list(paths)
    for kind in waiting:
        found[paths[kind]] = own = []
        for name, hint in fields_of(kind).items():
            inner = [part for part in parts_of(hint) if is_record(part)]
            for part in (part for part in inner if part not in paths):
                paths[part] = f"{paths[kind]}.{name}"
                waiting.append(part)
            words = [part for part in parts_of(hint) if isinstance(part, str)]
            own.append(f"{name}={'|'.join(words)}" if words else name)
    return found


def is_record(kind):
    return isinstance(kind, type) and (dataclasses.is_dataclass(kind) or hasattr(kind, "_fields"))


def fields_of(kind):
    hints = typing.get_type_hints(kind, localns={"Recipe": object})
    # A node's callers serve only the analysis.
    return {n: hint for n, hint in hints.items() if not n.startswith("_") and n != "callers"}


def pinned(section):
    return {name: words.split() for name, words in PINNED[section].items()}


def test_the_commands_take_these_arguments_and_flags():
    assert flags() == pinned("flags")


def test_the_documents_have_these_keys_and_words():
    assert keys() == pinned("keys")


def test_what_the_commands_print_has_those_keys(tmp_path):
    stored = ROOT / "tests" / "stored"
    result = json.loads(numgap.load(stored / "format-1").to_json())
    log = json.loads(run_numgap("log", stored / "log-format-1", "--json").stdout)
    for path, document in {
        "compare": result,
        "compare.findings": result["findings"][0],
        "compare.sites.operators": result["sites"][0]["operators"][0],
        "log": log,
    }.items():
        assert list(document) == [key.partition("=")[0] for key in pinned("keys")[path]]
    report = run_numgap("report", stored / "log-format-1", "--out", tmp_path, "--json")
    assert list(json.loads(report.stdout)) == ["format", "report", "model_explorer"]
    failure = json.loads(run_numgap("log", tmp_path / "missing", "--json").stdout)
    assert list(failure) == ["error"] and list(failure["error"]) == ["message", "stage", "status"]
