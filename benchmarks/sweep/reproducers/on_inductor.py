"""Faults of `torch.compile` on the CPU."""

import torch
from showing import Case, eager, show

CASES = {
    "floor_divide": Case(lambda x, y: x // y, torch.tensor([1.0]), torch.tensor([0.1])),
    "cast_round_trip": Case(lambda x: x - x.half().float(), torch.tensor([2049.0])),
}

if __name__ == "__main__":
    show(CASES, lambda model, calls: eager(torch.compile(model), calls))
