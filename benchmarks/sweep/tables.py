"""Sorts the outcomes into the expected and the surprising, and prints them."""

from collections.abc import Sequence
from dataclasses import dataclass

from catalogue import DELICATE
from known import reproducer_of
from running import Outcome
from setups import Setup

_SURPRISES = ("CRASH", "NEW FAULT", "MISSED")


@dataclass
class Summary:
    setup: Setup
    outcomes: list[Outcome]
    seconds: float

    def status(self, outcome: Outcome) -> str:
        if outcome.crash:
            return "CRASH"
        if outcome.refusal:
            return "refused"
        if outcome.faults:
            return "upstream" if reproducer_of(self.setup.name, outcome) else "NEW FAULT"
        lowest = self.setup.lowest_db
        is_wrong = lowest is not None and not outcome.snr_db >= lowest
        is_excused = outcome.overflows or outcome.entry in DELICATE
        # The quantizers of these two average the samples' ranges, and so cut off their values.
        is_excused |= outcome.clips and self.setup.target in ("qnn", "litert")
        return "MISSED" if is_wrong and not is_excused else "healthy"

    def having(self, *statuses: str) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if self.status(outcome) in statuses]

    @property
    def surprises(self) -> list[Outcome]:
        return self.having(*_SURPRISES)


def print_setup(summary: Summary) -> None:
    print(f"\n## {summary.setup.name}\n")
    rows = [
        (o.entry, summary.status(o), f"{o.snr_db:.0f}", _remark(summary.setup, o))
        for o in (*summary.having("upstream"), *summary.surprises)
    ]
    if rows:
        _print_table(("Entry", "Status", "dB", "Reproducer, or what numgap says"), rows)
    if refused := summary.having("refused"):
        print(f"Refused by the target: {', '.join(outcome.entry for outcome in refused)}")
    closest = sorted(summary.having("healthy"), key=lambda outcome: -outcome.closeness)[:5]
    if listed := [f"{o.entry} {o.closeness:.2f}" for o in closest if o.closeness]:
        print(f"Largest healthy errors, as a part of the bar: {', '.join(listed)}")
    for outcome in summary.having("CRASH"):
        print(f"\n{outcome.entry}:\n{outcome.crash}")
    print(end="", flush=True)


def print_totals(summaries: Sequence[Summary]) -> None:
    statuses = ("refused", "healthy", "upstream", *_SURPRISES)
    rows = [
        (s.setup.name, len(s.outcomes), *(len(s.having(x)) for x in statuses), round(s.seconds))
        for s in summaries
    ]
    print("\n## All\n")
    _print_table(("Set-up", "Entries", *map(str.capitalize, statuses), "Seconds"), rows)


def _remark(setup: Setup, outcome: Outcome) -> str:
    if not outcome.faults:
        return ""
    first = outcome.faults[0]
    return reproducer_of(setup.name, outcome) or f"{first.stage}: {first.explanation}"


def _print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    cells = [list(map(str, row)) for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    print()
