"""The size of a 5,000-operator model's report, and how soon it responds in Chromium."""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import numgap

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from browsing import chromium, opened

MOST_BYTES, MOST_SECONDS = 5e6, 2.0
PAINTED = "new Promise(done => requestAnimationFrame(() => setTimeout(done)))"


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up = nn.LayerNorm(width), nn.Linear(width, 2 * width)
        self.gate, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        hidden = self.norm(x)
        hidden = self.up(hidden).tanh() * self.gate(hidden).sigmoid()
        return x + 0.1 * self.down(hidden).sin()


class Flat(nn.Module):
    """The worst case for a layout by module."""

    def __init__(self, operators):
        super().__init__()
        self.rounds = operators // 4

    def forward(self, x):
        for _ in range(self.rounds):
            x = x + 0.01 * x.sin().tanh()
        return x


def seconds_until(page, action, selector):
    start = time.perf_counter()
    action()
    page.wait_for_selector(selector, state="attached")
    page.evaluate(PAINTED)
    return time.perf_counter() - start


def visit(browser, report):
    """From the start of loading to a painted first screen, and then each step of a reader."""
    with opened(browser, report) as page:
        page.wait_for_selector(".detail h2")
        page.evaluate(PAINTED)
        times = {"open": page.evaluate("performance.now()") / 1000}
        steps = {
            "graph": ("j3", ".box[aria-current]"),
            "error": ("2", "line.cursor"),
            "source": ("4", ".listing [aria-current]"),
            "sites": ("5", "tr[aria-current=true]"),
            "search": ("/s", "#match-0"),
        }
        for name, (keys, selector) in steps.items():
            times[name] = seconds_until(page, lambda k=keys: page.keyboard.type(k), selector)
        return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--operators", type=int, default=5000)
    parser.add_argument("--out", type=Path, help="keep the runs in this folder")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    models = {
        "blocks": nn.Sequential(*(Block(64) for _ in range(arguments.operators // 10))),
        "flat": Flat(arguments.operators),
    }
    print("| model | sites | MB | write | open | graph | error | source | sites | search |")
    print("|---" * 10 + "|")
    failures = 0
    with tempfile.TemporaryDirectory() as scratch, chromium() as browser:
        for name, model in models.items():
            folder = (arguments.out or Path(scratch)) / name
            result = numgap.compare(model.eval(), torch.randn(16, 64), target="fp16", out=folder)
            start = time.perf_counter()
            report = numgap.report(folder)
            times = {"write": time.perf_counter() - start}
            visits = [visit(browser, report) for _ in range(5)]
            times |= {step: statistics.median(v[step] for v in visits) for step in visits[0]}
            size = report.stat().st_size
            cells = [name, len(result.sites), f"{size / 1e6:.2f}"]
            print("|", " | ".join([*map(str, cells), *(f"{t:.2f}" for t in times.values())]), "|")
            failures += size > MOST_BYTES or max(times[step] for step in visits[0]) > MOST_SECONDS
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
