"""The upstream faults that the sweep meets, each with the reproducer that confirms it."""

from fnmatch import fnmatchcase

from running import Outcome

# By script and case in reproducers/: the entries that show the fault.
FAULTS = {
    "on_portable": {
        "integer_remainder": "int_remainder",
        "channels_last_flip": "last_flip",
        "initial_state": "state_accumulate",
        "buffer_to_buffer": "state_delay",
    },
    "on_xnnpack": {
        "addmm_scales": "addmm_beta",
        "addmm_column": "addmm_column",
        "two_clamps": "*_then_relu_hardtanh",
        "bilinear_scale": "bilinear_fraction",
        "softmax_after_conv": "conv_softmax",
        "weight_in_two_layouts": "weight_conv_and_transposed",
    },
    "on_xnnpack_int8": {
        "shared_bias": "linear_twice linear_on_two_inputs",
        "frozen_buffer": "state_count",
        "stale_read": "state_shift",
    },
    "on_xnnpack_int8_dynamic": {
        "norm_into_shared_conv": "conv_twice_one_norm",
        "shared_input": "norm_after_two_convs",
    },
    "on_openvino": {
        "channels_last": "last_* to_last to_contiguous",
        "floor_divide": "floor_divide_tenths",
        "wide_integers": "int64_beyond_32_bits",
        "cast_round_trip": "cast_half_and_back",
        "byte_sum": "uint8_add_wraps",
        "padded_ceil_pool": "avg_pool_ceil_padded",
        "bilinear_to_one": "bilinear_to_one",
        "weight_and_transpose": "weight_both_ways",
        "weight_in_two_layouts": "weight_conv_and_transposed",
    },
    "on_openvino_int8": {"shared_weight": "linear_twice_no_bias"},
    "on_onnxruntime": {
        "divisor_override": "avg_pool_divisor",
        "scatter_mean": "scatter_mean",
        "floor_divide": "floor_divide_tenths",
        "atan2_of_zero": "atan2",
        "logsigmoid": "logsigmoid",
        "hidden_row": "attention_hidden_row",
        "lost_state": "state_*",
        "small_addend": "add_tiny",
        "factor_near_one": "mul_near_one",
        "transposed_times_vector": "matmul_transposed_vector",
        "layer_norm_fusion": "layer_norm_fourth_power",
    },
    "on_coreml": {
        "gelu_tanh": "gelu_tanh tail_gelu_tanh",
        "softplus_threshold": "softplus_threshold",
        "reciprocal": "reciprocal number_over",
        "log_softmax": "log_softmax long_log_softmax",
        "rms_norm": "rms_norm",
        "cosine_eps": "cosine_similarity",
        "atan2_of_zero": "atan2",
        "crossed_clamp": "clamp_crossed",
        "narrow_cast": "cast_wraps",
        "wide_integers": "int64_beyond_32_bits",
        "hidden_row": "attention_hidden_row",
        "scale_and_shift": "batch_norm_untracked",
        "running_statistics": "instance_norm_tracked",
        "initial_state": "state_accumulate",
        "antialias": "bilinear_antialias",
        "grouped_transposed_norm": "deconv_then_norm_relu",
    },
    "on_qnn": {
        "selu": "selu",
        "prelu": "prelu prelu_rank3",
        "softplus": "softplus*",
        "exponentials": "logaddexp logsumexp",
        "asinh": "asinh",
        "tiny_exp": "tail_exp",
        "near_zero": "expm1 log1p",
        "powers": "norm_3",
        "infinity": "masked_fill attention_hidden_row",
        "cast_bool": "cast_bool",
        "cast_round_trip": "cast_int_and_back cast_wraps",
        "bytes": "uint8_image",
        "compare_fraction": "int_compare_fraction",
        "wide_integers": "int64_beyond_32_bits",
        "batch_norm_eps": "batch_norm",
        "batch_norm_plain": "batch_norm_plain",
        "batch_norm_untracked": "batch_norm_untracked*",
        "instance_norm": "instance_norm",
        "local_response_norm": "local_response_norm",
        "ceil_avg_pool": "avg_pool_ceil*",
        "ceil_max_pool": "max_pool_ceil_padded",
        "pad_before_max_pool": "pad_max_pool",
        "pad_before_avg_pool": "pad_avg_pool",
        "pad_channels": "pad_channels",
        "pad_negative": "pad_negative",
        "bilinear_scale": "bilinear_fraction",
        "linear_1d": "linear_1d",
        "nearest": "nearest_fraction nearest_size",
        "channels_last": "last_*",
        "weight_in_two_layouts": "weight_conv_and_transposed",
        "state": "state_*",
    },
    "on_qnn_int8": {"grouped_transposed": "transposed_grouped"},
    "on_qnn_16a8w": {
        "log": "asinh atanh log1p",
        "number_to_power": "pow_of_number",
    },
    "on_litert": {
        "output_padding": "conv1d_transposed",
        "softplus": "tail_softplus",
        "wide_integers": "int64_beyond_32_bits",
        "hidden_row": "attention_hidden_row",
        "ceil_max_pool": "max_pool_ceil",
        "max_pool_indices": "max_pool_indices",
        "bilinear_scale": "bilinear_fraction",
        "nearest": "nearest_fraction nearest_size",
        "lost_state": "state_*",
    },
    "on_inductor": {"floor_divide": "floor_divide_tenths", "cast_round_trip": "cast_half_and_back"},
}

# What a delegate leaves out runs in the set-up below it.
_BELOW = {
    "xnnpack": "portable",
    "xnnpack-int8": "xnnpack",
    "xnnpack-int8-dynamic": "xnnpack",
    "openvino": "portable",
    "openvino-int8": "openvino",
    "coreml": "portable",
    "qnn": "portable",
    "qnn-int8": "qnn",
    "qnn-16a8w": "qnn-int8",
    "litert-int8": "litert",
    "litert-int8-dynamic": "litert",
    "cortex-a76": "xnnpack",
    "cortex-a76-int8": "xnnpack-int8",
    "cortex-a76-int8-dynamic": "xnnpack-int8-dynamic",
}


def reproducer_of(setup: str, outcome: Outcome) -> str | None:
    script = f"on_{setup.replace('-', '_')}"
    for case, patterns in FAULTS.get(script, {}).items():
        if any(fnmatchcase(outcome.entry, pattern) for pattern in patterns.split()):
            return f"{script}.py {case}"
    # This one depends on the processor, and on no entry.
    if setup == "openvino-int8" and all("saturate" in f.explanation for f in outcome.faults):
        return f"{script}.py saturation"
    if setup == "openvino-int8" and outcome.entry == "conv_twice_one_norm":
        # It is the quantizer's fault, whatever runs afterwards.
        return reproducer_of("xnnpack-int8-dynamic", outcome)
    return reproducer_of(_BELOW[setup], outcome) if setup in _BELOW else None
