"""`numgap fix --stay-quantized` beside its peers. A plain run of each file judges it on samples
that no search has seen.
"""

import argparse
import contextlib
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import peers
import timm
import torch
import transformers
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
from photographs import crops
from texts import chunks, sampled

import numgap
from numgap.repair.in_scheme import SchemeRepair
from numgap.repair.trials import Trials

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Output(torch.nn.Module):
    def __init__(self, lm, **options):
        super().__init__()
        self.lm, self.options = lm, options
        self.eval()

    def forward(self, tokens):
        return self.lm(input_ids=tokens, **self.options)[0]


class Table:
    def __init__(self, name, model, unseen, *, has_logits=True):
        self._name, self._unseen, self._has_logits = name, unseen, has_logits
        self._right = self._outputs(model)

    @torch.no_grad()
    def _outputs(self, run):
        return torch.cat([run(*inputs) for inputs in self._unseen]).flatten(0, -2)

    def row(self, method, run, size=None, note=""):
        """Returns the SNR, the number of agreeing predictions and the KL divergence."""
        right, seen = self._right, self._outputs(run)
        snr_db = 20 * (right.norm() / (seen - right).norm()).log10().item()
        agreeing = int((right.argmax(-1) == seen.argmax(-1)).sum())
        expected, given = right.log_softmax(-1), seen.log_softmax(-1)
        divergence = (expected.exp() * (expected - given)).sum(-1).mean().item()
        task = f"{agreeing} of {len(right)} | {divergence:.3f}" if self._has_logits else " | "
        megabytes = f"{size / 1e6:.2f}" if size else ""
        print(
            f"| {self._name} | {method} | {snr_db:.1f} | {task} | {megabytes} | {note} |",
            flush=True,
        )
        return snr_db, agreeing, divergence

    def fixed(self, method, model, samples, *, with_stock=True, **options):
        """Returns the rows of the unchanged and the repaired file, and the repair."""
        rows, attempt = [], Trials.attempt

        def after_judging_stock(trials, changes):
            if with_stock and not rows:
                program = trials.files(trials.first)["model.pte"].read_bytes()
                rows.append(self.row("Stock", peers.on_executorch(program), len(program)))
            return attempt(trials, changes)

        with (
            tempfile.TemporaryDirectory() as out,
            patch.object(Trials, "attempt", after_judging_stock),
            timed(Trials, "attempt") as building,
            timed(SchemeRepair, "reach") as reaching,
        ):
            how = {"target": "xnnpack", "samples": samples, "stay_quantized": True, "out": out}
            repair = numgap.fix(model, samples[0], **how, **options)
            program = Path(out, "model.pte").read_bytes()
        self.seconds = sum(reaching) - sum(building)
        note = f"search {self.seconds:.0f} s, {repair.builds} builds"
        rows.append(self.row(method, peers.on_executorch(program), len(program), note))
        return *rows, repair


@contextlib.contextmanager
def timed(owner, name):
    """Lists the processor's seconds in each call of a method."""
    seconds, original = [], getattr(owner, name)

    def wrapper(*arguments):
        start = time.process_time()
        try:
            return original(*arguments)
        finally:
            seconds.append(time.process_time() - start)

    with patch.object(owner, name, wrapper):
        yield seconds


def vision(name, seed):
    model, calibration = timm.create_model(name, pretrained=True).eval(), crops(32, seed)
    table = Table(name.partition(".")[0], model, crops(96, seed + 1))
    how = {"quantize": "int8", "task": "classify", "calibration": calibration, "max_growth": 5}
    stock, ours, repair = table.fixed("numgap", model, calibration[:4], **how)
    layers = numgap.apply_recipe(repair.recipe, model, calibration[0], calibration=calibration)
    nodes = [
        n for n in layers.graph.nodes if str(n.target).startswith(("aten.conv", "aten.linear"))
    ]
    is_static = all("dequantize_per_tensor.default" in str(n.args[0].target) for n in nodes)
    is_small = repair.after_bytes <= 1.05 * repair.before_bytes
    return table, model, calibration, stock, ours, is_static and is_small


def mobilenet(options):
    table, model, calibration, _, ours, holds = vision(
        "mobilenetv3_small_100.lamb_in1k", options.seed
    )
    for method, drop in (
        {"NNCF": None, "NNCF's accuracy control": 0.1}.items() if options.peers else ()
    ):
        run, note = peers.nncf_int8(model, calibration, max_drop=drop)
        holds &= ours[2] < table.row(method, run, note=note)[2]
    return holds and ours[1] >= 70 and ours[2] <= 0.12


def minilm(options):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = Output(transformers.AutoModel.from_pretrained(name, attn_implementation="eager"))
    texts = chunks(transformers.AutoTokenizer.from_pretrained(name), 64, 32)
    calibration, table = texts[:32], Table("MiniLM", model, texts[32:], has_logits=False)
    config = xnnpack.get_symmetric_quantization_config(is_per_channel=True)
    quantizer = xnnpack.XNNPACKQuantizer().set_operator_type(torch.ops.aten.linear.default, config)
    how = {"quantizer": quantizer, "calibration": calibration}
    _, ours, _ = table.fixed("numgap", model, calibration[:4], **how)
    if options.peers:
        run, note = peers.nncf_int8(model, calibration, is_transformer=True)
        table.row("NNCF with SmoothQuant", run, note=note)
    return ours[0] >= 20


def language(name):
    lm = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    model, calibration = Output(lm, use_cache=False), sampled(lm, 40, 64)
    unseen = chunks(transformers.AutoTokenizer.from_pretrained(name), 24, 64)
    how = {"quantize": "int4", "task": "generate", "calibration": calibration}
    return Table(name.rpartition("/")[2], model, unseen), model, calibration, how


def smollm(options):
    table, model, calibration, how = language(SMOLLM)
    stock, ours, repair = table.fixed("numgap", model, calibration[:1], **how)
    holds = ours[2] <= 0.35 * stock[2] and table.seconds <= 180 and repair.builds == 2
    # A tenth of the linear layers' bytes. The file also holds the embedding, in float32.
    embedding = model.lm.get_input_embeddings().weight.nbytes
    how["max_growth"] = 10 * (1 - embedding / repair.before_bytes)
    wider, _ = table.fixed("numgap, 10% more", model, calibration[:1], with_stock=False, **how)
    if options.peers:
        holds &= ours[2] <= 0.45 * table.row("HQQ", *peers.hqq_int4(model, calibration[0]))[2]
        awq = peers.nncf_awq(model, calibration)
        holds &= ours[2] < table.row("NNCF's AWQ with scale estimation", awq, note="in PyTorch")[2]
    return holds and wider[2] <= 0.25 * stock[2]


def efficientnet(options):
    """Neither this model nor the next was run while numgap was developed."""
    *_, stock, ours, holds = vision("efficientnet_b0.ra_in1k", options.seed)
    return holds and ours[2] <= stock[2] / 2


def pythia(options):
    table, model, calibration, how = language("EleutherAI/pythia-70m")
    stock, ours, _ = table.fixed("numgap", model, calibration[:1], **how)
    return ours[2] <= stock[2] / 2


def main():
    parts = {part.__name__: part for part in (mobilenet, minilm, smollm, efficientnet, pythia)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--seed", type=int, default=100, help="numgap was tuned on lower ones")
    parser.add_argument("--peers", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    print("| Model | Method | SNR (dB) | Top-1 | KL | MB | Note |\n" + "|---" * 7 + "|")
    return int(not all([parts[name](options) for name in options.parts]))  # noqa: C419


if __name__ == "__main__":
    sys.exit(main())
