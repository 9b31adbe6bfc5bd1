"""A residual network, against a port in the style of Keras: channels last, batch norms folded."""

import torch
import torch.nn.functional as F
from slips import Holder, vary_norms
from torch import nn


class Block(nn.Module):
    def __init__(self, given, width, stride):
        super().__init__()
        self.conv1, self.bn1 = (
            nn.Conv2d(given, width, 3, stride, 1, bias=False),
            nn.BatchNorm2d(width),
        )
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)
        self.act = nn.SiLU()
        self.skip = nn.Conv2d(given, width, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        y = self.bn2(self.conv2(self.act(self.bn1(self.conv1(x)))))
        return torch.relu(y + self.skip(x))


class Network(nn.Module):
    def __init__(self, width, depth):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, width, 5, 1, 2), nn.ReLU())
        self.pool = nn.AvgPool2d(3, 2, 1)
        first = [Block(width, width, 1) for _ in range(depth)]
        self.blocks = nn.Sequential(*first, Block(width, 2 * width, 2))
        self.head = nn.Linear(2 * width, 10)

    def forward(self, x):
        return self.head(self.blocks(self.pool(self.stem(x))).mean((2, 3)))


def reference(draw):
    model = Network(draw.choice([6, 8, 12]), draw.randint(1, 3))
    for weight in (weight for weight in model.parameters() if weight.dim() > 1):
        nn.init.kaiming_normal_(weight)
    return vary_norms(model), (torch.randn(2, 3, draw.choice([16, 20]), draw.choice([16, 24])),)


class Conv(Holder):
    """A product of patches with a kernel that is stored by height, width, input and output."""

    def __init__(self, model, path, norm, slips):
        layer = model.get_submodule(path)
        self.places = places = [path, *filter(None, [norm])]
        kernel = slips.weight(model, f"{path}.weight", *places)
        if norm:
            gain, shift, mean, variance = (
                slips.weight(model, f"{norm}.{name}", *places)
                for name in ("weight", "bias", "running_mean", "running_var")
            )
            gain = gain / (variance + (1e-3 if slips.code("epsilon", *places) else 1e-5)).sqrt()
            kernel, bias = kernel * gain[:, None, None, None], shift - mean * gain
        else:
            bias = slips.weight(model, f"{path}.bias")
        if kernel.shape[-1] > 1 and slips.code("kernel flipped", *places):
            kernel = kernel.flip(2, 3)
        super().__init__(kernel=kernel.permute(2, 3, 1, 0), bias=bias)
        self.stride, self.slips = layer.stride[0], slips

    def forward(self, x):
        size, slips = len(self.kernel), self.slips
        before = after = size // 2
        if size > 1 and self.stride > 1 and slips.code("padding as in TensorFlow", *self.places):
            before, after = before - 1, after + 1
        mode = "replicate" if size > 1 and slips.code("padding mode", *self.places) else "constant"
        x = F.pad(x.movedim(3, 1), [before, after] * 2, mode).movedim(1, 3)
        patches = x.unfold(1, size, self.stride).unfold(2, size, self.stride)
        return torch.einsum("nhwcij,ijco->nhwo", patches, self.kernel) + self.bias


class Unit(nn.Module):
    def __init__(self, model, number, slips):
        super().__init__()
        self.at = at = f"blocks.{number}"
        self.a, self.b = (Conv(model, f"{at}.conv{n}", f"{at}.bn{n}", slips) for n in (1, 2))
        is_same = isinstance(model.blocks[number].skip, nn.Identity)
        self.shortcut = None if is_same else Conv(model, f"{at}.skip", None, slips)
        self.slips = slips

    def forward(self, x):
        slips, y = self.slips, self.a(x)
        y = self.b(F.hardswish(y) if slips.code("hardswish", f"{self.at}.act") else y * y.sigmoid())
        if slips.code("relu before the sum", self.at):
            y = y.clamp(min=0)
        if not (self.shortcut is None and slips.code("no residual", self.at)):
            y = y + (x if self.shortcut is None else self.shortcut(x))
        return y if slips.code("no last relu", self.at) else y.clamp(min=0)


class Port(Holder):
    def __init__(self, model, slips):
        weight, bias = (slips.weight(model, f"head.{name}") for name in ("weight", "bias"))
        super().__init__(dense=weight.T, dense_b=bias)
        self.first, self.slips = Conv(model, "stem.0", None, slips), slips
        self.units = nn.Sequential(*(Unit(model, n, slips) for n in range(len(model.blocks))))

    def forward(self, image):
        slips, x = self.slips, image.permute(0, 2, 3, 1)
        x = self.first(x.flip(3) if slips.code("BGR", "stem.0") else x)
        x = (F.leaky_relu(x, 0.2) if slips.code("leaky relu", "stem") else x.relu()).movedim(3, 1)
        counts = not slips.code("pool leaves out the padding", "pool")
        if slips.code("max pool", "pool"):
            x = F.max_pool2d(x, 3, 2, 1)
        else:
            x = F.avg_pool2d(x, 3, 2, 1, count_include_pad=counts)
        x = self.units(x.movedim(1, 3)).flatten(1, 2)
        x = x.sum(1) if slips.code("sum for mean", "") else x.mean(1)
        return x @ self.dense + self.dense_b
