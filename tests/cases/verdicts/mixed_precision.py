"""A model that ships in mixed precision: wo stays in float32, as in transformers' T5."""
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.wi, self.wo = nn.Linear(8, 8).half(), nn.Linear(8, 8)

    def forward(self, x):
        h = self.wo(self.wi(x).to(self.wo.weight.dtype))
        return (h / h.abs().amax()).half()


def build():
    torch.manual_seed(0)
    model = Net().eval()
    model.wo.weight.data *= 1e5
    return model, (torch.randn(4, 8).half() * 4,)
