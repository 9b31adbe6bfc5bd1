"""Peak anonymous memory of large comparisons, each beside a plain script. Needs Linux.

Exits with 1 if one misses its goal.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from measuring import anonymous_peak

HERE = Path(__file__).parent
MODELS, FLAN_T5 = HERE / "models", HERE.parent / "tests" / "cases" / "flan_t5.py"
VIT, SMOLLM2 = "google/vit-base-patch16-224", "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA_MB = 1_235_814_400 * 4 / 2**20
MAKE_LLAMA = f"""
import sys, transformers
config = transformers.LlamaConfig(
    vocab_size=128256, hidden_size=2048, intermediate_size=8192, num_hidden_layers=16,
    num_attention_heads=32, num_key_value_heads=8, tie_word_embeddings=True,
)
transformers.LlamaForCausalLM(config).save_pretrained(sys.argv[1])
tokenizer = transformers.AutoTokenizer.from_pretrained({SMOLLM2!r})
tokenizer.save_pretrained(sys.argv[1])
"""


def half(model, target):
    return [HERE / "plain_targets.py", model, target], ["compare", model, "--target", target]


def xnnpack(model, scheme, given=None):
    ours = ["compare", given or model, "--target", "xnnpack", "--quantize", scheme]
    return [HERE / "plain_script.py", model, scheme], ours


def workloads(folder):
    """For each: the plain script, numgap's arguments, their environment, and the goal in MB."""
    attention, lm = half(MODELS / "long_attention.py", "bf16"), MODELS / "causal_lm.py"
    llama = folder / "llama"
    fix = ["fix", FLAN_T5, "--target", "fp16", "--min-snr", "40", "--out", folder / "fix"]
    return {
        "attention": (*attention, {}, lambda plain, peaks: 2500),
        "attention-12": (
            *attention,
            {"BLOCKS": "12"},
            lambda plain, peaks: 1.25 * peaks.get("attention", 2500),
        ),
        "whisper": (
            *xnnpack(MODELS / "whisper_encoder.py", "int8-dynamic"),
            {},
            lambda plain, peaks: 3000,
        ),
        "vit": (
            *xnnpack(MODELS / "vit.py", "int8", f"hf:{VIT}"),
            {},
            lambda plain, peaks: 1.3 * plain,
        ),
        "smollm2": (
            *xnnpack(lm, "int4", f"hf:{SMOLLM2}"),
            {"LM": SMOLLM2},
            lambda plain, peaks: 1.3 * plain,
        ),
        "llama": (
            half(lm, "bf16")[0],
            ["compare", llama, "--target", "bf16", "--steps", "8"],
            {"LM": str(llama)},
            lambda plain, peaks: 2.3 * LLAMA_MB,
        ),
        "fix": (half(FLAN_T5, "fp16")[0], fix, {}, lambda plain, peaks: 3000),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="of the workloads; by default all")
    names, peaks, is_met = parser.parse_args().names, {}, True
    print("| Work | Plain MB | numgap MB | Ratio | Goal MB | Plain s | numgap s |")
    print("|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as folder:
        for name, (plain, ours, environment, goal) in workloads(Path(folder)).items():
            if names and name not in names:
                continue
            if name == "llama":
                anonymous_peak([sys.executable, "-c", MAKE_LLAMA, environment["LM"]])
            environment |= {"NUMGAP_CACHE_DIR": f"{folder}/cache-{name}"}
            plain_seconds, plain_mb = anonymous_peak([sys.executable, *plain], **environment)
            command = [sys.executable, "-m", "numgap", *ours]
            seconds, peaks[name] = anonymous_peak(command, statuses=(0, 1), **environment)
            most = goal(plain_mb, peaks)
            is_met &= peaks[name] <= most
            print(
                f"| {name} | {plain_mb:,.0f} | {peaks[name]:,.0f} | {peaks[name] / plain_mb:.2f} "
                f"| {most:,.0f} | {plain_seconds:.0f} | {seconds:.0f} |",
                flush=True,
            )
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
