"""Says where a piece of a printed screen leads on the page: to a run, a site, a line, or all."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypedDict

from numgap.render.page.lines import Lines
from numgap.render.text import short_place
from numgap.results.baseline import SiteChange
from numgap.results.comparison import Finding

# A side-by-side table has a module and a line, and then a column for each run.
_FIRST_RUN_COLUMN = 2


class Piece(NamedTuple):
    text: str
    column: int | None = None
    row: tuple[str, ...] | None = None
    """The texts of its table's row. A heading has none."""


class Destination(TypedDict, total=False):
    run: int
    site: str
    line: int


Links = Callable[[Piece], Destination | None]


def no_links(piece: Piece) -> None:
    return None


def line_links(lines: Lines, changes: Iterable[SiteChange] = (), run: int | None = None) -> Links:
    """Links one run's lines. In the row of a change, a line also selects the site that changed."""
    sites = {_place(change): change.site for change in reversed(list(changes))}

    def destination(piece: Piece) -> Destination | None:
        if (line := lines.named(piece.text)) is None:
            return None
        found = Destination(line=line) if run is None else Destination(run=run, line=line)
        if piece.row and (site := sites.get((piece.row[0], piece.text))):
            found["site"] = site
        return found

    return destination


def side_by_side_links(
    findings: Mapping[int, Sequence[Finding]], lines: Mapping[int, Lines]
) -> Links:
    """Links a heading to its run, a cell to its finding, and a line to its row's worst finding.

    Both mappings are by the run's index, in the order of the table's columns.
    """
    runs = dict(enumerate(findings, start=_FIRST_RUN_COLUMN))

    def destination(piece: Piece) -> Destination | None:
        if piece.column is None:
            return None
        if piece.row is None:
            return Destination(run=runs[piece.column]) if piece.column in runs else None
        place = piece.row[:_FIRST_RUN_COLUMN]
        found = [(run, f) for run, own in findings.items() for f in own if _place(f) == place]
        if piece.column >= _FIRST_RUN_COLUMN:
            sites = [finding.site for run, finding in found if run == runs.get(piece.column)]
            return Destination(run=runs[piece.column], site=sites[0]) if sites else None
        if not found or piece.column != 1 or not piece.text:
            return None
        run, worst = max(found, key=lambda pair: (pair[1].is_urgent, abs(pair[1].share)))
        return Destination(run=run, site=worst.site, line=lines[run][worst.lines[0]])

    return destination


def _place(item: Finding | SiteChange) -> tuple[str, ...]:
    """Returns the module and the line, as the tables print them."""
    return item.module or "(root)", short_place(item.lines[0]) if item.lines else ""
