"""The one table of PyTorch operators' traits. It needs no torch.

The sets hold base names, which cover ATen's and the Edge dialect's forms of an operator.
`numgap.ir.traits` asks the same questions of an `Op`.
"""


def base_name(operator: str) -> str:
    """Return `view` for `aten.view_copy`: the name without a namespace or an Edge suffix."""
    name = (
        operator.rpartition(".")[2].replace("_clone_dim_order", "clone").replace("_dim_order", "")
    )
    is_own_suffix = name in ("_to_copy", "lift_fresh_copy", "index_copy")
    return name if is_own_suffix else name.removesuffix("_copy")


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


BOOKKEEPING = _names("getitem sym_size sym_numel sym_stride")
RESHAPES = _names(
    "alias clone contiguous detach dropout et_view expand expand_as feature_dropout flatten "
    "lift_fresh_copy reshape reshape_as squeeze unflatten unsqueeze view view_as _unsafe_view"
)
"""These keep the elements of their input, and their order."""
TRANSPOSES = _names("permute t transpose")
PERMUTES = TRANSPOSES | _names("moveaxis movedim mT numpy_T swapaxes swapdims")
CASTS = _names("to _to_copy type_as")
REARRANGING = RESHAPES | TRANSPOSES | CASTS
SELECTING = _names(
    "cat chunk copy embedding flip gather index index_select narrow repeat roll select slice split "
    "split_with_sizes stack unbind unsafe_split unsafe_split_with_sizes"
)
CLAMPS = _names("clamp clamp_max clamp_min clip hardtanh relu relu6")
WEIGHTED = _names("addmm conv1d conv2d conv3d convolution linear matmul mm")
"""The layers that take a weight, into which a batch norm can be folded."""
LAYERS = _names("conv1d conv2d conv3d linear")
"""Their second operand is a weight with a row for each output channel."""
SATURATION = {
    "gelu": (-4.0, None),
    "hardsigmoid": (-3.0, 3.0),
    "hardswish": (-3.0, None),
    "relu": (0.0, None),
    "relu6": (0.0, 6.0),
    "sigmoid": (-8.0, 8.0),
    "silu": (-10.0, None),
    "tanh": (-4.0, 4.0),
}
"""The inputs beyond which an activation's result changes by less than 0.001."""
BATCH_NORMS = _names("native_batch_norm _native_batch_norm_legit_no_training")
STEPPING = _names(
    "ceil eq floor floor_divide fmod frac ge gt hardshrink heaviside isclose le lt ne remainder "
    "round sgn sign threshold to _to_copy trunc"
)
APPROXIMATED = _names(
    "asinh atanh celu cos elu erf erfc expm1 gelu hardsigmoid hardswish log log10 log1p log2 "
    "log_sigmoid log_softmax mish selu sigmoid silu sin sinh softplus tanh"
)
GATED = _names("glu gru gru_cell lstm lstm_cell rnn_tanh rnn_tanh_cell")
SQUARING = _names(
    "cosine_similarity group_norm instance_norm layer_norm linalg_norm linalg_vector_norm norm "
    "rms_norm std var"
)
PRODUCTS = _names("addmm baddbmm bmm einsum linear matmul mm scaled_dot_product_attention")
CHOOSING = _names("argmax argmin argsort kthvalue max median min sort topk")
KINK_BACKWARDS = _names(
    "hardshrink_backward hardsigmoid_backward hardswish_backward hardtanh_backward "
    "leaky_relu_backward softshrink_backward threshold_backward"
)
"""The second operand of each decides, with a jump, how much of the gradient passes."""
POLES = _names("div log log10 log2 pow reciprocal rsqrt true_divide xlogy")
