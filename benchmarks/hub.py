"""`numgap compare hf:NAME --target xnnpack`, in float and quantized, on the built-in samples."""

import argparse
import json
import sys
import tempfile

from measuring import measure

MODELS = {
    "sst2": ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "int8"),
    "vit": ("google/vit-base-patch16-224", "int8"),
    "whisper": ("openai/whisper-tiny", "int8-dynamic"),
    "distilgpt2": ("distilbert/distilgpt2", "int8-dynamic"),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", "int4"),
}


def damage(task):
    if task["kind"] == "embed":
        return f"cosine {task['cosine']:.4f}"
    return f"top-1 {task['top1_agreement']:.0%}, KL {task['kl_divergence']:.1g}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    failures = 0
    print("| model | quantize | verdict | SNR (dB) | task | first finding | seconds | peak MB |")
    print("|---" * 8 + "|")
    for key in parser.parse_args().models:
        name, scheme = MODELS[key]
        for quantize, wanted in (("none", "match"), (scheme, "precision")):
            command = [sys.executable, "-m", "numgap", "compare", f"hf:{name}", "--json"]
            command += ["--target", "xnnpack", "--quantize", quantize]
            with tempfile.TemporaryFile() as file:
                seconds, megabytes = measure(command, file, statuses=(0, 1))
                file.seek(0)
                result = json.load(file)
            first = [f"{f['module']}: {f['cause']}, {f['share']:.0%}" for f in result["findings"]]
            cells = [key, quantize, result["verdict"], f"{float(result['snr_db']):.1f}"]
            cells += [
                damage(result["task"]),
                "".join(first[:1]),
                f"{seconds:.0f}",
                f"{megabytes:.0f}",
            ]
            print(f"| {' | '.join(cells)} |", flush=True)
            is_whole = result["faithful"] and not result["unmatched"]
            failures += not (result["verdict"] == wanted and is_whole)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
