"""Finds the reference graph's tensors in an ONNX model, and writes a copy that returns them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
from torch import Tensor

from numgap.targets.onnx import blocked_layout
from numgap.targets.onnx.integer_kernels import is_dequantized, quantized_results
from numgap.targets.onnx.model_graph import WIDENED, ModelGraph, attribute

_TAKE_IN_BATCH_NORMS = ("Conv", "ConvTranspose", "Gemm")


@dataclass(frozen=True)
class OnnxProbe:
    value: str
    channels: int | None = None
    """The channel count, if it is held in the blocked layout, which pads them."""
    qparams: tuple[str, ...] = ()
    """The scale and the zero point, if it is held as integers."""
    channels_last: bool = False

    @property
    def output(self) -> str:
        return f"{self.value}/decoded" if self.channels or self.qparams else self.value

    def as_reference(self, tensor: Tensor) -> Tensor:
        return tensor.movedim(-1, 1) if self.channels_last else tensor

    def decoder(self) -> Any:
        """Make the node that turns the value into the output."""
        if self.qparams:
            return onnx.helper.make_node(
                "DequantizeLinear", [self.value, *self.qparams], [self.output]
            )
        # The size of a block depends on the processor, so the runtime undoes it itself.
        return onnx.helper.make_node(
            "ReorderOutput",
            [self.value],
            [self.output],
            domain=blocked_layout.DOMAIN,
            channels=self.channels,
        )


def named_probes(model: ModelGraph, names: Mapping[str, str]) -> dict[str, OnnxProbe]:
    """Return the computed values that still have the exporter's names, by reference operator."""
    return {names[value]: OnnxProbe(value) for value in model.computed if value in names}


def runtime_probes(
    runtime: ModelGraph, given: ModelGraph, names: Mapping[str, str]
) -> tuple[dict[str, OnnxProbe], list[str]]:
    """Return probes for what ONNX Runtime made of `given`, and the results that have no name."""
    # It may coin a name that the exporter's optimizer has freed.
    names = {value: name for value, name in names.items() if value in given.computed}
    probes = named_probes(runtime, {WIDENED + value: name for value, name in names.items()})
    probes |= named_probes(runtime, names)
    for node, qparams, decoded in quantized_results(runtime, given):
        is_last = bool(attribute(node, "channels_last"))
        probe = OnnxProbe(node.outputs[0].name, qparams=tuple(qparams), channels_last=is_last)
        probes |= {names[value]: probe for value in decoded if value in names}
    unmatched = []
    for value, source in blocked_layout.blocked_values(runtime, given).items():
        shape = given.shape(source) if source else []
        if source in names and len(shape) == 4 and isinstance(shape[1], int):
            probes[names[source]] = OnnxProbe(value, channels=shape[1])
        elif source is None:
            node = runtime.computed[value].producer()
            unmatched.append(f"{node.name}: an NCHWc {node.op_type} whose source is not known")
    # It also moves a Q/DQ pair ahead of a transpose or a pooling, whose result keeps its name.
    for value, name in names.items():
        own = runtime.computed.get(probes[name].value) if name in probes else None
        if is_dequantized(own) and not is_dequantized(given.computed[value]):
            del probes[name]
    return probes, unmatched


def folded_constants(model: ModelGraph, names: Mapping[str, str]) -> dict[str, Any]:
    """Return the initializers that the exporter's optimizer has computed, by reference operator."""
    return {
        names[name]: value.const_value.numpy()
        for name, value in model.graph.initializers.items()
        if name in names
        # A weight keeps its name when a batch norm is folded into it.
        and not any(node.op_type in _TAKE_IN_BATCH_NORMS for node in value.consumers())
    }


def write_probed(model: ModelGraph, probes: Sequence[OnnxProbe], path: Path) -> None:
    """`path` must lie beside the model, whose file of weights it shares."""
    # Appending to the stored form is far quicker than serializing the whole graph again.
    probed = onnx.load(model.path, load_external_data=False)
    for probe in dict.fromkeys(probes):
        if probe.output != probe.value:
            probed.graph.node.append(probe.decoder())
        if probe.output not in model.outputs:
            probed.graph.output.add().name = probe.output
    path.write_bytes(probed.SerializeToString())
