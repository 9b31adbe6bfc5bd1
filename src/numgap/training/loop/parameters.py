"""A model's parameters under the names of its layers, and samples of their elements."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor, nn

from numgap.numerics.statistics.passes import Pending, finish, start_extremes
from numgap.numerics.statistics.summary import Summary
from numgap.training import shards
from numgap.training.layers import Layer, plain_path

K = TypeVar("K")

_RUN = 32
SAMPLE_SIZE = 128 * _RUN


@dataclass(frozen=True, eq=False)
class NamedParameter:
    layer: str
    name: str
    tensor: nn.Parameter

    def label(self, role: str) -> str:
        """Returns `grad` for the gradient of a weight, and `grad.bias` for that of a bias."""
        return role if self.name == "weight" else f"{role}.{self.name}"

    @property
    def path(self) -> str:
        return f"{self.layer}.{self.name}".lstrip(".")


class ModelParameters:
    def __init__(self, models: Sequence[nn.Module], layers: Sequence[Layer]) -> None:
        self.models, self._layers = models, layers
        self._known: dict[int, NamedParameter] = {}
        self._foreign: set[int] = set()

    def current(self) -> list[NamedParameter]:
        """Looks them up anew, since loading or sharding a model can replace them."""
        names: dict[int, tuple[str, str]] = {}
        for layer in self._layers:
            for name, tensor in () if layer.host else layer.state(of_children=False):
                names.setdefault(id(tensor), (layer.name, name))
            # `fc1_weight` is the weight of the layer `fc1`.
            has_own_name = "weight" in layer.weight_name and not isinstance(
                layer.module, nn.Embedding
            )
            if layer.host and layer.expert is None and has_own_name:
                names[id(layer.module._parameters.get(layer.weight_name))] = layer.name, "weight"
        self._known = {
            id(p): NamedParameter(*(names.get(id(p)) or plain_path(model, path)), p)
            for model in self.models
            for path, p in model.named_parameters()
        }
        return list(self._known.values())

    def known(self) -> Iterable[NamedParameter]:
        """Returns them as they were last looked up."""
        return self._known.values()

    def among(self, tensors: Iterable[Tensor]) -> list[NamedParameter]:
        """Returns those of the tensors that are the model's, in the model's order."""
        keys = set(map(id, tensors))
        if not keys <= self._known.keys() | self._foreign:
            self.current()
            self._foreign = keys - self._known.keys()
        return [parameter for key, parameter in self._known.items() if key in keys]

    def layer_of(self, key: int | None) -> str:
        """Returns the layer of the parameter with this id, or the root's empty name."""
        return next((p.layer for p in self.current() if id(p.tensor) == key), "")

    def of_optimizer(self, optimizer: Any) -> list[NamedParameter]:
        return self.among(p for group in optimizer.param_groups for p in group["params"])


def local_values(tensor: Any) -> Tensor | None:
    """Returns this rank's elements, or None if there are none that can be read."""
    if not isinstance(tensor, Tensor) or nn.parameter.is_lazy(tensor):
        return None
    values = shards.readable(shards.local_part(tensor)[0])
    return None if values is None or not values.numel() else values


def extremes_of(tensors: Mapping[K, Tensor]) -> dict[K, Pending]:
    parts = ((key, local_values(tensor)) for key, tensor in tensors.items())
    return {key: start_extremes(values) for key, values in parts if values is not None}


def finished(pendings: Mapping[K, Pending]) -> dict[K, Summary]:
    return dict(zip(pendings, finish(list(pendings.values())), strict=True))


def sample_of(values: Tensor) -> Tensor:
    """Returns a copy of all the elements of a small tensor, or of short runs all over a large one.

    Tensors of one shape and layout give the same elements.
    """
    values = values.detach()
    if not values.is_contiguous():
        order = sorted(range(values.dim()), key=values.stride, reverse=True)
        values = values.permute(order).contiguous()
    if (count := values.numel()) <= SAMPLE_SIZE:
        return values.flatten().clone()
    runs = SAMPLE_SIZE // _RUN
    return values.as_strided((runs, _RUN), ((count - _RUN) // (runs - 1), 1)).clone().view(-1)
