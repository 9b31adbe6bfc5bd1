"""A model's layers, by the names that its user knows."""

from __future__ import annotations

import functools
import inspect
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from numgap.results.training.rows import role_of
from numgap.training.matrices import HeldMatrix, product_weights
from numgap.training.vocabulary import OF_OPTIMIZER

_WRAPPED = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_ATTENTION = re.compile("Attention|Attn|MHA")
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
        is_weight = role_of(name) in ("weight", "wgrad", *OF_OPTIMIZER)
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
    host: nn.Module | None = None
    """The module that runs this product in its own code, without calling a module for it."""
    weight_name: str = "weight"
    expert: int | None = None
    """Its place in a weight that holds one matrix for each expert."""

    @property
    def has_gemms(self) -> bool:
        return self.layout is not None

    @functools.cached_property
    def is_standard(self) -> bool:
        """Whether it is a linear layer or a convolution of a known class, and so nothing else."""
        return self.has_gemms and _layout(self.module) is not None

    @property
    def is_attention(self) -> bool:
        kind = type(self.module)
        names = getattr(getattr(inspect.unwrap(kind.forward), "__code__", None), "co_names", ())
        is_named = any(_ATTENTION.search(each.__name__) for each in kind.__mro__)
        calls_one = bool({"scaled_dot_product_attention", "softmax"} & {*names})
        return self.host is None and not self.is_standard and (is_named or calls_one)

    def weight(self) -> Tensor | None:
        """Returns the weight of its GEMMs as it is now, unless reading it would compute it."""
        held = self.module._parameters.get(
            self.weight_name, vars(self.module).get(self.weight_name)
        )
        return held if isinstance(held, Tensor) else None

    def gemm_weights(self) -> list[Tensor]:
        """Returns the parameters that this weight is, or is computed from."""
        if self.weight_name in self.module._parameters or not self.has_gemms:
            return [weight] if self.has_gemms and (weight := self.weight()) is not None else []
        own = self.state(of_children=False)
        return [x for name, x in own if "weight" in name and x.dim() > 1 and x[0].numel() > 1]

    def weights(self) -> dict[str, Tensor]:
        """Returns the weights as they are now.

        It reads no parametrized one, since that would compute it.
        """
        if (weight := self.weight()) is not None:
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
            is_used = key == "parametrizations" or hides_projections(self.module)
            if child is not None and (of_children or is_data or is_used):
                yield from child.named_parameters(key)
                yield from child.named_buffers(key)


def layers_of(models: Sequence[nn.Module], *, takes_given_names: bool = True) -> list[Layer]:
    """Transformer Engine's layers can be given a `name`, which then is their `engine_name`."""
    seen: set[int] = set()
    found = (_descend(model, "", "model", seen, takes_given_names) for model in models)
    return [layer for layers in found for layer in layers]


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


def plain_path(model: nn.Module, parameter: str) -> tuple[str, str]:
    """Splits a parameter's path into its module's and its own name, without wrappers' parts."""
    *parts, name = parameter.split(".")
    parts = parts[isinstance(model, _DATA_PARALLEL) :]
    return ".".join(part for part in parts if part not in _WRAPPED), name


def _own_state(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    held = (*module._parameters.items(), *module._buffers.items())
    return ((name, tensor) for name, tensor in held if tensor is not None)


def _unwrapped(module: nn.Module) -> nn.Module:
    keys = ["module"] if isinstance(module, _DATA_PARALLEL) else _WRAPPED & module._modules.keys()
    return next((_unwrapped(module.get_submodule(key)) for key in keys), module)


def _is_callable(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward or "forward" in vars(module)


def _descend(
    module: nn.Module, name: str, engine_name: str, seen: set[int], takes_given_names: bool
) -> Iterator[Layer]:
    module = _unwrapped(module)
    if id(module) in seen or isinstance(module, torch.jit.ScriptModule):
        return
    seen.add(id(module))
    children = dict(module.named_children())
    if _is_callable(module):
        given, layout = vars(module).get("name"), _layout(module)
        matrices = {} if layout else product_weights(module)
        if takes_given_names and matrices and given and isinstance(given, str):
            engine_name = given
        if [*matrices] == ["weight"] and matrices["weight"].weight.dim() == 2 and not children:
            layout, matrices = GemmAxes(), {}
        yield Layer(name, engine_name, module, type(module).__mro__, layout)
        yield from _hosted(module, matrices, name, engine_name)
    if hides_projections(module):
        yield from _projections(module, name, engine_name)  # type: ignore[arg-type]
        del children["out_proj"]
    children.pop("parametrizations", None)
    for key, child in children.items():
        # Under pipeline parallelism each rank numbers its list from 0.
        number = getattr(child, "layer_number", key) if isinstance(module, nn.ModuleList) else key
        yield from _descend(
            child, _joined(name, key), f"{engine_name}.{number}", seen, takes_given_names
        )


def _hosted(
    host: nn.Module, matrices: dict[str, HeldMatrix], name: str, engine_name: str
) -> Iterator[Layer]:
    for key, (holder, weight_name, weight) in matrices.items():
        for expert in [None] if weight.dim() == 2 else range(len(weight)):
            own = key if expert is None else f"{key}.gemm_{expert}".removeprefix("weight.")
            names = _joined(name, own), f"{engine_name}.{own}"
            yield Layer(*names, holder, nn.Linear.__mro__, GemmAxes(), host, weight_name, expert)


def _layout(module: nn.Module) -> GemmAxes | None:
    if isinstance(module, nn.Linear):
        return GemmAxes()
    if isinstance(module, _ConvNd):
        return GemmAxes(-1 - len(module.kernel_size), 0 if module.transposed else 1)
    # Hugging Face's linear layer with a transposed weight.
    if any(kind.__name__ == "Conv1D" for kind in type(module).__mro__) and hasattr(module, "nf"):
        return GemmAxes(weight_axis=0)
    return None


def hides_projections(module: nn.Module) -> bool:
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
