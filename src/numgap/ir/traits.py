"""What the analysis has to know about particular operators."""

import torch

from numgap.ir.graph import Op, Role


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_BOOKKEEPING = _names("getitem sym_size sym_numel sym_stride")
_REARRANGING = _names(
    "alias clone contiguous detach dropout expand expand_as feature_dropout flatten permute "
    "reshape reshape_as squeeze t to transpose type_as unflatten unsqueeze view view_as "
    "_to_copy _unsafe_view lift_fresh_copy"
)
_SELECTING = _names(
    "cat chunk copy embedding flip gather index index_select narrow repeat roll select slice split "
    "split_with_sizes stack unbind"
)
_STEPPING = _names(
    "ceil eq floor floor_divide fmod frac ge gt hardshrink heaviside isclose le lt ne remainder "
    "round sgn sign threshold to _to_copy trunc"
)
_APPROXIMATED = _names(
    "asinh atanh celu cos elu erf erfc expm1 gelu hardsigmoid hardswish log log10 log1p log2 "
    "log_sigmoid log_softmax mish selu sigmoid silu sin sinh softplus tanh"
)
_GATED = _names("glu gru gru_cell lstm lstm_cell rnn_tanh rnn_tanh_cell")
_SQUARING = _names(
    "cosine_similarity group_norm instance_norm layer_norm linalg_norm linalg_vector_norm norm "
    "rms_norm std var"
)


_PRODUCTS = _names("addmm baddbmm bmm einsum linear matmul mm scaled_dot_product_attention")
_CHOOSING = _names("argmax argmin argsort kthvalue max median min sort topk")
_POLES = _names("div log log10 log2 pow reciprocal rsqrt true_divide xlogy")


def short_name(op: Op) -> str:
    """The Edge dialect's copying twins go by the name of the operator that they stand for."""
    name = op.operator.op.rpartition(".")[2]
    name = name.replace("_clone_dim_order", "clone").replace("_dim_order", "")
    return (
        name
        if name in ("_to_copy", "lift_fresh_copy", "index_copy")
        else name.removesuffix("_copy")
    )


def is_bookkeeping(op: Op) -> bool:
    """Picks from a tuple or works out a size."""
    is_python = getattr(op.function, "__module__", "") in ("_operator", "math", "builtins", "torch")
    return short_name(op) in _BOOKKEEPING or is_python


def only_rearranges(op: Op) -> bool:
    """Its result holds the elements of its first input."""
    return short_name(op) in _REARRANGING or is_bookkeeping(op)


def reorders(op: Op) -> bool:
    return short_name(op) in ("movedim", "permute", "swapaxes", "t", "transpose", "numpy_T", "mT")


def computes(op: Op) -> bool:
    """An operator that a user would blame."""
    return op.role is Role.CALL and not op.is_constant and not only_rearranges(op)


def is_exact(op: Op) -> bool:
    """It involves no arithmetic, so it has no rounding error."""
    selects = short_name(op) in _SELECTING or "upsample_nearest" in short_name(op)
    return op.role is not Role.CALL or only_rearranges(op) or selects


def has_steps(op: Op) -> bool:
    """The smallest change of an input can change its result by a whole step."""
    return short_name(op) in _STEPPING or op.kwargs.get("rounding_mode") is not None


def samples_grid(op: Op) -> bool:
    return short_name(op).startswith("grid_sampler")


def is_approximated(op: Op) -> bool:
    """Fast kernels bound its absolute error, not its relative error."""
    return short_name(op) in _APPROXIMATED or short_name(op) in _GATED


def draws_random_numbers(op: Op) -> bool:
    given = op.named_arguments()
    is_idle = given.get("train") is False or (
        any(parameter.name == "dropout_p" for parameter in op.parameters)
        and not given.get("dropout_p")
    )
    return torch.Tag.nondeterministic_seeded in getattr(op.function, "tags", ()) and not is_idle


def is_product(op: Op) -> bool:
    """A matrix product or a convolution."""
    return op.role is Role.CALL and (short_name(op) in _PRODUCTS or "conv" in short_name(op))


def is_cast(op: Op) -> bool:
    return op.role is Role.CALL and short_name(op) in ("to", "_to_copy", "type_as")


def chooses(op: Op) -> bool:
    """It ranks its input's values, and may return their indices."""
    return short_name(op) in _CHOOSING


def can_cancel(op: Op) -> bool:
    return short_name(op) in ("add", "addcmul", "rsub", "sub") and not is_bookkeeping(op)


def has_pole_at_zero(op: Op) -> bool:
    return short_name(op) in _POLES


def reads_sign_of_zero(op: Op) -> bool:
    return short_name(op) in ("angle", "arctan2", "atan2", "copysign")


def squares_input(op: Op) -> bool:
    return op.role is Role.CALL and short_name(op).removeprefix("native_") in _SQUARING


def takes_logarithm(op: Op) -> bool:
    """Of a value that it computes itself."""
    return short_name(op).lstrip("_") in ("log_sigmoid", "log_softmax", "logsumexp")


def is_pointwise(op: Op) -> bool:
    is_tagged = torch.Tag.pointwise in getattr(op.function, "tags", ())
    return is_tagged or short_name(op) in _APPROXIMATED or short_name(op) == "glu"
