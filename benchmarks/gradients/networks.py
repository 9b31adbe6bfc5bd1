"""The seeded models that faults are planted in. All are in training mode."""

import torch
from functions import SLIPS, Custom
from torch import nn
from torch.utils.checkpoint import checkpoint

ACTIVATIONS = (nn.GELU, nn.SiLU, nn.ReLU, nn.Tanh)


class Mlp(nn.Module):
    def __init__(self, width, activation):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width, bias=False)
        self.activation = activation

    def forward(self, x):
        return self.down(self.activation(self.up(x)))


class Block(nn.Module):
    def __init__(self, width, activation, dropout, inner):
        super().__init__()
        self.norm, self.mlp = nn.LayerNorm(width), Mlp(width, activation)
        self.inner, self.drop = inner, nn.Dropout(dropout)

    def forward(self, x):
        return x + self.drop(self.inner(self.mlp(self.norm(x))))


class Attention(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.layer = nn.MultiheadAttention(width, 2, dropout, batch_first=True)

    def forward(self, x):
        return self.layer(x, x, x, need_weights=False)[0]


class Convolution(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.convolution, self.norm = nn.Conv1d(width, width, 3, padding=1), nn.BatchNorm1d(width)

    def forward(self, x):
        return self.norm(self.convolution(x.mT)).relu_().mT


class Recurrent(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layer = nn.GRU(width, width, batch_first=True)

    def forward(self, x):
        return self.layer(x)[0]


class Stack(nn.Module):
    """A language model with tied weights."""

    def __init__(self, width, blocks, recomputes):
        super().__init__()
        self.embedding, self.blocks = nn.Embedding(32, width), nn.ModuleList(blocks)
        self.head, self.recomputes = nn.Linear(width, 32, bias=False), recomputes
        self.head.weight = self.embedding.weight
        nn.init.normal_(self.head.weight, std=0.4)

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.recomputes else block(x)
        return self.head(x)


def mean_loss(logits):
    return -logits.log_softmax(-1)[..., 0].mean()


def network(random, kinds, *, is_varied=True):
    """Returns a model with a block for each kind of inner layer, its input, and a loss or None.

    Without `is_varied` all models have the same sizes, so that Inductor can reuse its kernels.
    """
    torch.manual_seed(random.randrange(2**31))
    width = random.choice((16, 24, 48)) if is_varied else 16
    dropout = random.choice((0.0, 0.1))
    activation = random.choice(ACTIVATIONS if is_varied else ACTIVATIONS[:1])
    layers = {
        "attention": lambda: Attention(width, dropout),
        "convolution": lambda: Convolution(width),
        "recurrent": lambda: Recurrent(width),
        "none": nn.Identity,
    }
    inner = [Custom(kind, width) if kind in SLIPS else layers[kind]() for kind in kinds]
    blocks = [Block(width, activation(), dropout, layer) for layer in inner]
    model = Stack(width, blocks, is_varied and random.random() < 0.25)
    tokens = torch.randint(32, (4, random.choice((5, 9)) if is_varied else 6))
    return model, tokens, random.choice((None, mean_loss))
