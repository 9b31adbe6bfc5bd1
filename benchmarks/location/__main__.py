"""How often the first answer is right: faults planted in built programs, and healthy builds."""

import argparse
import gc
import json
import sys
from pathlib import Path

import scores

# Seeds below this one are for tuning. A change that a reported seed prompts needs new ones.
FIRST_REPORTED_SEED = 1000


def share_the_runtime():
    """One child process for all runs, as the peers have their imports once."""
    from numgap.targets.child import Child
    from numgap.targets.executorch import target

    child = Child("numgap.targets.executorch.runner")
    target.Child = lambda module: child
    target.PortableTarget.__exit__ = lambda *arguments: None


def measure(options):
    import trials

    from numgap.api.request import quiet

    share_the_runtime()
    first, with_peers = options.first_seed, not options.no_peers
    runs = [trials.generated(seed, with_peers) for seed in range(first, first + options.models)]
    for name in () if options.no_pretrained else trials.PRETRAINED:
        runs.append(trials.pretrained(name, first, with_peers))
    for number, run in enumerate(runs, start=1):
        with quiet(False):
            records = list(run)
        print(f"{number} of {len(runs)}: {records[0]['model']}", file=sys.stderr, flush=True)
        yield from records
        # Spares each later collection the objects that the imports made.
        gc.collect()
        gc.freeze()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=FIRST_REPORTED_SEED)
    parser.add_argument("--models", type=int, default=60)
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--no-pretrained", action="store_true")
    parser.add_argument("--save", type=Path, help="a new file for the records, as JSON Lines")
    parser.add_argument("--load", type=Path, nargs="+", help="score such files, and run nothing")
    options = parser.parse_args()
    if options.load:
        lines = (line for path in options.load for line in path.read_text().splitlines())
        records = list(map(json.loads, lines))
    elif options.save:
        records = []
        with options.save.open("x") as file:
            for record in measure(options):
                records.append(record)
                print(json.dumps(record), file=file, flush=True)
    else:
        records = list(measure(options))
    return 0 if scores.report(records) else 1


if __name__ == "__main__":
    sys.exit(main())
