"""Finds the samples in a folder, among the labels and other files that lie beside them."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from numgap.errors import InputError
from numgap.loading.data import media, tensor_files, text_files
from numgap.loading.data.records import DataKind

# Of two files with one name, such as cat.jpg and cat.txt, the later kind is the label.
SUFFIXES: dict[DataKind, tuple[str, ...]] = {
    "sounds": media.SOUNDS,
    "images": media.IMAGES,
    "tensors": tensor_files.SUFFIXES,
    "texts": text_files.SUFFIXES,
}
KNOWN = ", ".join(suffix for suffixes in SUFFIXES.values() for suffix in suffixes)
_UNREADABLE: dict[DataKind, tuple[str, ...]] = {
    "images": (".heic", ".heif", ".jxl", ".dcm", ".exr"),
    "sounds": (".flac", ".mp3", ".ogg", ".opus", ".m4a", ".aac", ".aif", ".aiff"),
}
_ABOUT_THE_DATA = re.compile(r"readme|licen[cs]e|labels?|classes|targets")
_LABEL_ENDING = re.compile(r"[-_.](mask|label|seg|segmentation|gt)s?$")
_KIND_WORDS = re.compile(r"(?<=\d)([-_.][a-z][a-z\d]*)+$")
_LABEL_FOLDER = re.compile(
    r"labels|masks|annotations|trimaps|gt(fine|coarse)?|ground[-_]?truth|segmentation(class|object|s)"
)


def sample_files(folder: Path, takes: Collection[DataKind], notes: list[str]) -> list[Path]:
    """Returns the files of one kind, which is one that the model `takes` if the folder has any."""
    found = sorted(files_in(folder), key=_in_order)
    present = _by_kind([file for file in found if not _is_about_the_data(file)]) or _by_kind(found)
    if not present:
        raise InputError(f"{folder} holds no file that ends in {KNOWN}. Name another folder.")
    kind = _commonest({kind: present[kind] for kind in present if kind in takes} or present)
    files = _without_labels(folder, present[kind])
    stems = {file.stem for file in files}
    for file in found:
        if file.suffix.lower() in _UNREADABLE.get(kind, ()) and file.stem not in stems:
            raise InputError(
                f"numgap cannot decode {file}, which lies among the {kind}. Convert such files to "
                f"{SUFFIXES[kind][0]}, or take them out."
            )
    if others := len(found) - len(files):
        notes.append(f"Of {folder.name}, the {kind} were used, and {others} other files were not.")
    return files


def files_in(folder: Path) -> Iterator[Path]:
    return _walk(folder, {folder.resolve(), *folder.resolve().parents})


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Follows links, and enters no folder twice."""
    try:
        entries = [e for e in folder.iterdir() if not e.name.startswith((".", "__MACOSX"))]
        # A folder goes by its own name rather than by a link's.
        for entry in sorted(entries, key=lambda entry: (entry.is_symlink(), entry)):
            if entry.is_file():
                yield entry
            elif entry.is_dir() and (real := entry.resolve()) not in seen:
                seen.add(real)
                yield from _walk(entry, seen)
            elif not entry.exists():
                raise InputError(
                    f"{entry} is a link to {entry.readlink()}, which is not there. Mend the link, "
                    "or take it out."
                )
    except OSError as error:
        raise InputError(
            f"Cannot read {folder}: {error.strerror}. Make it readable, or take it out."
        ) from error


def _in_order(file: Path) -> list[Any]:
    """`9.npy` comes before `10.npy`, which matters to a model with state."""
    parts = re.split(r"([0-9]+)", file.as_posix())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def _is_about_the_data(file: Path) -> bool:
    is_media = file.suffix.lower() in (*media.IMAGES, *media.SOUNDS)
    return not is_media and _ABOUT_THE_DATA.fullmatch(file.stem.casefold()) is not None


def _by_kind(files: list[Path]) -> dict[DataKind, list[Path]]:
    return {
        kind: own
        for kind, suffixes in SUFFIXES.items()
        if (own := [file for file in files if file.suffix.lower() in suffixes])
    }


def _commonest(present: dict[DataKind, list[Path]]) -> DataKind:
    counts: dict[DataKind, float] = {}
    labelled: set[str] = set()
    for kind, files in present.items():
        stems = {file.stem for file in files}
        are_labels = 2 * len(stems & labelled) > len(labelled)
        # Lists of classes and splits lie beside samples of every kind.
        counts[kind] = 0 if are_labels else len(files) / (2 if kind == "texts" else 1)
        labelled = labelled if are_labels else labelled | stems
    return max(counts, key=counts.__getitem__)


def _without_labels(folder: Path, files: list[Path]) -> list[Path]:
    """Leaves out labels of the samples' own kind, such as `masks/7.png` beside `images/7.jpg`."""

    def labelled_stem(file: Path) -> str | None:
        stem, parents = file.stem.casefold(), file.relative_to(folder).parts[:-1]
        is_apart = any(_LABEL_FOLDER.fullmatch(parent.casefold()) for parent in parents)
        return _LABEL_ENDING.sub("", stem) if is_apart or _LABEL_ENDING.search(stem) else None

    stems = {file.stem.casefold() for file in files if labelled_stem(file) is None}
    # Both may go on with words for their kinds, as 7_left.png and gt/7_ids.png do.
    numbered = {_KIND_WORDS.sub("", stem) for stem in stems}

    def is_label(stem: str | None) -> bool:
        return stem is not None and (stem in stems or _KIND_WORDS.sub("", stem) in numbered)

    return [file for file in files if not is_label(labelled_stem(file))]
