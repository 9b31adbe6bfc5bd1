"""A comparison on one screen."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from numgap.numerics.levels import RUINED_DB
from numgap.render.baseline import since_baseline
from numgap.render.run_facts import as_factor, module_of, run_facts, stage_figure
from numgap.render.same_line import LineFindings, by_line
from numgap.render.text import columns, counted, facts, in_decibels, place, plain, short_place
from numgap.results.comparison import (
    IN_FLOAT32,
    Comparison,
    Finding,
    Gradient,
    OtherPlace,
    Repeat,
)
from numgap.results.verdict import Objection, objections
from numgap.results.workload import TaskDamage

VERDICT_STYLES = {
    "match": "bold green",
    "precision": "bold yellow",
    "fault": "bold red",
    "inconclusive": "bold yellow",
}
_HEADLINES = {
    "match": "MATCH",
    "precision": "PRECISION LOSS",
    "fault": "FAULT",
    "inconclusive": "INCONCLUSIVE",
}
_MAKERS = {"converted": "converter", "optimized": "converter's optimizer"}
CAUSES = {
    "overflow": "overflow",
    "underflow": "small values round to zero",
    "clipping": "the range cuts values off",
    "outliers": "outliers set the range",
    "unequal_channels": "unequal channels",
    "weight_rounding": "weight rounding",
    "rounding": "rounding",
    "conversion": "wrong conversion",
    "kernel": "wrong kernel",
    "fusion": "wrong fusion",
    "layout": "wrong memory layout",
    "state": "wrong state",
    "frozen_branch": "branch frozen at export",
    "ties": "ties broken another way",
    "weights": "other weights",
    "gradient": "wrong gradient",
    "reduction": "wrong reduction",
    "nonfinite": "NaN or infinity",
    "unknown": "unknown",
}
_CAUSES_OF_PORTS = {"kernel": "another formula", "layout": "another order"}
_MOST_LOSSES, _MOST_EXPLAINED, _MOST_GRADIENTS = 5, 3, 5
_MOST_NAMED, _MOST_LAYERS = 3, 8


def comparison(result: Comparison, min_snr: float | None = None) -> RenderableType:
    lines = by_line(result.findings)
    urgent = sum(line.first.is_urgent for line in lines)
    shown = lines[: max(urgent, _MOST_LOSSES)]
    parts: list[RenderableType] = [*headlines(result, min_snr)]
    if shown:
        parts += ["", _findings_table(shown)]
    if hidden := len(lines) - len(shown):
        parts.append(Text(f"and {hidden} smaller, listed by --json", "dim"))
    for line in shown[: max(urgent, _MOST_EXPLAINED)]:
        parts += ["", *_details(line)]
    if result.gradients and result.verdict != "match":
        parts += ["", gradients(result, _MOST_GRADIENTS)]
    parts += ["", facts(run_facts(result))]
    if result.baseline is not None:
        since = since_baseline(result, result.baseline)
        # The reason for failing comes first, since a test's summary shows only one line.
        parts = [*parts, "", since] if result.baseline.holds else [since, "", *parts]
    return Group(*parts)


def sites(result: Comparison) -> RenderableType:
    ranges = (">headroom", ">underflow") if any(site.range for site in result.sites) else ()
    passes = ["pass"] * bool(result.gradients)
    table = columns(
        "site", "module", *passes, "kernel", ">local dB", ">total dB", ">share", *ranges
    )
    for site in result.sites:
        use = (as_factor(site.range.headroom), f"{site.range.underflow:.2%}") if site.range else ()
        figures = (
            f"{site.local.snr_db:.1f}",
            f"{site.accumulated.snr_db:.1f}",
            f"{site.share:.1%}",
        )
        direction = (site.direction for _ in passes)
        cells = (site.name, module_of(site), *direction, site.kernel or site.kind, *figures, *use)
        table.add_row(*map(plain, cells), style="red" if site.fault else None)
    return table


def gradients(result: Comparison, most: int | None = None) -> RenderableType:
    """Lists the `most` worst gradients, or else all of them in the model's order."""
    shown = _worst_gradients(result)[:most] if most else result.gradients
    table = columns("gradient", ">SNR", ">cosine", ">norm", ">should be")
    for each in shown:
        snr = "-" if each.snr_db == -math.inf else in_decibels(each.snr_db)
        cosine = "-" if math.isnan(each.cosine) or each.vanishes else f"{each.cosine:.4f}"
        figures = ("not finite", "-") if each.target_nonfinite else (snr, cosine)
        norms = (f"{norm:.4g}" for norm in (each.target_norm, each.norm))
        table.add_row(*map(plain, (each.name, *figures, *norms)))
    hidden = len(result.gradients) - len(shown)
    return Group(table, Text(f"and {hidden:,} more, listed by --sites", "dim")) if hidden else table


def _worst_gradients(result: Comparison) -> list[Gradient]:
    def rank(each: Gradient) -> tuple[bool, bool, float]:
        return not each.target_nonfinite, not math.isnan(each.snr_db), each.snr_db

    return sorted(result.gradients, key=rank)


def _gradient_distance(result: Comparison, model: str) -> str | None:
    """Returns the headline's words if a gradient is worse than every output."""
    worst = _worst_gradients(result)[0]
    inexact = (output for output in result.outputs if output.snr_db != math.inf)
    is_output_worst = any(not output.snr_db > result.snr_db for output in inexact)
    if (
        any(o.target_nonfinite for o in result.outputs)
        if worst.target_nonfinite
        else is_output_worst
    ):
        return None
    if worst.target_nonfinite:
        return f"the gradient of {worst.name} holds infinities or NaN"
    if worst.snr_db == math.inf:
        return f"the output and the gradients equal {model}'s"
    if not math.isfinite(worst.snr_db):
        return f"the gradient of {worst.name} differs from {model}'s beyond measure"
    return f"the worst gradient, of {worst.name}, is {worst.snr_db:.1f} dB from {model}"


def statistics(result: Comparison) -> RenderableType:
    mark = " (simulated)" * result.simulated
    table = columns("site", "module", ">sample", "statistic", ">reference", f">target{mark}")
    for row in result.statistics:
        figures = ("" if value is None else f"{value:.5g}" for value in (row.reference, row.target))
        table.add_row(*map(plain, (row.site, row.module, str(row.sample), row.stat, *figures)))
    return table


def headlines(result: Comparison, min_snr: float | None) -> Iterator[Text]:
    yield _headline(result)
    yield from (plain(sentence, "red") for sentence in reasons_to_fail(result, min_snr))
    yield from map(plain, _meaning(result))


def reasons_to_fail(result: Comparison, min_snr: float | None) -> Iterator[str]:
    """Yields the reasons to fail that the findings do not give."""
    raised = objections(result, min_snr)
    for index, output in enumerate(result.outputs):
        if output.wrong:
            yield f"{output.wrong:,} of the {output.count:,} values of output {index} are wrong."
    if Objection.BELOW_BAR in raised:
        yield f"That is below --min-snr {min_snr:g}."
    elif Objection.RUINED in raised and result.verdict != "fault" and result.snr_db > -math.inf:
        is_output = any(not output.snr_db >= RUINED_DB for output in result.outputs)
        what = "The output" if is_output or not result.gradients else "A gradient"
        yield f"{what} is ruined: it is below {RUINED_DB:g} dB. --min-snr sets another bar."
    yield from result.unchecked


def cause_of(finding: Finding) -> str:
    return (finding.other and _CAUSES_OF_PORTS.get(finding.cause)) or CAUSES[finding.cause]


def percentage(share: float) -> str:
    return f"{round(share * 100)}%"


def _headline(result: Comparison) -> Text:
    label, style = _HEADLINES[result.verdict], VERDICT_STYLES[result.verdict]
    model = "the given quantized model" if result.prequantized else "the float model"
    model = "the reference" if result.against else model
    model = "float64" if result.target == IN_FLOAT32 else model
    if result.gradients and (of_gradient := _gradient_distance(result, model)):
        distance = of_gradient
    elif result.snr_db == math.inf:
        distance = f"the output equals {model}'s"
    elif math.isfinite(result.snr_db):
        distance = f"{_worst_output(result)} is {result.snr_db:.1f} dB from {model}"
    elif any(output.target_nonfinite for output in result.outputs):
        distance = "the output holds infinities or NaN"
    else:
        distance = f"the output differs from {model}'s beyond measure"
    lines = by_line(result.findings)
    faults = [line for line in lines if line.first.fault]
    overflows = [line for line in lines if line.first.cause == "overflow"]
    overflowing = f"; {_places(overflows, 'overflow')}{_repeated(overflows)}"
    meaning = {
        "match": "" if result.snr_db == math.inf else ", within float32 rounding",
        "precision": overflowing if overflows else "; no kernel is at fault",
        "fault": f"; {_places(faults, 'compute')} wrongly{_repeated(faults)}",
        "inconclusive": ", but too little was checked",
    }[result.verdict]
    if result.against and result.verdict == "fault":
        meaning = f"; they part in {counted(len(faults), 'place')}{_repeated(faults)}"
    elif result.against and result.verdict == "precision" and not overflows:
        is_explained = result.attribution.unexplained < 0.5
        meaning = "; rounding explains that" if is_explained else "; no place computes wrongly"
    simulated = " (simulated)" if result.simulated else ""
    return Text.assemble((label, style), f"   {distance}{meaning}{simulated}")


def _places(lines: list[LineFindings], verb: str) -> str:
    return f"{counted(len(lines), 'place')} {verb}{'s' * (len(lines) == 1)}"


def _repeated(lines: list[LineFindings]) -> str:
    most = max((line.layers for line in lines), default=0)
    return f", {'one ' * (len(lines) > 1)}repeated in {most} layers" * (most > 1)


def _meaning(result: Comparison) -> Iterator[str]:
    """Says what the headline's decibels mean: for the task, or else as a relative error."""
    if result.task is not None:
        yield _damage(result.task)
    elif result.verdict != "match" and math.isfinite(result.snr_db):
        part = 10 ** (-result.snr_db / 20)
        size = (
            f"{float(f'{part:.2g}'):,g} times"
            if part >= 2
            else f"{float(f'{100 * part:.2g}'):g}% of"
        )
        yield f"The error is {size} the right values' size (RMS)."


def _worst_output(result: Comparison) -> str:
    figures = [output.snr_db for output in result.outputs]
    is_one_of_several = result.snr_db in figures and len(figures) > 1 and result.verdict != "match"
    return (
        f"output {figures.index(result.snr_db)}, the worst," if is_one_of_several else "the output"
    )


def _findings_table(lines: list[LineFindings]) -> Table:
    against = ["against"] * any(line.first.other for line in lines)
    passes = ["pass"] * any(line.first.direction == "backward" for line in lines)
    table = columns(">", ">share", "module", *passes, "cause", "line", *against)
    for line in lines:
        finding, more = line.first, f" and {len(line.later)} more" * bool(line.later)
        more = f", {len(line.later) + 1} times" if line.is_loop else more
        table.add_row(
            str(line.number),
            percentage(line.share),
            Text.assemble(plain(module_of(finding), "bold"), more),
            *(finding.direction for _ in passes),
            Text(cause_of(finding), "red" if finding.fault else ""),
            plain(short_place(finding.lines[0]) if finding.lines else ""),
            *(plain(_other_place(finding.other)) for _ in against),
        )
    return table


def _other_place(other: OtherPlace | None) -> str:
    if other is None:
        return ""
    return short_place(other.lines[0]) if other.lines else "".join(other.names[:1])


def _details(group: LineFindings) -> Iterator[RenderableType]:
    number, finding = group.number, group.first
    names = list(dict.fromkeys(finding.ops))
    # Two implementations may part for many steps, which the sentence says more of.
    ops = f" ({', '.join(names)})" if names and not (finding.other and names[_MOST_NAMED:]) else ""
    if finding.direction == "backward":
        ops = f" (backward{': ' * bool(names)}{', '.join(names[:_MOST_NAMED])})"
    yield Text.assemble(f"{number}. ", plain(module_of(finding), "bold"), plain(ops))
    lines = [plain(place(line), "cyan") for line in finding.lines[: 2 if finding.other else 4]]
    if other := finding.other:
        named = other.module if other.lines else ", ".join(other.names[:3])
        lines.append(Text.assemble("against ", plain(named or "(root)", "bold")))
        lines += [plain(place(line), "cyan") for line in other.lines[:2]]
    body = explanation(number, finding)
    if group.is_loop:
        more = counted(len(group.later), "more site")
        body.append(Text(f"This line has the same cause at {more}."))
    elif group.later:
        body.append(plain(f"This line has the same cause in {_some_modules(group.later)}."))
    yield Padding(Group(*body, *lines), (0, 0, 0, 3), expand=False)


def _some_modules(places: Iterable[Finding | Repeat]) -> str:
    modules = list(dict.fromkeys(each.module or "(root)" for each in places))
    more = f" and {len(modules) - _MOST_NAMED} more" * (len(modules) > _MOST_NAMED)
    return ", ".join(modules[:_MOST_NAMED]) + more


def explanation(number: int, finding: Finding) -> list[Text]:
    body = [plain(finding.explanation)]
    if finding.repeats:
        body.append(plain(f"The same happens in {_some_modules(finding.repeats)}."))
    if maker := _MAKERS.get(finding.stage):
        body.append(Text(f"The {maker} made this mistake, before the runtime got the model."))
    if math.isfinite(finding.evidence.get("rms_error", math.nan)):
        error, floor = finding.evidence["rms_error"], finding.evidence["noise_floor"]
        call = f"sample {finding.evidence['first_sample']:.0f}"
        if "first_step" in finding.evidence:
            call = f"step {finding.evidence['first_step']:.0f} of {call}"
        body.append(
            Text(f"On {call} it is off by {error:.2g} (RMS); rounding explains {floor:.2g}.")
        )
    if (alone := finding.evidence.get("alone_snr_db")) is not None:
        divergence = finding.evidence.get("alone_kl")
        task = "" if divergence is None else f", and a KL divergence of {divergence:.2g}"
        outcome = f"{_outcome(alone)}{task} (simulated)"
        body.append(Text(f"With every other error undone, this one gives {outcome}."))
    return [*body, Text(_verification(number, finding), "dim")]


def _verification(number: int, finding: Finding) -> str:
    if finding.stage == "exported":
        return (
            "Verified: an export with that sample is right."
            if finding.verified
            else "Not verified."
        )
    if finding.replayed_snr_db is None:
        return "Not verified."
    label = "Verified" if finding.verified else "Not verified"
    if "left_snr_db" in finding.evidence:
        given = finding.evidence
        step = f"{stage_figure(given['left_snr_db'])} to {stage_figure(given['mended_snr_db'])}"
        if "left_kl" in given:
            step = f"the KL divergence from {given['left_kl']:.2g} to {given['mended_kl']:.2g}"
        return f"{label}: with the other findings undone, undoing it takes {step} (simulated)."
    undone = "it" if number == 1 else "it and those above"
    if count := finding.evidence.get("undone_sites"):
        undone += f", at all {count:.0f} sites of this line,"
    outcome = _outcome(finding.replayed_snr_db)
    if (start := finding.evidence.get("examined_snr_db")) is not None:
        outcome += f" on the examined samples, which had {start:.1f} dB"
    return f"{label}: undoing {undone} gives {outcome} (simulated)."


def _outcome(snr_db: float) -> str:
    return "an exact output" if snr_db == math.inf else f"{snr_db:.1f} dB"


def steps(result: Comparison, most_layers: int | None = _MOST_LAYERS) -> RenderableType:
    names = [name for name in result.steps[0].layers if all(name in s.layers for s in result.steps)]
    stride = -(-len(names) // most_layers) if most_layers and names else 1
    shown = names[::-stride][::-1]
    titles = (f">{'.'.join(name.split('.')[-2:])}" for name in shown)
    table = columns(">step", ">output dB", ">KL", "token", *titles)
    for step in result.steps:
        figures = (str(step.step), f"{step.snr_db:.1f}", f"{step.kl_divergence:.2g}")
        layers = (f"{step.layers[name]:.1f}" for name in shown)
        table.add_row(*map(plain, (*figures, "same" if step.agrees else "other", *layers)))
    return table


def _damage(task: TaskDamage) -> str:
    if task.cosine is not None:
        count = counted(task.predictions, "embedding")
        worst = f"{task.worst_cosine:.6f} at worst"
        return f"The cosine similarity is {task.cosine:.6f} over {count}, and {worst}."
    assert task.top1_agreement is not None
    noun = "token" if task.kind == "generate" else "prediction"
    agreeing = round(task.top1_agreement * task.predictions) if task.predictions else 0
    text = f"Top-1 agrees on {agreeing:,} of {counted(task.predictions, noun)}"
    text += f", and the KL divergence is {task.kl_divergence:.2g}."
    if (first := task.first_difference) and task.kind == "generate":
        text += f" The first other token is at step {first.step} of sample {first.sample}."
    return text
