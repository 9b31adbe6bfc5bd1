"""Makes a model and its port from a seed, and scores what numgap says of them."""

import random
from dataclasses import dataclass

import convolutional
import encoder
import experts
import recurrent
import torch
from slips import Slips

import numgap

FAMILIES = {each.__name__: each for each in (encoder, convolutional, recurrent, experts)}
# A mistake counts if it takes the output this far from the right port's, in float32.
_VISIBLE_DB = 90.0


@dataclass
class Trial:
    family: str
    seed: int
    dtype: str
    kind: str | None
    """None for a right port."""
    effect_db: float
    """The SNR of the port's output in float32."""
    rounding_db: float
    """That of the right port in this format."""
    verdict: str
    is_first: bool
    """The first finding is a fault in a right module, with a line on both sides."""
    is_explained: bool
    faults: int
    text: str


def run(family, seed, dtype, *, is_right):
    draw, code = random.Random(f"{family} {seed}"), FAMILIES[family]
    torch.manual_seed(seed)
    model, inputs = code.reference(draw)
    slips = Slips()
    port, mistake = code.Port(model, slips), None
    right = _output(model, inputs)
    effect = _snr(right, _output(port, inputs, as_port=True), inputs)
    rounded = _output(code.Port(model, slips).to(dtype), inputs, as_port=True)
    while not is_right and (mistake is None or effect > _VISIBLE_DB):
        # Half are in the code and half in the weights, and each kind is as likely as another.
        in_code = draw.random() < 0.5
        pool = [each for each in slips.possible if (each.layer is None) == in_code]
        kind = draw.choice(sorted({each.kind for each in pool}))
        mistake = draw.choice([each for each in pool if each.kind == kind])
        port = code.Port(model, Slips(frozenset([mistake])))
        effect = _snr(right, _output(port, inputs, as_port=True), inputs)
    result = numgap.compare(model, inputs, against=port.to(dtype))
    first = next(iter(result.findings), None)
    modules = slips.possible.get(mistake, ())
    is_placed = first is not None and first.fault and bool(first.lines and first.other.lines)
    return Trial(
        family,
        seed,
        str(dtype).removeprefix("torch."),
        mistake and mistake.kind,
        effect,
        _snr(right, rounded, inputs),
        result.verdict,
        is_placed and any(_is_within(first.module, module) for module in modules),
        is_placed and first.cause != "unknown",
        sum(finding.fault for finding in result.findings),
        " | ".join([mistake.part if mistake else "", *map(_described, result.findings[:3])]),
    )


def _described(finding):
    return f"{finding.share:.0%} {finding.module}: {finding.explanation}"


def _is_within(path, module):
    return path == module or (bool(module) and path.startswith(f"{module}."))


@torch.no_grad()
def _output(model, inputs, as_port=False):
    if isinstance(inputs, dict) and not as_port:
        return model(**inputs)[0]
    dtype, given = (
        next(model.parameters()).dtype,
        inputs.values() if isinstance(inputs, dict) else inputs,
    )
    return model(*(t.to(dtype) if t.is_floating_point() else t for t in given)).float()


def _snr(right, seen, inputs):
    if isinstance(inputs, dict):
        right, seen = (tensor[inputs["attention_mask"].bool()] for tensor in (right, seen))
    return (20 * (right.norm() / (seen - right).norm()).log10()).nan_to_num(-99, 999).item()
