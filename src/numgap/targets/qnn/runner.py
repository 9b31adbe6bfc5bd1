"""The child process: ExecuTorch's runner with Qualcomm's libraries, and with its tensor dump."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from numgap.formats.executorch.debug_buffer import DebugBuffer
from numgap.formats.executorch.etdump import Dump, LoggedTensor, read_dump
from numgap.storage.scratch import scratch_folder
from numgap.targets.child import Announce
from numgap.targets.executorch import runner
from numgap.targets.qnn.sdk import load_libraries
from numgap.targets.tensor_file import write_values


def _run(request: dict[str, Any], announce: Announce) -> Any:
    load_libraries()
    return (_dumped if "dumped" in request else runner.run)(request, announce)


def _dumped(request: dict[str, Any], announce: Announce) -> Any:
    """Each call's values are its outputs, and then the wanted tensors or None."""
    from executorch.runtime import Runtime

    announce("load", None)
    options = {"enable_etdump": True, "debug_buffer_size": request["buffer_size"]}
    program = Runtime.get().load_program(Path(request["program"]), **options)
    method, results = program.load_method("forward"), []
    for index, sample in enumerate(torch.load(request["inputs"], weights_only=True)):
        announce("run", index)
        results.append(method.execute(sample))
    with Path(request["outputs"]).open("wb") as file, scratch_folder() as folder:
        # Once it has been written, the dump takes no more tensors.
        program.write_etdump_result_to_file(str(folder / "dump"), str(folder / "buffer"))
        dump, buffer = read_dump((folder / "dump").read_bytes()), DebugBuffer(folder / "buffer")
        runs = list(itertools.pairwise(dump.bounds))[-len(results) :]
        return [
            write_values(file, [*outputs, *_tensors(dump, buffer, range(*run), request["dumped"])])
            for outputs, run in zip(results, runs, strict=True)
        ]


def _tensors(
    dump: Dump, buffer: DebugBuffer, events: range, wanted: list[list[Any]]
) -> Iterator[torch.Tensor | None]:
    keys = ((dump.keys[dump.key[event]], event) for event in events)
    logged = {(k.instruction, k.identifier): event for k, event in keys if k.type == "logged"}
    for instruction, name in wanted:
        value = dump.value(logged[instruction, name]) if (instruction, name) in logged else None
        yield (
            buffer.tensor(value) if isinstance(value, LoggedTensor) and value.offset >= 0 else None
        )


if __name__ == "__main__":
    runner.main(_run)
