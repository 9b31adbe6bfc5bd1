"""Time of `numgap compare --pte` on MiniLM int8, as a ratio to the script that builds the file."""

import argparse
import json
import resource
import statistics
import sys
import tempfile
from pathlib import Path

from measuring import measure

HERE = Path(__file__).parent
MODEL = HERE.parent / "tests" / "cases" / "minilm_int8.py"
BUILD = """
import runpy, sys
program = sys.argv.pop()
del sys.argv[0]
open(program, "wb").write(runpy.run_path(sys.argv[0])["kept"]["built"].buffer)
"""


def seconds(command, **options):
    """On the clock and of the CPU, with the command's own children."""

    def used():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    before = used()
    wall, _ = measure(command, HF_HUB_OFFLINE="1", **options)
    return wall, used() - before


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="A folder for the program and the result.")
    options = parser.parse_args()
    # Downloads the model and fills the disk cache, so that neither counts against one side.
    measure([sys.executable, "-c", f"import runpy; runpy.run_path({str(MODEL)!r})['build']()"])
    runs = {"plain script": [], "compare --pte": []}
    with tempfile.TemporaryDirectory() as temporary:
        program, output = (Path(options.keep or temporary, n) for n in ("model.pte", "result.json"))
        script = [HERE / "head_start.py", HERE / "plain_script.py", MODEL]
        build = [sys.executable, "-c", BUILD, *script, program]
        compare = [sys.executable, "-m", "numgap", "compare", MODEL, "--pte", program, "--json"]
        for _ in range(options.rounds):
            runs["plain script"].append(seconds(build))
            with output.open("w") as file:
                runs["compare --pte"].append(seconds(compare, stdout=file, statuses=(0, 1)))
        result = json.loads(output.read_bytes())
    medians = {name: [*map(statistics.median, zip(*r, strict=True))] for name, r in runs.items()}
    base_wall, base_cpu = medians["plain script"]
    print("| run | seconds | ratio | CPU seconds | ratio |\n|---|---|---|---|---|")
    for name, (wall, cpu) in medians.items():
        print(
            f"| {name} | {wall:.1f} | {wall / base_wall:.2f} | {cpu:.1f} | {cpu / base_cpu:.2f} |"
        )
    print(
        f"\n{result['verdict']}, {result['snr_db']:.1f} dB, {len(result['sites'])} sites, ", end=""
    )
    print(f"{len(result['unmatched'])} unmatched")
    for finding in result["findings"][:3]:
        print(f"{finding['share']:.0%} {finding['module']}: {finding['cause']}")


if __name__ == "__main__":
    main()
