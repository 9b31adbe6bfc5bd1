"""Time and memory of `numgap compare` on MiniLM int8, as ratios to a script that only runs it."""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from measuring import measure

HERE = Path(__file__).parent
MODEL = HERE.parent / "tests" / "cases" / "minilm_int8.py"
PLAIN = [sys.executable, HERE / "head_start.py", HERE / "plain_script.py", MODEL]
COMPARE = [sys.executable, "-m", "numgap", "compare", MODEL, "--target", "xnnpack"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    # Downloads the model and fills the disk cache, so that neither counts against one side.
    measure([sys.executable, "-c", f"import runpy; runpy.run_path({str(MODEL)!r})['build']()"])
    runs = {"plain script": [], "first compare": [], "second compare": []}
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as cache:
            for name, command in zip(runs, (PLAIN, COMPARE, COMPARE), strict=True):
                # The output is below 10 dB, for which `compare` exits with 1.
                statuses = (0,) if command is PLAIN else (0, 1)
                environment = {"NUMGAP_CACHE_DIR": cache, "HF_HUB_OFFLINE": "1"}
                runs[name].append(measure(command, statuses=statuses, **environment))
    medians = {name: [*map(statistics.median, zip(*r, strict=True))] for name, r in runs.items()}
    base_seconds, base_memory = medians["plain script"]
    print("| run | seconds | ratio | peak MB | ratio |\n|---|---|---|---|---|")
    for name, (seconds, memory) in medians.items():
        print(
            f"| {name} | {seconds:.1f} | {seconds / base_seconds:.2f} "
            f"| {memory:.0f} | {memory / base_memory:.2f} |"
        )


if __name__ == "__main__":
    main()
