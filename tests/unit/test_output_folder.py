"""A command replaces only the files that it wrote itself."""

import json

import pytest

from numgap import InputError
from numgap.storage.output_folder import OutputFolder


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_second_run_replaces_the_first_and_leaves_other_files(tmp_path):
    out = OutputFolder(tmp_path, "fix")
    (tmp_path / "notes.txt").write_text("mine")
    out.write('{"run": 1}', {"model.pte": b"one", "model.ptd": b"weights"})
    out.write('{"run": 2}', {"model.pte": b"two"})
    files = contents(tmp_path)
    assert json.loads(files.pop("fix.json"))["run"] == 2
    assert files == {"model.pte": b"two", "notes.txt": b"mine"}


@pytest.mark.parametrize("name", ["recipe.yaml", "fix.json"])
@pytest.mark.parametrize("was_ours", [False, True])
def test_a_foreign_or_edited_file_is_kept(tmp_path, name, was_ours):
    out = OutputFolder(tmp_path, "fix")
    if was_ours:
        out.write("{}", {"recipe.yaml": b"ours"})
    (tmp_path / name).write_text("[]")
    before = contents(tmp_path)
    with pytest.raises(InputError, match="will not be replaced"):
        out.write("{}", {"recipe.yaml": b"new"})
    assert contents(tmp_path) == before


def test_a_failed_write_leaves_the_earlier_run_whole(tmp_path):
    out = OutputFolder(tmp_path, "fix")
    out.write("{}", {"a": b"1", "b": b"2"})
    before = contents(tmp_path)
    with pytest.raises(InputError, match="Could not write"):
        out.write("{}", {"a": b"3", "b": tmp_path / "missing"})
    assert contents(tmp_path) == before


def test_a_file_is_no_folder(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="is a file"):
        OutputFolder(tmp_path / "file" / "out", "fix").check()
