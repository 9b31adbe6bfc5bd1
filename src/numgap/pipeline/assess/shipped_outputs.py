"""Compares the plain run, which ships, with the probed run."""

from __future__ import annotations

import math

from numgap.analysis.diagnosis import Diagnosis
from numgap.analysis.padding import unpadded
from numgap.analysis.site_records import Comparator, measure_with
from numgap.ir.graph import Role, traced_outputs
from numgap.ir.trace import LineFault
from numgap.numerics.closeness import BandSums, comparable, output_sums
from numgap.numerics.levels import MATCH_DB
from numgap.pipeline.assess.scoring import probed_calls
from numgap.pipeline.assess.stage_findings import add_fault
from numgap.pipeline.capture import Capture
from numgap.results.comparison import SiteTensors

# Two builds that round differently lose about as much, and scatter more on few values.
_MARGIN_DB, _SCATTER_DB = 12.0, 30.0


def diagnose_shipped(run: Capture, comparator: Comparator | None) -> Diagnosis:
    """Reports a fault if an output is far worse without probes, where no site can show why."""
    diagnosis = Diagnosis()
    if not any(call.probed_outputs for call in run.trace.calls):
        return diagnosis
    reference = unpadded([sample.reference for sample in run.samples], run.masks)
    ships = unpadded(traced_outputs(run.trace), run.masks)
    right, probed = (unpadded(calls, run.masks) for calls in probed_calls(run))
    sums = zip(output_sums(reference, ships), output_sums(right, probed), strict=True)
    worse = {i: pair for i, pair in enumerate(sums) if _is_far_worse(*pair, rounds=run.rounds)}
    if not worse:
        return diagnosis
    index = min(worse, key=lambda index: comparable(worse[index][0].snr_db))
    plain_db, probed_db = (own.snr_db for own in worse[index])
    graph = run.program.graph
    maker = graph.with_role(Role.OUTPUT)[index].operator
    text = (
        f"Without probes, {graph.output_name(index)} is {plain_db:.1f} dB from the float model, "
        f"and with them {probed_db:.1f} dB. The probes hide a fault, which lies at or before this "
        "line."
    )
    fault = run.trace.hidden_fault or LineFault.at(maker, "unknown", text)
    calls = zip(reference, probed, ships, strict=True)
    tensors = [SiteTensors(*(outputs[index] for outputs in call)) for call in calls]
    metrics = measure_with([(t.reference, t.target) for t in tensors], comparator)
    evidence = {"plain_snr_db": plain_db, "probed_snr_db": probed_db}
    add_fault(diagnosis, "plain run", "target", fault, metrics, 1.0, evidence, tensors)
    if min(worse) >= run.own_outputs:
        diagnosis.sites[0].direction = diagnosis.findings[0].direction = "backward"
    return diagnosis


def _is_far_worse(plain: BandSums, probed: BandSums, *, rounds: bool) -> bool:
    if plain.wrong:
        # Any other rounding may flip a few choices that were close.
        return plain.wrong > (4 * probed.wrong + 16 if rounds else probed.wrong)
    margin = _MARGIN_DB + _SCATTER_DB / math.sqrt(max(plain.whole.count, 1))
    return comparable(plain.snr_db) < min(comparable(probed.snr_db) - margin, MATCH_DB)
