"""The conformance kit: what numgap's answers rely on in a target."""

from __future__ import annotations

import copy
import dataclasses
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.export import ExportedProgram

from numgap.api.compare import compare
from numgap.errors import NumgapError
from numgap.frontend.export.exporter import copy_program
from numgap.results.comparison import Comparison
from numgap.targets.base import Job, Target
from numgap.targets.registry import find_target
from numgap.testing.kit_models import Layers, remembering

# bfloat16 keeps about 45 dB in these models.
_LOWEST_DB = 30.0
_LAYERS = {"conv", "hidden", "norm", "head"}

_Make = Callable[[], Target]


def check_target(target: str | type[Target]) -> None:
    """Run a few small models on a target, given by its registered name or as its class.

    Raises:
        AssertionError: With one line for each rule that the target breaks.
    """
    problems = []
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, NUMGAP_CACHE_DIR=cache),
        torch.random.fork_rng(devices=[]),
    ):
        for check in (_healthy_model, _planted_fault, _state):
            torch.manual_seed(0)
            try:
                found = list(check(lambda: find_target(target)))
            except NumgapError as error:
                found = [str(error).partition("\n")[0]]
            problems += [f"{check.__name__[1:].replace('_', ' ')}: {text}" for text in found]
    if problems:
        raise AssertionError("\n".join(["The target does not conform.", *problems]))


def _healthy_model(make: _Make) -> Iterator[str]:
    model, samples = Layers().eval(), [Layers.sample(), Layers.sample()]
    before = copy.deepcopy((model.state_dict(), samples))
    result = compare(model, samples[0], samples=samples, target=make())
    yield from _no_fault(result)
    if not result.faithful:
        yield "observing it changes the outputs"
    if result.unmatched:
        yield f"tensors are unmatched, such as {result.unmatched[0]}"
    for site in result.sites:
        if len(layers := _LAYERS & {operator.module for operator in site.operators}) > 1:
            yield f"the layers {sorted(layers)} share one site"
    try:
        torch.testing.assert_close((model.state_dict(), samples), before, rtol=0, atol=0)
    except AssertionError:
        yield "the caller's model or inputs were changed"
    if make().exports:
        again = compare(model, samples[0], samples=samples, target=make())
        if (again.snr_db, len(again.sites)) != (result.snr_db, len(result.sites)):
            yield "a build from the cache gives another result"


def _planted_fault(make: _Make) -> Iterator[str]:
    """The target gets one other weight than the reference, so its tensors must be its own."""
    result = compare(Layers().eval(), Layers.sample(), target=_tampered(make()), cache=False)
    if not result.findings:
        yield "a changed weight goes unnoticed"
    elif (first := result.findings[0]).module != "hidden" or first.share < 0.9:
        yield f"a changed weight of 'hidden' is blamed on {first.module!r}, with {first.share:.0%}"
    elif others := [finding.module for finding in result.findings[1:] if finding.fault]:
        yield f"a changed weight of 'hidden' is also blamed on {others}"


def _state(make: _Make) -> Iterator[str]:
    """A runtime may lose state. Then the finding must be about the module that keeps it."""
    samples = [(torch.randn(4, 8),) for _ in range(3)]
    result = compare(remembering(), samples[0], samples=samples, target=make())
    faults = {(finding.module, finding.cause) for finding in result.findings if finding.fault}
    if faults != {("1", "state")}:
        yield from _no_fault(result)


def _no_fault(result: Comparison) -> Iterator[str]:
    if not result.passes():
        first = result.findings[0] if result.findings else None
        yield f"it finds a fault: {first.module}: {first.explanation}" if first else "NaN outputs"
    elif result.snr_db < _LOWEST_DB:
        yield f"the outputs are only {result.snr_db:.1f} dB from the float model's"


def _tampered(target: Any) -> Target:
    def tamper(weights: Any) -> None:
        with torch.no_grad():
            weights["hidden.weight"].neg_()

    def changed(job: Job) -> Job:
        if not target.exports:
            model = copy.deepcopy(job.traced.model)
            tamper(model.state_dict())
            return dataclasses.replace(job, source=dataclasses.replace(job.traced, model=model))

        def export() -> ExportedProgram:
            exported = copy_program(job.program.export())
            tamper(exported.state_dict)
            return exported

        return dataclasses.replace(job, source=dataclasses.replace(job.program, export=export))

    for name in ("build", "run", "traces"):
        method = getattr(target, name)
        setattr(target, name, lambda job, *rest, method=method: method(changed(job), *rest))
    return target
