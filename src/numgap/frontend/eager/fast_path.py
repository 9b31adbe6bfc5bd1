"""The fast path of torch's attention layers, which eager mode takes and export does not."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from numgap.frontend.eager.module_calls import wrap_forward
from numgap.frontend.eager.runner import plain_attention, run_eager
from numgap.frontend.export.exporter import copy_model
from numgap.ir.inputs import Inputs

_LAYERS = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)


def attention_layers(model: nn.Module) -> list[str]:
    """The paths of the outermost modules that may take the fast path."""
    paths: list[str] = []
    for path, module in model.named_modules() if torch.backends.mha.get_fastpath_enabled() else ():
        is_inner = any(not outer or path.startswith(f"{outer}.") for outer in paths)
        if isinstance(module, _LAYERS) and not module.training and not is_inner:
            paths.append(path)
    return paths


def run_without_fast_path(
    model: nn.Module, samples: Sequence[Inputs], layer: str
) -> list[list[Any]]:
    """The eager outputs, with the fast path switched off in one layer."""
    private = copy_model(model, share_parameters=True)
    wrap_forward(private.get_submodule(layer), _plainly)
    return run_eager(private, samples)


def _plainly(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with plain_attention():
        return forward(*args, **kwargs)
