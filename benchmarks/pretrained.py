"""Healthy pretrained models must give no fault: `match` in float, `precision` when quantized."""

import sys
from pathlib import Path

import numgap

HERE = Path(__file__).parent
MODELS = {
    "minilm": HERE.parent / "tests" / "cases" / "minilm_int8.py",
    "resnet18": HERE / "models" / "resnet18.py",
}
EXPECTED = {"none": "match", "int8": "precision", "int8-dynamic": "precision"}


def main():
    failures = 0
    print(
        "| model | quantize | verdict | SNR (dB) | sites | faithful | unmatched | sum of shares |"
    )
    print("|---|---|---|---|---|---|---|---|")
    for name in sys.argv[1:] or MODELS:
        for scheme, verdict in EXPECTED.items():
            result = numgap.compare(MODELS[name], target="xnnpack", quantize=scheme)
            failures += result.verdict != verdict or not result.faithful
            print(
                f"| {name} | {scheme} | {result.verdict} | {result.snr_db:.1f} "
                f"| {len(result.sites)} | {result.faithful} | {len(result.unmatched)} "
                f"| {sum(site.share for site in result.sites):.3f} |",
                flush=True,
            )
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
