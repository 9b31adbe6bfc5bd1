"""Raw memory and C calls for Numba code. Arrays would cost more to compile and to pass."""

# mypy: disable-error-code="untyped-decorator"

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


@intrinsic
def pointer(_: Any, address: Any, element: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Sequence[Any]) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return types.CPointer(element.instance_type)(types.int64, element), generate


@intrinsic(prefer_literal=True)
def on_stack(_: Any, words: Any) -> Any:
    """Returns the address of a constant number of 64-bit words, which last until the caller
    returns.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Sequence[Any]) -> Any:
        word = ir.IntType(64)
        return builder.ptrtoint(cgutils.alloca_once(builder, word, words.literal_value), word)

    return types.int64(words), generate


@intrinsic
def call(_: Any, function: Any, arguments: Any) -> Any:
    """Calls the C function at an address with a tuple of integers. Returns its int, if any."""

    def generate(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        operands = cgutils.unpack_tuple(builder, values[1])
        prototype = ir.FunctionType(ir.IntType(32), [operand.type for operand in operands])
        return builder.call(builder.inttoptr(values[0], prototype.as_pointer()), operands)

    return types.int32(types.int64, arguments), generate
