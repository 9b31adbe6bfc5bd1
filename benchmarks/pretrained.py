"""Healthy pretrained models must give no false fault: `match` in float32, and else `precision`.

python benchmarks/pretrained.py [xnnpack|qnn|litert|cortex-a76 ...] [minilm|resnet18 ...]
"""

import itertools
import sys
from pathlib import Path

import numgap

HERE = Path(__file__).parent
MODELS = {
    "minilm": HERE.parent / "tests" / "cases" / "minilm_int8.py",
    "resnet18": HERE / "models" / "resnet18.py",
}
USUAL = {"none": "match", "int8": "precision", "int8-dynamic": "precision"}
TARGETS = {
    "xnnpack": ({"target": "xnnpack"}, USUAL),
    "cortex-a76": ({"target": "xnnpack", "arm_core": "cortex-a76"}, USUAL),
    "litert": ({"target": "litert"}, USUAL),
    "qnn": ({"target": "qnn"}, dict.fromkeys(["none", "int8", "16a8w"], "precision")),
}

# Some channels' weights vanish beside their bias: see `saturated_bias` in docs/upstream-faults.md.
REAL_FAULTS = {("litert", "resnet18", "int8")}


def main():
    if unknown := set(sys.argv[1:]) - {*MODELS, *TARGETS}:
        sys.exit(f"There is no model or target {unknown.pop()}.\n{__doc__}")
    targets = [name for name in sys.argv[1:] if name in TARGETS] or ["xnnpack"]
    models = [name for name in sys.argv[1:] if name in MODELS] or MODELS
    failures = 0
    print("| target | model | quantize | verdict | dB | sites | faithful | unmatched | shares |")
    print("|---" * 9 + "|")
    for target, name in itertools.product(targets, models):
        options, expected = TARGETS[target]
        for scheme, verdict in expected.items():
            result = numgap.compare(MODELS[name], quantize=scheme, **options)
            verdict = "fault" if (target, name, scheme) in REAL_FAULTS else verdict
            failures += result.verdict != verdict or not result.faithful
            print(
                f"| {target} | {name} | {scheme} | {result.verdict} | {result.snr_db:.1f} "
                f"| {len(result.sites)} | {result.faithful} | {len(result.unmatched)} "
                f"| {sum(site.share for site in result.sites):.3f} |",
                flush=True,
            )
            for finding in [finding for finding in result.findings if finding.fault][:4]:
                print(f"{finding.module}: {finding.explanation}", *result.unchecked)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
