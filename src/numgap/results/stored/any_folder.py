"""Opens whatever a command stored in a folder."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

from numgap.errors import InputError
from numgap.results import delegation, profile, repair, side_by_side, strict_json
from numgap.results.comparison import Comparison
from numgap.results.delegation import Delegation
from numgap.results.profile import Profile
from numgap.results.repair import Repair
from numgap.results.side_by_side import SideBySide
from numgap.results.source.source_files import modified_at
from numgap.results.stored import run_folder
from numgap.results.training.log import TrainingLog, load_log
from numgap.results.training.log_diff import LogDiff
from numgap.results.training.log_folder import STATS, files_by_rank
from numgap.storage.output_folder import NO_SOURCE

Result = Comparison | SideBySide | Repair | Delegation | Profile | TrainingLog | LogDiff

_COMMANDS: dict[str, tuple[type, int]] = {
    "inspect": (Profile, profile.FORMAT),
    "fix": (Repair, repair.FORMAT),
    "delegation": (Delegation, delegation.FORMAT),
}
_ADVICE = "Name a folder that --out or numgap.watch wrote."


class Stored(NamedTuple):
    result: Result
    folder: Path
    time: float
    """When it was written."""
    labels: tuple[str, ...] = ()
    """The names of several runs in one folder, which may be on the same target."""
    has_source: bool = True
    """If false, its paths are only names, which must not be looked up."""


def open_stored(named: Path) -> Stored:
    """`named` is a folder or a document in it. Of several in one folder, the newest counts."""
    if not named.exists():
        raise InputError(f"There is no {named}. {_ADVICE}")
    documents = [*_own_documents(named), *_inner_runs(named)] if named.is_dir() else [named]
    path = max(documents, key=modified_at, default=None)
    if path is None:
        raise InputError(f"{named} holds no run and no training log. {_ADVICE}")
    folder, time = named if named.is_dir() else named.parent, modified_at(path)
    if path.parent != folder:
        # The newest run names those that belong to it, if it was one of several targets.
        group = run_folder.group_of(path.parent)
        folders = [each.parent for each in _inner_runs(folder)]
        if path.parent.name in group.targets:
            folders = [folder / name for name in group.targets if folder / name in folders]
        runs = list(map(run_folder.load, folders))
        together = SideBySide(side_by_side.FORMAT, runs[0].model, runs, group.failures)
        return Stored(together, folder, time, tuple(each.name for each in folders))
    if path.name == run_folder.RESULT:
        return Stored(run_folder.load(folder), folder, time)
    if path.suffix == ".jsonl":
        return Stored(load_log(named), folder, time)
    result, has_source = _command_result(path)
    return Stored(result, folder, time, has_source=has_source)


def _own_documents(folder: Path) -> list[Path]:
    names = [*(f"{command}.json" for command in _COMMANDS), run_folder.RESULT]
    own = [folder / name for name in names if (folder / name).is_file()]
    return [*own, *files_by_rank(folder, STATS).values()]


def _inner_runs(folder: Path) -> list[Path]:
    """Returns the runs below the folder, oldest first.

    Beside a folder's own result, only targets' folders count.
    """
    found = sorted(folder.glob(f"*/{run_folder.RESULT}"), key=lambda p: (modified_at(p), p))
    if _own_documents(folder):
        return [path for path in found if run_folder.target_of(path.parent) == path.parent.name]
    return found


def _command_result(path: Path) -> tuple[Any, bool]:
    """Returns the result, and whether it was stored with its source."""
    foreign = f"is not a result that a report can show. {_ADVICE}"
    formats = {f"numgap {command}": known for command, (_, known) in _COMMANDS.items()}
    document = strict_json.read(path, formats, foreign, _ADVICE)
    command = document["kind"].removeprefix("numgap ")
    kind, _ = _COMMANDS[command]
    result: Any = strict_json.structure_stored(document, kind, path, f"Run {command} again.")
    if kind is Profile and result.comparison and path.with_name(run_folder.RESULT).exists():
        # The tensors are in the run beside it, unless another command has replaced that.
        whole = run_folder.load(path.parent)
        if whole.to_json() == result.comparison.to_json():
            result.comparison = whole
    return result, not document.get(NO_SOURCE)
