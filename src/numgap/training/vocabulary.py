"""The three GEMMs of a linear layer, Y = X Wᵀ + b, and the tensors that a config can name."""

from typing import NamedTuple

from numgap.results.training.rows import GRAD, STATES, UPDATE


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
OF_OPTIMIZER = (GRAD, UPDATE, *STATES)
ATTENTION_LOGITS = "attention_logits"
INSPECTED = (*TENSORS, *OF_OPTIMIZER, ATTENTION_LOGITS)


def is_columnwise(gemm: str | None, tensor: str) -> bool:
    """Returns whether the GEMM sums down the operand's columns, so that its blocks must run that
    way.
    """
    return (gemm == "wgrad" and tensor != "wgrad") or (gemm == "dgrad" and tensor == "weight")


def numbered(role: str, index: int) -> str:
    return f"{role}.{index}" if index else role
