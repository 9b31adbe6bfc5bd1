"""The tensors that a search has chosen, as a simulation and as a recipe's changes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from numgap.ir.graph import Adjust, Op, Ref, Values
from numgap.ir.store import keep
from numgap.numerics.layer_weights import RoundedWeight, migrated
from numgap.repair.fitting.channels import ChannelGroup, along
from numgap.repair.fitting.layers import WeightedLayer
from numgap.repair.fitting.tensors import RoundedActivation, SharedRange
from numgap.results.recipe import Action, Address, Change


@dataclass(frozen=True)
class Fit:
    scales: Mapping[ChannelGroup, Tensor] = field(default_factory=dict)
    ranges: Mapping[SharedRange, tuple[float, float]] = field(default_factory=dict)
    """Of the tensors after their division by the scales, as are `weights`."""
    weights: Mapping[WeightedLayer, RoundedWeight] = field(default_factory=dict)
    with_feedback: frozenset[WeightedLayer] = frozenset()
    """The layers whose integers are not the nearest ones, and must be stored."""
    widened: frozenset[WeightedLayer] = frozenset()
    shifts: Mapping[WeightedLayer, Tensor] = field(default_factory=dict)
    """What is added to each layer's bias, before the division."""

    @property
    def added_bytes(self) -> int:
        """An estimate, for the multiplications that the scales need."""
        return sum(group.added_bytes for group in self.scales)

    def scales_of(self, layer: WeightedLayer) -> tuple[Tensor | None, Tensor | None]:
        """The scales of its input and of its result."""
        inputs = next((s for group, s in self.scales.items() if layer in group.readers), None)
        outputs = next((s for group, s in self.scales.items() if layer in group.writers), None)
        return inputs, outputs

    def divided(self, tensor: RoundedActivation) -> Tensor:
        """What the tensor is divided by, shaped to broadcast."""
        if tensor.group is None or tensor.group not in self.scales:
            return torch.ones(())
        return along(self.scales[tensor.group], tensor.group.dims[tensor.name])

    def simulated(self, tensors: Mapping[str, RoundedActivation]) -> Adjust:
        """The adjustment under which the unchanged graph gives the repaired model's values."""
        fitted = {layer.weight_qdq: layer for layer in self.weights}
        shifts = {layer.op: along(shift, layer.dim) for layer, shift in self.shifts.items()}
        fixed = {op: r.qparams(*ends) for r, ends in self.ranges.items() for op in r.pairs}
        freed = {name for group in self.scales for name in group.freed}
        weights: dict[Op, Tensor] = {}

        def adjust(call: int, op: Op, value: Any, _: Values) -> Any:
            if op.qdq is None or op.name in freed or not value.numel():
                return value + shifts[op] if op in shifts else value
            if op.is_constant:
                if op not in weights:
                    own = self._weight(fitted[op]) if op in fitted else op.qdq.apply(value)
                    weights[op] = keep(own)
                return weights[op]
            tensor = tensors[op.inputs[0]]
            scales = self.divided(tensor)
            if (qparams := fixed.get(op)) is not None:
                return qparams.dequantize(qparams.quantize(value / scales)) * scales
            return (op.qdq.apply if tensor.is_static else tensor.round)(value / scales) * scales

        return adjust

    def _weight(self, layer: WeightedLayer) -> Tensor:
        inverse = (None if scales is None else 1 / scales for scales in self.scales_of(layer))
        return migrated(self.weights[layer].dequantized(), *inverse)

    def changes(self, reasons: Mapping[tuple[object, Action], str]) -> Iterator[Change]:
        """`reasons` has a sentence for some of the groups, ranges and layers."""
        arrays: dict[tuple[Address, Action], dict[str, Any]] = defaultdict(dict)
        why: dict[tuple[Address, Action], str] = {}
        for owner, address, action, name, tensor in self._entries():
            assert address is not None
            arrays[address, action][name] = tensor.contiguous().numpy()
            why.setdefault((address, action), reasons.get((owner, action), ""))
        for (address, action), own in arrays.items():
            reason = why[address, action]
            yield Change(address.module, action, (address,), reason=reason, tensors=own)
        for layer in (layer for layer in self.weights if layer in self.widened):
            assert layer.op.address is not None
            reason = reasons.get((layer, "widen_weights"), "")
            yield Change(
                layer.op.address.module, "widen_weights", (layer.op.address,), reason=reason
            )

    def _entries(self) -> Iterator[tuple[object, Address | None, Action, str, Tensor]]:
        for group, scales in self.scales.items():
            for op, side, dim in _ports(group):
                yield group, op.address, "migrate_scales", side, along(scales, dim)
        for shared, ends in self.ranges.items():
            for address, side in shared.ports:
                yield shared, address, "fit_ranges", side, torch.tensor(ends)
        for layer, weight in self.weights.items():
            yield layer, layer.op.address, "fit_weights", "scales", weight.scales
            if layer in self.with_feedback:
                yield layer, layer.op.address, "fit_weights", "integers", weight.integers
        for layer, shift in self.shifts.items():
            outputs = self.scales_of(layer)[1]
            divided = shift if outputs is None else shift / outputs
            yield layer, layer.op.address, "correct_bias", "shift", divided


def _ports(group: ChannelGroup) -> Iterator[tuple[Op, str, int]]:
    yield from ((layer.op, "output", layer.dim) for layer in group.writers)
    yield from ((layer.op, "input", layer.dim) for layer in group.readers)
    for op, path in group.passing.items():
        for side, operand in zip(("input", "other"), op.args, strict=False):
            if isinstance(operand, Ref) and operand.name in path.operands:
                yield op, side, path.operands[operand.name]
        yield op, "output", path.dim
