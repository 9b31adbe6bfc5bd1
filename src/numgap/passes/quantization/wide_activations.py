"""Gives an annotated operator 16-bit activations. Importing this loads torchao."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch.fx import Node
from torchao.quantization import pt2e
from torchao.quantization.pt2e.quantizer import QuantizationSpec

from numgap.frontend.export.node_provenance import op_name
from numgap.passes.quantization.annotations import ANNOTATION, specs_of

# PT2E has no uint16, so back ends take int32 with its range.
_RANGE = {"dtype": torch.int32, "quant_min": 0, "quant_max": 2**16 - 1}
_SMALLEST_SCALE = 2.0**-30
_WITH_WEIGHTS = ("aten.linear", "aten.conv", "aten.embedding")


def widen_activations(node: Node) -> None:
    """Weights keep their format, and a bias's scale follows from its input's."""
    inputs, output = specs_of(node)
    has_weights = op_name(node).startswith(_WITH_WEIGHTS) or "_norm" in op_name(node)
    wide = {
        source: _widened(spec)
        for source, spec in inputs.items()
        if source is node.args[0] or not has_weights
    }
    node.meta[ANNOTATION] = dataclasses.replace(
        node.meta[ANNOTATION], input_qspec_map=inputs | wide, output_qspec=_widened(output)
    )


def _widened(spec: Any) -> Any:
    """A spec that is shared or derived follows its source."""
    if not isinstance(spec, QuantizationSpec) or spec.ch_axis or spec.dtype.itemsize > 1:
        return spec
    old, observer = (
        spec.observer_or_fake_quant_ctr(),
        pt2e.MinMaxObserver.with_args(eps=_SMALLEST_SCALE),
    )
    if isinstance(old, pt2e.FixedQParamsObserver):
        point = 256 * (int(old.zero_point) - torch.iinfo(spec.dtype).min)
        observer = pt2e.FixedQParamsObserver.with_args(
            scale=float(old.scale) / 256, zero_point=point, **_RANGE
        )
    return dataclasses.replace(spec, observer_or_fake_quant_ctr=observer, **_RANGE)
