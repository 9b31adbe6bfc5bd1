"""Operators that PyTorch's graphs seldom convert to, against coremltools' constant folding."""

import coremltools as ct
import numpy as np
import pytest
import torch
from coreml_support import converted
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import types

from numgap.errors import TargetError
from numgap.targets.coreml.compression import compression_of
from numgap.targets.coreml.simulator.interpreter import Interpreter, evaluate_constants

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((2, 4, 3, 6)).astype(np.float32)
CHANNELS = RANDOM.uniform(0.5, 2, 4).astype(np.float32)
MASK = RANDOM.integers(2, size=(4, 16)).astype(types.np_uint1_dtype)
INDICES = RANDOM.integers(-3, 3, (2, 4, 2), dtype=np.int32)


def codes(kind, low, high, *shape):
    dtype = types.nptype_from_builtin(types.string_to_builtin(kind))
    return RANDOM.integers(low, high, shape).astype(dtype)


def floats(*shape):
    return RANDOM.uniform(0.1, 1, shape).astype(np.float32)


FOLDED = {
    "clamped_relu": {"x": X, "alpha": 0.3, "beta": 0.8},
    "linear_activation": {"x": X, "alpha": 0.3, "beta": 0.8},
    "scaled_tanh": {"x": X, "alpha": 0.3, "beta": 0.8},
    "softplus_parametric": {"x": X, "alpha": CHANNELS, "beta": CHANNELS[::-1]},
    "softplus": {"x": X * 10},
    "softsign": {"x": X},
    "gelu": {"x": X, "mode": "SIGMOID_APPROXIMATION"},
    "inverse": {"x": X},
    "exp2": {"x": X},
    "rsqrt": {"x": floats(12) * 1e-12},
    "round": {"x": np.arange(-3, 3, 0.5, np.float32)},
    "mod": {"x": INDICES * 5, "y": 3},
    "floor_div": {"x": INDICES * 5, "y": 3},
    "cast": {"x": X * 3, "dtype": "int32"},
    "reduce_log_sum": {"x": abs(X), "axes": [-1, 1]},
    "reduce_sum_square": {"x": X, "axes": [0], "keep_dims": True},
    "reduce_prod": {"x": X, "axes": [1, 2]},
    "cumsum": {"x": X, "axis": 1, "reverse": True},
    "layer_norm": {"x": X, "axes": [1, 3], "gamma": floats(4, 6), "beta": floats(4, 6)},
    "flatten2d": {"x": X, "axis": 2},
    "reshape": {"x": X, "shape": [-1, 0, 0]},
    "expand_dims": {"x": CHANNELS, "axes": [-1, 0]},
    "range_1d": {"start": 5.0, "end": -1.0, "step": -0.7},
    "fill": {"shape": [2, 3], "value": 1.5},
    "slice_by_size": {"x": X, "begin": [0, 1, 1, 2], "size": [-1, 2, 1, -1]},
    "slice_by_index": {
        "x": X,
        "begin": [1, 3, 9, -1],
        "end": [0, 0, 2, 0],
        "stride": [1, -2, 1, -1],
        "begin_mask": [False, False, True, False],
        "end_mask": [False, False, False, True],
        "squeeze_mask": [True, False, False, False],
    },
    "gather": {"x": X, "indices": INDICES % 3, "axis": 2, "batch_dims": 2},
    "non_zero": {"x": np.maximum(X, 0)},
    "quantize": {
        "input": X * 150,
        "scale": CHANNELS,
        "zero_point": codes("uint8", 100, 150, 4),
        "axis": 1,
        "output_dtype": "uint8",
    },
}
COMPRESSED = {
    "affine": lambda: mb.constexpr_affine_dequantize(
        quantized_data=codes("int8", -128, 128, 3, 4, 5),
        zero_point=codes("int8", -9, 9, 4),
        scale=CHANNELS,
        axis=1,
    ),
    "old palette": lambda: mb.constexpr_lut_to_dense(
        indices=codes("uint8", 0, 256, 12), lut=floats(64), shape=np.array([3, 5], np.uint32)
    ),
    "old sparse": lambda: mb.constexpr_sparse_to_dense(
        nonzero_data=floats(6),
        mask=np.array([0b10110010, 0b101], np.uint8),
        shape=np.uint32([3, 4]),
    ),
    "int4 blocks": lambda: mb.constexpr_blockwise_shift_scale(
        data=codes("int4", -8, 8, 4, 16), scale=floats(2, 4), offset=codes("int4", -8, 8, 2, 4)
    ),
    **{
        f"{bits}-bit palette": lambda bits=bits: mb.constexpr_lut_to_dense(
            indices=codes(f"uint{bits}", 0, 2**bits, 6, 5), lut=floats(2, 1, 2**bits, 1)
        )
        for bits in (1, 2, 3, 4, 6, 8)
    },
    "vectors": lambda: mb.constexpr_lut_to_dense(
        indices=codes("uint2", 0, 4, 4, 6), lut=floats(1, 3, 4, 2), vector_axis=0
    ),
    "sparse": lambda: mb.constexpr_sparse_to_dense(nonzero_data=floats(MASK.sum()), mask=MASK),
    "sparse palette": lambda: mb.constexpr_lut_to_sparse(
        indices_mask=MASK,
        indices_nonzero_data=codes("uint3", 0, 8, MASK.sum()),
        lut=floats(2, 1, 8, 2),
        vector_axis=1,
    )[1],
    "sparse blocks": lambda: mb.constexpr_sparse_blockwise_shift_scale(
        data_mask=MASK, nonzero_data=codes("uint4", 0, 16, MASK.sum()), scale=floats(4, 2)
    )[1],
}


def built(function, version="iOS18"):
    """The variable that `function` makes, and the program around it."""
    made = []

    @mb.program(input_specs=[mb.TensorSpec((2, 2))], opset_version=ct.target[version])
    def program(x):
        made.append(function(x))
        return mb.identity(x=made[0])

    return made[0], converted(program)


def interpreted(variable, function, x=None):
    inputs = {"x": torch.zeros(2, 2) if x is None else x}
    return Interpreter(function).run(inputs, [variable.name])[variable.name]


@pytest.mark.parametrize("name", FOLDED)
def test_an_operator_gives_what_constant_folding_does(name):
    variable, function = built(lambda x: getattr(mb, name)(**FOLDED[name]))
    assert name in [op.kind for op in function.operations]
    np.testing.assert_allclose(interpreted(variable, function), variable.val, 1e-5, 1e-6)


@pytest.mark.parametrize("name", COMPRESSED)
def test_a_weight_is_what_coremltools_decompresses(name):
    is_old = name.startswith(("old", "affine"))
    variable, function = built(lambda x: COMPRESSED[name](), "iOS16" if is_old else "iOS18")
    expected = variable.op.materialized_val_inference()
    expected = expected[1] if isinstance(expected, tuple) else expected
    np.testing.assert_allclose(interpreted(variable, function), expected, 1e-6)


@pytest.mark.parametrize("kind", ["linear", "palette", "pruned"])
def test_the_error_of_a_format_is_near_what_compression_did(kind):
    from coremltools.optimize import coreml as optimize

    weight = RANDOM.standard_normal((64, 64)).astype(np.float32)

    @mb.program(input_specs=[mb.TensorSpec((2, 64))], opset_version=ct.target.iOS18)
    def program(x):
        return mb.linear(x=x, weight=weight)

    compress, config = {
        "linear": (
            optimize.linear_quantize_weights,
            optimize.OpLinearQuantizerConfig(dtype="int4"),
        ),
        "palette": (optimize.palettize_weights, optimize.OpPalettizerConfig("uniform", nbits=4)),
        "pruned": (optimize.prune_weights, optimize.OpMagnitudePrunerConfig(target_sparsity=0.5)),
    }[kind]
    model = ct.convert(program, minimum_deployment_target=ct.target.iOS18, skip_model_load=True)
    function = converted(compress(model, optimize.OptimizationConfig(config))._mil_program)
    [name] = next(op for op in function.operations if op.kind == "linear").inputs["weight"]
    constants = evaluate_constants(function)
    actual = np.linalg.norm(constants[name].numpy() - weight) / np.linalg.norm(weight)
    assert 0.7 < compression_of(name, function.producers(), constants).error / actual < 3


def test_interleaving_which_constant_folding_ignores():
    variable, function = built(lambda x: mb.concat(values=[x, x], axis=0, interleave=True))
    x = torch.arange(4.0).reshape(2, 2)
    assert interpreted(variable, function, x).equal(x.repeat_interleave(2, 0))


def test_each_value_is_stored_in_its_declared_type():
    variable, function = built(lambda x: mb.sqrt(x=mb.square(x=mb.cast(x=x, dtype="fp16"))))
    x = torch.tensor([[300.0, 1e-5], [2.0001, 100]])
    assert interpreted(variable, function, x).tolist() == [[torch.inf, 0], [2, 100]]
    widened = Interpreter(function, widen=True).run({"x": x}, [variable.name])
    torch.testing.assert_close(widened[variable.name], x)


def test_every_missing_operator_is_named():
    _, function = built(
        lambda x: mb.add(x=mb.random_normal(shape=[2]), y=mb.reverse_sequence(x=x, lengths=[1, 2]))
    )
    with pytest.raises(TargetError, match=r"operators: random_normal, reverse_sequence\."):
        Interpreter(function)


def test_a_result_of_another_shape_than_declared_stops_the_run():
    variable, function = built(lambda x: mb.relu(x=x))
    with pytest.raises(TargetError, match=r"relu .* is \[3\], and the program has \[2, 2\]"):
        interpreted(variable, function, torch.zeros(3))
