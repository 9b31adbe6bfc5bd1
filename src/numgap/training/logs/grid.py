"""Reduces a training log to a grid of layers by steps, and keeps its spikes."""

from __future__ import annotations

import math

from numgap.results.report.pictures import LogGrid, layer_label, series_label
from numgap.results.training.log import LogSummary, TrainingLog, histogram_of, logged_steps

_MOST_COLUMNS, _FEWEST_COLUMNS, _MOST_CELLS = 400, 20, 600_000


def grid_of(log: TrainingLog, summary: LogSummary) -> LogGrid:
    # An idle step's loss would give every other series a gap.
    kept, nan = logged_steps(log) | {event.step for event in log.events}, log.first_nan
    rows = [row for row in log.rows if row.step in kept and not histogram_of(row.stat)]
    steps = sorted({row.step for row in rows} | ({nan.step} if nan else set()))
    curves = len({(row.layer, row.rank, row.tensor, row.stat) for row in rows})
    most = min(_MOST_COLUMNS, max(_FEWEST_COLUMNS, _MOST_CELLS // max(curves, 1)))
    width = math.ceil(len(steps) / most) or 1
    spans = [(steps[i], steps[i : i + width][-1]) for i in range(0, len(steps), width)]
    columns = {step: index // width for index, step in enumerate(steps)}
    layers: dict[str, int] = {}
    series: dict[str, dict[int, list[float | None]]] = {}
    for row in rows:
        layer = layers.setdefault(layer_label(row.layer, row.rank), len(layers))
        own = series.setdefault(series_label(row.tensor, row.stat), {})
        if (values := own.get(layer)) is None:
            values = own[layer] = [None] * len(spans)
        held = values[columns[row.step]]
        if held is None or _size(row.value) > _size(held):
            values[columns[row.step]] = row.value

    # The tensor that blew up, or else the one that grew most.
    trends = [*summary.growing, *summary.largest]
    wanted = [(t.layer, series_label(t.tensor, t.stat)) for t in trends]
    for event in log.events[:1]:
        wanted[:0] = [(event.layer, f"{event.tensor} {s}") for s in ("cur_amax", *summary.stats)]
    if nan is not None:
        stats = [*(trend.stat for trend in trends), *summary.stats]
        wanted[:0] = [(nan.layer, f"{t} {s}") for t in (nan.tensor, "activation") for s in stats]
    # A layer that each rank logs by itself has a row for each, and none under its bare name.
    ranks = dict.fromkeys([*([nan.rank] if nan else []), None, *(row.rank for row in rows)])

    def places(layer: str) -> list[int]:
        return [layers[name] for rank in ranks if (name := layer_label(layer, rank)) in layers]

    choices = [(name, place) for layer, name in wanted for place in places(layer)]
    choices += [(name, next(iter(own))) for name, own in series.items()]
    return LogGrid(
        spans=spans,
        layers=list(layers),
        series=series,
        first_nan=(columns[nan.step], next(iter(places(nan.layer)), None)) if nan else None,
        leading=next((c for c in choices if c[1] in series.get(c[0], ())), None),
    )


def _size(value: float) -> tuple[bool, float]:
    return math.isnan(value), abs(value)
