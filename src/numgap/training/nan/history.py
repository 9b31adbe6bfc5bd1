"""Keeps the last steps' figures, of which a report shows those of its layer."""

from __future__ import annotations

import dataclasses
from collections import defaultdict, deque
from collections.abc import Sequence

import numpy as np

from numgap.numerics.statistics.summary import Summary
from numgap.results.training.rows import LOSS, FirstNan, Row
from numgap.training.nan.records import GuardEvent

_STEPS = 8


class History:
    def __init__(self) -> None:
        self._scans: deque[tuple[int, Sequence[GuardEvent], Sequence[Summary]]] = deque(
            maxlen=_STEPS
        )
        self._logged: deque[Sequence[Row]] = deque(maxlen=_STEPS)
        self._losses: deque[Row] = deque(maxlen=_STEPS)

    def add_scans(
        self, step: int, events: Sequence[GuardEvent], summaries: Sequence[Summary]
    ) -> None:
        self._scans.append((step, events, summaries))

    def add_logged(self, rows: Sequence[Row]) -> None:
        self._losses.extend(r for r in rows if (r.layer, r.tensor, r.stat) == ("", LOSS, "value"))
        if of_layers := [row for row in rows if row.stat != "value"]:
            self._logged.append(of_layers)

    def scanned(self, layer: str, culprit: GuardEvent | None) -> list[Row]:
        """Returns this rank's largest magnitudes, in the layer's main tensors and in the
        culprit's.
        """
        bounds: dict[tuple[int, str, str], list[float]] = defaultdict(list)
        for step, events, summaries in self._scans:
            for event, summary in zip(events, summaries, strict=True):
                is_whole = summary.count and not event.is_sample
                if is_whole and event.key in ((layer, event.role), culprit and culprit.key):
                    bounds[step, *event.key] += [-summary.min, summary.max]
        return [Row(*key, "cur_amax", float(np.max(values))) for key, values in bounds.items()]

    def with_logged(self, report: FirstNan) -> FirstNan:
        logged = [row for rows in self._logged for row in rows if row.layer == report.layer]
        logged = [*self._losses] if report.tensor == LOSS else logged
        rows = {(r.step, r.layer, r.tensor, r.stat): r for r in [*report.history, *logged]}
        return dataclasses.replace(report, history=sorted(rows.values(), key=lambda row: row.step))
