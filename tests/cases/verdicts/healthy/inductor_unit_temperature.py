"""The healthy twin of inductor_unit_temperature."""

import torch
import torch.nn.functional as F
from torch import nn


@torch.compiler.disable
def penalize(scores, history):
    scores = scores.clone()
    for row, tokens in enumerate(history.tolist()):
        scores[row, tokens] -= 2.0
    return scores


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
        scores = penalize(scores, history)
        return scores.softmax(-1), logits.log_softmax(-1)


def build():
    torch.manual_seed(0)
    return Decoder(temperature=1.0).eval(), (torch.randint(40, (2, 6)),)
