"""Makes a probed program also return its build's stamp, its inputs and its previous inputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import BinaryIO, NamedTuple

from numgap.formats.executorch.pte import PteFile
from numgap.targets.executorch.probing.instrument import Editor, Probe


class Witnesses(NamedTuple):
    """Positions among the outputs. Only a program with state has the middle two."""

    inputs: range
    earlier_inputs: range
    was_called: int | None
    """Zeros in the first call, and the stamp afterwards."""
    stamp: int
    """Last, so that a run that was cut off while it wrote its files has none."""


def witnesses(first: int, tensor_inputs: int, has_state: bool) -> Witnesses:
    inputs = range(first, first + tensor_inputs)
    if not has_state:
        return Witnesses(inputs, range(0), None, inputs.stop)
    earlier = range(inputs.stop, inputs.stop + tensor_inputs)
    return Witnesses(inputs, earlier, earlier.stop, earlier.stop + 1)


def write_stamped(
    pte: PteFile, probes: Sequence[Probe], stamp: bytes, has_state: bool, file: BinaryIO
) -> None:
    editor = Editor(pte)
    inputs = list(filter(editor.method.tensor, editor.method.inputs))
    echoes = [editor.tensor_like(value) for value in inputs]
    stamped, history = editor.tensor_of(stamp), []
    if has_state:
        # The probes' memory is never reused, so it still holds what the last call left there.
        history = [*map(editor.tensor_like, inputs), editor.tensor_of(bytes(len(stamp)))]
        mark = editor.tensor_of(bytes(len(stamp)))
        for source, destination in zip([*echoes, mark], history, strict=True):
            editor.copy(source, destination, 0)
        editor.copy(stamped, mark, 0)
    for value, echo in zip(inputs, echoes, strict=True):
        editor.copy(value, echo, 0)
    editor.write([*editor.probe(probes), *echoes, *history, stamped], file)
