"""Signs that the kernels which XNNPACK timed are not those of a partition."""

from __future__ import annotations

import re
from collections.abc import Sequence

from numgap.devtools.etdump.xnnpack_kernels import KNOWN_OPS, NORMS, OPS_OF, PRODUCTS, kernel_key
from numgap.results.source.inherited_places import is_quantizer_op

_PRODUCTS = set(PRODUCTS.split())
_PRODUCT_KERNELS = {kernel for kernel, ops in OPS_OF.items() if ops & _PRODUCTS}
# XNNPACK rewrites arithmetic and finds a GELU in its parts, but leaves these as they are.
_DISTINCT = "sigmoid softmax hardswish leakyrelu prelu elu exp log sine cosine floor ceiling"
_KEPT_KERNELS = {*_DISTINCT.split(), "maxpooling", "resizebilinear", "tanh", "gelu", "approxgelu"}
_KEPT_OPS = {op for kernel in _DISTINCT.split() for op in OPS_OF[kernel]}
_MADE_FROM = {"gelu": {"tanh"}, "approxgelu": {"tanh"}}


def rules_out(names: Sequence[str], possible: Sequence[str], sure: Sequence[str]) -> bool:
    """`possible` are the operators that the partition may hold, and `sure` those that must run."""
    kernels = list(map(kernel_key, names))
    products = [n for n, kernel in zip(names, kernels, strict=True) if kernel in _PRODUCT_KERNELS]
    is_quantized = [bool(re.search(r"\bQ[A-Z]+\d", name)) for name in products]
    if any(is_quantized) and not any(map(is_quantizer_op, possible)):
        return True
    if products and not any(is_quantized) and "dequantize_per_channel" in possible:
        return True
    if all(op in KNOWN_OPS or is_quantizer_op(op) for op in possible):
        most = sum(op in _PRODUCTS or op in NORMS.split() for op in possible)
        sources = (OPS_OF[k] | _MADE_FROM.get(k, set()) for k in kernels if k in _KEPT_KERNELS)
        if len(products) > most or any(ops.isdisjoint(possible) for ops in sources):
            return True
    if all(kernel in OPS_OF for kernel in kernels):
        given = set().union(*(OPS_OF[kernel] for kernel in kernels))
        given |= {"tanh"} if "gelu" in given else set()
        missing = (_KEPT_OPS | {"tanh", "gelu"}).intersection(sure) - given
        return len(products) < sum(op in _PRODUCTS for op in sure) or bool(missing)
    return False
