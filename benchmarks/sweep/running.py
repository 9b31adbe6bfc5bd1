"""Runs entries on a target, many in one build, and says what numgap made of each."""

import contextlib
import gc
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from unittest import mock

from entries import Batch, Entry
from setups import Setup

import numgap
from numgap.analysis.detect import checks
from numgap.analysis.detect.tolerance import Judgement, judge
from numgap.analysis.measurement import Measurement
from numgap.analysis.subgraphs import Subgraph
from numgap.results.comparison import Comparison, Finding
from numgap.targets.base import Target
from numgap.targets.registry import find_target

_PARTS = 4


@dataclass
class Outcome:
    entry: str
    refusal: str = ""
    """Why the target cannot build or run it."""
    crash: str = ""
    snr_db: float = float("inf")
    faults: list[Finding] = field(default_factory=list)
    overflows: bool = False
    clips: bool = False
    closeness: float = 0.0
    """The largest error that was let pass, as a part of the bar for a fault."""


@contextlib.contextmanager
def started(setup: Setup) -> Iterator[Target]:
    """Keeps the runtime's process, whose imports take longer than most comparisons."""
    with find_target(setup.target) as target, mock.patch.object(type(target), "__exit__"):
        type(target).__exit__.return_value = None
        yield target
    gc.unfreeze()


def run(setup: Setup, target: Target, entries: Sequence[Entry], seed: int) -> Iterator[Outcome]:
    builds = -(-len(entries) // setup.most_in_a_build)
    for batch in _parts(entries, builds):
        yield from _run_batch(setup, target, batch, seed)


def _arguments(setup: Setup, entries: Sequence[Entry], seed: int) -> dict:
    model = Batch(entries, setup.styles, seed)
    samples = model.samples()
    how = {"quantize": setup.quantize, "arm_core": setup.arm_core}
    return {"model": model, "inputs": samples[0], "samples": samples} | how


def _run_batch(
    setup: Setup, target: Target, entries: Sequence[Entry], seed: int
) -> Iterator[Outcome]:
    try:
        with _judgements_heard() as closeness:
            result = numgap.compare(target=target, **_arguments(setup, entries, seed))
    except numgap.NumgapError as error:
        failed = Outcome(entries[0].name, refusal=str(error))
    except Exception:
        failed = Outcome(entries[0].name, crash=traceback.format_exc())
    else:
        for outcome in _outcomes(result, entries, closeness):
            # Only the largest losses of a batch get a cause.
            alone = [entry for entry in entries if entry.name == outcome.entry]
            is_low = setup.quantize and setup.lowest_db and outcome.snr_db < setup.lowest_db
            is_open = is_low and entries[1:] and not (outcome.faults or outcome.clips)
            yield from _run_batch(setup, target, alone, seed) if is_open else [outcome]
        return
    finally:
        # Spares each later collection the objects that the imports made.
        gc.collect()
        gc.freeze()
    if len(entries) == 1:
        yield failed
        return
    parts = [o for part in _parts(entries, _PARTS) for o in _run_batch(setup, target, part, seed)]
    if failed.crash and not any(outcome.crash for outcome in parts):
        parts[0].crash = f"Only together with its neighbours:\n{failed.crash}"
    yield from parts


def _parts(entries: Sequence[Entry], count: int) -> list[Sequence[Entry]]:
    size = -(-len(entries) // max(count, 1)) or 1
    return [entries[start : start + size] for start in range(0, len(entries), size)]


def _outcomes(
    result: Comparison, entries: Sequence[Entry], closeness: dict[str, float]
) -> list[Outcome]:
    pairs = zip(entries, result.outputs, strict=True)
    outcomes = {entry.name: Outcome(entry.name, snr_db=output.snr_db) for entry, output in pairs}

    def owner(module: str) -> Outcome:
        name = module.partition(".")[0] or f"the batch of {entries[0].name}"
        return outcomes.setdefault(name, Outcome(name))

    for finding in result.findings:
        if finding.fault:
            owner(finding.module).faults.append(finding)
        elif finding.cause == "overflow" and finding.module:
            owner(finding.module).overflows = True
        elif finding.cause == "clipping" and finding.module:
            owner(finding.module).clips = True
    for name, outcome in outcomes.items():
        outcome.closeness = closeness.get(name, 0.0)
    return list(outcomes.values())


@contextlib.contextmanager
def _judgements_heard() -> Iterator[dict[str, float]]:
    """A result does not say how close a healthy site came to the bar."""
    closeness: dict[str, float] = {}

    def heard(measurement: Measurement, subgraph: Subgraph, call: int) -> Judgement:
        judgement = judge(measurement, subgraph, call)
        if subgraph.calls and judgement.excess <= 1:
            name = subgraph.calls[-1].operator.module.partition(".")[0]
            closeness[name] = max(closeness.get(name, 0.0), judgement.excess)
        return judgement

    with mock.patch.object(checks, "judge", heard):
        yield closeness
