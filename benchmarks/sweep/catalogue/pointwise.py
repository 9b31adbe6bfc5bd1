"""Operators that work element by element."""

import torch
import torch.nn.functional as F
from entries import Entry, flags, integers, normal, positive, weight, within
from torch import nn

X, POSITIVE = normal(8, 37), positive(8, 37)
NONZERO = POSITIVE.then(lambda t: t * (torch.randint(2, t.shape) * 2 - 1))
WHOLE = integers(-50, 50, 8, 37)
DIVISOR = integers(1, 9, 8, 37).then(lambda t: t * (torch.randint(2, t.shape) * 2 - 1))
BYTES = integers(0, 256, 8, 37, dtype=torch.uint8)

ACTIVATIONS = [
    Entry("celu", nn.CELU(0.5), X),
    Entry("elu", nn.ELU(0.3), X),
    Entry("gelu", nn.GELU(), X),
    Entry("gelu_tanh", nn.GELU("tanh"), X),
    Entry("glu", nn.GLU(0), X),
    Entry("hardshrink", nn.Hardshrink(1.0), X),
    Entry("hardsigmoid", nn.Hardsigmoid(), X),
    Entry("hardswish", nn.Hardswish(), X),
    Entry("hardtanh", nn.Hardtanh(-0.3, 2.0), X),
    Entry("leaky_relu", nn.LeakyReLU(0.3), X),
    Entry("leaky_relu_steep", nn.LeakyReLU(2.5), X),
    Entry("log_softmax", nn.LogSoftmax(-1), X),
    Entry("logsigmoid", nn.LogSigmoid(), X),
    Entry("mish", nn.Mish(), X),
    Entry("prelu", nn.PReLU(6), normal(2, 6, 5, 6)),
    Entry("prelu_rank3", nn.PReLU(6), normal(2, 6, 6)),
    Entry("selu", nn.SELU(), X),
    Entry("sigmoid", nn.Sigmoid(), X),
    Entry("silu", nn.SiLU(), X),
    Entry("softmax", nn.Softmax(-1), X),
    Entry("softmax_channels", nn.Softmax(1), normal(2, 6, 5, 6)),
    Entry("softplus", nn.Softplus(), X),
    Entry("softplus_beta", nn.Softplus(0.5), X),
    Entry("softplus_threshold", nn.Softplus(1, 1), X),
    Entry("softshrink", nn.Softshrink(0.7), X),
    Entry("softsign", nn.Softsign(), X),
    Entry("tanh", nn.Tanh(), X),
    Entry("tanhshrink", nn.Tanhshrink(), X),
    Entry("threshold", nn.Threshold(0.5, -2.0), X),
]

# Where fast approximations have the fewest right digits.
FAR_BELOW = within(-24, -12, 8, 37)
TAILS = [
    Entry("tail_elu", nn.ELU(), within(-1e-5, 0, 8, 37)),
    Entry("tail_erfc", lambda x: 1 - x.erf(), within(2, 5, 8, 37)),
    Entry("tail_exp", lambda x: x.exp(), within(-100, -60, 8, 37)),
    Entry("tail_gate", lambda x, y: x.sigmoid() * y * 100, FAR_BELOW, X),
    Entry("tail_gelu", nn.GELU(), within(-9, -4, 8, 37)),
    Entry("tail_gelu_tanh", nn.GELU("tanh"), within(-30, -5, 8, 37)),
    Entry("tail_glu", lambda x, y: F.glu(torch.cat([x * 100, y]), 0), X, FAR_BELOW),
    Entry("tail_log", lambda x: x.log(), within(0.9999, 1.0001, 8, 37)),
    Entry("tail_mish", nn.Mish(), FAR_BELOW),
    Entry("tail_silu", nn.SiLU(), FAR_BELOW),
    Entry("tail_silu_far", nn.SiLU(), within(-300, -100, 8, 37)),
    Entry("tail_softmax", nn.Softmax(-1), within(-60, 60, 8, 37)),
    Entry("tail_softplus", nn.Softplus(), FAR_BELOW),
    Entry("tail_tanh", lambda x: 1 - x.tanh(), within(4, 10, 8, 37)),
]

FUNCTIONS = [
    Entry("acos", lambda x: x.acos(), within(-1, 1, 8, 37)),
    Entry("asinh", lambda x: x.asinh(), X),
    Entry("atan", lambda x: x.atan(), X),
    Entry("atan2", lambda y, x: y.atan2(x), X, X),
    Entry("atanh", lambda x: x.atanh(), X.then(lambda t: t / (t.abs() + 1))),
    Entry("ceil", lambda x: x.ceil(), X),
    Entry("cos", lambda x: x.cos(), X),
    Entry("erf", lambda x: x.erf(), X),
    Entry("exp", lambda x: x.exp(), X.then(lambda t: t / 2)),
    Entry("expm1", lambda x: x.expm1(), X.then(lambda t: t / 2)),
    Entry("frac", lambda x: x.frac(), X),
    Entry("log", lambda x: x.log(), POSITIVE),
    Entry("log10", lambda x: x.log10(), POSITIVE),
    Entry("log1p", lambda x: x.log1p(), POSITIVE),
    Entry("logit", lambda x: x.logit(0.05), within(0, 1, 8, 37)),
    Entry("pow_cube", lambda x: x**3, X),
    Entry("pow_fraction", lambda x: x**-1.5, POSITIVE),
    Entry("pow_of_number", lambda x: 1.5**x, X),
    Entry("reciprocal", lambda x: x.reciprocal(), NONZERO),
    Entry("round", lambda x: x.round(), X),
    Entry("rsqrt", lambda x: x.rsqrt(), POSITIVE),
    Entry("sign", lambda x: x.sign(), X),
    Entry("sin_far", lambda x: x.sin(), within(0, 4000, 8, 37)),
    Entry("sinh", lambda x: x.sinh(), X.then(lambda t: t / 2)),
    Entry("sqrt", lambda x: x.sqrt(), POSITIVE),
    Entry("tan", lambda x: x.tan(), X),
    Entry("trunc", lambda x: x.trunc(), X),
]

ARITHMETIC = [
    Entry("add_alpha", lambda x, y: x.add(y, alpha=0.3), X, X),
    Entry("add_broadcast", lambda x, y: x + y, normal(3, 1, 5, 1), normal(4, 1, 6)),
    Entry("add_number_alpha", lambda x: x.add(2, alpha=3), X),
    Entry("add_tiny", lambda x: x.abs() + 1e-9, X.then(lambda t: t * 1e-4)),
    Entry("addcdiv", lambda x, y, z: x.addcdiv(y, z, value=0.3), X, X, NONZERO),
    Entry("clamp_crossed", lambda x, low, high: x.clamp(low, high), X, X, X),
    Entry("clamp_max", lambda x: x.clamp(max=-0.5), X),
    Entry("compare_number", lambda x: (x >= 0.5) ^ (x == 0), X),
    Entry("div_broadcast", lambda x, y: x / y, normal(8, 1), NONZERO),
    Entry("div_floor", lambda x, y: x.div(y, rounding_mode="floor"), X, NONZERO),
    Entry("div_trunc", lambda x, y: x.div(y, rounding_mode="trunc"), X, NONZERO),
    Entry("floor_divide_tenths", lambda x, y: x // y, X, X.then(lambda t: t * 0 + 0.1)),
    Entry("fmod", lambda x: x.fmod(0.75), X),
    Entry("lerp", lambda x, y, w: x.lerp(y, w), X, X, within(0, 1, 37)),
    Entry("logaddexp", lambda x, y: x.logaddexp(y), X, X),
    Entry("masked_fill", lambda x, m: x.masked_fill(m, -torch.inf), X, flags(37)),
    Entry("maximum", lambda w, x: x.maximum(w), weight(37), X),
    Entry("mul_near_one", lambda x: x.abs() * 1.000005, X),
    Entry("number_over", lambda x: 2 / x, NONZERO),
    Entry("pow_tensor", lambda x, y: x**y, POSITIVE, within(-2, 2, 37)),
    Entry("remainder", lambda x, y: x % y, X, NONZERO),
    Entry("remainder_number", lambda x: x % -0.75, X),
    Entry("rsub_alpha", lambda x: torch.rsub(x, 1.5, alpha=2), X),
    Entry("sub_alpha", lambda x, y: x.sub(y, alpha=2), X, normal(37)),
    Entry("where_number", lambda x, y: torch.where(x > y, x, 0.25), X, normal(8, 1)),
]

INTEGERS = [
    Entry("bitwise", lambda a, b: (a & b) | ~a, WHOLE, WHOLE),
    Entry("bool_add", lambda a, b: a + b, flags(8, 37), flags(8, 37)),
    Entry("bool_sum", lambda a: a.sum(1), flags(8, 37)),
    Entry("cast_bool", lambda x: x.bool(), X),
    Entry("cast_half_and_back", lambda x: x.half().float() * 2, X),
    Entry("cast_int", lambda x: x.int(), X),
    Entry("cast_int_and_back", lambda x: x.long().float() + 0.5, X),
    Entry("cast_wraps", lambda a: a.to(torch.uint8).int(), WHOLE),
    Entry("int_clamp", lambda a: a.clamp(-3, 20), WHOLE),
    Entry("int_compare_fraction", lambda a: a >= 2.5, integers(0, 6, 8, 37)),
    Entry("int_divide", lambda a, b: a / b, WHOLE, DIVISOR),
    Entry("int_div_trunc", lambda a, b: a.div(b, rounding_mode="trunc"), WHOLE, DIVISOR),
    Entry("int_floor_divide", lambda a, b: a // b, WHOLE, DIVISOR),
    Entry("int_floor_divide_number", lambda a: a // 7, WHOLE),
    Entry("int_fmod", lambda a, b: a.fmod(b), WHOLE, DIVISOR),
    Entry("int_large", lambda a: a * 3 + 1, integers(2**25, 2**26, 8, 37)),
    Entry("int_pow", lambda a: a**3, WHOLE),
    Entry("int_remainder", lambda a, b: a % b, WHOLE, DIVISOR),
    Entry("int_times_fraction", lambda a: a * 0.3, WHOLE),
    Entry("int64_beyond_32_bits", lambda a: a * 100_003, integers(2**20, 2**21, 8, 37)),
    Entry("uint8_add_wraps", lambda a, b: a + b, BYTES, BYTES),
    Entry("uint8_image", lambda a: a.float() / 255 - 0.5, BYTES),
]
