"""Runs one failure under numgap, under `detect_anomaly` or plainly, and notes what is reported."""

import contextlib
import re
import statistics
import time
import warnings
from typing import NamedTuple

import failure_kinds
import torch

import numgap

# With no config, these steps are idle but for every twentieth.
IDLE_START = 101


class Answer(NamedTuple):
    seconds: float
    """The median of the healthy steps."""
    kind: str | None = None
    step: int | None = None
    layer: str | None = None
    line: int | None = None


def _train(failure, batch_size, context, end_step=lambda watcher: None):
    torch.manual_seed(0)
    run, seconds, error = failure_kinds.Run(batch_size), [], None
    failure.plant(run)
    with context(run.model) as entered:
        while run.step < failure.steps.stop + 2 and error is None:
            start = time.perf_counter()
            try:
                run.take_step()
            except RuntimeError as raised:
                error = raised
            end_step(entered)
            seconds.append(time.perf_counter() - start)
    return run, entered, error, statistics.median(seconds[1 : failure_kinds.BAD_STEP] or seconds)


def plainly(failure, batch_size):
    return Answer(_train(failure, batch_size, contextlib.nullcontext)[-1])


def with_numgap(failure, batch_size, start=IDLE_START):
    def watching(model):
        return numgap.watch(model, log_dir=None, start_step=start)

    _, watcher, error, seconds = _train(failure, batch_size, watching, numgap.Watcher.step)
    if error or not watcher.events:
        return Answer(seconds)
    event, report = watcher.events[0], watcher.first_nan
    line = report.source.line if report and report.source else None
    return Answer(seconds, event.kind, event.step - start, event.layer, line)


def with_detect_anomaly(failure, batch_size):
    """Its line is the innermost of this benchmark's in the traceback that it prints."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run, _, error, seconds = _train(
            failure, batch_size, lambda _: torch.autograd.detect_anomaly()
        )
    if error is None:
        return Answer(seconds)
    texts = [str(warning.message) for warning in caught if "Error detected" in str(warning.message)]
    own = "".join(texts[:1]).partition("Previous calculation")[0]
    lines = re.findall(r'failure_kinds\.py", line (\d+)', own)
    return Answer(seconds, "nonfinite", run.step, None, int(lines[-1]) if lines else None)


def scores(failure, answer):
    """Returns whether the step, the layer and the line are right. None is where none applies."""
    is_found = answer.kind == failure.kind
    return (
        is_found and answer.step in failure.steps,
        None if failure.layer is None else is_found and answer.layer == failure.layer,
        None if failure.line is None else is_found and answer.line == failure.line,
    )
