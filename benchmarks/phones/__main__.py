"""How often a fault that is planted for a phone's runtime is the first answer.

    python benchmarks/phones litert|qnn [--faults N] [--first-seed N]

Exits with 1 below 95%, or if a build without a planted fault is given one.
"""

import argparse
import importlib
import itertools
import sys
from collections import defaultdict
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "location"))

import networks

# Seeds below this one are for tuning. A change that a reported seed prompts needs new ones.
FIRST_REPORTED_SEED = 6000
WANTED = 0.95
# Neither runtime keeps a model's state as PyTorch does.
FAMILIES = [family for family in networks.FAMILIES if family != "stateful"]


def trials(planter, first_seed):
    """Yields each build's name, its planted fault or None, and numgap's result."""
    for seed in itertools.count(first_seed):
        family = FAMILIES[seed % len(FAMILIES)]
        scheme = planter.SCHEMES[seed % len(planter.SCHEMES)]
        model, samples = networks.generate(family, seed)
        for fault, result in planter.trials(model, samples, scheme, seed):
            yield f"{family} {seed}", scheme, fault, result


def main():
    parser = argparse.ArgumentParser("benchmarks/phones", description=__doc__.partition("\n")[0])
    parser.add_argument("target", choices=["litert", "qnn"])
    parser.add_argument("--faults", type=int, default=60)
    parser.add_argument("--first-seed", type=int, default=FIRST_REPORTED_SEED)
    options = parser.parse_args()
    planter = importlib.import_module(f"in_{options.target}")
    hits, alarms = defaultdict(list), []
    for name, scheme, fault, result in trials(planter, options.first_seed):
        first = next((finding for finding in result.findings if finding.fault), None)
        answer = first and f"{first.module}: {first.explanation}"
        if fault is None:
            alarms.append(first is not None)
            print(
                f"{name}, {scheme}: {f'FALSE FAULT in {answer}' if first else 'healthy'}",
                flush=True,
            )
            continue
        is_right = first is not None and first.module in fault.modules
        for group in ("All", scheme, fault.kind):
            hits[group].append(is_right)
        if not is_right:
            print(f"{name}, {scheme}: MISSED {fault}. The answer: {answer}", flush=True)
        if len(hits["All"]) == options.faults:
            break
    print("\n| Faults | Planted | Found first |\n|---|---|---|")
    for group, found in sorted(hits.items()):
        print(f"| {group} | {len(found)} | {sum(found)} |")
    print(f"\nFalse faults: {sum(alarms)} of {len(alarms)} healthy builds")
    return int(sum(hits["All"]) < WANTED * options.faults or any(alarms))


if __name__ == "__main__":
    sys.exit(main())
