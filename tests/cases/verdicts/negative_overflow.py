"""One result of wo is -70400, so -inf in float16, and a clamp like T5's hides it."""
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.wo = nn.Linear(64, 16, bias=False)

    def forward(self, x, h):
        h = h + self.wo(x)
        if h.dtype == torch.float16:
            h = h.clamp(-64504, 64504)
        return h.float() * torch.rsqrt(h.float().pow(2).mean(-1, keepdim=True))


def build():
    torch.manual_seed(0)
    model, x = Net().eval(), torch.randn(4, 64) * 3000
    model.wo.weight.data[0] = -x[0] / x[0].square().sum() * 70400
    return model, (x, torch.randn(4, 16) * 3000)
