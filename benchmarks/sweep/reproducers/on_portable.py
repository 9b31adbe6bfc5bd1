"""Faults of ExecuTorch's own kernels and of its handling of buffers."""

import torch
from executorch_steps import run
from showing import Case, show

IMAGE = torch.arange(12.0).view(1, 3, 2, 2).contiguous(memory_format=torch.channels_last)


def accumulated(total, x):
    total.add_(x)
    return total * 2


def delayed(older, newer, x):
    result = older + x
    older.copy_(newer)
    newer.copy_(x)
    return result


CASES = {
    "integer_remainder": Case(torch.remainder, torch.tensor([-7, 7]), torch.tensor([3, -3])),
    "channels_last_flip": Case(lambda x: x.flip(3), IMAGE),
    "initial_state": Case(accumulated, torch.ones(2), layers=[torch.full((2,), 5.0)]),
    "buffer_to_buffer": Case(
        delayed, torch.ones(2), layers=[torch.zeros(2), torch.zeros(2)], calls=3
    ),
}

if __name__ == "__main__":
    show(CASES, run, "executorch")
