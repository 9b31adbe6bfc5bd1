"""What an entry of the catalogue is made of, and how many entries become one model."""

import copy
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

Style = Callable[[Tensor], Tensor]
"""Makes one sample's values of standard normal ones. Further samples cost no build."""

ORDINARY: tuple[Style, ...] = (lambda t: t,) * 3
# The last has zeros, ties and exact halves.
VARIED: tuple[Style, ...] = (
    lambda t: t,
    lambda t: t * 1e-3,
    lambda t: t * 30,
    lambda t: (t * 4).round() / 2 + 0.0,
)


@dataclass(frozen=True)
class Input:
    draw: Callable[[Style], Tensor]

    def then(self, change: Callable[[Tensor], Tensor]) -> "Input":
        return Input(lambda style: change(self.draw(style)))


def normal(*shape: int) -> Input:
    return Input(lambda style: style(torch.randn(shape)))


def positive(*shape: int) -> Input:
    return normal(*shape).then(lambda t: t.abs() + t.abs().mean() / 50)


def within(low: float, high: float, *shape: int) -> Input:
    return Input(lambda style: torch.empty(shape).uniform_(low, high))


def integers(low: int, high: int, *shape: int, dtype: torch.dtype = torch.int64) -> Input:
    return Input(lambda style: torch.randint(low, high, shape, dtype=dtype))


def flags(*shape: int) -> Input:
    return Input(lambda style: torch.rand(shape) < 0.5)


def channels_last(*shape: int) -> Input:
    return normal(*shape).then(lambda t: t.contiguous(memory_format=torch.channels_last))


def weight(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape))


class Entry:
    """`function` gets `parts` in order. Layers, weights and plain tensors belong to the entry."""

    def __init__(self, name: str, function: Callable, *parts: Input | nn.Module | Tensor) -> None:
        if isinstance(function, nn.Module):
            function, parts = lambda layer, *inputs: layer(*inputs), (function, *parts)
        self.name, self.function, self.parts = name, function, parts
        self.inputs = [part for part in parts if isinstance(part, Input)]

    @property
    def has_weights(self) -> bool:
        layers = (part for part in self.parts if isinstance(part, nn.Module))
        weights = (*self.parts, *(each for layer in layers for each in layer.parameters()))
        return any(isinstance(each, nn.Parameter) and each.dim() > 1 for each in weights)


class _Instance(nn.Module):
    def __init__(self, entry: Entry) -> None:
        super().__init__()
        self.entry = entry
        for number, part in enumerate(copy.deepcopy(entry.parts)):
            if isinstance(part, nn.Parameter | nn.Module):
                setattr(self, f"part{number}", part)
            elif isinstance(part, Tensor):
                self.register_buffer(f"part{number}", part)
        with torch.no_grad():
            for name, tensor in (*self.named_parameters(), *self.named_buffers()):
                if name.endswith("running_var"):
                    tensor.uniform_(0.3, 2)
                elif isinstance(tensor, nn.Parameter) or name.endswith("running_mean"):
                    tensor.normal_(0, tensor[0].numel() ** -0.5 if tensor.dim() > 1 else 0.7)

    def forward(self, *inputs: Tensor) -> Tensor:
        given, arguments = list(inputs), []
        for number, part in enumerate(self.entry.parts):
            is_input = isinstance(part, Input)
            arguments.append(given.pop(0) if is_input else getattr(self, f"part{number}"))
        return self.entry.function(*arguments)


class Batch(nn.Module):
    """Each entry is a submodule with its own inputs and one output, the same in any batch."""

    def __init__(self, entries: Sequence[Entry], styles: Sequence[Style], seed: int) -> None:
        super().__init__()
        samples: list[list[Tensor]] = [[] for _ in styles]
        for entry in entries:
            torch.manual_seed(zlib.crc32(entry.name.encode()) + seed)
            self.add_module(entry.name, _Instance(entry))
            for sample, style in zip(samples, styles, strict=True):
                sample += [each.draw(style) for each in entry.inputs]
        # In a closure, so that nothing takes them for the model's own tensors.
        self.samples = lambda: [tuple(sample) for sample in samples]
        self.eval()

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs, start = [], 0
        for instance in self.children():
            end = start + len(instance.entry.inputs)
            outputs.append(instance(*inputs[start:end]))
            start = end
        return tuple(outputs)
