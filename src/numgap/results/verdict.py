"""Turns evidence into the verdict and the exit status. Every command decides here."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from typing import Any, Literal, Protocol

from numgap.numerics.levels import MATCH_DB, RUINED_DB
from numgap.results.baseline import Baseline

Verdict = Literal["match", "precision", "fault", "inconclusive"]

_NO_FLOAT_WEIGHTS = (
    "The model is already quantized, so what its weights lost cannot be held to a bar. Give the "
    "float model and its quantizer."
)


class Evidence(Protocol):
    """What the verdict reads of a `Comparison`, which in turn asks here whether it passes."""

    verdict: Verdict
    snr_db: float
    findings: list[Any]
    unchecked: list[str]
    prequantized: bool
    baseline: Baseline | None


class Objection(enum.Enum):
    """A reason why a comparison does not pass."""

    FAULT = enum.auto()
    OUT_OF_RANGE = enum.auto()
    """A value overflows its format, or underflows and then gives NaN."""
    UNCHECKED = enum.auto()
    BELOW_BAR = enum.auto()
    RUINED = enum.auto()
    WORSE_THAN_BASELINE = enum.auto()


def verdict_of(findings: Sequence[Any], snr_db: float, unchecked: Sequence[str] = ()) -> Verdict:
    """`snr_db` is the worst output's. A fault that was found stands, whatever went unchecked."""
    if any(finding.fault for finding in findings):
        return "fault"
    if unchecked:
        return "inconclusive"
    is_in_range = not any(finding.is_urgent for finding in findings)
    return "match" if snr_db >= MATCH_DB and is_in_range else "precision"


def add_unchecked(result: Evidence, unchecked: Sequence[str]) -> None:
    """Record sentences on what could not be checked, and update the verdict."""
    result.unchecked = list(dict.fromkeys([*result.unchecked, *unchecked]))
    result.verdict = verdict_of(result.findings, result.snr_db, result.unchecked)


def unchecked_by_bar(result: Evidence, min_snr: float | None) -> list[str]:
    """A bar is against the float model. Without one, a run can only be shown to miss it."""
    is_open = result.prequantized and min_snr is not None and result.snr_db >= min_snr
    return [_NO_FLOAT_WEIGHTS] if is_open else []


def is_ruined(result: Evidence, min_snr: float | None) -> bool:
    """A bar or a baseline says what loss the user accepts, and takes the place of this one."""
    has_bar = min_snr is not None or result.baseline is not None
    return not (result.snr_db > -math.inf if has_bar else result.snr_db >= RUINED_DB)


def objections(result: Evidence, min_snr: float | None = None) -> list[Objection]:
    """Empty if the comparison passes. An SNR that is NaN meets no bar."""
    holds = {
        Objection.FAULT: result.verdict == "fault",
        Objection.OUT_OF_RANGE: any(f.is_urgent and not f.fault for f in result.findings),
        Objection.UNCHECKED: result.unchecked or unchecked_by_bar(result, min_snr),
        Objection.BELOW_BAR: min_snr is not None and not result.snr_db >= min_snr,
        Objection.RUINED: is_ruined(result, min_snr),
        Objection.WORSE_THAN_BASELINE: result.baseline and not result.baseline.holds,
    }
    return [objection for objection, applies in holds.items() if applies]


def severity(result: Evidence) -> tuple[bool, bool, bool, float]:
    """A key that sorts the worst of several results first."""
    is_in_range = not any(finding.is_urgent for finding in result.findings)
    snr_db = -math.inf if math.isnan(result.snr_db) else result.snr_db
    return result.verdict != "fault", is_in_range, not objections(result), snr_db


def exit_status(
    results: Sequence[Evidence], min_snr: float | None, failures: Sequence[Any] = ()
) -> int:
    """The highest status of the targets that ran and of those that gave no result."""
    statuses = [int(bool(objections(result, min_snr))) for result in results]
    return max([*statuses, *(failure.status for failure in failures)], default=0)
