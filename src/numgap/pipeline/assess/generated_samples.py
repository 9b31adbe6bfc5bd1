"""Assesses captures that include generated samples, and decides whether those count."""

from __future__ import annotations

import math

import torch

from numgap.ir.graph import Role, traced_outputs
from numgap.numerics.closeness import comparable
from numgap.numerics.levels import MATCH_DB, RUINED_DB
from numgap.pipeline.assess.assessment import assess_worst
from numgap.pipeline.assess.input_writes import diagnose_input_writes
from numgap.pipeline.assess.scoring import unpadded_snr
from numgap.pipeline.capture import Capture
from numgap.pipeline.options import Options
from numgap.pipeline.samples.generated import GeneratedSamples
from numgap.results.comparison import Comparison
from numgap.results.verdict import add_unchecked

_NOTICEABLE_DB = 6.0


@torch.no_grad()
def assess_with_generated(
    runs: list[Capture], options: Options, given: int, own: GeneratedSamples
) -> tuple[Comparison, list[Capture]]:
    """The captures have the generated samples after the `given` ones."""
    count = own.counted
    counted = [part for run in runs if (part := run.before(given + count)).samples]
    has_more = count < len(own.inputs)
    if not counted or (has_more and _show_more(runs, counted, given + count, options.min_snr)):
        count, counted = len(own.inputs), runs
    result, counted = assess_worst(counted, options)
    result.notes += own.notes(given, count)
    add_unchecked(result, own.unchecked)
    return result, counted


def _show_more(
    runs: list[Capture], counted: list[Capture], first: int, min_snr: float | None
) -> bool:
    """Whether the samples from the number `first` on fail a run in a way that the others do not."""
    lost_writes = [diagnose_input_writes(own[0], None).sites for own in (runs, counted)]
    if len(lost_writes[0]) > len(lost_writes[1]):
        return True
    if (check := runs[0].check) is not None:
        known = {sample.fault for sample in check.samples[:first]}
        if any(fault not in known for fault in check.faults):
            return True

    def snr_db(parts: list[Capture], start: int) -> float:
        calls = (
            pair for r in parts for pair in zip(r.samples, traced_outputs(r.trace), strict=True)
        )
        figures = (unpadded_snr([s], [own]) for s, own in calls if s.number >= start)
        return min(map(comparable, figures), default=math.inf)

    own_db, counted_db = snr_db(runs, first), snr_db(counted, 0)
    if own_db >= min(MATCH_DB, counted_db - _NOTICEABLE_DB):
        return False
    # Integer ranges were calibrated without these samples, and may well cut them off.
    is_calibrated = any(
        op.qdq and not op.qdq.is_dynamic and not op.is_constant
        for op in runs[0].program.graph.with_role(Role.QDQ)
    )
    if not is_calibrated and own_db < (RUINED_DB if min_snr is None else min_snr) <= counted_db:
        return True
    wrong = [{name for run in own for name in run.wrong_operators()} for own in (runs, counted)]
    return bool(wrong[0] - wrong[1])
