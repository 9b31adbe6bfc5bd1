"""The targets of the sweep, and which entries and samples each gets."""

from collections.abc import Callable
from dataclasses import dataclass

from entries import ORDINARY, VARIED, Entry, Style

_QUANTIZABLE = {"convolutions", "products", "pooling", "followers", "patterns", "sharing", "state"}


@dataclass(frozen=True)
class Setup:
    target: str
    quantize: str | None = None
    lowest_db: float | None = None
    """An output below this is plainly wrong, so numgap must say why."""
    takes: Callable[[str, Entry], bool] = lambda group, entry: True

    @property
    def name(self) -> str:
        return f"{self.target}-{self.quantize}" if self.quantize else self.target

    @property
    def styles(self) -> tuple[Style, ...]:
        # One static range cannot serve samples of several scales.
        return ORDINARY if self.quantize == "int8" else VARIED


def _has_quantized_layer(group: str, entry: Entry) -> bool:
    return group in ("convolutions", "products", "sharing") and entry.has_weights


SETUPS = {
    setup.name: setup
    for setup in (
        Setup("portable", lowest_db=60),
        Setup("xnnpack", lowest_db=60),
        Setup("xnnpack", "int8", 15, lambda group, entry: group in _QUANTIZABLE),
        Setup("xnnpack", "int8-dynamic", 15, _has_quantized_layer),
        Setup("coreml"),
        Setup("openvino", lowest_db=60),
        Setup("openvino", "int8", 15, _has_quantized_layer),
        Setup("onnxruntime", lowest_db=60),
        Setup("inductor", lowest_db=60),
        Setup("fp16"),
        Setup("bf16"),
    )
}
