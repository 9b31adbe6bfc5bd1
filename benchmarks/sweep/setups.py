"""The targets of the sweep, and which entries and samples each gets."""

from collections.abc import Callable
from dataclasses import dataclass

from entries import ORDINARY, VARIED, Entry, Style

_QUANTIZABLE = {"convolutions", "products", "pooling", "followers", "patterns", "sharing", "state"}
# An NPU also has integer kernels for functions, which are tables or approximations.
_IN_8_BITS = {"activations", "convolutions", "products", "pooling"}
_IN_16_BITS = {"activations", "functions", "products"}


@dataclass(frozen=True)
class Setup:
    target: str
    quantize: str | None = None
    lowest_db: float | None = None
    """An output below this is plainly wrong, so numgap must say why."""
    takes: Callable[[str, Entry], bool] = lambda group, entry: True
    arm_core: str | None = None

    @property
    def name(self) -> str:
        return "-".join(filter(None, [self.arm_core or self.target, self.quantize]))

    @property
    def is_of_phones(self) -> bool:
        """These need more than the extra `all`, and run only when they are named."""
        return bool(self.arm_core) or self.target in ("qnn", "litert")

    @property
    def most_in_a_build(self) -> int:
        # Qualcomm's lowering refuses many entries, and gains little from a batch.
        return 1 if self.target == "qnn" else 30

    @property
    def styles(self) -> tuple[Style, ...]:
        # One static range cannot serve samples of several scales.
        return ORDINARY if self.quantize in ("int8", "16a8w") else VARIED


def _is_quantizable(group: str, entry: Entry) -> bool:
    return group in _QUANTIZABLE


def _has_quantized_layer(group: str, entry: Entry) -> bool:
    return group in ("convolutions", "products", "sharing") and entry.has_weights


SETUPS = {
    setup.name: setup
    for setup in (
        Setup("portable", lowest_db=60),
        Setup("xnnpack", lowest_db=60),
        Setup("xnnpack", "int8", 15, _is_quantizable),
        Setup("xnnpack", "int8-dynamic", 15, _has_quantized_layer),
        Setup("coreml"),
        Setup("openvino", lowest_db=60),
        Setup("openvino", "int8", 15, _has_quantized_layer),
        Setup("onnxruntime", lowest_db=60),
        Setup("inductor", lowest_db=60),
        Setup("fp16"),
        Setup("bf16"),
        Setup("qnn"),
        Setup("qnn", "int8", 15, lambda group, entry: group in _IN_8_BITS),
        Setup("qnn", "16a8w", 15, lambda group, entry: group in _IN_16_BITS),
        Setup("litert", lowest_db=60),
        Setup("litert", "int8", 15, _is_quantizable),
        Setup("litert", "int8-dynamic", 15, _has_quantized_layer),
        Setup("xnnpack", lowest_db=60, arm_core="cortex-a76"),
        Setup("xnnpack", "int8", 15, _is_quantizable, "cortex-a76"),
        Setup("xnnpack", "int8-dynamic", 15, _has_quantized_layer, "cortex-a76"),
    )
}
