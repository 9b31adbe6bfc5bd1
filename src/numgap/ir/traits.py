"""Looks up the traits of a reference graph's operators in `numgap.op_traits`."""

import torch

from numgap import op_traits
from numgap.ir.graph import Op, Role


def short_name(op: Op) -> str:
    return op_traits.base_name(op.operator.op)


def is_bookkeeping(op: Op) -> bool:
    """It picks from a tuple or computes a size."""
    is_python = getattr(op.function, "__module__", "") in ("_operator", "math", "builtins", "torch")
    return short_name(op) in op_traits.BOOKKEEPING or is_python


def only_rearranges(op: Op) -> bool:
    """Its result holds the elements of its first input."""
    return short_name(op) in op_traits.REARRANGING or is_bookkeeping(op)


def reorders(op: Op) -> bool:
    return short_name(op) in op_traits.PERMUTES


def computes(op: Op) -> bool:
    """It does arithmetic on the inputs, so a user could blame it."""
    return op.role is Role.CALL and not op.is_constant and not only_rearranges(op)


def is_exact(op: Op) -> bool:
    """It involves no arithmetic, so it has no rounding error."""
    selects = short_name(op) in op_traits.SELECTING or "upsample_nearest" in short_name(op)
    return op.role is not Role.CALL or only_rearranges(op) or selects


def selects(name: str) -> bool:
    """The operator of this name only picks or joins values."""
    return name in op_traits.SELECTING and name not in ("embedding", "index")


def is_recurrent(op: Op) -> bool:
    return short_name(op) in ("gru", "lstm", "rnn_relu", "rnn_tanh")


def has_weights(op: Op) -> bool:
    return short_name(op) in op_traits.WEIGHTED or "conv" in short_name(op)


def has_steps(op: Op) -> bool:
    """The smallest change of an input can change its result by a whole step."""
    return short_name(op) in op_traits.STEPPING or op.kwargs.get("rounding_mode") is not None


def kink_input(op: Op) -> str | None:
    """In the backward pass: the input at whose smallest change the gradient can jump."""
    name = short_name(op)
    if name in op_traits.KINK_BACKWARDS:
        return op.args[1].name
    return op.inputs[0] if op.is_backward and name in ("sgn", "sign") else None


def samples_grid(op: Op) -> bool:
    return short_name(op).startswith("grid_sampler")


def is_approximated(op: Op) -> bool:
    """Fast kernels bound its absolute error, not its relative error."""
    name = short_name(op).removesuffix("_backward")
    return name in op_traits.APPROXIMATED or name in op_traits.GATED


def draws_random_numbers(op: Op) -> bool:
    given = op.named_arguments()
    is_idle = given.get("train") is False or (
        any(parameter.name == "dropout_p" for parameter in op.parameters)
        and not given.get("dropout_p")
    )
    return torch.Tag.nondeterministic_seeded in getattr(op.function, "tags", ()) and not is_idle


def is_product(op: Op) -> bool:
    """It is a matrix product or a convolution."""
    return op.role is Role.CALL and (
        short_name(op) in op_traits.PRODUCTS or "conv" in short_name(op)
    )


def is_quantized_weight(op: Op) -> bool:
    """It quantizes or dequantizes a constant. No target probes these: their readers show them."""
    return op.is_constant and (op.role is Role.QDQ or "quantize" in op.operator.op)


def is_cast(op: Op) -> bool:
    return op.role is Role.CALL and short_name(op) in op_traits.CASTS


def chooses(op: Op) -> bool:
    """It ranks its input's values, and may return their indices."""
    return short_name(op) in op_traits.CHOOSING


def can_cancel(op: Op) -> bool:
    return short_name(op) in ("add", "addcmul", "rsub", "sub") and not is_bookkeeping(op)


def has_pole_at_zero(op: Op) -> bool:
    return short_name(op) in op_traits.POLES


def reads_sign_of_zero(op: Op) -> bool:
    return short_name(op) in ("angle", "arctan2", "atan2", "copysign")


def squares_input(op: Op) -> bool:
    return op.role is Role.CALL and short_name(op).removeprefix("native_") in op_traits.SQUARING


def takes_logarithm(op: Op) -> bool:
    """It takes the logarithm of a value that it computes itself."""
    return short_name(op).lstrip("_") in ("log_sigmoid", "log_softmax", "logsumexp")


def is_pointwise(op: Op) -> bool:
    is_tagged = torch.Tag.pointwise in getattr(op.function, "tags", ())
    return is_tagged or short_name(op) in op_traits.APPROXIMATED or short_name(op) == "glu"
