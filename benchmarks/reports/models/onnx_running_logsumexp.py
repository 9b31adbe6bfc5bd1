"""A sequence scorer normalizes each sharp score by the scores up to it."""

import torch
from torch import nn


class Prefix(nn.Module):
    def forward(self, scores):
        return scores - torch.logcumsumexp(scores, dim=1)


class MaskedPrefix(nn.Module):
    def forward(self, scores):
        later = torch.ones(12, 12, dtype=torch.bool).triu(1)[..., None]
        return scores - scores[:, None].masked_fill(later, -1e9).logsumexp(2)


def build(healthy=False):
    torch.manual_seed(0)
    score = nn.Linear(16, 8)
    nn.init.normal_(score.weight, std=25.0)
    model = nn.Sequential(
        nn.Linear(10, 16),
        nn.Tanh(),
        score,
        MaskedPrefix() if healthy else Prefix(),
        nn.LayerNorm(8),
        nn.Linear(8, 4),
    )
    return model.eval(), (torch.randn(2, 12, 10),)
