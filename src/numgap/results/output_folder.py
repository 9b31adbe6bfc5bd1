"""Writes a command's files into a folder, with a JSON document that lists them.

The document holds each file's hash. A later run replaces or removes only files that still have it.
"""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from numgap.errors import InputError, summarize


@dataclass(frozen=True)
class OutputFolder:
    path: Path
    command: str
    """Names the document, as in `fix.json`."""

    def check(self, names: Iterable[str] = ()) -> None:
        """Refuse a folder that cannot be written, or where these names are someone else's."""
        nearest = next(p for p in (self.path, *self.path.absolute().parents) if p.exists())
        if not nearest.is_dir():
            raise InputError(f"Cannot write to {self.path}: {nearest} is a file. Name a folder.")
        if not os.access(nearest, os.W_OK):
            raise InputError(f"Cannot write to {self.path}: no permission. Name another folder.")
        ours = self._untouched()
        for name in names:
            if os.path.lexists(self.path / name) and name not in ours:
                raise self._foreign(name)

    def write(self, document: str, files: Mapping[str, bytes | Path]) -> None:
        """`document` is a JSON object. Every file is complete before the first one is replaced."""
        self.check(files)
        stale = self._untouched() - files.keys()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".draft-", dir=self.path) as folder:
                drafts = {name: Path(folder, str(number)) for number, name in enumerate(files)}
                for name, content in files.items():
                    if isinstance(content, Path):
                        shutil.copyfile(content, drafts[name])
                    else:
                        drafts[name].write_bytes(content)
                hashes = {name: _hash(draft) for name, draft in drafts.items()}
                whole = {"kind": self._kind, "sha256": hashes} | json.loads(document)
                drafts[self._document] = Path(folder, "document")
                drafts[self._document].write_text(json.dumps(whole, indent=1), encoding="utf-8")
                for name, draft in drafts.items():
                    (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                    draft.replace(self.path / name)
            for name in stale:
                (self.path / name).unlink()
        except OSError as error:
            raise InputError(
                f"Could not write to {self.path} ({summarize(error)}). "
                "Free some space or name another folder."
            ) from error

    @property
    def _document(self) -> str:
        return f"{self.command}.json"

    @property
    def _kind(self) -> str:
        return f"numgap {self.command}"

    def _untouched(self) -> set[str]:
        """The files of an earlier run that are as it left them."""
        if not os.path.lexists(self.path / self._document):
            return set()
        try:
            document = json.loads((self.path / self._document).read_bytes())
            if document["kind"] != self._kind:
                raise self._foreign(self._document)
            paths = {name: self.path / name for name in document["sha256"]}
            return {
                name
                for name, path in paths.items()
                if path.is_file()
                and path.resolve().is_relative_to(self.path.resolve())
                and _hash(path) == document["sha256"][name]
            }
        except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
            raise self._foreign(self._document) from error

    def _foreign(self, name: str) -> InputError:
        return InputError(
            f"{self.path / name} is not as numgap {self.command} wrote it, so it will not be "
            "replaced. Move it, or name another folder."
        )


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
