"""Looks for signs that a debug buffer was not written along with a dump.

Neither file names the other. But a run logs some tensors twice, and in the right buffer both
copies hold the same bytes.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping

from numgap.devtools.etdump.blocks import Block
from numgap.devtools.etdump.link import Link
from numgap.errors import InputError
from numgap.formats.executorch.debug_buffer import DebugBuffer
from numgap.formats.executorch.etdump import LoggedTensor

_ALIGNMENT = 64
_Tensors = list[LoggedTensor]


def check_buffer(
    buffer: DebugBuffer, blocks: list[Block], links: Mapping[Block, list[Link]]
) -> str | None:
    needed = blocks[0].dump.buffer_size
    if needed == 0:
        raise InputError(
            f"The dump holds no tensors, so {buffer.path} is not its debug buffer. Leave the "
            "buffer out, or run again with intermediate outputs logged."
        )
    if buffer.size < needed:
        raise InputError(
            f"{buffer.path} has {buffer.size:,} bytes, and the dump refers to {needed:,}. It is "
            "cut short, or belongs to another run. Give the buffer that the same run wrote."
        )
    for block in blocks:
        link = links[block][0] if len(links.get(block, ())) == 1 else None
        for run in {0, len(block.runs) - 1}:
            if sign := next(_signs(buffer, block, run, link), None):
                return sign
    return None


def _signs(buffer: DebugBuffer, block: Block, run: int, link: Link | None) -> Iterator[str]:
    def stored(columns: list[int]) -> _Tensors:
        tensors = (tensor for column in columns for tensor in block.tensors(column, run))
        return [tensor for tensor in tensors if tensor.size and tensor.offset >= 0]

    results = stored([column for step in block.instructions.values() for column in step.logged])
    outputs = stored(block.outputs)
    everything = stored([c for c, key in enumerate(block.keys) if key.type in ("logged", "output")])
    if len(results) > 1 and all(_is_zero(buffer.read(tensor)) for tensor in everything):
        yield "it holds only zeros where a run's tensors should be"
    floats = [tensor for tensor in everything if "float" in tensor.dtype and tensor.size > 4]
    if sum(_is_erased(buffer.read(tensor)) for tensor in floats) > max(len(floats) / 2, 1):
        yield "most of a run's tensors are one byte, repeated"
    if any(buffer.read(t).strip(b"\0\1") for t in everything if t.dtype == "bool"):
        yield "a tensor of booleans holds other numbers than 0 and 1"
    if _has_filled_gaps(buffer, everything):
        yield "it has data in the padding between tensors"
    # An output may be an input or a constant, but the last result is nearly always an output.
    ends_alike = results and any(tensor.size == results[-1].size for tensor in outputs)
    if ends_alike and not _any_twice(buffer, [(output, results) for output in outputs]):
        yield "a run's outputs are not its kernels' results"
    handovers = [
        (tensor, [copy for spot in arguments if (copy := spot.tensor(block, run))])
        for result, arguments in (link.spots.handovers if link else ())
        if (tensor := result.tensor(block, run)) and tensor.offset >= 0
    ]
    if not _any_twice(buffer, handovers):
        yield "no delegate got the tensors that were computed for it"


def _any_twice(buffer: DebugBuffer, pairs: list[tuple[LoggedTensor, _Tensors]]) -> bool:
    """Tell whether some tensor is among its candidates. Zeros are no evidence either way."""
    has_content = False
    for tensor, candidates in pairs:
        if not _is_zero(content := buffer.read(tensor)):
            has_content = True
            if any(c.size == tensor.size and buffer.read(c) == content for c in candidates[::-1]):
                return True
    return not has_content


def _has_filled_gaps(buffer: DebugBuffer, tensors: _Tensors) -> bool:
    """Check the padding, if the buffer ends in zeros. Any other may have started with garbage."""

    def span(start: int, size: int) -> bytes:
        return buffer.read(LoggedTensor("uint8", (size,), (1,), start, size))

    gaps = ((a.offset + a.size, b.offset) for a, b in itertools.pairwise(tensors))
    return _is_zero(span(max(buffer.size - 4096, 0), 4096)) and any(
        0 < end - start < _ALIGNMENT and not _is_zero(span(start, end - start))
        for start, end in gaps
    )


def _is_erased(content: bytes) -> bool:
    return content[0] != 0 and content[0] == content[-1] and not content.strip(content[:1])


def _is_zero(content: bytes) -> bool:
    return content.count(0) == len(content)
