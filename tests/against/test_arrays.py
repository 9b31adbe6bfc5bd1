"""Folders of arrays, as a port in another language would dump them."""

import hashlib
import re

import numpy
import pytest
import safetensors.numpy
import torch
from torch import nn

import numgap

TOKENS = torch.randint(40, (2, 7), generator=torch.Generator().manual_seed(0))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.down = nn.LayerNorm(12), nn.Linear(20, 12, bias=False)
        self.gate, self.up = (nn.Linear(12, 20, bias=False) for _ in range(2))

    def forward(self, x):
        y = self.norm(x)
        return x + self.down(nn.functional.silu(self.gate(y)) * self.up(y))


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(40, 12), Block(), Block(), Block(), nn.Linear(12, 5)).eval()


def ported(wrong=(), tokens=TOKENS):
    """The same in NumPy, with time first and the gate fused."""
    w = {name: weight.numpy() for name, weight in model().state_dict().items()}
    x = w["0.weight"][tokens.numpy().T]
    arrays = {"tokens": tokens.numpy(), "block0": x}
    for n in (1, 2, 3):
        y = (x - x.mean(-1, keepdims=True)) / numpy.sqrt(x.var(-1, keepdims=True) + 1e-5)
        fused = y @ numpy.concatenate([w[f"{n}.gate.weight"], w[f"{n}.up.weight"]]).T
        gate, up = numpy.split(fused, 2, -1)
        hidden = (numpy.maximum(gate, 0) if n in wrong else gate / (1 + numpy.exp(-gate))) * up
        x = x + hidden @ w[f"{n}.down.weight"].T
        arrays |= {
            f"norm{n}": y,
            f"fused{n}": fused.swapaxes(0, 1),
            f"mlp{n}": hidden,
            f"block{n}": x,
        }
    return arrays | {"result": x @ w["4.weight"].T + w["4.bias"]}


def dumped(folder, arrays):
    for name, array in arrays.items():
        numpy.save(folder / f"{hashlib.sha256(name.encode()).hexdigest()[:3]} {name}.npy", array)
    return folder


def compared(other):
    return numgap.compare(model(), TOKENS, against=other)


def test_a_right_dump_matches_in_each_kind_of_file(tmp_path):
    arrays = {name: numpy.ascontiguousarray(array) for name, array in ported().items()}
    arrays["scratch"] = numpy.random.default_rng(0).random((3, 3))
    numpy.savez(tmp_path / "all.npz", **arrays)
    safetensors.numpy.save_file(arrays, tmp_path / "all.safetensors")
    (tmp_path / "files").mkdir()
    for other in (dumped(tmp_path / "files", arrays), *tmp_path.glob("all.*")):
        result = compared(other)
        assert (result.verdict, result.matched.layers) == ("match", 10)
        assert any("scratch" in name for name in result.unmatched)


@pytest.mark.parametrize("kept", ["", "block"])
@pytest.mark.parametrize("wrong", [(2,), (1, 2, 3)])
def test_a_mistake_is_found_from_all_tensors_or_from_each_blocks(wrong, kept, tmp_path):
    arrays = {name: a for name, a in ported(wrong).items() if name.startswith((kept, "result"))}
    [finding] = compared(dumped(tmp_path, arrays)).findings
    assert finding.module == str(wrong[0]) and "relu in place of silu" in finding.explanation
    assert finding.other.names[0].endswith(f"{kept or 'mlp'}{wrong[0]}.npy")
    assert len(finding.repeats) == len(wrong) - 1


def test_a_difference_without_a_known_cause_gives_its_span(tmp_path):
    arrays = ported()
    spoiled = numpy.sin(arrays["block3"] * 1.3)
    weight, bias = (each.detach().numpy() for each in model()[4].parameters())
    kept = {"block1": arrays["block1"], "block3": spoiled, "result": spoiled @ weight.T + bias}
    [finding] = compared(dumped(tmp_path, kept)).findings
    assert finding.cause == "unknown"
    span = r"between the add in 1 \(... block1.npy there\) and the add in 3 \(... block3.npy there"
    assert re.search(span, finding.explanation)


def test_bfloat16_that_was_saved_as_float32_is_rounding(tmp_path):
    half = model().bfloat16()
    for name, layer in half.named_modules():
        layer.register_forward_hook(
            lambda _, __, y, name=name: numpy.save(tmp_path / f"x{name}.npy", y.float())
        )
    with torch.no_grad():
        half(TOKENS)
    assert compared(tmp_path).verdict == "precision"


def test_a_dump_without_the_output_is_inconclusive(tmp_path):
    arrays = {name: array for name, array in ported().items() if name.endswith(("0", "1"))}
    result = compared(dumped(tmp_path, arrays))
    assert result.verdict == "inconclusive" and "block1.npy" in result.unchecked[0]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({}, "has no arrays"),
        (ported(tokens=TOKENS.flip(1)), "Run both sides on the same inputs"),
        ({"noise": numpy.random.default_rng(0).normal(size=(2, 7, 12))}, "None of the other"),
    ],
)
def test_a_dump_of_something_else_is_refused(arrays, message, tmp_path):
    with pytest.raises(numgap.InputError, match=message):
        compared(dumped(tmp_path, arrays))
