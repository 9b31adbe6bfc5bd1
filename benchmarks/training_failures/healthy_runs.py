"""Healthy runs of five kinds of model, with a warm-up and a loss scaler."""

import math

import torch
from torch import nn
from torch.nn import functional as F

VOCABULARY = 64


class Encoder(nn.Module):
    def __init__(self, norm_first):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, 32), nn.Linear(32, VOCABULARY)
        layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True, norm_first=norm_first)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1])
        return self.head(self.encoder(self.embedding(tokens), mask))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.GRU(2, 24, batch_first=True), nn.Linear(24, 1)

    def forward(self, x):
        return self.head(self.rnn(x)[0][:, -1])


class Adapted(nn.Module):
    """A frozen layer with an adapter that starts at zero."""

    def __init__(self):
        super().__init__()
        self.base = nn.Linear(16, 16).requires_grad_(False)
        self.down, self.up = nn.Linear(16, 4, bias=False), nn.Linear(4, 16, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return F.gelu(self.base(x) + self.up(self.down(x)))


def language(seed):
    model = Encoder(norm_first=seed % 2 == 0)

    def loss():
        steps = torch.randint(1, 4, (8, 1)) * torch.arange(int(torch.randint(4, 24, ())))
        tokens = (torch.randint(VOCABULARY, (8, 1)) + steps) % VOCABULARY
        return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())

    return model, loss


def vision(seed):
    layers = nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 4)
    model, shapes = nn.Sequential(*layers), torch.randn(4, 1, 8, 8)

    def loss():
        labels = torch.randint(4, (4,))
        return F.cross_entropy(model(shapes[labels] + 1.5 * torch.randn(4, 1, 8, 8)), labels)

    return model, loss


def heavy_tails(seed):
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 1))

    def loss():
        x = torch.randn(32, 8).exp()
        return F.mse_loss(model(x).float(), 20 * x[:, :2].sum(-1, keepdim=True))

    return model, loss


def series(seed):
    model = Recurrent()

    def loss():
        x = torch.rand(16, 6, 2)
        return F.mse_loss(model(x).float(), x.prod(-1).sum(-1, keepdim=True))

    return model, loss


def adapters(seed):
    model, teacher = nn.Sequential(Adapted(), Adapted(), Adapted()), torch.randn(16, 16) / 4

    def loss():
        x = torch.randn(16, 16)
        return F.mse_loss(model(x).float(), F.gelu(x @ teacher))

    return model, loss


KINDS = (language, vision, heavy_tails, series, adapters)


def train(seed, steps, watching):
    """Returns the watcher, and each step's loss."""
    torch.manual_seed(seed)
    model, loss_of = KINDS[seed % len(KINDS)](seed // len(KINDS))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    is_sgd = seed % 4 == 3
    optimizer = torch.optim.SGD(trained, 0.03, 0.9) if is_sgd else torch.optim.AdamW(trained, 5e-3)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda n: min(n / 30 + 1e-8, 0.5 + 0.5 * math.cos(math.pi * n / steps))
    )
    scaler, losses = torch.amp.GradScaler("cpu", 2.0**20, growth_interval=25), []
    with watching(model) as watcher:
        for _ in range(steps):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = loss_of()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            if is_sgd or seed % 2:
                nn.utils.clip_grad_norm_(trained, 1.0)
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
            watcher.step()
            losses.append(loss.item())
    return watcher, losses
