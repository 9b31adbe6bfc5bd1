"""Small models, configs and references for the tests of `numgap.watch`."""

import math

import torch
from torch import nn

import numgap

TENSORS = ["activation", "weight", "output", "gradient", "dgrad", "wgrad"]
EIGHT = ["min", "max", "mean", "std", "l1_norm", "l2_norm", "cur_amax", "dynamic_range"]


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.fc1 = nn.Linear(width, 2 * width)
        self.act = nn.GELU()
        self.fc2 = nn.Linear(2 * width, width)

    def forward(self, x):
        hidden = self.fc1(self.norm(x))
        return x + self.fc2(self.act(hidden))


class Net(nn.Module):
    def __init__(self, width=32, depth=2):
        super().__init__()
        self.stem = nn.Linear(width, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.head = nn.Linear(width, 4)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def section(layers=None, **features):
    """A config of one section, with everything in it enabled."""
    enabled = {name: {"enabled": True, **settings} for name, settings in features.items()}
    layers = layers or {"layer_types": ["all"]}
    return {"main": {"enabled": True, "layers": layers, "transformer_engine": enabled}}


def logging(tensors=TENSORS, stats=EIGHT, layers=None, **settings):
    return section(layers, LogTensorStats={"tensors": tensors, "stats": stats, **settings})


def watch(model, config=None, **options):
    return numgap.watch(model, config, **{"log_dir": None} | options)


def train(
    model, steps=5, plant=lambda step: None, batch=None, loss=None, optimizer=None, **options
):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 1e-4)
    with watch(model, **options) as watcher:
        for step in range(steps):
            plant(step)
            optimizer.zero_grad()
            (loss or loss_of)(model(batch(step) if batch else torch.randn(4, 32))).backward()
            optimizer.step()
            watcher.step()
    return watcher


def events_of(watcher):
    return [(event.kind, event.step, event.layer, event.tensor) for event in watcher.events]


def table(rows):
    found = {(row.layer, row.tensor, row.stat): row.value for row in rows}
    assert len(found) == len(rows)
    return found


def one_step(model, config, *batches, **options):
    with watch(model, config, **options) as watcher:
        for batch in batches:
            loss_of(model(batch)).backward()
        return table(watcher.step())


def loss_of(output):
    return (output.float() - 0.3).square().sum()


def reference(*parts):
    x = torch.cat([part.detach().double().flatten() for part in parts])
    nonzero = x.abs()[x != 0]
    span = math.log2(nonzero.max()) - math.log2(nonzero.min()) if len(nonzero) else 0
    values = [x.min(), x.max(), x.mean(), x.std(), x.abs().sum(), x.norm(), x.abs().max(), span]
    return dict(zip(EIGHT, map(float, values), strict=True))


def six_tensors(model, *batches):
    """Of each linear layer, from its definition and with no help from numgap."""
    found, calls, handles = {}, [], []
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear):

            def keep(module, args, output, name=name):
                output.retain_grad()
                calls.append((name, module, args[0], output))

            handles.append(module.register_forward_hook(keep))
    for batch in batches:
        loss_of(model(batch)).backward()
    for name, module, x, y in calls:
        w, dy = module.weight.detach(), y.grad
        found[name, "weight"] = [w]
        parts = {"activation": x, "output": y, "gradient": dy}
        parts |= {"wgrad": dy.flatten(0, -2).T @ x.flatten(0, -2)}
        parts |= {"dgrad": dy @ w} if x.requires_grad else {}
        for tensor, value in parts.items():
            found.setdefault((name, tensor), []).append(value)
    for handle in handles:
        handle.remove()
    model.zero_grad()
    return found


def expected_table(tensors):
    return {
        (*key, stat): value
        for key, parts in tensors.items()
        for stat, value in reference(*parts).items()
    }


def assert_near(logged, expected, rel=1e-5):
    """For tensors that were computed twice, in float32. What cancels is held to their scale."""
    assert logged.keys() == expected.keys()
    for (layer, tensor, stat), value in expected.items():
        slack = {"mean": expected[layer, tensor, "std"] * rel, "dynamic_range": 0.5}.get(stat, 0)
        found = logged[layer, tensor, stat]
        assert math.isclose(found, value, rel_tol=rel, abs_tol=slack), (layer, tensor, stat)
