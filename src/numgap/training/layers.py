"""A model's layers, by the names that its user knows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from numgap.training.vocabulary import role_of

_WRAPPED = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_DATA_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)


@dataclass(frozen=True)
class GemmAxes:
    """The axes that the forward GEMM sums over."""

    data_axis: int = -1
    weight_axis: int = -1

    def as_matrix(self, name: str, tensor: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """Returns the tensor as a linear layer's [rows, features] matrix, and the inverse
        function.
        """
        is_weight = role_of(name) in ("weight", "wgrad")
        axis = self.weight_axis if is_weight else self.data_axis
        moved = torch.atleast_1d(tensor).movedim(axis, -1)
        shape = (len(moved), -1) if is_weight and moved.dim() > 1 else (-1, moved.shape[-1])
        return (
            moved.reshape(shape),
            lambda matrix: matrix.reshape(moved.shape).movedim(-1, axis).reshape(tensor.shape),
        )


@dataclass(frozen=True, eq=False)
class Layer:
    name: str
    engine_name: str
    """What Transformer Engine would call it."""
    module: nn.Module
    classes: Sequence[type]
    layout: GemmAxes | None = None
    host: nn.MultiheadAttention | None = None
    """The attention module that runs this projection without calling a module for it."""
    weight_name: str = "weight"

    @property
    def has_gemms(self) -> bool:
        return self.layout is not None

    def weights(self) -> dict[str, Tensor]:
        """Returns the weights as they are now.

        It reads no parametrized one, since that would compute it.
        """
        held = vars(self.module) | self.module._parameters
        if isinstance(weight := held.get(self.weight_name), Tensor):
            return {"weight": weight}
        if self.has_gemms:
            return {}
        own = self.module._parameters.items()
        return {f"weight.{name}": p for name, p in own if p is not None and "bias" not in name}

    def state(self, *, of_children: bool) -> Iterator[tuple[str, Tensor]]:
        """Yields the parameters and buffers that its own code uses."""
        yield from _own_state(self.module)
        for key, child in self.module._modules.items():
            is_data = isinstance(child, nn.ParameterList | nn.ParameterDict)
            is_used = key == "parametrizations" or _hides_projections(self.module)
            if child is not None and (of_children or is_data or is_used):
                yield from child.named_parameters(key)
                yield from child.named_buffers(key)


def layers_of(models: Sequence[nn.Module]) -> list[Layer]:
    seen: set[int] = set()
    return [layer for model in models for layer in _descend(model, "", "model", seen)]


def blocks_of(models: Sequence[nn.Module]) -> dict[nn.Module, bool]:
    """Maps the repeated blocks, such as a transformer's, to True, and the modules in them
    to False.
    """
    found: dict[nn.Module, bool] = {}
    for module in (module for model in models for module in model.modules()):
        if module in found or not isinstance(module, nn.ModuleList | nn.Sequential | nn.ModuleDict):
            continue
        blocks = [_unwrapped(child) for child in module.children() if child._modules]
        kinds = Counter(map(type, blocks))
        for block in (block for block in blocks if kinds[type(block)] > 1 and _is_callable(block)):
            found |= dict.fromkeys(block.modules(), False) | {block: True}
    return found


def _own_state(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    held = (*module._parameters.items(), *module._buffers.items())
    return ((name, tensor) for name, tensor in held if tensor is not None)


def _unwrapped(module: nn.Module) -> nn.Module:
    keys = ["module"] if isinstance(module, _DATA_PARALLEL) else _WRAPPED & module._modules.keys()
    return next((_unwrapped(module.get_submodule(key)) for key in keys), module)


def _is_callable(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward or "forward" in vars(module)


def _descend(module: nn.Module, name: str, engine_name: str, seen: set[int]) -> Iterator[Layer]:
    module = _unwrapped(module)
    if id(module) in seen or isinstance(module, torch.jit.ScriptModule):
        return
    seen.add(id(module))
    children = dict(module.named_children())
    if _is_callable(module):
        yield Layer(name, engine_name, module, type(module).__mro__, _layout(module))
    if _hides_projections(module):
        yield from _projections(module, name, engine_name)  # type: ignore[arg-type]
        del children["out_proj"]
    children.pop("parametrizations", None)
    for key, child in children.items():
        # Under pipeline parallelism each rank numbers its list from 0.
        number = getattr(child, "layer_number", key) if isinstance(module, nn.ModuleList) else key
        yield from _descend(child, _joined(name, key), f"{engine_name}.{number}", seen)


def _layout(module: nn.Module) -> GemmAxes | None:
    if isinstance(module, nn.Linear):
        return GemmAxes()
    if isinstance(module, _ConvNd):
        return GemmAxes(-1 - len(module.kernel_size), 0 if module.transposed else 1)
    # Hugging Face's linear layer with a transposed weight.
    if any(kind.__name__ == "Conv1D" for kind in type(module).__mro__) and hasattr(module, "nf"):
        return GemmAxes(weight_axis=0)
    return None


def _hides_projections(module: nn.Module) -> bool:
    return type(module).forward is nn.MultiheadAttention.forward


def _projections(host: nn.MultiheadAttention, name: str, engine_name: str) -> Iterator[Layer]:
    inputs = ["in_proj"] if host._qkv_same_embed_dim else ["q_proj", "k_proj", "v_proj"]
    places = [
        *((key, host, f"{key}_weight") for key in inputs),
        ("out_proj", host.out_proj, "weight"),
    ]
    for key, module, weight in places:
        names = _joined(name, key), f"{engine_name}.{key}"
        yield Layer(*names, module, nn.Linear.__mro__, GemmAxes(), host, weight)


def _joined(parent: str, child: str) -> str:
    return f"{parent}.{child}" if parent else child
