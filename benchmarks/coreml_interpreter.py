"""The MIL interpreter against eager PyTorch on pretrained models, in float32 and as they ship.

The error is the norm of the difference over the norm of eager's output.
"""

import sys
from pathlib import Path

import numgap

HERE = Path(__file__).parent
MODELS = {
    "resnet18": HERE / "models" / "resnet18.py",
    "minilm": HERE.parent / "tests" / "cases" / "minilm_int8.py",
    "distilgpt2": HERE / "models" / "distilgpt2.py",
    "t5-encoder": HERE / "models" / "t5_encoder.py",
    "vit": HERE / "models" / "vit.py",
}
MOST_ERROR = 1e-5


def main():
    failures = 0
    print("| model | float32 error | float16 SNR (dB) | verdict | sites | unmatched | faults |")
    print("|---|---|---|---|---|---|---|")
    for name in sys.argv[1:] or MODELS:
        result = numgap.compare(MODELS[name], target="coreml", quantize="none")
        [converted] = [stage for stage in result.stages if stage.name == "converted"]
        error = 10 ** (-converted.snr_db / 20)
        faults = [finding for finding in result.findings if finding.fault]
        described = dict.fromkeys(f"{f.stage}: {f.explanation}" for f in faults)
        failures += not error <= MOST_ERROR
        print(
            f"| {name} | {error:.1e} | {result.snr_db:.1f} | {result.verdict} "
            f"| {len(result.sites)} | {len(result.unmatched)} | {' '.join(described) or 'none'} |",
            flush=True,
        )
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
