"""What a command prints, and what `print` gives for its result."""

import itertools
import re

import pytest
import torch
from support import CASES, ROOT, Composed, line_of
from torch import nn

import numgap
from numgap.cli.program import app
from numgap.pipeline import progress
from numgap.results.stored.any_folder import open_stored


class Norm(nn.Module):
    def forward(self, x):
        x = x * 400
        power = x.pow(2).mean(-1, keepdim=True)
        return x * torch.rsqrt(power + 1e-6)


def with_another_overflow(m, x):
    y = (x * 20).exp().log()
    return torch.cat([*(norm(x + n) for n, norm in enumerate(m.norms)), y])


def test_one_line_that_overflows_in_many_layers_is_one_finding_on_the_screen():
    model = Composed(with_another_overflow, norms=nn.ModuleList(Norm() for _ in range(12)))
    result = numgap.compare(model, torch.linspace(-1, 1, 64).view(4, 16), target="fp16")
    assert sum(finding.is_urgent for finding in result.findings) == 13
    screen = str(result)
    assert "2 places overflow, one repeated in 12 layers" in screen.splitlines()[0]
    rows = re.findall(r"^ *(\d+) +-?\d+% +(.+?) +overflow +test_screen.py:(\d+)$", screen, re.M)
    lines = {line_of(Norm.forward, "x.pow"), line_of(with_another_overflow, ".exp")}
    assert sorted(int(line) for *_, line in rows) == sorted(lines)
    assert sum(module.endswith(" and 11 more") for _, module, _ in rows) == 1
    # These are the numbers that `repro --finding` takes.
    for number, module, _ in rows:
        assert module.split()[0] == (result.findings[int(number) - 1].module or "(root)")
    assert len(screen.splitlines()) < 40


def test_a_line_that_overflows_in_every_layer_is_verified_in_all_of_them():
    def chained(m, x):
        return torch.stack([norm(x) for norm in m.norms]).prod(0)

    model = Composed(chained, norms=nn.ModuleList(Norm() for _ in range(3)))
    result = numgap.compare(model, torch.linspace(1, 2, 64).view(4, 16), target="fp16")
    assert result.findings[0].verified and result.findings[0].replayed_snr_db > 40
    assert "Verified: undoing it, at all 3 sites of this line, gives" in str(result)


def in_a_loop(_, rows):
    total = rows[0]
    for row in rows[1:]:
        total = total + row
    return total


def test_a_line_that_rounds_on_each_turn_of_a_loop_is_one_finding_on_the_screen():
    rows = (torch.rand(8, 256) + 1).bfloat16().float()
    result = numgap.compare(Composed(in_a_loop), rows, target="bf16")
    [(share, count)] = re.findall(r"^1 +(\d+)% +\(root\), (\d) times ", str(result), re.M)
    assert int(count) == len(result.findings) > 3
    assert int(share) == round(100 * sum(finding.share for finding in result.findings))


def test_the_second_line_says_what_the_decibels_mean():
    torch.manual_seed(0)
    model, x = nn.Linear(16, 300).eval(), torch.randn(200, 16)
    with torch.no_grad():
        right, rounded = (
            model(x),
            nn.functional.linear(*(t.bfloat16() for t in (x, *model.parameters()))),
        )
    error = ((rounded - right).norm() / right.norm()).item()
    second = str(numgap.compare(model, x, target="bf16")).splitlines()[1]
    assert second == f"The error is {100 * error:.2g}% of the right values' size (RMS)."
    agreeing = (rounded.argmax(-1) == right.argmax(-1)).sum().item()
    second = str(numgap.compare(model, x, target="bf16", task="classify")).splitlines()[1]
    assert second.startswith(f"Top-1 agrees on {agreeing} of 200 predictions, and the KL")


@pytest.mark.parametrize("targets", ["fp16", "fp16,bf16"])
def test_python_prints_the_screen_of_the_command(targets, capfd, monkeypatch):
    monkeypatch.delenv("COLUMNS", raising=False)
    case = str(CASES / "fp16_rmsnorm_square.py")
    app(["compare", case, "--target", targets], standalone_mode=False)
    printed = capfd.readouterr().out
    result = numgap.compare(case, target=targets.split(",") if "," in targets else targets)
    assert printed.startswith(f"{result}\n") and "blocks.1.norm" in str(result)
    assert "\n" not in repr(result)


@pytest.mark.parametrize(
    ("command", "words"),
    [("fix", "REPAIRED"), ("inspect", " ms"), ("delegation", "delegate"), ("log", "FIRST NAN")],
)
def test_every_result_has_a_screen(command, words):
    result = open_stored(ROOT / "tests" / "stored" / f"{command}-format-1").result
    assert words in str(result) and "\n" in str(result)


def test_a_long_loop_says_now_and_then_how_long_it_still_needs(monkeypatch):
    monkeypatch.setattr(progress, "monotonic", itertools.count(0, 0.5).__next__)
    said = []
    assert list(progress.with_progress(range(400), 400, "Running", said.append)) == [*range(400)]
    assert said[0] == "Running: 1% done, about 3 min left"
    assert said[-1] == "Running: 99% done, about 2 s left" and len(said) == 99
