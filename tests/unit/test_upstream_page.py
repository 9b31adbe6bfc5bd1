"""The page of upstream faults, the sweep's list and the reproducers name the same cases."""

import ast
import re

from support import ROOT

SWEEP = ROOT / "benchmarks" / "sweep"


def assigned(path, name):
    statements = (s for s in ast.parse(path.read_text()).body if isinstance(s, ast.Assign))
    return next(s.value for s in statements if ast.unparse(s.targets[0]) == name)


def reproducers():
    scripts = sorted((SWEEP / "reproducers").glob("on_*.py"))
    return {path.stem: {key.value for key in assigned(path, "CASES").keys} for path in scripts}


def test_the_page_lists_each_reproducer_and_no_other():
    sections = (ROOT / "docs" / "upstream-faults.md").read_text("utf-8").split("\n## ")[1:]
    listed = {
        script[1]: set(re.findall(r"^\| `(\w+)` \|", text, re.M))
        for text in sections
        if (script := re.match(r".*\n\n`(on_\w+)\.py`", text))
    }
    assert listed == reproducers()


def test_the_sweep_excuses_only_faults_that_have_a_reproducer():
    known, cases = ast.literal_eval(assigned(SWEEP / "known.py", "FAULTS")), reproducers()
    assert [case for script in known for case in known[script] if case not in cases[script]] == []


def test_no_reproducer_uses_numgap():
    scripts = list((SWEEP / "reproducers").glob("*.py"))
    assert scripts and [path.name for path in scripts if "numgap" in path.read_text()] == []
