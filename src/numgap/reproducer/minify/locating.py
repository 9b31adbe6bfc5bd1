"""Finds a finding's operators among the model's steps, and the call that shows it."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from numgap.ir.graph import Role
from numgap.numerics.metrics import measure
from numgap.pipeline.capture import AnalysedRun
from numgap.pipeline.export.check import ExportCheck
from numgap.reproducer.minify.listing import list_eager_graph, list_program
from numgap.reproducer.minify.recording import OpRecording
from numgap.results.comparison import Finding, Site
from numgap.results.source.provenance import Operator


@dataclass(frozen=True)
class Location:
    recording: OpRecording
    seed: frozenset[str]
    """Where the search starts. A reproducer holds at least one of these."""
    avoided: frozenset[str]
    """The operators of other faults, which would be taken for this one."""


def locate(examined: AnalysedRun, finding: Finding) -> Location:
    run, result = examined.runs[0], examined.result
    samples = [sample.flat for sample in run.samples]
    sites, faulty = {site.name: site for site in result.sites}, _faulty_call(examined, finding)
    if run.check is None:
        listing = list_eager_graph(run.program.graph, examined.job.traced.model)
        recording = OpRecording(listing, samples[0], samples, faulty)
    else:
        recording = _with_branches_opened(run.check, samples, faulty, sites[finding.site])
    seed = _operators_of(recording, sites[finding.site])
    if finding.cause == "state" or sites[finding.site].kind == "state":
        ends = [run.program.graph.ops.get(o.name) for o in sites[finding.site].operators]
        paths = {op.attribute for op in ends if op and op.role is not Role.CALL}
        seed = _with_state(recording, seed, paths)
    others = [sites[f.site] for f in result.findings if f.fault and f is not finding]
    avoided = {name for site in others for name in _operators_of(recording, site)}
    return Location(recording, frozenset(seed), frozenset(avoided - seed))


def _with_branches_opened(
    check: ExportCheck, samples: list[list[Any]], faulty: int, site: Site
) -> OpRecording:
    """Records the model.

    A `cond` in the site gives way to the branch that the faulty call takes.
    """
    names, taken = {operator.name for operator in site.operators}, dict[str, bool]()
    while True:
        listing = list_program(check.programs.float_program, taken)
        # The example may not fit that branch.
        recording = OpRecording(
            listing, samples[faulty] if taken else check.example.flat, samples, faulty
        )
        closed = [
            step
            for name, step in listing.steps.items()
            if step.function is torch.ops.higher_order.cond and name.partition(".")[0] in names
        ]
        if not closed:
            return recording
        taken |= {s.name: bool(recording.given(faulty, s.name, s.inputs[0])) for s in closed}


def _faulty_call(examined: AnalysedRun, finding: Finding) -> int:
    count = len(examined.runs[0].samples)
    if "first_sample" in finding.evidence:
        return min(int(finding.evidence["first_sample"]), count - 1)

    def snr_db(call: int) -> float:
        figure = measure([examined.result.tensors(finding, call)[1:]]).snr_db
        return -math.inf if math.isnan(figure) else figure

    figures = [snr_db(call) for call in range(count)]
    # The first that is about as bad as the worst needs the fewest calls before it.
    return next(call for call, figure in enumerate(figures) if figure <= min(figures) + 6)


def _operators_of(recording: OpRecording, site: Site) -> set[str]:
    """Returns the site's operators by their places, which functionalization and
    quantization keep.
    """
    own = {name: recording.listing.steps[name].operator for name in recording.operators}

    def alike(wanted: Operator) -> set[str]:
        place = (wanted.module, wanted.source)
        placed = {name for name, each in own.items() if (each.module, each.source) == place}
        same = {name for name in placed if own[name].op.rstrip("_") == wanted.op.rstrip("_")}
        inside = {name for name in own if name.startswith(f"{wanted.name}.")}
        return inside or (same & {wanted.name}) or same or placed

    called = [each for each in site.operators if each.op.startswith(("aten.", "cond"))]
    return {name for wanted in called or site.operators for name in alike(wanted)}


def _with_state(recording: OpRecording, seed: set[str], paths: Iterable[str]) -> set[str]:
    """Adds every operator that reads or writes a buffer that these operators touch."""
    buffers = {n: x for n, x in recording.listing.leaves.items() if x.kind == "state"}
    pending = {name for name, leaf in buffers.items() if leaf.attribute in set(paths)}
    done: set[str] = set()
    while pending := (pending | {n for n in buffers if recording.touching(n) & seed}) - done:
        seed = seed.union(*map(recording.touching, pending))
        done |= pending
    return seed
