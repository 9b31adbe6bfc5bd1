"""Plants faults in backward passes, and counts how often the first finding is the planted one.

python benchmarks/gradients [--seed N] [--only custom,compiled,ranks,right]
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from trials import compiled_fault, custom_fault, right_model

CUSTOM, COMPILED, PARALLEL, RIGHT_PARALLEL = 70, 20, 24, 8
RIGHT = {
    "eager": 16,
    "bf16": 12,
    "bf16 --autocast": 8,
    "fp16": 4,
    "against bf16": 8,
    "inductor": 2,
    "inductor --autocast": 2,
}


def on_two_ranks(seed):
    with tempfile.TemporaryDirectory() as folder:
        path, script = Path(folder, "outcomes.json"), Path(__file__).with_name("two_ranks.py")
        launch = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        arguments = map(str, (script, path, seed, PARALLEL, RIGHT_PARALLEL))
        subprocess.run([*launch, "--nproc-per-node", "2", *arguments], check=True)
        return json.loads(path.read_text())


def is_as_expected(outcome):
    is_single = len(outcome["faults"]) == bool(outcome["planted"])
    return is_single and (outcome["is_first"] or not outcome["planted"])


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--seed", type=int, default=6000, help="The first trial's.")
    parser.add_argument("--only", default="custom,compiled,ranks,right")
    given = parser.parse_args()
    rights = [how for how, count in RIGHT.items() for _ in range(count)]
    parts = {
        "custom": lambda: (custom_fault(given.seed + n) for n in range(CUSTOM)),
        "compiled": lambda: (compiled_fault(given.seed + n) for n in range(COMPILED)),
        "ranks": lambda: on_two_ranks(given.seed),
        "right": lambda: (right_model(given.seed + n, how) for n, how in enumerate(rights)),
    }
    groups = {}
    for outcome in itertools.chain.from_iterable(parts[name]() for name in given.only.split(",")):
        groups.setdefault(outcome["group"], []).append(outcome)
        if not is_as_expected(outcome) or outcome["verdict"] == "inconclusive":
            print(json.dumps(outcome), file=sys.stderr, flush=True)
    print("| Trials | Count | `fault` | Top-1 | Several faults | `inconclusive` | Median time |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name, own in groups.items():
        verdicts = [outcome["verdict"] for outcome in own]
        first = sum(outcome["is_first"] for outcome in own) if own[0]["planted"] else ""
        several = sum(len(outcome["faults"]) > 1 for outcome in own)
        seconds = statistics.median(outcome["seconds"] for outcome in own)
        cells = (len(own), verdicts.count("fault"), first, several, verdicts.count("inconclusive"))
        print(f"| {name} | {' | '.join(map(str, cells))} | {seconds:.1f} s |")


main()
