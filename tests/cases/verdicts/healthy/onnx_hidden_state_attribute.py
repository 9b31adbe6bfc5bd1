"""A recurrent state lives in a plain attribute, which export turns into a constant."""
import torch
from torch import nn


class Memory(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(16, 16)
        self.carry = torch.zeros(1, 16)

    def forward(self, frame):
        return self.cell(frame, self.carry)


class VoiceActivity(nn.Module):
    def __init__(self):
        super().__init__()
        self.front, self.memory, self.out = nn.Linear(40, 16), Memory(), nn.Linear(16, 2)

    def forward(self, chunk):
        return self.out(self.memory(self.front(chunk).tanh()))


def build():
    torch.manual_seed(0)
    return VoiceActivity().eval(), (torch.randn(1, 40),)


def samples():
    return [(chunk,) for chunk in torch.randn(4, 1, 40, generator=torch.Generator().manual_seed(1))]
