"""Returns the greedy token, as an exported decoder step does. Two tokens tie in bfloat16."""
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 32000)
        self.head.weight.data *= 0.01
        self.head.bias.data.zero_()
        self.head.bias.data[30000:30002] = torch.tensor([20.0, 20.05])

    def forward(self, x):
        return self.head(x).argmax(-1)


def build():
    torch.manual_seed(0)
    return Net().eval(), (torch.randn(8, 4),)
