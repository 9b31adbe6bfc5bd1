"""The entries that each set-up cannot build or run. Finding one out costs several builds."""

REFUSED = {
    "portable": (
        "adaptive_max scatter_amax scatter_mean last_add_mixed last_batch_norm last_cat "
        "last_cumsum last_group_norm last_permute last_slice last_softmax"
    ),
    "onnxruntime": ("bool_add clamps_apart"),
    "xnnpack": (
        "prelu_rank3 adaptive_max scatter_amax scatter_mean last_cumsum last_group_norm "
        "last_softmax deconv_then_norm_relu weight_both_ways"
    ),
    "fp16": ("bilinear_antialias"),
    "bf16": ("bilinear_antialias"),
    "coreml": (
        "hardshrink prelu_rank3 rsub_alpha bitwise uint8_add_wraps uint8_image long_rms_norm "
        "rms_norm_default_eps conv2d_circular addmm_given baddbmm matmul_transposed_vector "
        "matmul_vector_first attention_grouped adaptive_max avg_pool_divisor max_pool_dilated "
        "max_pool_indices bilinear_fraction pixel_unshuffle pad_circular pad_negative gather "
        "roll_flat last_add_mixed last_avg_pool last_batch_norm last_bilinear last_cat "
        "last_conv last_cumsum last_flatten last_flip last_group_norm last_max_pool last_mean "
        "last_pad last_permute last_slice last_softmax to_last to_contiguous "
        "conv_then_relu_hardtanh conv1d_then_relu_hardtanh deconv_then_relu_hardtanh "
        "linear_then_relu_hardtanh add_then_relu_hardtanh"
    ),
    "xnnpack-int8": (
        "conv2d_given_weight adaptive_max deconv_then_norm_relu linear_then_norm_relu conv_pad "
        "conv_twice conv_twice_one_norm"
    ),
    "openvino": (
        "std_correction adaptive_max avg_pool_divisor pixel_shuffle gather scatter_amax "
        "scatter_mean"
    ),
    "openvino-int8": ("gru lstm"),
    # Qualcomm's compiler crashes on max_indices.
    "qnn": (
        "rsub_alpha int_floor_divide_number cosine_similarity max_indices instance_norm_tracked "
        "rms_norm_default_eps conv2d_same_even conv2d_given_weight matmul_transposed_vector "
        "matmul_vector_first adaptive_avg_uneven unfold_patches scatter_add scatter_amax "
        "scatter_mean"
    ),
    "qnn-int8": (
        "conv2d_circular conv2d_same_even conv2d_given_weight transposed_depthwise addmm_beta "
        "linear_given_bias matmul_transposed_vector matmul_vector_first adaptive_avg_uneven"
    ),
    "qnn-16a8w": ("addmm_beta linear_given_bias matmul_transposed_vector matmul_vector_first"),
    "litert": (
        "add_alpha add_number_alpha compare_number div_floor floor_divide_tenths rsub_alpha "
        "sub_alpha bitwise int_compare_fraction int_fmod int_pow uint8_add_wraps topk_smallest "
        "transposed transposed_dilated adaptive_max bilinear_antialias grid_sample_reflected flip "
        "index_add index_put_accumulate one_hot scatter_add scatter_amax scatter_mean"
    ),
    "litert-int8": (
        "conv2d_given_weight transposed transposed_dilated adaptive_max avg_pool_divisor "
        "max_pool_dilated state_cache pad_avg_pool"
    ),
    "litert-int8-dynamic": ("transposed transposed_dilated"),
}
REFUSED |= {f"cortex-a76{end}": REFUSED[f"xnnpack{end}"] for end in ("", "-int8")}
