"""What each layer gets in eager PyTorch, and the size of a fault against the layer's noise."""

import copy
import math

import torch
from torch import nn

_FUSED = nn.BatchNorm2d | nn.ReLU | nn.Hardtanh


def _rms(tensor):
    return tensor.double().square().mean().sqrt().item()


def rounded(tensor, scale, zero_point=0):
    return ((tensor / scale).round().add(zero_point).clamp(-128, 127) - zero_point) * scale


class Layer:
    def __init__(self, path, module, scheme):
        self.path, self.module, self.scheme = path, module, scheme
        self.inputs = []
        self.followers = []
        """Layers that a runtime may fuse with it, which can hide its errors."""

    def run(self, module=None, prepare=torch.Tensor.double, dtype=torch.float64):
        layers = copy.deepcopy([module or self.module, *self.followers])
        chain = nn.Sequential(*layers).to(dtype)
        return torch.cat([chain(prepare(x).clone()).flatten() for x in self.inputs]).double()

    def noise_floor(self):
        """What a correct kernel loses, as an RMS."""
        exact = self.run()
        if self.scheme == "int8":
            return (exact.max().clamp(min=0) - exact.min().clamp(max=0)).item() / 255 / 12**0.5
        if self.scheme == "int8-dynamic" and isinstance(self.module, nn.Linear | nn.Conv2d):
            noisy = self.run(prepare=lambda x: rounded(x, x.abs().max() / 127).double())
            return _rms(noisy - exact)
        own = _rms(self.run(prepare=torch.Tensor.float, dtype=torch.float32) - exact)
        return math.hypot(own, torch.finfo(torch.float32).eps * _rms(exact))

    def size_of(self, wrong):
        """In noise floors. `wrong` is a module to take this one's place, or the wrong results."""
        results = self.run(wrong) if isinstance(wrong, nn.Module) else wrong
        return _rms(results - self.run()) / (self.noise_floor() or math.inf)


@torch.no_grad()
def layers_of(model, samples, scheme):
    """The leaves that run and take one float tensor."""
    running, layers, makers = copy.deepcopy(model), {}, {}

    def before(layer, arguments):
        if len(arguments) == 1 and arguments[0].is_floating_point():
            layer.inputs.append(arguments[0].clone())

    def after(layer, arguments, output):
        _, chain = makers.get(id(arguments[0]), (None, [])) if arguments else (None, [])
        if isinstance(layer.module, nn.Identity | nn.Dropout):
            return
        chain = chain if isinstance(layer.module, _FUSED) else []
        for earlier in chain:
            earlier.followers += [] if layer.module in earlier.followers else [layer.module]
        makers[id(output)] = output, [*chain, layer]

    for path, module in running.named_modules():
        if not list(module.children()):
            layers[path] = layer = Layer(path, model.get_submodule(path), scheme)
            module.register_forward_pre_hook(lambda _, given, own=layer: before(own, given))
            module.register_forward_hook(lambda _, given, out, own=layer: after(own, given, out))
    for sample in samples:
        running(*sample)
    return [layer for layer in layers.values() if layer.inputs]
