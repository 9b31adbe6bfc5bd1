"""The six tensors and three GEMMs of a linear layer, Y = X Wᵀ + b."""

from typing import NamedTuple


class Gemm(NamedTuple):
    operands: tuple[str, str]
    result: str

    @property
    def tensors(self) -> tuple[str, ...]:
        return (*self.operands, self.result)


GEMMS = {
    "fprop": Gemm(("activation", "weight"), "output"),
    "dgrad": Gemm(("gradient", "weight"), "dgrad"),
    "wgrad": Gemm(("gradient", "activation"), "wgrad"),
}
OPERANDS = ("activation", "weight", "gradient")
FORWARD = ("activation", "weight", "output")
TENSORS = (*FORWARD, "gradient", "dgrad", "wgrad")


def is_columnwise(gemm: str | None, tensor: str) -> bool:
    """Returns whether the GEMM sums down the operand's columns, so that its blocks must run that
    way.
    """
    return (gemm == "wgrad" and tensor != "wgrad") or (gemm == "dgrad" and tensor == "weight")


def role_of(tensor: str) -> str:
    """Returns a tensor's name without its suffix.

    A module's further tensors have names such as `output.1` and `weight.bias_k`.
    """
    return tensor.partition(".")[0]


def numbered(role: str, index: int) -> str:
    return f"{role}.{index}" if index else role
