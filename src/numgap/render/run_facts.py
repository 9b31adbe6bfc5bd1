"""The rows at the foot of a comparison's screen, which say how the run went."""

from __future__ import annotations

import math
from collections.abc import Iterator

from numgap.render.text import counted, in_decibels
from numgap.results.comparison import RECORDED, Comparison, Finding, Site
from numgap.results.verdict import verdict_of
from numgap.results.workload import DecodeStep

_MOST_WORST = 3


def run_facts(result: Comparison, *, lists_unmatched: bool = False) -> list[tuple[str, str]]:
    scheme = f", {result.quantize} quantization" if result.quantize else ""
    samples = f"{result.samples} sample{'s' * (result.samples != 1)}"
    stages = [
        f"{s.name} {stage_figure(s.snr_db)}{' FAULT' * (s.verdict == 'fault')}"
        for s in result.stages
    ]
    run = f"against {result.against}" if result.against else result.target
    rows = [
        ("run", f"{run}{scheme}, {samples}{', cached build' * result.cached}"),
        ("stages", ", ".join(stages) + " (each against the one before)" * (len(stages) > 1)),
        ("sites", f"{len(result.sites)}; {_probing(result)}"),
        *_ranges(result),
    ]
    if matched := result.matched:
        layers = f"{matched.layers} of the {counted(matched.all_layers, 'layer')} with weights"
        rows[1] = ("matched", f"{layers}, by {counted(matched.tensors, 'tensor')}")
    if result.nodes_to_exclude:
        rows.append(("quantize with", f"nodes_to_exclude={result.nodes_to_exclude!r}"))
    if result.gradients:
        forward = min((each.snr_db for each in result.outputs), default=math.inf)
        figures = sorted(each.snr_db for each in result.gradients if not math.isnan(each.snr_db))
        median = in_decibels(figures[len(figures) // 2] if figures else math.nan)
        text = f"{len(result.gradients):,}, whose median is {median}; the output is "
        rows.append(("gradients", text + in_decibels(forward)))
    rows += _workload_facts(result)
    if result.metric is not None:
        rows.append(("metric", f"{result.metric:.6g}"))
    if verdict_of(result.findings, result.snr_db) != "match":
        rows.append(("shares", _attribution(result)))
    if result.unmatched:
        listed = f": {'; '.join(result.unmatched)}" if lists_unmatched else ", listed by --json"
        rows.append(("unmatched", f"{len(result.unmatched)} tensors{listed}"))
    return rows + [("note", note) for note in result.notes]


def _probing(result: Comparison) -> str:
    if result.target == RECORDED:
        return "as the runtime logged them"
    is_moved = result.probe_snr_db != math.inf
    if not result.faithful and math.isnan(result.probe_snr_db):
        return "NOT CHECKED: nothing shows that the probes left the output as it is"
    if not result.faithful:
        apart = f", {result.probe_snr_db:.1f} dB apart" * is_moved
        return f"NOT FAITHFUL: the probed run gave other outputs{apart}"
    if is_moved:
        return f"probes moved the output by next to nothing ({result.probe_snr_db:.1f} dB)"
    return (
        "read from the simulation" if result.simulated else "probes left the output bit-identical"
    )


def _ranges(result: Comparison) -> Iterator[tuple[str, str]]:
    uses = [(s.range, s) for s in result.sites if s.range and s.range.format != "float32"]
    # Four-bit kernels keep only their scales in bfloat16, which has float32's range.
    if not uses or (result.quantize and all(use.format == "bfloat16" for use, _ in uses)):
        return
    use, site = min(uses, key=lambda pair: pair[0].headroom)
    reach = f"with values up to {use.max_abs:.3g} in {use.format}"
    yield "headroom", f"least at {_named(site)}: {as_factor(use.headroom)}, {reach}"
    use, site = max(uses, key=lambda pair: pair[0].underflow)
    most = f"most at {_named(site)}: {use.underflow:.2%} of its values become 0"
    yield "underflow", most if use.underflow else "none"


def _named(site: Site) -> str:
    return f"{module_of(site)} ({site.name})"


def as_factor(factor: float) -> str:
    return (
        "-"
        if factor == math.inf
        else f"{factor:,.0f}x"
        if 100 <= factor < 1e6
        else f"{factor:.2g}x"
    )


def stage_figure(snr_db: float) -> str:
    return "exact" if snr_db == math.inf else f"{snr_db:.1f} dB"


def _attribution(result: Comparison) -> str:
    if not result.findings:
        return "no site explains the difference"
    method, left = result.attribution.method, result.attribution.unexplained
    if method == "none":
        return "the output error could not be divided among the sites"
    if method == "alone":
        loss = "KL divergence" if result.attribution.of == "metric" else "error"
        return f"of the {loss} that each site gives alone, since errors hide or cause one another"
    how = "by gradient" if method == "gradient" else "by undoing one site at a time"
    how = f"of the metric, {how}" if result.attribution.of == "metric" else how
    text = f"{how}, summing to {1 - left:.0%}"
    if sum(min(site.share, 0) for site in result.sites) < -0.1:
        text += "; some are negative, since errors cancel"
    return f"{text}; {left:.0%} is unexplained" if left > 0.05 else text


def module_of(item: Finding | Site) -> str:
    return item.module or "(root)"


def _workload_facts(result: Comparison) -> Iterator[tuple[str, str]]:
    if len(result.steps) > 1:
        yield "steps", _course(result.steps)
    if (data := result.data) is None or result.samples < 2:
        return
    worst = (f"{each.name} ({each.snr_db:.1f} dB)" for each in data.worst[:_MOST_WORST])
    yield "worst", ", ".join(worst)
    if len(data.examined) < result.samples:
        listed = ", ".join(map(str, data.examined))
        plural = "s" * (len(data.examined) > 1)
        yield "examined", f"the faults, stages and tensors are of the sample{plural} {listed}"


def _course(steps: list[DecodeStep]) -> str:
    prefill, *decoded = steps
    worst = min(decoded, key=lambda step: (not math.isnan(step.snr_db), step.snr_db))
    return (
        f"prefill {prefill.snr_db:.1f} dB; decoding {decoded[0].snr_db:.1f} dB at first, "
        f"{worst.snr_db:.1f} dB at worst (step {worst.step}), {decoded[-1].snr_db:.1f} dB at last"
    )
