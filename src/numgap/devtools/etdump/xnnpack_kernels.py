"""Matches the kernels that XNNPACK timed to the nodes of their partition.

Its events have only a name, and come in the order of the nodes. Some nodes are fused away, and
some kernels are inserted. A kernel is matched only if every way to line the two up agrees on it.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence

from numgap.formats.executorch.etrecord_graph import RecordNode
from numgap.formats.executorch.xnnpack_blob import operators_for
from numgap.op_traits import BATCH_NORMS, CLAMPS, REARRANGING, base_name
from numgap.results.source.inherited_places import is_quantizer_op

_NORMS = " ".join(BATCH_NORMS)
PRODUCTS = "linear addmm mm bmm convolution"
# These kernels have the name of their kind of node.
_NAMESAKES = (
    "Abs Add ApproxGelu BatchMatrixMultiply Ceiling ELU Exp Floor Gelu Hardswish LeakyReLU Log "
    "Maximum Minimum Multiply Negate PReLU ReciprocalSquareRoot Sigmoid Softmax SquareRoot "
    "Subtract Tanh"
)
OPS_OF = {kind.lower(): frozenset(operators_for(kind)) for kind in _NAMESAKES.split()}
OPS_OF |= {
    kernel: frozenset(ops.split())
    for kernel, ops in {
        "fullyconnected": f"{PRODUCTS} {_NORMS}",
        "dynamicfullyconnected": PRODUCTS,
        "convolution": f"convolution {_NORMS}",
        "deconvolution": "convolution",
        "maxpooling": "max_pool2d max_pool2d_with_indices",
        "averagepooling": "avg_pool2d",
        "resizebilinear": "upsample_bilinear2d",
        "mean": "mean",
        "divide": "div",
        "square": "pow mul",
        "clamp": "relu hardtanh clamp",
        # The name that a quantized function gets when it runs as a table.
        "invalidunaryop": "sigmoid tanh gelu hardswish leaky_relu elu",
        "sine": "sin",
        "cosine": "cos",
        "slice": "slice_copy",
        "constantpad": "constant_pad_nd",
        "transpose": "permute_copy",
        "staticreshape": "view_copy unsqueeze_copy",
        "copy": "cat clone _clone_dim_order",
        "convert": "quantize_per_tensor dequantize_per_tensor quantize_affine",
    }.items()
}
KNOWN_OPS = frozenset().union(*OPS_OF.values())
_PRODUCTS = set(PRODUCTS.split())
_PRODUCT_KERNELS = {kernel for kernel, ops in OPS_OF.items() if ops & _PRODUCTS}
# XNNPACK neither makes these out of other operators, nor drops them.
_ANCHORS = {*_PRODUCT_KERNELS, "softmax"}
ANCHOR_OPS = {*_PRODUCTS, "_softmax"}
_MAY_VANISH = REARRANGING | BATCH_NORMS | CLAMPS | {"cat", "constant_pad_nd", "slice"}
# Around these the back end changes the layout.
_IMAGE_OPS = set(f"{_NORMS} convolution prelu mean max upsample_bilinear2d".split()) | {
    *OPS_OF["maxpooling"],
    *OPS_OF["averagepooling"],
}
_ALWAYS_INSERTED, _LAYOUT = {"convert", "copy"}, {"transpose", "staticreshape"}


def kernel_kind(name: str) -> str:
    """Return `Fully Connected` for `Fully Connected (NC, F32) GEMM #2`."""
    return re.split(r" [(#]", name)[0]


def match_kernels(
    names: Sequence[str], nodes: Sequence[RecordNode], is_certain: Callable[[RecordNode], bool]
) -> list[RecordNode | None] | None:
    """Return a node or None for each kernel, or None if these nodes cannot have run."""
    kernels = list(map(kernel_key, names))
    unknown = {kernel for kernel in kernels if kernel not in OPS_OF}
    ops = [node.short_name for node in nodes]

    def droppable(node: RecordNode) -> bool:
        is_constant = all(value.kind == "constant" for value in node.inputs)
        return is_constant or not is_certain(node) or node.short_name not in KNOWN_OPS

    fusable = [
        droppable(node) or is_quantizer_op(node.op) or base_name(node.op) in _MAY_VANISH
        for node in nodes
    ]
    # An unknown kernel may stand for a product, and an unknown operator may hold some.
    loose = [droppable(n) or bool(unknown) or n.short_name not in ANCHOR_OPS for n in nodes]
    is_familiar = all(op in KNOWN_OPS or is_quantizer_op(op) for op in ops)
    inserted = _ALWAYS_INSERTED | unknown
    attempts = [(inserted, fusable)] if _IMAGE_OPS.isdisjoint(ops) else []
    attempts += [(inserted | _LAYOUT, fusable), (set(kernels) - _ANCHORS, loose)]
    for extra, optional in attempts:
        if (choices := _line_up(kernels, ops, extra, optional)) is not None:
            return [_agreed([None if j is None else nodes[j] for j in own]) for own in choices]
    return None if is_familiar else [None] * len(names)


def kernel_key(name: str) -> str:
    return kernel_kind(name).replace(" ", "").lower()


def _agreed(choices: list[RecordNode | None]) -> RecordNode | None:
    first = choices[0]
    is_alike = first and all(n and (n.handle, n.op) == (first.handle, first.op) for n in choices)
    return first if is_alike else None


def _line_up(
    kernels: list[str], ops: list[str], extra: set[str], optional: list[bool]
) -> list[set[int | None]] | None:
    """Return, for each kernel, the nodes that it stands for in some complete alignment."""

    def steps(kernel: str, start: int) -> Iterator[tuple[int | None, int]]:
        """Yield each node that the kernel could take next, with the count of nodes then used."""
        if kernel in extra:
            yield None, start
        for index in range(start, len(ops)):
            if kernel not in OPS_OF or ops[index] in OPS_OF[kernel]:
                yield index, index + 1
            if not optional[index]:
                break

    reached = [{0}]
    for kernel in kernels:
        reached.append({end for start in reached[-1] for _, end in steps(kernel, start)})
    alive = {start for start in reached.pop() if all(optional[start:])}
    choices: list[set[int | None]] = []
    for kernel in reversed(kernels):
        moves = [(s, node) for s in reached.pop() for node, end in steps(kernel, s) if end in alive]
        alive = {start for start, _ in moves}
        choices.append({node for _, node in moves})
    return choices[::-1] if alive else None


# XNNPACK rewrites arithmetic and finds a GELU in its parts, but leaves these as they are.
_DISTINCT = "sigmoid softmax hardswish leakyrelu prelu elu exp log sine cosine floor ceiling"
_KEPT_KERNELS = {*_DISTINCT.split(), "maxpooling", "resizebilinear", "tanh", "gelu", "approxgelu"}
_KEPT_OPS = {op for kernel in _DISTINCT.split() for op in OPS_OF[kernel]}
_MADE_FROM = {"gelu": {"tanh"}, "approxgelu": {"tanh"}}


def rules_out(names: Sequence[str], possible: Sequence[str], sure: Sequence[str]) -> bool:
    """Tell whether the timed kernels cannot be those of a partition.

    `possible` are the operators that it may hold, and `sure` those that must run.
    """
    kernels = list(map(kernel_key, names))
    products = [n for n, kernel in zip(names, kernels, strict=True) if kernel in _PRODUCT_KERNELS]
    is_quantized = [bool(re.search(r"\bQ[A-Z]+\d", name)) for name in products]
    if any(is_quantized) and not any(map(is_quantizer_op, possible)):
        return True
    if products and not any(is_quantized) and "dequantize_per_channel" in possible:
        return True
    if all(op in KNOWN_OPS or is_quantizer_op(op) for op in possible):
        most = sum(op in _PRODUCTS or op in BATCH_NORMS for op in possible)
        sources = (OPS_OF[k] | _MADE_FROM.get(k, set()) for k in kernels if k in _KEPT_KERNELS)
        if len(products) > most or any(ops.isdisjoint(possible) for ops in sources):
            return True
    if all(kernel in OPS_OF for kernel in kernels):
        given = set().union(*(OPS_OF[kernel] for kernel in kernels))
        given |= {"tanh"} if "gelu" in given else set()
        missing = (_KEPT_OPS | {"tanh", "gelu"}).intersection(sure) - given
        return len(products) < sum(op in _PRODUCTS for op in sure) or bool(missing)
    return False
