"""Lets a port make chosen mistakes, and records the ones that it could make."""

from dataclasses import dataclass, field

import torch


@dataclass(frozen=True)
class Mistake:
    kind: str
    layer: int | None
    """None for one that the port's code makes in every layer."""
    part: str = ""


@dataclass
class Slips:
    """A port asks it at each place where it could go wrong. It is right unless one is `chosen`."""

    chosen: frozenset = frozenset()
    possible: dict = field(default_factory=dict)
    """For each mistake, the reference's modules in which a finding would be right."""

    def __deepcopy__(self, memo):
        return self

    def code(self, kind, *modules):
        """Whether the port makes this mistake here, which its code then makes in every layer."""
        return self._asked(Mistake(kind, None), modules)

    def weight(self, reference, path, *modules):
        """A copy of one of the reference's weights, or what a careless loader makes of it."""
        weight = reference.state_dict()[path].clone()
        module = path.rpartition(".")[0]
        numbers = [part for part in path.split(".") if part.isdecimal()]
        layer = int(numbers[0]) if numbers else 0

        def asked(kind):
            return self._asked(Mistake(kind, layer, path), modules or [module])

        if weight.dim() == 1:
            is_gain = "weight" in path or "var" in path
            return torch.full_like(weight, is_gain) if asked("not loaded") else weight
        random = torch.Generator().manual_seed(len(path))
        if asked("not loaded"):
            return torch.randn(weight.shape, generator=random) * weight.std()
        turned = weight.transpose(-1, -2)
        if min(weight.shape[-2:]) > 1 and asked("transposed"):
            return turned.reshape(weight.shape).clone()
        if asked("rows permuted"):
            return weight[torch.randperm(len(weight), generator=random)]
        other = path.replace(f".{layer}.", f".{layer - 1}.", 1)
        twin = reference.state_dict().get(other)
        if other != path and twin is not None and twin.shape == weight.shape:
            return twin.clone() if asked("another layer's") else weight
        return weight

    def _asked(self, mistake, modules):
        self.possible.setdefault(mistake, set()).update(modules)
        return mistake in self.chosen


def vary_norms(model):
    """Fresh norms have gains of 1 and no offsets, as no trained model has."""
    for name, tensor in model.state_dict().items():
        if tensor.dim() == 1 and tensor.is_floating_point():
            is_gain = name.endswith(("weight", "running_var"))
            tensor.uniform_(0.5, 1.5) if is_gain else tensor.normal_(0, 0.2)
    return model.eval()


class Holder(torch.nn.Module):
    """Keeps tensors as parameters, under the names that it is given."""

    def __init__(self, **tensors):
        super().__init__()
        for name, tensor in tensors.items():
            self.register_parameter(name, torch.nn.Parameter(tensor.contiguous()))
