"""Says whether a search succeeded, and claims no more than its builds have shown."""

from __future__ import annotations

import math

from numgap.numerics.levels import MATCH_DB
from numgap.repair.bar import Bar, Quality
from numgap.repair.faults import has_gained
from numgap.repair.fixing import Fixing
from numgap.repair.precision import Stop
from numgap.repair.quality import closeness, quality_in
from numgap.repair.trials import Trial
from numgap.results.comparison import Comparison
from numgap.results.verdict import Objection, objections, unchecked_by_bar

_STOPS: dict[Stop, str] = {
    "exhausted": "is out of reach; this is the best that was found",
    "limit": "was not reached before the search's limit; this is the best that was found",
    "refused": "was not reached: the target does not build the changes that it needs",
    "fault": "was not reached: the changes that it needs bring out a fault that no remedy cures",
}


def problem_of(fixing: Fixing) -> str | None:
    """Says why the model is not repaired, or returns None if it is."""
    best, result = fixing.best, fixing.best.examined.result
    if count := len(best.urgent):
        if any(fixing.faults.has_untried(finding, best) for finding in best.urgent):
            places = "1 place is" if count == 1 else f"{count} places are"
            return f"{places} still wrong at the search's limit"
        needs = "1 place needs" if count == 1 else f"{count} places need"
        return f"{needs} a change to the source"
    obstacle = _why_no_action_applies(best)
    first, budget = fixing.trials.first, fixing.trials.budget
    if best.is_too_large and best.size and first.size:
        return f"the repair grows the file by {best.size / first.size - 1:.1%}, above --max-growth"
    whole = fixing.on_all_data
    # A task's bar is judged on all unseen samples, of which the search's own are too few.
    is_judged_here = not (whole and fixing.bar.needs_task and not misses_bar(fixing))
    if is_judged_here and not fixing.meets(best):
        why = f"is out of reach: {obstacle}" if obstacle else _STOPS[fixing.stop]
        return f"{_named(fixing.bar)} {why}"
    if fixing.only and best is fixing.trials.first:
        if obstacle:
            return f"no action applies to the first finding: {obstacle}"
        return "no change was found for the first finding that improves the output"
    is_open = budget.is_set and not (fixing.bar.is_set or first.urgent)
    if is_open and best is first and result.verdict != "match":
        return f"no change helps: {obstacle}" if obstacle else "no change within the limits helps"
    if is_judged_here and (problem := problem_in(result, fixing.bar, best.overall)):
        return problem
    if whole and (problem := problem_in(whole, fixing.bar)):
        return f"on all {whole.samples} samples, {problem}"
    if whole and misses_bar(fixing):
        return f"on the samples that the search did not see, {_named(fixing.bar)} is missed"
    if is_open:
        is_worse = best is not first and not _gain(fixing) > 0
        return (
            "the changes do not help on the samples that the search did not see"
            if is_worse
            else None
        )
    if not (fixing.bar.is_set or has_gained(first, best, sum(f.share for f in first.urgent))):
        figures = f"{first.overall.snr_db:.1f} dB before, and {best.overall.snr_db:.1f} dB after"
        return f"the findings are gone, but their error is not: {figures}"
    is_explained = best.rounds or _shows_low_precision(best) or result.findings
    if not (fixing.bar.is_set or result.snr_db >= MATCH_DB or is_explained):
        return "the output is off, and no site explains it"
    return None


def misses_bar(fixing: Fixing) -> bool:
    if (whole := fixing.on_all_data) is None:
        return not fixing.meets(fixing.best)
    return not all(fixing.bar.is_met(quality_in(whole, s)) for s in (None, fixing.scores[1]))


def limit_of(fixing: Fixing) -> str | None:
    """Says what keeps the best build from the bar."""
    if fixing.best.urgent or not (fixing.bar.is_set and misses_bar(fixing)):
        return None
    budget, can_leave = fixing.trials.budget, bool(fixing.best.run.program.layers)
    sentences = [fixing.limit] if fixing.limit else []
    if budget.stay_quantized and can_leave:
        sentences.append("--stay-quantized rules out float and dynamic layers.")
    elif budget.max_growth is not None and can_leave:
        sentences.append(f"--max-growth {budget.max_growth:g} limits the layers in float.")
    return " ".join(sentences) or None


def problem_in(result: Comparison, bar: Bar, quality: Quality | None = None) -> str | None:
    """Why `compare` would not pass this result. `quality` takes the place of its figures."""
    found = objections(result, bar.min_snr)
    if Objection.FAULT in found or Objection.OUT_OF_RANGE in found:
        return "a fault or an overflow is left"
    if Objection.UNCHECKED in found:
        return "too little was checked to call it repaired"
    if not result.snr_db > -math.inf:
        return "the output is not finite, or has another shape than the float model's"
    if not bar.is_met(quality or quality_in(result)):
        return f"{_named(bar)} is missed"
    if Objection.RUINED in found and not bar.is_set:
        return f"the output is still ruined, at {result.snr_db:.1f} dB"
    return None


def achievement_of(fixing: Fixing) -> str:
    first, parts = fixing.trials.first, []
    if first.urgent:
        is_fault = any(finding.fault for finding in first.urgent)
        is_overflow = any(finding.cause != "underflow" for finding in first.urgent)
        kind = "fault" if is_fault else "overflow" if is_overflow else "NaN from an underflow"
        parts.append(f"no {kind} is left")
    if fixing.bar.is_set:
        parts.append(f"{_named(fixing.bar)} is met{' already' * (fixing.best is first)}")
    if fixing.only:
        parts.append(f"the first finding, in {fixing.only.module or 'the root'}, is mended")
    if not parts and fixing.best is not first and math.isfinite(_gain(fixing)):
        loss = "KL divergence" if fixing.trials.by_kl else "squared error"
        parts.append(f"{math.floor(100 * _gain(fixing))}% of the {loss} is gone")
    if parts:
        return " and ".join(parts)
    if first.examined.result.verdict == "match":
        return "the output matches the float model's"
    return "there is no fault and no finding; for more precision, set a bar with --min-snr"


def remarks_on(fixing: Fixing) -> list[str]:
    bar, best, whole = fixing.bar, fixing.best, fixing.on_all_data
    result = whole or best.examined.result
    notes = [*result.unchecked, *unchecked_by_bar(result, bar.min_snr), *fixing.notes]
    if bar.needs_task and (score := fixing.scores[1]) is None:
        notes.append("The search saw every sample, so the task was not judged on unseen ones.")
    elif bar.needs_task and score:
        edges = Quality(math.inf, None, score.top1_interval[0], score.kl_interval[1])
        task_bar = Bar(min_top1=bar.min_top1, max_kl=bar.max_kl)
        if not misses_bar(fixing) and not task_bar.is_met(edges):
            notes.append("The bar lies within the interval. More samples would narrow that.")
    if whole:
        notes.append(f"On all {whole.samples} samples, the output is at {whole.snr_db:.1f} dB.")
    is_cast = not fixing.trials.target.exports and not best.recipe.autocast
    if is_cast and fixing.stop == "exhausted" and not best.meets(bar):
        notes.append("A cast model's inputs, outputs and state stay narrow. Try --autocast.")
    # The figures are those of the held-out samples, so they can seem to contradict the rest.
    for trial, when in {fixing.trials.first: "unchanged", fixing.best: "written"}.items():
        if bar.is_met(trial.judged) and not bar.is_met(trial.overall) and not bar.needs_task:
            snr_db, metric = trial.overall[:2]
            scored = f" and a metric of {metric:.6g}" if bar.needs_metric else ""
            notes.append(
                f"On all samples, the {when} model misses the bar: {snr_db:.1f} dB{scored}."
            )
    return notes


def _gain(fixing: Fixing) -> float:
    """The part of the loss that the repair removes, on unseen samples if there are any."""
    before, after = fixing.scores
    if before and after:
        return 1 - after.kl_divergence / (before.kl_divergence or math.nan)
    trials = fixing.trials.first, fixing.best
    figures = (trial.judged if fixing.saw_samples else trial.overall for trial in trials)
    was, now = (closeness(each, fixing.trials.by_kl) for each in figures)
    return 1 - 10 ** min((was - now) / 10, 30)


def _why_no_action_applies(trial: Trial) -> str | None:
    if trial.run.check and trial.run.check.is_quantized:
        return "the model is already quantized; give the float model and its quantizer"
    if trial.rounds:
        return None
    if _shows_low_precision(trial):
        return "the target works in a narrow format of its own, which no recipe changes"
    return f"the model is in float32{' now' * bool(trial.run.scheme)} and has no fault"


def _shows_low_precision(trial: Trial) -> bool:
    """A closed target may show by its tensors what it does not declare."""
    return any(site.range for site in trial.examined.result.sites)


def _named(bar: Bar) -> str:
    parts = [] if bar.min_snr is None else [f"{bar.min_snr:g} dB"]
    parts += [] if bar.min_metric is None else [f"a metric of at least {bar.min_metric:g}"]
    parts += [] if bar.max_metric is None else [f"a metric of at most {bar.max_metric:g}"]
    parts += [] if bar.min_top1 is None else [f"a top-1 agreement of {bar.min_top1:g}"]
    parts += [] if bar.max_kl is None else [f"a KL divergence of {bar.max_kl:g}"]
    return "the bar of " + " and ".join(parts)
