"""Runs a catalogue of operators and fusions on the real runtimes.

    python benchmarks/sweep [SETUP ...] [--only NAME ...] [--seed N] [--refused]

Exits with 1 if numgap crashes, reports a fault that docs/upstream-faults.md does not have, or
reports none for an output that is plainly wrong.
"""

import argparse
import dataclasses
import json
import sys
import time
from pathlib import Path

import tables
from catalogue import GROUPS
from refused import REFUSED
from running import Outcome, run, started
from setups import SETUPS


def main() -> int:
    options = _options()
    summaries = []
    usual = [name for name, setup in SETUPS.items() if not setup.is_of_phones]
    for setup in (SETUPS[name] for name in options.setups or usual):
        entries = [
            entry
            for group, members in GROUPS.items()
            for entry in members
            if setup.takes(group, entry)
            if not options.only or {group, entry.name} & set(options.only)
        ]
        listed = set() if options.refused else set(REFUSED.get(setup.name, "").split())
        outcomes = [Outcome(e.name, refusal="Not tried.") for e in entries if e.name in listed]
        entries = [entry for entry in entries if entry.name not in listed]
        start = time.perf_counter()
        with started(setup) as target:
            for outcome in run(setup, target, entries, options.seed):
                outcomes.append(outcome)
                if options.log:
                    record = {"setup": setup.name} | dataclasses.asdict(outcome)
                    with options.log.open("a") as log:
                        print(json.dumps(record), file=log)
        summaries.append(tables.Summary(setup, outcomes, time.perf_counter() - start))
        tables.print_setup(summaries[-1])
    tables.print_totals(summaries)
    return int(any(summary.surprises for summary in summaries))


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("benchmarks/sweep", description=__doc__.partition("\n")[0])
    parser.add_argument(
        "setups", nargs="*", help=f"of {', '.join(SETUPS)}; by default all but the phones'"
    )
    parser.add_argument("--only", nargs="+", default=[], metavar="NAME", help="groups or entries")
    parser.add_argument("--seed", type=int, default=0, help="for the weights and the samples")
    parser.add_argument("--refused", action="store_true", help="also try what refused.py lists")
    parser.add_argument("--log", type=Path, help="a file that gets a line of JSON for each entry")
    options = parser.parse_args()
    names = {*GROUPS, *(entry.name for members in GROUPS.values() for entry in members)}
    if unknown := [*(set(options.setups) - set(SETUPS)), *(set(options.only) - names)]:
        parser.error(f"there is nothing named {', '.join(unknown)}")
    return options


if __name__ == "__main__":
    sys.exit(main())
