"""Writes a command's files into a folder, with a JSON document that lists them.

The document holds each file's hash. A later run replaces or removes only files that still have it.
While files are being replaced, a journal lists the hashes of both runs, in case this one is killed.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from numgap.errors import InputError
from numgap.storage.atomic_file import check_folder, writing_to
from numgap.storage.limits import read_json
from numgap.storage.report_file import remove_report
from numgap.storage.scratch import locked, scratch_folder

NO_SOURCE = "no_source"
"""The key that marks a document which was written with `--no-source`."""
_UNREADABLE = (OSError, ValueError, LookupError, TypeError, RecursionError)


@dataclass(frozen=True)
class OutputFolder:
    path: Path
    command: str
    """Names the document, as in `fix.json`."""
    has_report: bool = False
    """The folder's report shows the document, and goes with it."""

    def check(self, names: Iterable[str] = ()) -> None:
        """Refuse a folder that cannot be written, or where these names are someone else's."""
        check_folder(self.path)
        with locked(self.path):
            self._replaceable(names)

    def write(
        self, document: str, files: Mapping[str, bytes | Path], *, has_source: bool = True
    ) -> None:
        """`document` is a JSON object. Every file is complete before the first one is replaced."""
        check_folder(self.path)
        with writing_to(self.path), scratch_folder(self.path) as folder:
            earlier = self._replaceable(files)
            drafts = {name: folder / str(number) for number, name in enumerate(files)}
            for name, content in files.items():
                if isinstance(content, Path):
                    shutil.copyfile(content, drafts[name])
                else:
                    drafts[name].write_bytes(content)
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            hashes = {name: _hash(draft) for name, draft in drafts.items()}
            whole = {"kind": self._kind, "sha256": hashes} | json.loads(document)
            whole |= {} if has_source else {NO_SOURCE: True}
            drafts[self._document] = folder / "document"
            drafts[self._document].write_text(json.dumps(whole, indent=1), encoding="utf-8")
            (folder / "journal").write_text(json.dumps([*earlier.items(), *hashes.items()]))
            (folder / "journal").replace(self._journal)
            try:
                self._commit(drafts, earlier.keys() - files.keys())
            except KeyboardInterrupt:
                # Or the folder would be left with files of two runs.
                self._commit(drafts, earlier.keys() - files.keys())
                raise

    def withdraw(self) -> None:
        """Remove an earlier run's document, and those of its files that nobody has changed."""
        if (self.path / self._document).exists():
            with writing_to(self.path):
                self._commit({}, [*self._replaceable(()), self._document])

    def _commit(self, drafts: Mapping[str, Path], stale: Iterable[str]) -> None:
        if self.has_report:
            remove_report(self.path)
        for name, draft in drafts.items():
            if draft.exists():
                draft.replace(self.path / name)
        for name in stale:
            (self.path / name).unlink(missing_ok=True)
        self._journal.unlink(missing_ok=True)

    @property
    def _journal(self) -> Path:
        return self.path / f".numgap-{self.command}-journal"

    @property
    def _document(self) -> str:
        return f"{self.command}.json"

    @property
    def _kind(self) -> str:
        return f"numgap {self.command}"

    def _replaceable(self, needed: Iterable[str]) -> dict[str, str]:
        """Returns the hashes of the files that are as an earlier run left them."""
        listed: list[tuple[str, str]] = []
        with contextlib.suppress(*_UNREADABLE):
            listed += [(name, digest) for name, digest in read_json(self._journal)]
        try:
            if os.path.lexists(self.path / self._document):
                document = read_json(self.path / self._document)
                if document["kind"] != self._kind:
                    raise self._foreign(self._document)
                listed += dict(document["sha256"]).items()
            ours = {name: digest for name, digest in listed if self._holds(name, digest)}
        except _UNREADABLE as error:
            raise self._foreign(self._document) from error
        for name in needed:
            if os.path.lexists(self.path / name) and name not in ours:
                raise self._foreign(name)
        return ours

    def _holds(self, name: str, digest: str) -> bool:
        path = self.path / name
        is_inside = path.is_file() and path.resolve().is_relative_to(self.path.resolve())
        return is_inside and _hash(path) == digest

    def _foreign(self, name: str) -> InputError:
        return InputError(
            f"{self.path / name} is not as numgap {self.command} wrote it, so it will not be "
            "replaced. Move it, or name another folder."
        )


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
