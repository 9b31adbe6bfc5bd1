"""Finds what got worse since a stored comparison."""

from __future__ import annotations

import difflib
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import PureWindowsPath

from numgap.errors import InputError
from numgap.numerics.closeness import comparable
from numgap.numerics.levels import MATCH_DB
from numgap.numerics.metrics import ErrorMetrics
from numgap.op_traits import RESHAPES, TRANSPOSES
from numgap.results.baseline import Baseline, OutputChange, SiteChange, Worsening
from numgap.results.comparison import Comparison, Site

_SITE_MARGIN_DB, _OUTPUT_MARGIN_DB = 3.0, 1.0
# The error of n values scatters between equally good runs, by about a third of this over √n.
_SCATTER_DB = 30.0
_FEW_VALUES_DB = _SCATTER_DB / math.sqrt(16)
_MENDED_DB = 30.0
_LEAST_IN_COMMON = 0.5
# These change no value, and join the site of whichever operator is next to them.
_IDLE = RESHAPES | TRANSPOSES


def against_baseline(result: Comparison, stored: Comparison, folder: str) -> Baseline:
    """Raises InputError if the stored run is plainly that of another model."""
    _require_same_model(result, stored, folder)
    twins = dict(_twins(result.sites, stored.sites))
    if len(twins) < min(len(result.sites), len(stored.sites)):
        twins |= _renamed(result.sites, stored.sites, twins)
    troubles, known = _troubles(result), _troubles(stored)
    worst = sorted(result.outputs, key=lambda output: comparable(output.snr_db))[:1]
    margin = _OUTPUT_MARGIN_DB + _output_scatter(result, worst)
    # A stored run may give the SNR of all its outputs together.
    stored_db = min([stored.snr_db, *(own.snr_db for own in stored.outputs)], key=comparable)
    # What a repair leaves of the error is new, and no step back.
    has_risen = _fell(result.snr_db, stored_db, margin)
    reported = set() if has_risen else {finding.site for finding in result.findings}
    worse, added = [], []
    for site in result.sites:
        twin, reason = twins.get(site.name), troubles.get(site.name)
        if twin is None:
            added.append(_change(None, site))
            reason = reason or ("new" if site.name in reported else None)
        elif reason is None or reason == known.get(twin.name):
            reason = "error" if _has_grown(twin, site) else None
        if reason is not None:
            worse.append(
                (reason in ("error", "new"), -abs(site.share), _change(twin, site, reason))
            )
    matched = {twin.name for twin in twins.values()}
    has_fallen = _fell(stored_db, result.snr_db, margin)
    fallen = list(_worse_outputs(result, stored)) if len(result.outputs) > 1 else []
    return Baseline(
        folder=folder,
        snr_db=stored_db,
        output_worse=has_fallen or bool(fallen),
        worse=[change for *_, change in sorted(worse, key=lambda entry: entry[:2])],
        matched=len(twins),
        added=added,
        removed=[_change(site, None) for site in stored.sites if site.name not in matched],
        notes=list(_differences(result, stored)),
        worse_outputs=fallen,
    )


def _worse_outputs(result: Comparison, stored: Comparison) -> Iterator[OutputChange]:
    """An output can get much worse and still not be the worst."""
    if len(result.outputs) != len(stored.outputs):
        return
    for index, (before, after) in enumerate(zip(stored.outputs, result.outputs, strict=True)):
        if _fell(before.snr_db, after.snr_db, _SITE_MARGIN_DB + _output_scatter(result, [after])):
            yield OutputChange(index, before.snr_db, after.snr_db)


def _twins(sites: Sequence[Site], stored: Sequence[Site]) -> Iterator[tuple[str, Site]]:
    """Pairs the sites of two runs. Names and lines change with edits, so neither is used."""
    modules: dict[str | None, tuple[list[Site], list[Site]]] = defaultdict(lambda: ([], []))
    for side, own in enumerate((sites, stored)):
        for site in own:
            # An input's module is that of whichever operator reads it first.
            modules[None if site.kind == "input" else site.module][side].append(site)
    for now, before in modules.values():
        counts, earlier_counts = Counter(map(_mark, now)), Counter(map(_mark, before))
        for mark in (mark for mark in counts if counts[mark] == earlier_counts[mark]):
            names = (site.name for site in now if _mark(site) == mark)
            yield from zip(names, (site for site in before if _mark(site) == mark), strict=True)
        # Where one of several alike has come or gone, its neighbours say which.
        for site, twin in _aligned(now, before):
            if counts[_mark(site)] != earlier_counts[_mark(site)]:
                yield site.name, twin


def _renamed(
    sites: Sequence[Site], stored: Sequence[Site], twins: Mapping[str, Site]
) -> dict[str, Site]:
    """Sites that stand in the same place among the others, but under another module's name."""
    taken = {twin.name for twin in twins.values()}
    return {
        site.name: twin
        for site, twin in _aligned(sites, stored)
        if site.name not in twins and twin.name not in taken
    }


def _aligned(now: Sequence[Site], before: Sequence[Site]) -> Iterator[tuple[Site, Site]]:
    marks, earlier = list(map(_mark, now)), list(map(_mark, before))
    matcher = difflib.SequenceMatcher(None, marks, earlier, autojunk=False)
    for start, earlier_start, size in matcher.get_matching_blocks():
        yield from zip(now[start:][:size], before[earlier_start:], strict=False)


def _mark(site: Site) -> Hashable:
    # What follows the colon tells the rounding of an operator's input from that of its output.
    side = site.name.partition(":")[2].rstrip("_0123456789")
    ops = [op.rstrip("_") for op in site.ops]
    computing = [op for op in ops if op.removeprefix("aten.") not in _IDLE]
    return site.kind, side, tuple(computing or ops)


def _troubles(result: Comparison) -> dict[str, Worsening]:
    overflows = (finding.site for finding in result.findings if finding.is_urgent)
    troubles: dict[str, Worsening] = dict.fromkeys(overflows, "overflow")
    troubles.update({site.name: "fault" for site in result.sites if site.fault})
    return troubles


def _has_grown(before: Site, after: Site) -> bool:
    # Behind a fault or an overflow that is mended now, it had other values to work on.
    if _fell(after.accumulated.snr_db, before.accumulated.snr_db, _MENDED_DB):
        return False
    scatter = _scatter([after.local])
    # A few values can round exactly by luck, so they may lose what a correct kernel may.
    if scatter > _FEW_VALUES_DB and math.sqrt(after.local.mse) <= before.noise_floor:
        return False
    return _fell(before.local.snr_db, after.local.snr_db, _SITE_MARGIN_DB + scatter)


def _fell(before: float, after: float, margin: float) -> bool:
    before, after = (-math.inf if math.isnan(snr_db) else snr_db for snr_db in (before, after))
    return after < MATCH_DB and after < before - margin


def _scatter(errors: Sequence[ErrorMetrics]) -> float:
    """The summed error over the RMS error estimates how many values have an error."""
    count = sum(e.l1 / math.sqrt(e.mse) for e in errors if 0 < e.mse < math.inf)
    return _SCATTER_DB / math.sqrt(max(count, 1))


def _output_scatter(result: Comparison, outputs: Sequence[ErrorMetrics]) -> float:
    """One value's rounding can reach every output, so the sites count by their shares."""
    shares = ((min(abs(s.share), 1), s.local) for s in result.sites if math.isfinite(s.share))
    inherited = math.hypot(*(share * _scatter([local]) for share, local in shares))
    return max(inherited, _scatter(outputs))


def _change(before: Site | None, after: Site | None, reason: Worsening | None = None) -> SiteChange:
    site = after or before
    assert site is not None
    was, now = (None if own is None else own.local.snr_db for own in (before, after))
    return SiteChange(site.name, site.module, site.kind, site.ops, site.lines, was, now, reason)


def _require_same_model(result: Comparison, stored: Comparison, folder: str) -> None:
    # Wrapping a model renames every module.
    if list(map(_mark, result.sites)) == list(map(_mark, stored.sites)):
        return
    now, before = _operators(result), _operators(stored)
    # Under the same name, one run may well be a part of the other.
    size = (min if _model_name(result) == _model_name(stored) else max)(len(now), len(before))
    if len(now & before) < _LEAST_IN_COMMON * size:
        raise InputError(
            f"The baseline in {folder} is of another model, {stored.model}: the two have "
            f"{len(now & before)} of {size} operators in common. Name this model's baseline, or "
            "store a new one with --out."
        )


def _model_name(result: Comparison) -> str:
    """Without its folder, which differs between checkouts and operating systems."""
    return PureWindowsPath(result.model).name


def _operators(result: Comparison) -> set[tuple[str, str]]:
    operators = (operator for site in result.sites for operator in site.operators)
    return {(o.module, o.op.rstrip("_")) for o in operators if o.op.startswith("aten.")}


def _differences(result: Comparison, stored: Comparison) -> Iterator[str]:
    pairs = {
        "model": (_model_name(stored), _model_name(result)),
        "target": (stored.target, result.target),
        "quantization": (stored.quantize or "none", result.quantize or "none"),
        "number of samples": (str(stored.samples), str(result.samples)),
        "number of outputs": (str(len(stored.outputs)), str(len(result.outputs))),
    }
    for package in sorted(result.versions.keys() & stored.versions.keys()):
        pairs[f"version of {package}"] = stored.versions[package], result.versions[package]
    for what, (before, after) in pairs.items():
        if before != after:
            yield f"The {what} was {before}, and is now {after}."
    if stored.simulated != result.simulated:
        yield f"Only {'the baseline' if stored.simulated else 'this run'} was simulated."
