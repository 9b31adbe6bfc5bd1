"""Puts a command's result into `--out`, so that all that numgap left there is of one run."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from numgap.api.report import add_report
from numgap.api.report_runs import without_source
from numgap.errors import InputError
from numgap.results.comparison import RECORDED, Comparison
from numgap.results.delegation import Delegation
from numgap.results.profile import Profile
from numgap.results.repair import Repair
from numgap.results.side_by_side import SideBySide
from numgap.results.stored import run_folder
from numgap.results.stored.run_folder import RESULT, Group
from numgap.storage.atomic_file import writing_to
from numgap.storage.full_disk import is_full
from numgap.storage.output_folder import OutputFolder
from numgap.storage.report_file import remove_report

REJECTED = "rejected"


class ComparisonStore:
    """The `--out` of compare. It removes no baseline, and replaces one only with a passing run."""

    def __init__(self, out: Path, baseline: Path | None, held_to: Sequence[Path]) -> None:
        """`held_to` are the runs in `baseline` that this one is compared with."""
        self._out, self._baseline, self._held_to = out, baseline, held_to
        inner = [] if baseline is None else list(run_folder.target_folders(baseline))
        self._accepted = [folder / RESULT for folder in (*held_to, *inner)]
        self._is_baseline = baseline is not None and _is_same(out, baseline)

    def check(self, targets: Sequence[str] = ()) -> None:
        """`targets` are given if there are several, each with a folder of its own."""
        for folder in self._folders(self._out, targets):
            run_folder.check_writable(folder)

    def store(self, result: Comparison | SideBySide, *, passes: bool, source: bool) -> None:
        runs = result.comparisons if isinstance(result, SideBySide) else [result]
        failures = result.failures if isinstance(result, SideBySide) else []
        targets = [run.target for run in runs] if isinstance(result, SideBySide) else []
        targets += [failure.target for failure in failures]
        out = self._out
        is_rejected = not passes and self._reaches_baseline(out, targets)
        if is_rejected:
            out /= REJECTED
            if self._reaches_baseline(out, targets):
                raise InputError(f"{out} is the baseline too. Name another folder for --out.")
        elif self._is_baseline and not targets and not _is_same(out, self._held_to[0]):
            # The baseline is of several targets, and the others keep theirs.
            out /= self._held_to[0].name
        for run in runs:
            if run.baseline is not None and out != self._out:
                run.baseline.stored_in = str(out)
                kept = f"The baseline was kept, since this run fails. The run is in {out}."
                run.baseline.notes += [kept] if is_rejected else []
        if runs or out.is_dir():
            with writing_to(out):
                self._write(result, out, is_rejected, source)

    def withdraw(self) -> None:
        """Removes the earlier run.

        The run gave no result, so the earlier one must not pass for it.
        """
        out = self._out / REJECTED if self._reaches_baseline(self._out, ()) else self._out
        if out.is_dir():
            with writing_to(out):
                self._remove([out] if out == self._out or _is_rejected(out) else [])
                self._remove(_parts_of(out))

    def _write(
        self, result: Comparison | SideBySide, out: Path, is_rejected: bool, source: bool
    ) -> None:
        if isinstance(result, Comparison):
            earlier = run_folder.group_of(out)
            shown = result if source else without_source(result)
            run_folder.save(shown, out, Group(is_rejected=is_rejected))
            if earlier.targets:
                remove_report(out.resolve().parent)
            written, stale = [out], _parts_of(out)
        else:
            targets = [run.target for run in result.comparisons]
            together = result if source else without_source(result)
            group = Group(targets, together.failures, is_rejected)
            written = [out / target for target in targets]
            stale = [out, *(out / failure.target for failure in result.failures), *_parts_of(out)]
            remove_report(out)
            for shown, folder in zip(together.comparisons, written, strict=True):
                with writing_to(folder):
                    run_folder.save(shown, folder, group)
                    add_report(result[shown.target], folder, source=source)
        self._remove(folder for folder in stale if folder not in written)
        if written:
            add_report(result, out, source=source)

    def _remove(self, folders: Iterable[Path]) -> None:
        for folder in list(folders):
            if self._is_accepted(folder):
                continue
            group = run_folder.group_of(folder)
            if group.targets:
                remove_report(folder.parent)
            run_folder.remove(folder)
            if group.targets and group.is_rejected:
                with contextlib.suppress(OSError):
                    folder.parent.rmdir()

    def _reaches_baseline(self, out: Path, targets: Sequence[str]) -> bool:
        is_root = self._baseline is not None and _is_same(out, self._baseline)
        return is_root or any(map(self._is_accepted, self._folders(out, targets)))

    def _is_accepted(self, folder: Path) -> bool:
        return any(_is_same(folder / RESULT, path) for path in self._accepted)

    @staticmethod
    def _folders(out: Path, targets: Sequence[str]) -> list[Path]:
        return [out / target for target in targets] or [out]


def store_command(
    result: Repair | Delegation | Profile,
    folder: OutputFolder,
    files: Mapping[str, bytes | Path],
    *,
    source: bool,
    data_names: Iterable[str] = (),
) -> None:
    """Writes a command's document, the files that it lists, and the report."""
    shown = result if source else without_source(result, data_names)
    with writing_to(folder.path):
        if isinstance(shown, Profile):
            if shown.comparison is None:
                _remove_recorded_run(folder.path)
            else:
                run_folder.save(shown.comparison, folder.path)
        folder.write(shown.to_json(), files, has_source=source)
        add_report(result if isinstance(result, Profile) else shown, folder.path, source=source)


def withdraw_command(folder: OutputFolder) -> None:
    folder.withdraw()
    if folder.command == "inspect":
        _remove_recorded_run(folder.path)


@contextlib.contextmanager
def on_failure(withdraw: Callable[[], None] | None) -> Iterator[None]:
    """Calls `withdraw` if the work fails.

    A full disk or an interruption says nothing about the model, so the earlier run stays.
    """
    try:
        yield
    except Exception as error:
        if withdraw is not None and not is_full(error):
            # The user needs the first error.
            with contextlib.suppress(InputError, OSError):
                withdraw()
        raise


def _remove_recorded_run(folder: Path) -> None:
    if run_folder.target_of(folder) == RECORDED:
        run_folder.remove(folder)


def _parts_of(out: Path) -> list[Path]:
    """Returns the runs that numgap itself put below `out`.

    Others there had an `--out` of their own.
    """
    rejected = out / REJECTED
    own = [folder for folder in run_folder.target_folders(out) if not folder.is_symlink()]
    parts = [folder for folder in own if run_folder.group_of(folder).targets]
    if rejected.is_symlink():
        return parts
    return [*parts, *filter(_is_rejected, [*run_folder.target_folders(rejected), rejected])]


def _is_rejected(folder: Path) -> bool:
    return run_folder.group_of(folder).is_rejected


def _is_same(first: Path, second: Path) -> bool:
    try:
        # A folder that is not there yet may be left again by "..".
        return first.resolve().samefile(second)
    except OSError:
        return False
