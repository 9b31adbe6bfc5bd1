"""A vocoder's source turns a pitch track, in whole hertz, into harmonics for a small filter."""

import torch
from torch import nn


class Source(nn.Module):
    def __init__(self, healthy):
        super().__init__()
        self.healthy = healthy
        self.register_buffer("harmonics", torch.arange(1.0, 7.0)[:, None])

    def forward(self, pitch):
        hertz = pitch.repeat_interleave(200, -1) * self.harmonics
        if self.healthy:
            return (hertz.double().cumsum(-1) * (torch.pi / 4000)).sin().to(hertz.dtype)
        phase = (hertz * (torch.pi / 4000)).cumsum(-1)
        return phase.sin()


def build(healthy=False):
    torch.manual_seed(0)
    model = nn.Sequential(
        Source(healthy),
        nn.Conv1d(6, 8, 5),
        nn.LeakyReLU(0.1),
        nn.Conv1d(8, 1, 5, bias=False),
        nn.Tanh(),
    )
    return model.eval(), (torch.randint(150, 300, (1, 1, 80)),)
