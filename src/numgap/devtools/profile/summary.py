"""Computes percentiles by operator, module and source line."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numgap.devtools.profile.parts import Part, Parts
from numgap.errors import InputError, summarize
from numgap.formats.flatbuffers.table_columns import Column
from numgap.results.profile import MethodProfile, ProfileEvent, ProfileRow, Timing

MetadataParser = Callable[[list[bytes]], Any]

_Placed = list[tuple[Part, slice, Parts]]
"""Parts, with the runs of the method that they are of."""


def timing(times: Column) -> Timing:
    p10, p50, p90, p99 = np.percentile(times, [10, 50, 90, 99]).tolist()
    return Timing(p10, p50, p90, p99, float(times.mean()), float(times.min()), float(times.max()))


def summarize_method(
    name: str | None, blocks: Sequence[Parts], depth: int | None, parser: MetadataParser | None
) -> MethodProfile:
    """`blocks` are the paths that the method's runs took."""
    total = np.concatenate([parts.total for parts in blocks])
    placed: _Placed = []
    first = 0
    for parts in blocks:
        placed += [(part, slice(first, first + len(parts.total)), parts) for part in parts.items]
        first += len(parts.total)
    counted = [item for item in placed if item[0].counts]
    estimated = [item for item in counted if item[0].estimate]
    has_places = any(part.operators for part, _, _ in counted)
    return MethodProfile(
        name=name,
        runs=len(total),
        total=timing(total),
        by_op=_rows(counted, total, lambda part: part.label),
        by_module=_rows(counted, total, lambda part: _module(part, depth)) if has_places else [],
        by_line=_rows(counted, total, _line) if has_places else [],
        events=_events(placed, len(total), parser),
        by_compute_unit=_rows(estimated, total, _compute_unit),
    )


def summarize_loading(blocks: Sequence[Parts]) -> list[ProfileRow]:
    times = defaultdict(list)
    for part in (part for parts in blocks for part in parts.items):
        times[part.name].append(part.times)
    joined = {name: np.concatenate(own) for name, own in times.items()}
    longest = max((float(own.mean()) for own in joined.values()), default=0.0)
    return [
        ProfileRow(n, 1.0, _ratio(t.mean(), longest), 0.0, timing(t)) for n, t in joined.items()
    ]


def _rows(placed: _Placed, total: Column, name_of: Callable[[Part], str]) -> list[ProfileRow]:
    times: dict[str, Column] = defaultdict(lambda: np.zeros(len(total)))
    calls: dict[str, int] = defaultdict(int)
    delegated: dict[str, float] = defaultdict(float)
    outside: set[str] = set()
    for part, runs, _ in placed:
        name = name_of(part)
        times[name][runs] += part.times
        calls[name] += len(part.columns) * len(part.times)
        is_delegated = part.kind in ("delegate", "inner")
        delegated[name] += float(part.times.sum()) * is_delegated
        outside |= set() if is_delegated else {name}
    rows = [
        ProfileRow(
            name,
            calls[name] / len(total),
            _ratio(own.sum(), total.sum()),
            _ratio(delegated[name], own.sum()) if name in outside else 1.0,
            timing(own),
        )
        for name, own in times.items()
    ]
    return sorted(rows, key=lambda row: -row.share)


def _module(part: Part, depth: int | None) -> str:
    if part.module is None:
        return _unplaced(part)
    return ".".join(part.module.split(".")[:depth]) or "(root)"


def _compute_unit(part: Part) -> str:
    return (part.estimate and part.estimate.compute_unit) or "(not named)"


def _line(part: Part) -> str:
    if len(part.lines) == 1:
        return f"{part.lines[0].file}:{part.lines[0].line}"
    has_lines = any(operator.source for operator in part.operators)
    return "(one of several lines)" if has_lines else _unplaced(part)


def _unplaced(part: Part) -> str:
    if part.operators:
        return "(no line outside torch)"
    return "(not in the record)" if part.columns else part.label


def _events(placed: _Placed, runs: int, parser: MetadataParser | None) -> list[ProfileEvent]:
    alike: dict[tuple[object, ...], _Placed] = defaultdict(list)
    for item in placed:
        if (part := item[0]).columns:
            alike[part.instruction, part.kind, part.name].append(item)
    events = []
    for items in alike.values():
        part = items[0][0]
        metadata = [
            content
            for own, _, parts in items
            for content in parts.block.dump.metadata(parts.block.events(own.columns))
        ]
        events.append(
            ProfileEvent(
                name=part.name,
                kind=part.kind,
                instruction=part.instruction,
                backend=part.backend,
                ops=part.ops,
                module=part.module,
                lines=part.lines,
                calls=sum(len(own.columns) * len(own.times) for own, _, _ in items) / runs,
                time=timing(np.concatenate([own.times for own, _, _ in items])),
                metadata=_parsed(metadata, parser) if metadata else None,
                estimated=part.estimate is not None,
                compute_unit=part.estimate.compute_unit if part.estimate else None,
            )
        )
    return events


def _parsed(metadata: list[bytes], parser: MetadataParser | None) -> Any:
    if parser is None:
        try:
            return _plain(json.loads(metadata[0]))
        except (ValueError, RecursionError):
            return metadata[0].hex()
    try:
        return _plain(parser(metadata))
    except Exception as error:
        raise InputError(
            f"The metadata parser failed with {summarize(error)}\n"
            "It takes a list with the bytes of each call of one event."
        ) from error


def _plain(value: Any) -> Any:
    """Convert a value to what strict JSON can hold."""

    def convert(item: Any) -> Any:
        if isinstance(item, bytes):
            return item.hex()
        return item.tolist() if hasattr(item, "tolist") else str(item)

    return json.loads(json.dumps(value, default=convert), parse_constant=str)


def _ratio(part: float, whole: float) -> float:
    return float(part / whole) if whole else 0.0
