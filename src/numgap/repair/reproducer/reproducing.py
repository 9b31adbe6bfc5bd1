"""From a model to a reproducer: examine it, shrink one fault, and run the script."""

from __future__ import annotations

from collections.abc import Iterator

from numgap.errors import InputError
from numgap.loading.subject import Subject
from numgap.pipeline.examination import examine
from numgap.pipeline.finished_run import Examined
from numgap.pipeline.held_data import compare_all, held, with_wrong_samples
from numgap.pipeline.options import Options
from numgap.repair.reproducer import runners
from numgap.repair.reproducer.confirming import run_alone
from numgap.repair.reproducer.export_faults import export_drafts
from numgap.repair.reproducer.issue import issue_text
from numgap.repair.reproducer.locating import locate
from numgap.repair.reproducer.script import NoScript, ScriptWriter
from numgap.repair.reproducer.setup import CUSTOM, Setup
from numgap.repair.reproducer.shrinking import MOST_TRIES, Shrinker
from numgap.repair.reproducer.trial import Showing, Trials
from numgap.results.comparison import Comparison, Finding
from numgap.results.reproducer import FORMAT, ISSUE, SCRIPT, VALUES, Reproducer
from numgap.targets.base import AnyTarget

_SCRIPTS_TRIED = 3
_BY_HAND = "Report the operators and lines that numgap compare shows."


def reproduce(
    subject: Subject, target: AnyTarget, options: Options, number: int | None
) -> tuple[Reproducer, dict[str, bytes]]:
    """The result, and the files that belong to it."""
    on_all = compare_all(subject, target, options)
    subject = held(subject, with_wrong_samples(subject, on_all))
    examined = examine(subject, target, options)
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
    attempt = _Attempt(subject, target, options, whole, result, result.finding)
    return result, attempt.files(examined)


def _chosen(whole: Comparison, faults: list[int], number: int | None) -> int:
    if number is None or number in faults:
        return number or faults[0]
    problem = "is a loss of precision" if 0 < number <= len(whole.findings) else "does not exist"
    raise InputError(f"Finding {number} {problem}. Choose a fault: {', '.join(map(str, faults))}.")


class _Attempt:
    """Fills in the result."""

    def __init__(
        self,
        subject: Subject,
        target: AnyTarget,
        options: Options,
        whole: Comparison,
        result: Reproducer,
        finding: Finding,
    ) -> None:
        self._subject, self._target, self._options = subject, target, options
        self._result, self._finding = result, finding
        self._trials = Trials(subject, target, options, whole, finding)
        self._writer = ScriptWriter(subject, target, options, finding)

    def files(self, examined: Examined) -> dict[str, bytes]:
        result = self._result
        setup = Setup.of(self._subject, self._target, examined.result)
        is_export = self._finding.stage == "exported"
        found = list((self._export_fault if is_export else self._shrink)(examined, setup))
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

    def _shrink(self, examined: Examined, setup: Setup) -> Iterator[Showing]:
        location = locate(examined, self._finding)
        shrinker, trials = Shrinker(location, self._trials, self._target, setup), self._trials
        yield from shrinker.run()
        if not location.seed:
            reason = "The fault is in a custom operator or in control flow, or in no operator."
        elif shrinker.obstacle:
            reason = f"The operators at the fault cannot be written down: {shrinker.obstacle}."
        elif trials.count and not trials.completed:
            reason = f"No part of the model could be built alone. {trials.last_error}"
        else:
            reason = "No part of the model gave outputs that are wrong beyond doubt."
            if setup.own_lowering or setup.scheme == CUSTOM:
                reason += " The parts lack the module names that your own hooks may go by."
        self._result.reason = f"{reason} {_BY_HAND}"

    def _export_fault(self, examined: Examined, setup: Setup) -> Iterator[Showing]:
        check = examined.runs[0].check
        assert check is not None
        for draft, notes in export_drafts(self._subject, check, self._finding):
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
