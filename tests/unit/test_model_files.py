import pickle
import zipfile

import pytest
import torch

from numgap import InputError
from numgap.loading.model_file import open_model

MODEL = "import torch\n\ndef build():\n    # café\n    return torch.nn.Tanh(), (torch.ones(2),)\n"


def load(path):
    with open_model(path) as spec:
        return spec


@pytest.mark.parametrize(
    "content",
    [MODEL.encode(), MODEL.encode("utf-8-sig"), MODEL.replace("\n", "\r\n").encode()],
    ids=["plain", "byte order mark", "CRLF"],
)
def test_a_file_loads_however_it_was_saved(tmp_path, content):
    (tmp_path / "my model.py").write_bytes(content)
    assert load(tmp_path / "my model.py").example.args[0].tolist() == [1, 1]


def test_a_file_imports_its_neighbours_and_skips_its_main_block(tmp_path):
    (tmp_path / "neighbour_of_model.py").write_text(MODEL, encoding="utf-8")
    text = "from neighbour_of_model import build\nif __name__ == '__main__':\n    1 / 0\n"
    (tmp_path / "model.py").write_text(text)
    assert isinstance(load(tmp_path / "model.py").model, torch.nn.Tanh)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", r"defines no build\(\)"),
        ("def build(:", "SyntaxError"),
        ("import sys\nsys.exit(0)", r"model.py:2 with SystemExit"),
        ("def build():\n    return {}['key']", r"build\(\) failed at .*model.py:2 with KeyError"),
        ("def build():\n    return 1", r"Return the pair \(model, example_inputs\)"),
        ("def build():\n    return len, ()", "Give a torch.nn.Module"),
        (MODEL + "samples = [1]", "make it a function"),
        (MODEL + "def samples():\n    return torch.ones(2)", "Give a list"),
    ],
)
def test_a_mistake_in_the_file_is_named(tmp_path, text, message):
    (tmp_path / "model.py").write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match=message):
        load(tmp_path / "model.py")


class Planted:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.fixture
def archive(tmp_path):
    exported = torch.export.export(torch.nn.Linear(2, 2), (torch.ones(2),))
    torch.export.save(exported, tmp_path / "model.pt2")
    return tmp_path / "model.pt2"


def test_a_pt2_file_brings_its_example_inputs(archive):
    assert load(archive).example.args[0].tolist() == [1, 1]


def test_a_cut_pt2_file_is_refused(archive):
    archive.write_bytes(archive.read_bytes()[:-100])
    with pytest.raises(InputError, match="Save it again"):
        load(archive)


def test_a_pt2_file_cannot_run_code(archive, tmp_path):
    payload = pickle.dumps(Planted(tmp_path / "ran"), protocol=2)
    with zipfile.ZipFile(archive) as source, zipfile.ZipFile(tmp_path / "bad.pt2", "w") as bad:
        assert any("sample_inputs" in name for name in source.namelist())
        for name in source.namelist():
            bad.writestr(name, payload if "sample_inputs" in name else source.read(name))
    with pytest.raises(InputError, match="pickled objects"):
        load(tmp_path / "bad.pt2")
    assert not (tmp_path / "ran").exists()


def test_neighbours_of_one_name_are_not_mixed_up(tmp_path):
    for layer in ("Tanh", "ReLU"):
        (tmp_path / layer).mkdir()
        (tmp_path / layer / "net.py").write_text(MODEL.replace("Tanh", layer), encoding="utf-8")
        (tmp_path / layer / "model.py").write_text("from net import build")
        assert type(load(tmp_path / layer / "model.py").model).__name__ == layer
