"""How often `compare --against` places a mistake in a port, and how often it blames a right one."""

import argparse
import collections
import sys

import torch
from trials import FAMILIES, run

# In bfloat16, a mistake that costs the output less than this beside rounding is listed apart.
_ABOVE_ROUNDING_DB = 10


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=list(FAMILIES))
    parser.add_argument("--seed", type=int, default=2000, help="numgap was tuned on lower ones")
    parser.add_argument("--mistakes", type=int, default=40, help="for each family and format")
    parser.add_argument("--right", type=int, default=13, help="for each family and format")
    parser.add_argument("--formats", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--verbose", action="store_true", help="list every trial, not only misses")
    options = parser.parse_args()
    rows = collections.defaultdict(list)
    for name in options.formats:
        for family in options.families:
            for index in range(options.right + options.mistakes):
                is_right = index < options.right
                trial = run(family, options.seed + index, getattr(torch, name), is_right=is_right)
                is_small = trial.kind and trial.effect_db > trial.rounding_db - _ABOVE_ROUNDING_DB
                rows[name, "within rounding" if is_small else family].append(trial)
                rows[name, "all"] += [] if is_small else [trial]
                if options.verbose or (trial.faults if is_right else not trial.is_first):
                    print(trial, file=sys.stderr, flush=True)
    print("| Format | Family | Mistakes | Top-1 | Explained | One finding | False faults |")
    print("|---" * 7 + "|")
    for (name, family), trials in sorted(rows.items()):
        wrong, right = [t for t in trials if t.kind], [t for t in trials if not t.kind]
        counts = ([t.is_first, t.is_first and t.is_explained, t.faults == 1] for t in wrong)
        parts = [f"{sum(column) / len(wrong):.1%}" for column in zip(*counts, strict=True)]
        false = f"{sum(trial.faults > 0 for trial in right)} of {len(right)}"
        print(f"| {name} | {family} | {len(wrong)} | {' | '.join(parts)} | {false} |")
    trials = [trial for name in options.formats for trial in rows[name, "all"]]
    found = [trial.is_first for trial in trials if trial.kind]
    has_false = any(trial.faults for trial in trials if not trial.kind)
    return int(has_false or sum(found) < 0.95 * len(found))


if __name__ == "__main__":
    sys.exit(main())
