"""How the analysis's time and memory grow with the number of operators. Needs Linux.

Building 5,000 operators for ExecuTorch would swamp the analysis, so the simulated cases analyse
a trace that PyTorch itself has computed.
"""

import argparse
import copy
import ctypes
import gc
import json
import math
import re
import subprocess
import sys
import time
from pathlib import Path

SIZES = (500, 1500, 5000)
CASES = {
    "fp16": "`compare` on `fp16`, whole",
    "against": "`--against` a copy with a fault in every 50 operators, whole",
    "int8": "Static int8, simulated",
    "faults": "A fault in every 50 operators, simulated",
    "argmax": "Static int8 with an `argmax`, simulated",
}
STEEPEST = 1.15
"""The exponent up to which growth counts as linear."""


def prepared(case, operators):
    """The work to measure, which returns the findings."""
    import torch
    from report import Block

    import numgap

    torch.manual_seed(0)
    model = torch.nn.Sequential(*(Block(64) for _ in range(operators // 10))).eval()
    x = torch.randn(64, 64)
    if case == "fp16":
        return lambda: numgap.compare(model, x, target="fp16").findings
    if case == "against":
        port = copy.deepcopy(model)
        for block in port[::5]:
            next(block.parameters()).data.uniform_(0.5, 1.5)
        return lambda: numgap.compare(model, x, against=port).findings
    from planting import planted
    from support import export, int8_program

    if case in ("int8", "argmax"):
        if case == "argmax":
            model.register_forward_hook(lambda _, given, output: output.argmax(-1))
        program = int8_program(model, x)
        return lambda: planted(program, x).findings
    program = export(model, x).float_program
    wrong = [name for name in program.graph.ops if name.startswith("tanh")][::5]
    changes = dict.fromkeys(wrong, lambda y, _: y * 1.01)
    return lambda: planted(program, x, changes=changes).findings


def status_mb(key):
    return int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(case, operators):
    """Processor seconds, and how far the peak memory rises above what the process held before."""
    prepared(case, 50)()
    work = prepared(case, operators)
    gc.collect()
    gc.freeze()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, start = status_mb("VmRSS"), time.process_time()
    findings = work()
    seconds, megabytes = time.process_time() - start, status_mb("VmHWM") - before
    faults = sum(1 + len(finding.repeats) for finding in findings if finding.fault)
    assert faults == (operators // 50 if case in ("against", "faults") else 0), faults
    return seconds, megabytes


def in_new_process(case, operators):
    command = [sys.executable, __file__, "--one", case, str(operators)]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(output.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        print(json.dumps(measure(options.one[0], int(options.one[1]))))
        return 0
    print(f"| Case | Measure | {' | '.join(f'{size:,}' for size in SIZES)} | Exponent |")
    print("|---" * (len(SIZES) + 3) + "|")
    exponents = []
    for case in options.cases:
        columns = zip(*(in_new_process(case, size) for size in SIZES), strict=True)
        for label, values in zip((f"{CASES[case]} | Seconds", "| MB"), columns, strict=True):
            exponents.append(math.log(values[-1] / values[0]) / math.log(SIZES[-1] / SIZES[0]))
            cells = " | ".join(f"{value:.{1 if value < 100 else 0}f}" for value in values)
            print(f"| {label} | {cells} | {exponents[-1]:.2f} |", flush=True)
    return int(max(exponents) > STEEPEST)


if __name__ == "__main__":
    sys.exit(main())
