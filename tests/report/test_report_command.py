import json
import re
import shutil
from importlib import resources

import pytest
import torch
from support import CASES, ROOT, run_numgap

import numgap

STORED = ROOT / "tests" / "stored"


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(STORED / "format-1-with-graph", tmp_path / "run")


def test_it_writes_into_the_runs_folder_and_exports_for_model_explorer(run, tmp_path):
    done = run_numgap("report", run, "--model-explorer", tmp_path / "overlay", "--json")
    assert json.loads(done.stdout) == {
        "format": 1,
        "report": str(run / "report.html"),
        "model_explorer": str(tmp_path / "overlay"),
    }
    files = {path.stem: json.loads(path.read_text()) for path in (tmp_path / "overlay").iterdir()}
    nodes = {node["id"]: node for node in files["graph"]["graphs"][0]["nodes"]}
    sources = {edge["sourceNodeId"] for node in nodes.values() for edge in node["incomingEdges"]}
    assert sources and sources <= nodes.keys()
    for name, worst in (("share", max), ("local-snr", min)):
        values = {node: each["value"] for node, each in files[name]["results"].items()}
        assert nodes[worst(values, key=values.get)]["namespace"] == "adapter"


def test_a_file_of_the_users_is_never_replaced(command, tmp_path):
    (tmp_path / "report.html").write_text("<p>mine</p>")
    done = command(
        "compare", CASES / "fp16_rmsnorm_square.py", "--target", "bf16", "--out", tmp_path
    )
    assert done.exit_code == 0 and "No report was written" in done.stdout
    with pytest.raises(numgap.InputError, match="numgap did not write it"):
        numgap.report(tmp_path)
    assert (tmp_path / "report.html").read_text() == "<p>mine</p>"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing"], "There is no missing. Name a folder"),
        (["."], "holds no run and no training log"),
        ([STORED / "recipe-format-1" / "recipe.yaml"], "Cannot read"),
        ([STORED / "format-1", STORED / "log-format-1"], "Only two comparisons"),
        (
            [STORED / "format-1", "--out", "a.html", "--model-explorer", "b"],
            "stored with its graph",
        ),
    ],
)
def test_what_has_no_report_is_refused(tmp_path, arguments, message):
    done = run_numgap("report", *arguments, cwd=tmp_path)
    assert done.returncode == 2 and message in " ".join(done.stderr.split())
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("change", "message"), [({"format": 2}, "Upgrade numgap"), ({"changes": 1}, "damaged")]
)
def test_a_document_that_cannot_be_trusted_is_refused(tmp_path, change, message):
    document = json.loads((STORED / "fix-format-1" / "fix.json").read_text())
    (tmp_path / "fix.json").write_text(json.dumps(document | change))
    with pytest.raises(numgap.InputError, match=message):
        numgap.report(tmp_path)


def test_a_value_that_is_no_result_is_refused():
    with pytest.raises(numgap.InputError, match="Tensor has no report"):
        numgap.report(torch.ones(1))


def test_the_scripts_names_are_unique_since_they_share_one_scope():
    files = (resources.files("numgap.render.page") / "assets").iterdir()
    code = "".join(file.read_text("utf-8") for file in files if file.name.endswith(".js"))
    names = re.findall(r"^(?:export )?(?:async )?(?:function|const|let) (\w+)", code, re.M)
    assert len(names) == len(set(names)) > 100
    assert "</script" not in code


def labels_in(report):
    data = re.search(r'<script id="data"[^>]*>(.*?)</script>', report.read_text("utf-8"))[1]
    return [run["label"] for run in json.loads(data)["runs"]]


def test_a_folders_runs_go_by_their_folders_names_and_the_newest_command_counts(tmp_path):
    given = (torch.nn.Linear(3, 2), torch.randn(2, 3))
    for name in ("before", "after"):
        numgap.compare(*given, target="fp16", out=tmp_path / name)
    assert labels_in(numgap.report(tmp_path)) == ["before", "after"]
    numgap.compare(*given, target="bf16", out=tmp_path)
    numgap.compare(*given, target="fp16", out=tmp_path / "later")
    assert labels_in(numgap.report(tmp_path)) == ["bf16"]
    numgap.compare(*given, target=["fp16", "bf16"], out=tmp_path)
    assert labels_in(numgap.report(tmp_path)) == ["fp16", "bf16"]


def test_a_new_name_without_an_ending_is_a_folder(run, tmp_path):
    assert numgap.report(run, out=tmp_path / "shared") == tmp_path / "shared" / "report.html"
