"""Lets a model that is quantized or in half precision serve as the reference."""

from __future__ import annotations

import torch

from numgap.frontend.eager.subclass_calls import subclass_weights
from numgap.frontend.export.exporter import copy_model
from numgap.ir.raw_trace import RawTrace, Rounding
from numgap.numerics.float_formats import LOW_PRECISION, format_name
from numgap.targets.against.quantized_weights import quantized_weight


class CoarseReference:
    """What the model's own weights have lost is no fault of the other side."""

    def __init__(self, model: torch.nn.Module) -> None:
        formats = {weight.dtype for weight in model.parameters()}
        self._precision = next((format_name(f) for f in LOW_PRECISION[::-1] if f in formats), None)
        self._rounding: Rounding | None = None
        self.model = copy_model(model, share_parameters=True) if subclass_weights(model) else model
        """The model with its weights dequantized."""
        for path, weight in subclass_weights(self.model).items():
            value = quantized_weight(path, weight)
            assert value and value.rounding and value.tensor is not None
            owner, _, name = path.rpartition(".")
            dense = torch.nn.Parameter(value.tensor.to(weight.dtype), requires_grad=False)
            setattr(self.model.get_submodule(owner), name, dense)
            if self._rounding is None or value.rounding.bits < self._rounding.bits:
                self._rounding = value.rounding

    @property
    def notes(self) -> list[str]:
        text = "The model is quantized, so the reference has its weights and does not round more."
        return [text] if self._rounding else []

    def allow_for(self, trace: RawTrace) -> None:
        """Marks the other side's values as if they were in the model's formats."""
        for value in trace.values if self._precision else ():
            value.precision = value.precision or self._precision
        for value in trace.values if self._rounding else ():
            assert self._rounding is not None
            for weight in (each.original for each in value.inputs if each.is_constant):
                is_finer = weight.rounding is None or weight.rounding.bits > self._rounding.bits
                if is_finer and weight.tensor is not None and weight.tensor.dim() > 1:
                    weight.rounding = self._rounding
