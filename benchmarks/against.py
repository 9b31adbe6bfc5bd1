"""`compare --against` on pretrained models: ONNX files, GGUF files, and the cost of matching."""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import huggingface_hub
import torch
import transformers

import numgap

MINILM, SMOLLM = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
MOST_PASSES = 40


def row(name, model, other):
    start = time.perf_counter()
    result = numgap.compare(f"hf:{model}", against=other)
    first, matched = next(iter(result.findings), None), result.matched
    found = first and f"{first.cause} in `{first.module}`, {first.share:.0%}"
    print(
        f"| {name} | `{result.verdict}` | {result.snr_db:.1f} | {matched.layers} of "
        f"{matched.all_layers} | {sum(site.share for site in result.sites):.3f} | {found or ''} | "
        f"{time.perf_counter() - start:.0f} |",
        flush=True,
    )
    return result


def onnx():
    plain, quantized = (
        row(
            name, MINILM, huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}")
        )
        for name in ("model.onnx", "model_quantized.onnx")
    )
    return (plain.verdict, quantized.verdict, quantized.matched.layers) == (
        "match",
        "precision",
        36,
    )


def gguf():
    sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
    import gguf_files

    model, results = language_model("eager"), []
    kinds = {
        "Q4_K_M": {},
        "Rotary base 10,000": {"base": 1e4},
        "q, k unpermuted": {"permutes": False},
    }
    for name, options in kinds.items():
        with tempfile.TemporaryDirectory() as folder:
            written = gguf_files.write(model, Path(folder, "model.gguf"), **options)
            results.append(row(name, SMOLLM, gguf_files.quantize(written, "Q4_K_M")))
    right, *wrong = results
    is_blamed = all(r.findings[0].fault and "self_attn" in r.findings[0].module for r in wrong)
    return is_blamed and (right.verdict, right.matched.layers) == ("precision", 211)


def language_model(attention):
    options = {"dtype": torch.float32, "attn_implementation": attention, "use_cache": False}
    return transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, **options).eval()


def cost():
    model, other = language_model("eager"), language_model("sdpa")
    text = (Path(__file__).parent / "models" / "reviews.txt").read_text()
    tokens = transformers.AutoTokenizer.from_pretrained(SMOLLM)(text * 4, return_tensors="pt")
    tokens, times = tokens.input_ids[:, :256], []
    for _ in range(7):
        start = time.perf_counter()
        with torch.no_grad():
            model(tokens)
        times.append(time.perf_counter() - start)
    start = time.perf_counter()
    result = numgap.compare(model, tokens, against=other)
    seconds, eager = time.perf_counter() - start, statistics.median(times[2:])
    print(f"\nAgainst SDPA on {tokens.numel()} tokens: {result.verdict}, {result.snr_db:.1f} dB,")
    print(f"{seconds:.1f} s, which is {seconds / eager:.1f} eager passes of {eager:.2f} s.")
    return result.verdict == "match" and seconds <= MOST_PASSES * eager


def main():
    parts = {"onnx": onnx, "gguf": gguf, "cost": cost}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", default=list(parts), help="gguf needs the extra llama-cpp"
    )
    chosen = parser.parse_args().parts
    print("| File | Verdict | SNR (dB) | Layers | Sum of shares | First finding | Seconds |")
    print("|---" * 7 + "|")
    return int(not all([parts[name]() for name in chosen]))  # noqa: C419


if __name__ == "__main__":
    sys.exit(main())
