"""A run is killed, or gets Ctrl-C. Each wait for a run is also one for all of its children."""

import hashlib
import json
import subprocess
import sys
from signal import SIGINT, SIGKILL

import pytest

import numgap

ENDINGS = [pytest.param(SIGKILL, -SIGKILL, id="kill"), pytest.param(SIGINT, 130, id="ctrl-c")]
COMPARE = "compare new.py --target onnxruntime --out out --json"
QUANTIZE = "compare new.py --target xnnpack --quantize int8 --out out"
BEFORE_THE_RESULT = [
    "Loading the model",
    "Exporting",
    "Quantizing",
    "Building for",
    "rename build-",
    "Running on",
    "Analysing",
    "rename tensors-",
    "rename result.json",
]
AFTER_THE_RESULT = ["remove tensors-", "rename report.html"]


@pytest.mark.parametrize(("signal", "status"), ENDINGS)
def test_a_comparison_ends_at_each_stage(computer, signal, status):
    assert computer.run("compare old.py --target fp16 --out out").status == 0
    report = computer.results()["report.html"]
    for moment in [*BEFORE_THE_RESULT, *AFTER_THE_RESULT]:
        command = QUANTIZE if moment == "Quantizing" else COMPARE
        run = computer.run(command, at=moment, signal=signal, hangs_runtime=moment == "Analysing")
        assert (moment, run.status, run.stderr) == (moment, status, "")

        stored = numgap.load(computer.out)
        assert stored.model == ("old.py" if moment in BEFORE_THE_RESULT else "new.py")
        assert stored.tensors(stored.sites[-1]).target.shape == (2, 4)
        # The earlier page goes just before the earlier result.
        is_replacing = moment in ["rename result.json", *AFTER_THE_RESULT]
        assert computer.results().get("report.html") == (None if is_replacing else report)
        # At most what one run leaves: a temporary folder, or a draft with its lock.
        assert len(computer.litter()) <= (2 if signal == SIGKILL else 0), moment

    document = computer.run(COMPARE).document
    assert document["verdict"] == "match" and document["cached"]
    assert computer.litter() == [] and len(computer.results()) == 3


@pytest.mark.parametrize(("signal", "status"), ENDINGS)
def test_a_repair_ends_between_two_of_its_files(computer, signal, status):
    old, new = (
        f"fix {model} --min-snr 20 --out out --json"
        for model in ("old.py --target bf16", "new.py --target fp16")
    )
    assert computer.run(old).status == 0
    earlier = computer.results()
    (computer.out / "notes.txt").write_text("mine")

    assert computer.run(new, at="rename .numgap-fix", signal=signal).status == status
    assert earlier.items() <= computer.results().items()

    assert computer.run(new, at="rename fix.json", signal=signal).status == status
    assert computer.results()["recipe.yaml"] != earlier["recipe.yaml"]
    if signal == SIGKILL:
        assert computer.run(old).status == 0
    files = computer.results()
    listed = json.loads(files["fix.json"])["sha256"]
    assert listed == {"recipe.yaml": hashlib.sha256(files["recipe.yaml"]).hexdigest()}
    assert files["notes.txt"] == b"mine" and not list(computer.out.glob(".*"))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ties a child to its parent")
def test_a_reproducers_script_ends_with_its_parent():
    script = "import time; print('up', flush=True); time.sleep(600)"
    start = "import subprocess, sys; from numgap.targets.child import tied\n"
    start += "subprocess.run(tied([sys.executable, '-c', sys.argv[1]]))"
    with subprocess.Popen([sys.executable, "-c", start, script], stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"up\n"
        parent.kill()
        # The pipe ends only when the script, which holds it too, is gone.
        assert parent.communicate(timeout=120)[0] == b""
