"""One step of a speech LSTM, on the states of a long utterance in which two cells keep growing."""

import torch
from torch import nn


class Step(nn.Module):
    def __init__(self, healthy):
        super().__init__()
        self.healthy = healthy
        self.front = nn.Sequential(nn.Linear(10, 16), nn.ReLU())
        self.gates, self.head = nn.Linear(16, 64), nn.Linear(16, 8)
        self.gates.bias.data.view(4, 16)[:3, :2] = torch.tensor([[4.0], [9.0], [4.0]])
        self.gates.bias.data[33] = -4

    def forward(self, frame, cell):
        write, keep, value, show = self.gates(self.front(frame)).chunk(4, -1)
        news = write.sigmoid() * value.tanh()
        if self.healthy:
            cell = (keep.sigmoid() * cell + news).clamp(-3, 3)
        else:
            cell = keep.sigmoid() * cell + news
        return self.head(show.sigmoid() * cell.tanh()), cell


@torch.no_grad()
def build(healthy=False):
    torch.manual_seed(0)
    model, frames, cells = Step(healthy).eval(), torch.randn(300, 10), [torch.zeros(16)]
    for frame in frames[:-1]:
        cells.append(model(frame, cells[-1])[1])
    return model, (frames, torch.stack(cells))
