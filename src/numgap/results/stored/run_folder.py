"""Stores a comparison as `result.json` and one safetensors file.

The tensor file has a fresh name each time, and `result.json`, which names it, is replaced last.
An interrupted write therefore leaves the earlier run whole.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from numgap.errors import InputError, summarize
from numgap.results import strict_json
from numgap.results.comparison import FORMAT, Comparison, SiteTensors
from numgap.results.report.graph_summary import GraphSummary
from numgap.results.side_by_side import Failure
from numgap.storage.atomic_file import check_folder, writing_to
from numgap.storage.report_file import remove_report
from numgap.storage.scratch import scratch_folder

if TYPE_CHECKING:
    import torch

RESULT = "result.json"
_KIND = "numgap comparison"
_AGAIN = "Run compare again."
_OUTLINE = "outline"
_TENSOR_FILE = re.compile(r"tensors-[0-9a-f]{32}\.safetensors")

# Site name, then sample number, then the keys of the three tensors.
_Index = dict[str, dict[str, list[str]]]


@dataclass
class Group:
    """How a run came to lie in a folder below its command's `--out`."""

    targets: list[str] = field(default_factory=list)
    """Those that ran side by side and gave a result, in order."""
    failures: list[Failure] = field(default_factory=list)
    is_rejected: bool = False
    """It failed, and was kept away from its baseline."""


def check_writable(folder: Path) -> None:
    """Refuse a destination that cannot be written, or whose `result.json` is not ours."""
    check_folder(folder)
    if (folder / RESULT).exists():
        try:
            _read_document(folder)
        except InputError as error:
            raise InputError(
                f"{folder / RESULT} was not written by this version of numgap, so it will not be "
                "replaced. Name another folder."
            ) from error


def save(result: Comparison, folder: Path, group: Group | None = None) -> None:
    check_folder(folder)
    name = f"tensors-{uuid.uuid4().hex}.safetensors"
    with writing_to(folder), scratch_folder(folder) as drafts:
        check_writable(folder)
        _save_tensors(result, drafts / name)
        document = {"kind": _KIND, "tensor_file": name} | json.loads(result.to_json())
        if group not in (None, Group()):
            document["group"] = json.loads(strict_json.dumps(group))
        (drafts / RESULT).write_text(json.dumps(document, indent=1), encoding="utf-8")
        (drafts / name).replace(folder / name)
        remove_report(folder)
        (drafts / RESULT).replace(folder / RESULT)
        # The earlier run's, and any that a killed run left.
        _remove_tensor_files(folder, but=name)


def remove(folder: Path) -> None:
    """Remove the run in `folder`, if there is one of ours, with its report."""
    if target_of(folder) is not None:
        with writing_to(folder):
            remove_report(folder)
            (folder / RESULT).unlink(missing_ok=True)
            _remove_tensor_files(folder)
        # It fails if the user has files there, or while a command writes to the folder.
        with contextlib.suppress(OSError):
            folder.rmdir()


def target_of(folder: Path) -> str | None:
    """Returns the target of the run in the folder, or None if it holds no run of ours."""
    try:
        return str(_read_document(folder).get("target"))
    except InputError:
        return None


def group_of(folder: Path) -> Group:
    try:
        return strict_json.structure(_read_document(folder).get("group", {}), Group)
    except (InputError, ValueError, TypeError):
        return Group()


def target_folders(parent: Path) -> Iterator[Path]:
    """Returns the runs directly below `parent` that are named after their target."""
    folders = sorted(path.parent for path in parent.glob(f"*/{RESULT}"))
    return (folder for folder in folders if target_of(folder) == folder.name)


def load(folder: str | os.PathLike[str]) -> Comparison:
    """Open a run that `--out` or `compare(out=...)` wrote. Tensors are read when asked for."""
    path = Path(folder).expanduser()
    document = _read_document(path)
    result = strict_json.structure_stored(document, Comparison, path / RESULT, _AGAIN)
    result._tensors = stored = _StoredTensors((path / document["tensor_file"]).absolute())
    result._outline = stored.outline
    return result


def _remove_tensor_files(folder: Path, but: str | None = None) -> None:
    for path in folder.iterdir():
        if _TENSOR_FILE.fullmatch(path.name) and path.name != but:
            path.unlink()


def _read_document(folder: Path) -> dict[str, Any]:
    path = folder / RESULT
    if not path.is_file():
        raise InputError(f"{folder} holds no {RESULT}. Name a folder that `--out` wrote.")
    foreign = "is not a numgap result. Name a folder that `--out` wrote."
    document = strict_json.read(path, {_KIND: FORMAT}, foreign, _AGAIN)
    if not _TENSOR_FILE.fullmatch(str(document.get("tensor_file"))):
        raise InputError(f"{path} is damaged: it names no tensor file. Run compare again.")
    return document


def _save_tensors(result: Comparison, path: Path) -> None:
    import torch

    # Sites share many tensors, such as a weight across samples; each is stored once.
    keys: dict[int, str] = {}
    stored: dict[str, torch.Tensor] = {}
    index: _Index = {}
    for (name, sample), tensors in result._tensors.items():
        for tensor in tensors:
            stored[keys.setdefault(id(tensor), str(len(keys)))] = tensor
        index.setdefault(name, {})[str(sample)] = [keys[id(tensor)] for tensor in tensors]
    if result._outline is not None:
        text = bytearray(strict_json.dumps(result._outline, indent=None).encode())
        stored[_OUTLINE] = torch.frombuffer(text, dtype=torch.uint8)
    _write_safetensors(path, stored, {"sites": json.dumps(index)})


def _write_safetensors(
    path: Path, tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str]
) -> None:
    """Copies at most one tensor at a time. `save_file` needs a dense copy of each, all at once."""
    import torch
    from safetensors.torch import save

    @functools.cache
    def name_of(dtype: torch.dtype) -> str:
        return json.loads(save({"empty": torch.empty(0, dtype=dtype)})[8:])["empty"]["dtype"]

    # With the widest elements first, every tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].element_size())
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for key, tensor in ordered:
        span = [end, end := end + tensor.nbytes]
        header[key] = {"dtype": name_of(tensor.dtype), "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, tensor in ordered:
            file.write(_bytes_of(tensor))


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    import torch

    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy().data


class _StoredTensors(Mapping[tuple[str, int], SiteTensors]):
    def __init__(self, path: Path) -> None:
        self._path = path
        with self._open("numpy") as file:
            index: _Index = json.loads((file.metadata() or {}).get("sites", "{}"))
            names = file.keys()
            text = file.get_tensor(_OUTLINE).tobytes() if _OUTLINE in names else None
        try:
            self.outline = text and strict_json.structure(json.loads(text), GraphSummary)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is damaged: {error}. Run compare again.") from error
        self._keys = {
            (name, int(sample)): keys
            for name, samples in index.items()
            for sample, keys in samples.items()
        }

    def __getitem__(self, key: tuple[str, int]) -> SiteTensors:
        return SiteTensors(*(self._file.get_tensor(name) for name in self._keys[key]))

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[tuple[str, int]]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_file"}

    @functools.cached_property
    def _file(self) -> Any:
        """The file stays open, since each opening reads the index of every tensor."""
        return self._open("pt")

    def _open(self, framework: str) -> Any:
        try:
            return safe_open(self._path, framework=framework)
        except (OSError, SafetensorError) as error:
            raise InputError(
                f"Cannot read the run's tensors in {self._path} ({summarize(error)}). "
                "Copy the whole folder, or run compare again."
            ) from error
