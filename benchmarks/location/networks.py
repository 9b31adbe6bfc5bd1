"""Seeded models of six families. Every operator that can get a fault is a module of its own."""

import random

import torch
from torch import nn

TOKENS = 16


class Scale(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        return x * self.factor


class Swap(nn.Module):
    def __init__(self, first, second):
        super().__init__()
        self.first, self.second = first, second

    def forward(self, x):
        return x.transpose(self.first, self.second)


class Cumsum(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.dim = dim

    def forward(self, x):
        return x.cumsum(self.dim)


class Average(nn.Module):
    def __init__(self, shape, decay):
        super().__init__()
        self.decay = decay
        self.register_buffer("mean", torch.zeros(shape))

    def forward(self, x):
        mean = self.mean * self.decay + x
        self.mean.copy_(mean)
        return mean


class Delay(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.register_buffer("last", torch.zeros(shape))

    def forward(self, x):
        mixed = x - self.last.sin()
        self.last.copy_(x.tanh())
        return mixed


class Residual(nn.Module):
    def __init__(self, *layers, after=None):
        super().__init__()
        self.body, self.after = nn.Sequential(*layers), after or nn.Identity()

    def forward(self, x):
        return self.after(x + self.body(x))


class Branches(nn.Module):
    def __init__(self, *branches):
        super().__init__()
        self.branches = nn.ModuleList(branches)

    def forward(self, x):
        return torch.cat([branch(x) for branch in self.branches], 1)


class Gated(nn.Module):
    def __init__(self, value, gate):
        super().__init__()
        self.value, self.gate = value, gate

    def forward(self, x):
        return self.value(x) * self.gate(x)


class Attention(nn.Module):
    def __init__(self, width, heads, scale):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.heads, self.scale, self.softmax = heads, Scale(scale), nn.Softmax(-1)

    def forward(self, x):
        layers = (self.query, self.key, self.value)
        q, k, v = (layer(x).unflatten(-1, (self.heads, -1)).transpose(1, 2) for layer in layers)
        weights = self.softmax(self.scale(q @ k.transpose(2, 3)))
        return self.out((weights @ v).transpose(1, 2).flatten(2))


class Twice(nn.Module):
    def __init__(self, block, between):
        super().__init__()
        self.block, self.between = block, between

    def forward(self, x):
        return self.block(self.between(self.block(x)))


class Heads(nn.Module):
    def __init__(self, trunk, scores, *others):
        super().__init__()
        self.trunk, self.scores, self.others = trunk, scores, nn.ModuleList(others)

    def forward(self, x):
        hidden = self.trunk(x)
        scores = self.scores(hidden)
        return scores, scores.argmax(-1), *(head(hidden) for head in self.others)


class Designer:
    """Each family returns the model and the shape of its input."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.width = self.random.choice([16, 32, 48, 64])
        self.channels = self.random.choice([6, 8, 12, 16])
        self.tokens = (self.random.choice([1, 2]), TOKENS, self.width)
        self.image = (1, 3, *[self.random.choice([8, 12, 16])] * 2)

    def residual(self):
        c = self.channels
        blocks = [
            Residual(
                *self._conv(c, c, groups=self.random.choice([1, 1, c])),
                self._activation(),
                *self._conv(c, c),
                after=self._activation(),
            )
            for _ in range(self.random.randint(2, 3))
        ]
        stem = [*self._conv(3, c), self._activation()]
        return nn.Sequential(*stem, *blocks, *self._classifier(c)), self.image

    def branching(self):
        c = self.channels
        wide = Branches(
            nn.Sequential(nn.Conv2d(c, c, 1), self._activation()),
            nn.Sequential(*self._conv(c, c), self._activation()),
            nn.Sequential(nn.MaxPool2d(3, 1, 1), nn.Conv2d(c, c, 1), self._scale()),
        )
        gate = nn.Sequential(nn.Conv2d(3 * c, c, 1), self.random.choice([nn.Sigmoid, nn.Tanh])())
        gated = Gated(nn.Sequential(*self._conv(3 * c, c), Swap(2, 3)), gate)
        stem = [*self._conv(3, c), self._activation()]
        return nn.Sequential(*stem, wide, gated, *self._classifier(c)), self.image

    def attention(self):
        heads, blocks = self.random.choice([2, 4]), []
        for _ in range(self.random.randint(1, 2)):
            attention = Attention(self.width, heads, self.random.uniform(0.3, 0.9))
            blocks += [Residual(self._norm(), attention), self._mlp()]
        return nn.Sequential(*blocks, self._norm(), self._linear(10)), self.tokens

    def shared(self):
        first, last = self._linear(TOKENS), self._linear(TOKENS)
        last.weight = first.weight
        mixing = [first, Swap(1, 2), nn.Linear(TOKENS, self.width), self._activation()]
        twice = Twice(self._mlp(), nn.Sequential(Cumsum(1), self._scale()))
        return nn.Sequential(*mixing, twice, last, nn.Softmax(1)), self.tokens

    def stateful(self):
        memories = [Average(self.tokens, self.random.uniform(0.3, 0.9)), Delay(self.tokens)]
        self.random.shuffle(memories)
        layers = [self._linear(), self._activation(), memories[0], self._mlp(), memories[1]]
        return nn.Sequential(*layers, self._mlp(), self._linear(10)), self.tokens

    def multi_output(self):
        trunk = nn.Sequential(self._linear(), self._activation(), self._mlp())
        scores = nn.Sequential(self._linear(10), nn.Softmax(-1))
        boxes = nn.Sequential(self._linear(TOKENS), Swap(1, 2), self._activation(), self._scale())
        totals = nn.Sequential(self._norm(), self._linear(4), Cumsum(1))
        return Heads(trunk, scores, boxes, totals), self.tokens

    def _activation(self):
        uniform = self.random.uniform
        choices = [nn.ReLU(), nn.ReLU(), nn.GELU(), nn.Tanh(), nn.Sigmoid(), nn.Hardswish()]
        choices += [nn.LeakyReLU(uniform(0.05, 0.3)), nn.Hardtanh(-0.5, uniform(0.3, 0.9))]
        return self.random.choice(choices)

    def _scale(self):
        return Scale(self.random.uniform(0.3, 0.9))

    def _linear(self, outputs=None):
        return nn.Linear(self.width, outputs or self.width, bias=self.random.random() < 0.8)

    def _norm(self):
        return _trained(nn.LayerNorm(self.width, eps=self.random.choice([1e-5, 1e-3])))

    def _mlp(self):
        hidden = self.width * self.random.choice([1, 2, 4])
        layers = [self._linear(hidden), self._activation(), nn.Linear(hidden, self.width)]
        return Residual(self._norm(), *layers)

    def _conv(self, inputs, outputs, groups=1):
        size, has_norm = self.random.choice([3, 3, 5]), self.random.random() < 0.3
        conv = nn.Conv2d(inputs, outputs, size, padding=size // 2, groups=groups, bias=not has_norm)
        return [conv, _trained(nn.BatchNorm2d(outputs))] if has_norm else [conv]

    def _classifier(self, channels):
        side = self.image[-1] // 4
        return [nn.AvgPool2d(4), nn.Flatten(), nn.Linear(channels * side * side, 10)]


def _trained(norm):
    for tensor in (*norm.parameters(), *norm.buffers()):
        if tensor.is_floating_point():
            tensor.data += 0.4 * torch.rand_like(tensor) - 0.2
    return norm


FAMILIES = ("residual", "branching", "attention", "shared", "stateful", "multi_output")


def generate(family, seed):
    """The model, and the inputs of three calls."""
    torch.manual_seed(seed)
    model, shape = getattr(Designer(seed), family)()
    for layer in model.modules():
        # PyTorch's initial weights let the signal fade, layer by layer.
        if isinstance(layer, nn.Linear | nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
    return model.eval(), [(torch.randn(shape),) for _ in range(3)]
