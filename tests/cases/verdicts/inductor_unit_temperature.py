"""Inductor drops a division by 1.0, so a later write to the result changes the logits too."""

import torch
import torch.nn.functional as F
from torch import nn


@torch.compiler.disable
def penalize(scores, history):
    for row, tokens in enumerate(history.tolist()):
        scores[row, tokens] -= 2.0


class Decoder(nn.Module):
    def __init__(self, temperature):
        super().__init__()
        self.temperature = temperature
        self.embed = nn.Embedding(40, 16)
        self.hidden = nn.Linear(16, 32)
        self.head = nn.Linear(32, 40)

    def forward(self, history):
        x = F.gelu(self.hidden(self.embed(history).mean(1)))
        logits = self.head(x)
        scores = logits / self.temperature
        penalize(scores, history)
        return scores.softmax(-1), logits.log_softmax(-1)


def build():
    torch.manual_seed(0)
    return Decoder(temperature=1.0).eval(), (torch.randint(40, (2, 6)),)
