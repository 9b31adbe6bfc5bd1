"""Makes a reproducer: compares the model, minifies one fault, and runs the script."""

from __future__ import annotations

import re
import subprocess
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from numgap.errors import InputError
from numgap.loading.model_spec import ModelSpec
from numgap.pipeline.capture import AnalysedRun
from numgap.pipeline.data.selection import compare_all, held, with_wrong_samples
from numgap.pipeline.options import Options
from numgap.pipeline.run import examine
from numgap.reproducer.codegen import runners
from numgap.reproducer.codegen.issue import issue_text
from numgap.reproducer.codegen.script import FAILED, NoScript, ScriptWriter
from numgap.reproducer.export_faults import export_drafts
from numgap.reproducer.minify.locating import locate
from numgap.reproducer.minify.minifier import MOST_TRIES, Minifier
from numgap.reproducer.minify.trial import DraftTrials, Showing
from numgap.reproducer.setup import CUSTOM, Fault, Setup
from numgap.results.comparison import Comparison
from numgap.results.reproducer import FORMAT, ISSUE, SCRIPT, VALUES, Reproducer
from numgap.storage.scratch import scratch_folder
from numgap.targets.base import Target
from numgap.targets.child import tied

_SCRIPTS_TRIED = 3
_BY_HAND = "Report the operators and lines that numgap compare shows."
_STARTING_SECONDS = 300
"""Imports and the build, which `--timeout` does not cover."""
_REPORT_LINE = re.compile(rf"call \d+, output \d+: |  expected: |  actual:   |{FAILED}$")
_ERROR_LINE = re.compile(r"^[\w.]+(?:Error|Exception)\b.*", re.MULTILINE)


def reproduce(
    spec: ModelSpec, target: Target, options: Options, number: int | None
) -> tuple[Reproducer, dict[str, bytes]]:
    """Returns the result, and the files that belong to it."""
    on_all = compare_all(spec, target, options)
    spec = held(spec, with_wrong_samples(spec, on_all))
    examined = examine(spec, target, options)
    whole = examined.result
    if on_all is not None:
        # `number` is the one that compare shows, and shares depend on the samples.
        ranks = {finding.site: rank for rank, finding in enumerate(on_all.findings)}
        whole.findings.sort(key=lambda finding: ranks.get(finding.site, len(ranks)))
    faults = [n for n, finding in enumerate(whole.findings, start=1) if finding.fault]
    result = Reproducer(
        FORMAT, whole.model, whole.target, whole.verdict, "no_fault", whole.versions, len(faults)
    )
    if not faults:
        result.notes += whole.unchecked
        return result, {}
    result.number = _chosen(whole, faults, number)
    result.finding, result.status = whole.findings[result.number - 1], "not_found"
    if others := [str(n) for n in faults if n != result.number]:
        result.notes.append(f"For the model's other faults, give --finding {' or '.join(others)}.")
    attempt = _Attempt(Fault(spec, target, options, whole, result.finding), result)
    return result, attempt.files(examined)


def _chosen(whole: Comparison, faults: list[int], number: int | None) -> int:
    if number is None or number in faults:
        return number or faults[0]
    problem = "is a loss of precision" if 0 < number <= len(whole.findings) else "does not exist"
    raise InputError(f"Finding {number} {problem}. Choose a fault: {', '.join(map(str, faults))}.")


class _Attempt:
    """Fills in the result."""

    def __init__(self, fault: Fault, result: Reproducer) -> None:
        self._spec, self._target, self._options = fault.spec, fault.target, fault.options
        self._result, self._finding = result, fault.finding
        self._trials, self._writer = DraftTrials(fault), ScriptWriter(fault)

    def files(self, examined: AnalysedRun) -> dict[str, bytes]:
        result = self._result
        setup = Setup.of(self._spec, self._target, examined.result)
        is_export = self._finding.stage == "exported"
        found = list((self._export_fault if is_export else self._minify)(examined, setup))
        result.tries = self._trials.count
        if result.tries >= MOST_TRIES:
            result.notes.append(f"The search stopped after {MOST_TRIES} tries.")
        # A larger draft may hold where the smallest fails outside numgap.
        for showing in found[: -_SCRIPTS_TRIED - 1 : -1]:
            try:
                if files := self._confirmed(showing):
                    return files
            except NoScript as error:
                result.reason = str(error)
                break
        if found:
            self._describe(found[-1])
        return {}

    def _minify(self, examined: AnalysedRun, setup: Setup) -> Iterator[Showing]:
        location = locate(examined, self._finding)
        minifier, trials = Minifier(location, self._trials, self._target, setup), self._trials
        yield from minifier.run()
        if not location.seed:
            reason = "The fault is in a custom operator or in control flow, or in no operator."
        elif minifier.obstacle:
            reason = f"The operators at the fault cannot be written down: {minifier.obstacle}."
        elif trials.count and not trials.completed:
            reason = f"No part of the model could be built alone. {trials.last_error}"
        else:
            reason = "No part of the model gave outputs that are wrong beyond doubt."
            if setup.own_lowering or setup.scheme == CUSTOM:
                reason += " The parts lack the module names that your own hooks may go by."
        self._result.reason = f"{reason} {_BY_HAND}"

    def _export_fault(self, examined: AnalysedRun, setup: Setup) -> Iterator[Showing]:
        check = examined.runs[0].check
        assert check is not None
        for draft, notes in export_drafts(self._spec, check, self._finding):
            for each in dict.fromkeys([Setup(None, False), Setup(None, setup.own_lowering)]):
                if showing := self._trials.shows(draft, each):
                    self._result.notes += notes
                    yield showing
                    return
        self._result.reason = (
            "The fault is in Python code that export does not capture, and no stand-in for that "
            "code showed it. Change the line that numgap compare shows."
        )

    def _confirmed(self, showing: Showing) -> dict[str, bytes]:
        result, script = self._result, self._writer.script(showing)
        files = {SCRIPT: script.text.encode()}
        files |= {VALUES: showing.draft.values_file()} if showing.draft.stored else {}
        self._options.announce("Running the script in a fresh process")
        outcome = run_alone(files, self._options.timeout)
        if showing.simulated and runners.NEEDS_MACOS in outcome.problem:
            result.status = "not_run"
            result.reason = (
                f"{runners.NEEDS_MACOS}. Here the script converts the module and stops, and the "
                "wrong result was seen in numgap's simulation of the converted program. Run the "
                "script on a Mac first."
            )
        elif outcome.problem:
            result.reason = (
                f"The module below shows the fault under numgap, but on its own the script "
                f"{outcome.problem}. Start from that module by hand."
            )
            return {}
        else:
            result.status, result.reason, result.output = "reproduced", "", outcome.report
            if showing.simulated:
                result.notes.append(f"The target {result.target} only simulates its runtime.")
        self._describe(showing)
        result.script, result.carried = script.text, script.carried
        result.issue = issue_text(result, showing, script)
        return files | {ISSUE: result.issue.encode()}

    def _describe(self, showing: Showing) -> None:
        result, draft, setup = self._result, showing.draft, showing.setup
        result.operators, result.module = draft.operators, draft.module()
        result.kept, result.tolerance = draft.kept, showing.tolerance
        needs = {
            "a custom quantizer"
            if setup.scheme == CUSTOM
            else f"{setup.scheme} quantization": setup.scheme,
            "a custom lowering": setup.own_lowering,
        }
        result.needs = [*draft.needs, *(need for need, is_needed in needs.items() if is_needed)]


@dataclass(frozen=True)
class ScriptOutcome:
    report: str
    """The script's own lines, without those of libraries, which may hold paths."""
    problem: str
    """What it did instead of showing the fault, if it did not."""


def run_alone(files: Mapping[str, bytes], timeout: float) -> ScriptOutcome:
    """Runs a finished script in a fresh process, in which numgap cannot be imported."""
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
