"""Applies a recipe on top of any PT2E quantizer. Importing this loads torchao."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torchao.quantization import pt2e
from torchao.quantization.pt2e.quantizer import (
    QuantizationAnnotation,
    QuantizationSpec,
    Quantizer,
    SharedQuantizationSpec,
)

from numgap.frontend.export.node_provenance import op_name
from numgap.frontend.export.recipe_marks import actions_of, address_of
from numgap.numerics.qparams import percentile_range
from numgap.passes.quantization.annotations import (
    ANNOTATION,
    QuantizedLayer,
    describe_layers,
    leaders,
    side_of,
    specs_of,
)
from numgap.passes.quantization.wide_activations import widen_activations
from numgap.results.recipe import REQUANTIZING, Address, Change, carried, misfit, named

_SMALLEST_SCALE = torch.finfo(torch.float32).eps
_INT8_WEIGHTS = QuantizationSpec(
    dtype=torch.int8,
    quant_min=-127,
    quant_max=127,
    qscheme=torch.per_channel_symmetric,
    ch_axis=0,
    observer_or_fake_quant_ctr=pt2e.PerChannelMinMaxObserver.with_args(eps=_SMALLEST_SCALE),
)
_DYNAMIC = QuantizationSpec(
    dtype=torch.int8,
    quant_min=-128,
    quant_max=127,
    qscheme=torch.per_tensor_affine,
    is_dynamic=True,
    observer_or_fake_quant_ctr=pt2e.PlaceholderObserver.with_args(eps=_SMALLEST_SCALE),
)


class ChangedQuantizer(Quantizer):  # type: ignore[misc]
    def __init__(
        self, inner: Any, changes: Sequence[Change], layers: dict[Address, QuantizedLayer]
    ) -> None:
        """It adds the layers to `layers` as the inner quantizer annotates them."""
        self._inner, self._changes, self.layers = inner, changes, layers

    def transform_for_annotation(self, model: GraphModule) -> Any:
        return self._inner.transform_for_annotation(model)

    def annotate(self, model: GraphModule) -> GraphModule:
        self._inner.annotate(model)
        self._inner.validate(model)
        self.layers |= describe_layers(model.graph)
        _change_annotations(model)
        return model

    def validate(self, model: GraphModule) -> None:
        """The inner quantizer has validated its own annotations."""

    def prepare_obs_or_fq_callback(self, model: GraphModule, observers: dict[Any, Any]) -> None:
        self._inner.prepare_obs_or_fq_callback(model, observers)
        _fix_ranges(observers, carried(self._changes, "fit_ranges"))
        for change in self._changes:
            if change.action == "set_range":
                for address in change.ops:
                    _set_range(observers, address, change)
        for place, observer in observers.items():
            if (port := side_of(place)) and port[0] and port[0] in self.layers:
                self.layers[port[0]].observers[port[1]] = id(observer)


def _change_annotations(model: GraphModule) -> None:
    layers, before = leaders(model.graph), _all_specs(model)
    weighted = [node for node in layers if _has_weights(node) and (node.args[1], node) in before]
    _require_effect(model, layers, weighted)
    for node, leader in layers.items():
        actions = actions_of(leader)
        if "keep_float" in actions or ("quantize_dynamically" in actions and leader in weighted):
            del node.meta[ANNOTATION]
    for node in weighted:
        actions = actions_of(node)
        if "keep_float" in actions:
            continue
        if "quantize_dynamically" in actions:
            inputs = {node.args[0]: _DYNAMIC, node.args[1]: _INT8_WEIGHTS}
            node.meta[ANNOTATION] = QuantizationAnnotation(inputs, _annotated=True)
        elif "widen_weights" in actions and ANNOTATION in node.meta:
            node.meta[ANNOTATION].input_qspec_map[node.args[1]] = _INT8_WEIGHTS
    _mend_sharing(model, before)
    for node, leader in layers.items():
        if "widen_activations" in actions_of(leader) and ANNOTATION in node.meta:
            widen_activations(node)


def _has_weights(node: Node) -> bool:
    return op_name(node).startswith(("aten.linear", "aten.conv")) and len(node.args) > 1


def _require_effect(model: GraphModule, layers: dict[Node, Node], weighted: list[Node]) -> None:
    """Refuses an action that would change nothing.

    By address, since the nodes that a rewrite puts in have their operator's.
    """
    leading, with_weights = set(map(address_of, layers.values())), set(map(address_of, weighted))
    for node in model.graph.nodes:
        address, actions = address_of(node), actions_of(node)
        if "keep_float" in actions:
            leader = layers.get(node)
            if leader and address not in leading and "keep_float" not in actions_of(leader):
                layer = named(address_of(leader))
                raise misfit(f"{named(address)} is quantized with {layer}, so name that one")
        elif set(actions).intersection(REQUANTIZING) and address not in with_weights:
            raise misfit(f"{named(address)} is no linear or convolution with quantized weights")


def _all_specs(model: GraphModule) -> dict[Any, Any]:
    specs: dict[Any, Any] = {}
    for node in model.graph.nodes:
        inputs, output = specs_of(node)
        specs |= {(source, node): spec for source, spec in inputs.items()}
        specs |= {node: output} if output else {}
    return specs


def _mend_sharing(model: GraphModule, before: dict[Any, Any]) -> None:
    """Lets the tensors that shared the qparams of a tensor that lost them share among
    themselves.
    """
    after, heirs = _all_specs(model), {}
    for place, spec in after.items():
        owner = getattr(spec, "edge_or_node", None)
        if owner is None or after.get(owner) is before[owner]:
            continue
        while isinstance(before[owner], SharedQuantizationSpec):
            owner = before[owner].edge_or_node
        if after.get(owner) is before[owner]:
            heirs[owner] = owner
        own = SharedQuantizationSpec(heirs[owner]) if owner in heirs else before[owner]
        heirs.setdefault(owner, place)
        if isinstance(place, Node):
            place.meta[ANNOTATION].output_qspec = own
        else:
            place[1].meta[ANNOTATION].input_qspec_map[place[0]] = own


def _fix_ranges(
    observers: dict[Any, Any], ranges: Mapping[Address | None, Mapping[str, Any]]
) -> None:
    """A tensor that another change has taken out of static quantization needs no range."""
    fixed = {}
    for place, old in observers.items():
        address, side = side_of(place) or (None, "")
        if side in ranges.get(address, ()) and _has_fixed_range(old):
            fixed[id(old)] = new = _like(old, _FixedObserver)
            pt2e.MinMaxObserver.forward(new, torch.tensor(ranges[address][side]))
    observers |= {place: fixed[id(old)] for place, old in observers.items() if id(old) in fixed}


def _set_range(observers: dict[Any, Any], address: Address, change: Change) -> None:
    old = next((observers[p] for p in observers if side_of(p) == (address, change.tensor)), None)
    if not _has_fixed_range(old):
        raise misfit(f"the quantizer gives the {change.tensor} of {named(address)} no fixed range")
    new = _like(old, _PercentileObserver)
    new.percentile = change.percentile or 100.0
    observers |= {place: new for place, observer in observers.items() if observer is old}


def _has_fixed_range(observer: Any) -> bool:
    """Whether it calibrates one range for the whole tensor."""
    schemes = (torch.per_tensor_affine, torch.per_tensor_symmetric)
    is_preset = isinstance(observer, pt2e.FixedQParamsObserver)
    is_dynamic = getattr(observer, "is_dynamic", False)
    return getattr(observer, "qscheme", None) in schemes and not (is_preset or is_dynamic)


def _like(old: Any, kind: Any) -> Any:
    return kind(
        dtype=old.dtype,
        qscheme=old.qscheme,
        quant_min=old.quant_min,
        quant_max=old.quant_max,
        eps=_SMALLEST_SCALE,
    )


class _FixedObserver(pt2e.MinMaxObserver):  # type: ignore[misc]
    def forward(self, tensor: Tensor) -> Tensor:
        return tensor


class _PercentileObserver(pt2e.MinMaxObserver):  # type: ignore[misc]
    percentile: float

    def forward(self, tensor: Tensor) -> Tensor:
        super().forward(torch.tensor(percentile_range(tensor, self.percentile)))
        return tensor
