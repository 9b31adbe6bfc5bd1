"""Time and memory of opening a dump of many MiniLM runs, as ratios to the stock Inspector."""

import argparse
import runpy
import statistics
import sys
import tempfile
from pathlib import Path

from measuring import measure

MODEL = Path(__file__).parent.parent / "tests" / "cases" / "minilm_int8.py"
RUNS = (1000, 3000, 10000)
HOMES = {"stock": "executorch.devtools", "numgap": "numgap.compat.executorch"}
# Ours reads an event's times when they are asked for, so the script asks for all of them.
SCRIPT = """
import sys, time
from {} import Inspector
start = time.perf_counter()
inspector = Inspector(etdump_path=sys.argv[1], etrecord=sys.argv[2])
medians = [e.perf_data.p50 for block in inspector.event_blocks for e in block.events]
print(time.perf_counter() - start, sum(medians))
"""


def record(folder):
    """Float MiniLM on XNNPACK: its record, and a dump for each number of runs."""
    import torch
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower
    from executorch.runtime import Runtime

    model, inputs = runpy.run_path(str(MODEL))["build"]()
    built = to_edge_transform_and_lower(
        torch.export.export(model, inputs),
        partitioner=[XnnpackPartitioner()],
        generate_etrecord=True,
    ).to_executorch()
    built.get_etrecord().save(folder / "etrecord")
    for count in RUNS:
        program = Runtime.get().load_program(built.buffer, enable_etdump=True)
        method = program.load_method("forward")
        for _ in range(count):
            method.execute(inputs)
        program.write_etdump_result_to_file(str(folder / f"{count}.etdump"), str(folder / "buffer"))


def load(tool, folder, count):
    """Seconds to load, seconds and peak MB of the whole process, and the sum of the medians."""
    command = [sys.executable, "-c", SCRIPT.format(HOMES[tool])]
    with tempfile.TemporaryFile("w+") as output:
        whole = measure([*command, folder / f"{count}.etdump", folder / "etrecord"], output)
        output.seek(0)
        seconds, medians = map(float, output.read().split()[-2:])
    return seconds, *whole, medians


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--record-into", type=Path, help="Only write the files.")
    arguments = parser.parse_args()
    if arguments.record_into:
        record(arguments.record_into)
        return
    results = {case: [] for case in [("stock", RUNS[0]), *(("numgap", count) for count in RUNS)]}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # A process inherits its parent's peak memory, so this one stays small.
        measure([sys.executable, __file__, "--record-into", folder])
        sizes = {count: (folder / f"{count}.etdump").stat().st_size / 2**20 for count in RUNS}
        for _ in range(arguments.rounds):
            for (tool, count), rounds in results.items():
                rounds.append(load(tool, folder, count))
    medians = {case: [*map(statistics.median, zip(*r, strict=True))] for case, r in results.items()}
    print("| tool | runs | dump MB | load s | process s | peak MB |\n|---|---|---|---|---|---|")
    for (tool, count), (seconds, whole, memory, _) in medians.items():
        figures = f"{sizes[count]:.0f} | {seconds:.2f} | {whole:.2f} | {memory:.0f}"
        print(f"| {tool} | {count} | {figures} |")
    stock, ours = medians["stock", RUNS[0]], medians["numgap", RUNS[0]]
    if abs(stock[3] - ours[3]) > 1e-6 * stock[3]:
        sys.exit("The two tools read different times.")
    print(f"\nLoading is {stock[0] / ours[0]:.0f} times as fast, the whole process", end=" ")
    print(f"{stock[1] / ours[1]:.0f} times, in {ours[2] / stock[2]:.3f} of the memory.")
    print(f"Ten times the runs take {medians['numgap', RUNS[-1]][0] / ours[0]:.1f} times as long.")


if __name__ == "__main__":
    main()
