"""Two huge channels of a gated product set the dynamic int8 scale of the output projection."""

import torch
import torch.nn.functional as F
from torch import nn

GAINS = torch.ones(64).index_fill(0, torch.tensor([9, 41]), 400.0)


class GatedMixer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.value = nn.Linear(width, 64, bias=False)
        self.gate = nn.Linear(width, 64)
        self.gains = nn.Parameter(GAINS.clone())
        self.out = nn.Linear(64, width, bias=False)
        with torch.no_grad():
            self.out.weight.div_(GAINS)

    def forward(self, x):
        gated = F.rms_norm(self.value(x) * F.silu(self.gate(x)), (64,), self.gains)
        return self.out(gated)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 32)
        self.norm = nn.LayerNorm(32)
        self.mixer = GatedMixer(32)
        self.final = nn.LayerNorm(32)
        self.head = nn.Linear(32, 50)

    def forward(self, tokens):
        x = self.embed(tokens)
        x = x + self.mixer(self.norm(x))
        return self.head(self.final(x))


def build():
    torch.manual_seed(0)
    model = Decoder()
    nn.init.normal_(model.embed.weight, std=0.3)
    return model.eval(), (torch.randint(50, (2, 12)),)
