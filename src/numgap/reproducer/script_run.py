"""Runs a finished script in a fresh process, in which numgap cannot be imported."""

from __future__ import annotations

import re
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass

from numgap.reproducer.codegen.script import FAILED
from numgap.results.reproducer import SCRIPT
from numgap.storage.scratch import scratch_folder
from numgap.targets.child import tied

_STARTING_SECONDS = 300
"""Imports and the build, which `--timeout` does not cover."""
_REPORT_LINE = re.compile(rf"call \d+, output \d+: |  expected: |  actual:   |{FAILED}$")
_ERROR_LINE = re.compile(r"^[\w.]+(?:Error|Exception)\b.*", re.MULTILINE)


@dataclass(frozen=True)
class ScriptOutcome:
    report: str
    """The script's own lines, without those of libraries, which may hold paths."""
    problem: str
    """What it did instead of showing the fault, if it did not."""


def run_alone(files: Mapping[str, bytes], timeout: float) -> ScriptOutcome:
    with scratch_folder() as folder:
        for name, content in files.items():
            (folder / name).write_bytes(content)
        (folder / "numgap.py").write_text('raise ImportError("the script imports numgap")\n')
        allowed = _STARTING_SECONDS + timeout
        try:
            done = subprocess.run(
                tied([sys.executable, SCRIPT]),
                cwd=folder,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=allowed,
            )
        except subprocess.TimeoutExpired:
            return ScriptOutcome("", f"gave no answer in {allowed:g} s")
    report = "\n".join(line for line in done.stdout.splitlines() if _REPORT_LINE.match(line))
    if done.returncode == 1 and report.endswith(FAILED):
        return ScriptOutcome(report, "")
    if done.returncode == 0:
        return ScriptOutcome(report, "found no difference")
    errors = _ERROR_LINE.findall(done.stderr)
    problem = (
        f"failed with {errors[-1][:300]}" if errors else f"ended with status {done.returncode}"
    )
    return ScriptOutcome(report, problem)
