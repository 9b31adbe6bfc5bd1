"""A comparison's findings, sites and pictures, as the page reads them."""

from __future__ import annotations

from typing import Any

from numgap.render import terminal
from numgap.render.page.blocks import blocks_of
from numgap.render.page.lines import Lines
from numgap.render.page.links import line_links
from numgap.render.page.numbers import decibels, short
from numgap.results.comparison import Comparison, Finding, Site
from numgap.results.report.graph_summary import GraphSummary
from numgap.results.report.pictures import Picture


def findings_data(result: Comparison, lines: Lines) -> list[dict[str, Any]]:
    return [
        {
            "site": finding.site,
            "share": terminal.percentage(finding.share),
            "fraction": short(finding.share),
            "cause": terminal.cause_of(finding) + " (backward)" * (finding.direction == "backward"),
            "isUrgent": finding.is_urgent,
            "ops": list(dict.fromkeys(finding.ops)),
            "text": blocks_of(terminal.explanation(number, finding), line_links(lines)),
            "evidence": [
                [key.replace("_", " "), short(x, 7)] for key, x in finding.evidence.items()
            ],
            "other": finding.other
            and {
                "label": finding.other.module or ", ".join(finding.other.names[:3]),
                "lines": [lines[line] for line in finding.other.lines],
            },
        }
        for number, finding in enumerate(result.findings, start=1)
    ]


def sites_data(
    result: Comparison, pictures: dict[str, Picture], lines: Lines
) -> list[dict[str, Any]]:
    outline = result._outline or GraphSummary()
    numbers = {node.name: number for number, node in enumerate(outline.nodes)}
    findings = {finding.site: finding for finding in result.findings}

    def data(site: Site, finding: Finding | None) -> dict[str, Any]:
        placement = outline.placements.get(site.name)
        node = numbers.get(placement.node) if placement else None
        blamed = [] if node is None else outline.nodes[node].stack[:1]
        own = finding.lines if finding else dict.fromkeys([*blamed, *site.lines])
        members = [numbers[o.name] for o in site.operators if placement and o.name in numbers]
        picture, use = pictures.get(site.name), site.range
        entry = {
            "name": site.name,
            "kind": site.kind,
            "stage": site.stage,
            "module": (finding or site).module,
            "lines": [lines[line] for line in own],
            "share": 0 if abs(site.share) < 1e-9 else short(site.share, 7),
            "local": decibels(site.local.snr_db),
            "total": decibels(site.accumulated.snr_db),
            "largest": short(site.local.max_abs, 3),
        }
        rare = {
            "node": node,
            "members": members if len(members) > 1 else None,
            "kernel": site.kernel,
            "isFused": (placement and placement.fused) or None,
            "isBackward": site.direction == "backward" or None,
            "isFault": site.fault or None,
            "format": placement.limits.format if placement and placement.limits else None,
            "floor": decibels(picture.floor_db) if picture else None,
            "range": use and [use.format, short(use.headroom, 3), short(use.underflow, 3)],
        }
        return entry | {key: value for key, value in rare.items() if value is not None}

    return [data(site, findings.get(site.name)) for site in result.sites]


def picture_data(picture: Picture) -> dict[str, Any]:
    bins, channels = picture.histogram, picture.channels
    return {
        "shape": picture.shape,
        "samples": picture.samples,
        "histogram": bins
        and {
            "low": short(bins.low, 7),
            "high": short(bins.high, 7),
            "isLogarithmic": bins.is_logarithmic,
            "reference": bins.reference,
            "target": bins.target,
            "zeros": bins.zeros,
            "nonfinite": bins.nonfinite,
            "limits": [[mark.label, short(mark.value, 7)] for mark in bins.limits],
        },
        "channels": channels
        and {
            "dim": channels.dim,
            "count": channels.count,
            "width": channels.width,
            "worst": channels.worst,
            "errors": [short(error, 2) for error in channels.errors],
        },
        "worst": [[e.sample, e.position, *_told_apart(*e[2:])] for e in picture.worst],
    }


def _told_apart(reference: float, expected: float, target: float) -> list[str]:
    digits = next((n for n in range(4, 17) if f"{expected:.{n}g}" != f"{target:.{n}g}"), 17)
    return [f"{value:.{digits}g}" for value in (reference, expected, target)]
