"""Targets that stand for what was built, or even run, elsewhere."""

from __future__ import annotations

from pathlib import Path

from numgap.errors import InputError
from numgap.formats.executorch.xnnpack_blob import XNNPACK_BACKEND
from numgap.pipeline.checked_pte import CheckedPteTarget
from numgap.targets.base import Target
from numgap.targets.executorch.device.manifest import read_manifest
from numgap.targets.executorch.device.target import RecordedTarget
from numgap.targets.executorch.prebuilt.given_file import GivenFile
from numgap.targets.executorch.target import PortableTarget
from numgap.targets.registry import find_target

_TARGETS = {"OpenvinoBackend": "openvino", XNNPACK_BACKEND: "xnnpack"}


def standing_in(
    name: str | None, *, pte: Path | None, recorded: Path | None, method: str | None
) -> Target:
    """Without a `name`, the target is the manifest's, or that of the file's delegates."""
    if pte is not None and recorded is not None:
        raise InputError("Both --pte and --recorded are given. Leave one out.")
    if recorded is not None:
        return _recorded(name, Path(recorded).expanduser())
    if pte is None:
        raise InputError("There is no built program. Give one with --pte or --recorded.")
    file = GivenFile(Path(pte).expanduser(), method)
    own = next((_TARGETS[backend] for backend in _TARGETS if backend in file.backends), "portable")
    return CheckedPteTarget(file, executorch_target(name or own, "--pte"))


def executorch_target(name: str, purpose: str) -> PortableTarget:
    target = find_target(name)
    if not isinstance(target, PortableTarget):
        raise InputError(
            f"{purpose} is not for the target {target.name}. Choose xnnpack, openvino or portable; "
            "with the last, the model file's lower() may use any of ExecuTorch's back ends."
        )
    return target


def _recorded(name: str | None, folder: Path) -> Target:
    manifest = read_manifest(folder)
    if name not in (None, manifest.target):
        raise InputError(f"{folder} was made for {manifest.target}. Leave out --target.")
    return RecordedTarget(folder, manifest, executorch_target(manifest.target, "--recorded"))
