"""Time and memory from 100 to 1,000 samples, and a sample's cost in eager forward passes."""

import argparse
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers
from measuring import measure

NAME = "sentence-transformers/all-MiniLM-L6-v2"
REVIEWS = (Path(__file__).parent / "models" / "reviews.txt").read_text().splitlines()


def eager_seconds(texts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    model = transformers.AutoModel.from_pretrained(NAME, attn_implementation="eager").eval()
    inputs, times = tokenizer(texts, padding=True, return_tensors="pt"), []
    with torch.no_grad():
        for row in range(100):
            start = time.perf_counter()
            model(**{key: tensor[row : row + 1] for key, tensor in inputs.items()})
            times.append(time.perf_counter() - start)
    return statistics.median(times), inputs.input_ids.shape[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quantize", default="int8-dynamic")
    parser.add_argument("--counts", type=int, nargs="+", default=[100, 400, 1000])
    arguments = parser.parse_args()
    draw = random.Random(0)
    texts = [" ".join(draw.sample(REVIEWS, 3)) for _ in range(max(arguments.counts))]
    # The longest comes first, so that every run has the same build.
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    texts.insert(0, max(texts, key=lambda text: len(tokenizer(text).input_ids)))
    eager, tokens = eager_seconds(texts)
    print(f"{tokens} tokens; an eager pass takes {eager * 1000:.1f} ms")
    print("| samples | seconds | peak MB | eager passes for each further sample |")
    print("|---" * 4 + "|")
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        data, calibration = Path(folder, "data.txt"), Path(folder, "calibration.txt")
        calibration.write_text("\n".join(texts[:8]))
        command = [sys.executable, "-m", "numgap", "compare", f"hf:{NAME}", "--target", "xnnpack"]
        command += ["--quantize", arguments.quantize, "--data", data, "--calibration", calibration]
        # The first run fills the cache.
        for count in [1, *arguments.counts]:
            data.write_text("\n".join(texts[:count]))
            seconds, megabytes = measure(command)
            if count > 1:
                cost = rows and f"{(seconds - rows[-1][1]) / (count - rows[-1][0]) / eager:.1f}"
                print(f"| {count} | {seconds:.0f} | {megabytes:.0f} | {cost or ''} |", flush=True)
                rows.append((count, seconds, megabytes))
    (few, short, small), *_, (many, long, large) = rows
    return 0 if large <= 1.1 * small and (long - short) / (many - few) <= 8 * eager else 1


if __name__ == "__main__":
    sys.exit(main())
