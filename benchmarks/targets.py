"""Pretrained models on every target: the verdict, and the time against a plain build and run."""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

from measuring import measure

HERE = Path(__file__).parent
MODELS = {
    "minilm": HERE.parent / "tests" / "cases" / "minilm_int8.py",
    "resnet18": HERE / "models" / "resnet18.py",
}
# The most that numgap may take. Two targets need a second, probed build.
LIMITS = dict.fromkeys(["portable", "xnnpack", "coreml", "onnxruntime", "fp16", "bf16"], 1.5)
LIMITS |= {"openvino": 2.5, "inductor": 2.5}


def cold_run(command, stdout):
    """Seconds, with numgap's and Inductor's caches empty."""
    with tempfile.TemporaryDirectory() as cache:
        folders = {"NUMGAP_CACHE_DIR": cache, "TORCHINDUCTOR_CACHE_DIR": cache}
        quiet = {"HF_HUB_OFFLINE": "1", "ORT_DISABLE_TELEMETRY": "1"}
        return measure([sys.executable, *command], stdout, **folders, **quiet)[0]


def compared(path, target, rounds):
    compare = ["-m", "numgap", "compare", path, "--target", target, "--quantize", "none", "--json"]
    script = [HERE / "head_start.py", HERE / "plain_targets.py", path, target]
    plain, own = [], []
    for _ in range(rounds):
        with tempfile.TemporaryFile() as ignored, tempfile.TemporaryFile() as output:
            plain.append(cold_run(script, ignored))
            own.append(cold_run(compare, output))
            output.seek(0)
            result = json.load(output)
    return result, statistics.median(plain), statistics.median(own)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--targets", nargs="+", default=list(LIMITS), choices=LIMITS)
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    print("| model | target | verdict | SNR (dB) | sites | faithful | plain (s) | ratio | limit |")
    print("|---|---|---|---|---|---|---|---|---|")
    misses = 0
    for name in options.models:
        # Downloads the model and fills the disk cache, so that neither counts against one side.
        path = MODELS[name]
        measure([sys.executable, "-c", f"import runpy; runpy.run_path({str(path)!r})['build']()"])
        for target in options.targets:
            result, plain, own = compared(path, target, options.rounds)
            misses += own / plain > LIMITS[target]
            print(
                f"| {name} | {target} | {result['verdict']} | {float(result['snr_db']):.1f} "
                f"| {len(result['sites'])} | {result['faithful']} | {plain:.1f} "
                f"| {own / plain:.2f} | {LIMITS[target]} |",
                flush=True,
            )
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
