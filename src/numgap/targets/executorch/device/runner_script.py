"""Writes `run.sh`, which feeds a probe folder's samples to ExecuTorch's `executor_runner`."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Mapping, Sequence

from numgap.formats.executorch.pte_method import PteMethod, PteTensor
from numgap.targets.executorch.device.manifest import OUTPUTS, ProbeManifest

_WORK = f"{OUTPUTS}/work"
# In server mode, each line on its input makes the runner read the same files and write the same
# files again. It says that it is done only in its log, which a build may lack.
_FEED = f"""
# Usage: feed PROGRAM LAST_OUTPUT
feed() {{{{
  for sample in {{samples}}; do
    for input in {{inputs}}; do cp inputs/$sample-$input.bin {_WORK}/in-$input.bin; done
    echo
    until [ -e {_WORK}/out-$2.bin ]; do
      [ ! -e {_WORK}/failed ] || exit 1
      sleep 0.05
    done
    for file in {_WORK}/out-*; do mv $file {OUTPUTS}/$1-$sample-${{{{file##*-}}}}; done
  done
}}}}
"""


def runner_obstacle(manifest: ProbeManifest, inputs: Sequence[PteTensor | None]) -> str | None:
    if _needs_server(manifest) and not any(
        x.dtype for x in manifest.layouts[0][: manifest.own_outputs]
    ):
        return "writes only tensors, and this model returns none"
    for call in manifest.calls:
        for tensor, layout in zip(inputs, call.inputs, strict=True):
            if tensor is not None and tensor.shape != layout.shape:
                return "takes inputs of the largest shape only, and a sample is smaller"
    return None


def runner_script(
    manifest: ProbeManifest, is_first_method: bool, programs: Mapping[str, PteMethod]
) -> bytes:
    shared = [f"--data_path={manifest.data}"] if manifest.data else []
    shared += [] if is_first_method else ["--method_name=forward"]
    runs = _served if _needs_server(manifest) else _one_by_one
    lines = [
        "#!/bin/sh",
        "# Usage, in this folder: sh run.sh path/to/executor_runner [further flags]",
        "set -e",
        "[ $# -gt 0 ] || set -- executor_runner",
        f"mkdir -p {OUTPUTS}",
        *runs(manifest, programs, shared),
    ]
    return "\n".join([*lines, ""]).encode()


def _needs_server(manifest: ProbeManifest) -> bool:
    return manifest.has_state and manifest.samples > 1


def _one_by_one(
    manifest: ProbeManifest, programs: Mapping[str, PteMethod], shared: list[str]
) -> Iterator[str]:
    for number, call in enumerate(manifest.calls):
        inputs = [f"inputs/{number}-{i}.bin" for i in range(len(call.inputs))]
        for name in programs:
            yield _command(name, shared, inputs, f"{OUTPUTS}/{name}-{number}")


def _served(
    manifest: ProbeManifest, programs: Mapping[str, PteMethod], shared: list[str]
) -> Iterator[str]:
    numbers = range(len(manifest.calls[0].inputs))
    samples = " ".join(map(str, range(manifest.samples)))
    yield _FEED.format(samples=samples, inputs=" ".join(map(str, numbers)))
    yield f"rm -rf {_WORK} && mkdir {_WORK}"
    for name, method in programs.items():
        last = max(n for n, output in enumerate(method.outputs) if method.tensor(output))
        inputs = [f"{_WORK}/in-{number}.bin" for number in numbers]
        command = _command(name, [*shared, "--server_mode"], inputs, f"{_WORK}/out")
        yield f"feed {name} {last} | {{ {command} || touch {_WORK}/failed; }}"
        yield f"[ ! -e {_WORK}/failed ]"
    yield f"rm -r {_WORK}"


def _command(name: str, shared: list[str], inputs: list[str], outputs: str) -> str:
    flags = [f"--model_path={name}.pte", *shared, f"--inputs={','.join(inputs)}"]
    return f'"$@" {shlex.join([*flags, f"--output_file={outputs}"])} > /dev/null'
