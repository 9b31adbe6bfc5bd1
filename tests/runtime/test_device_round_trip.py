"""A probe folder, run by a process that has ExecuTorch and cannot import numgap."""

import json
import math
import shutil
import subprocess
from importlib.metadata import version

import pytest
import torch
from support import CASES, Composed, quick_quantizer
from torch import nn
from typer.testing import CliRunner
from warm.python import warm_python

import numgap
from numgap.cli.program import app

DEVICE = """
import runpy, sys
from pathlib import Path
sys.modules["numgap"] = None
for folder in sys.argv[1:]:
    sys.argv = sys.argv[:1]
    script = runpy.run_path(f"{folder}/run.py", run_name="__main__")

# The last folder again: with a tracer, and in ways that a stateful program must not be run.
import json
folder = Path(folder)
calls = json.loads((folder / "probe.json").read_bytes())["calls"]

def run(orders, destination, **options):
    destination.mkdir()
    for order in orders:
        program = script["Runtime"].get().load_program(folder / "probed.pte", **options)
        method = program.load_method("forward")
        for n in order:
            x = script["read"](folder / f"inputs/{n}-0.bin", calls[n]["inputs"][0])
            for i, output in enumerate(method.execute([x])):
                if not options:
                    script["write"](destination / f"probed-{n}-{i}.bin", output)
    if options:
        files = (str(destination / f"probed.{kind}") for kind in ("etdump", "buffer"))
        program.write_etdump_result_to_file(*files)

run([[0], [1], [2]], folder / "afresh")
run([[0, 2, 1]], folder / "shuffled")
run([[0, 0, 1, 2]], folder / "warmed")
run([[0, 1, 2]], folder / "dumped", enable_etdump=True, debug_buffer_size=2**22)
"""


def rounded_model():
    torch.manual_seed(0)
    layers = {"conv": nn.Conv2d(3, 4, 3), "head": nn.Conv2d(4, 2, 1)}
    return Composed(lambda m, x: (m.head(m.conv(x).relu()), None), **layers)


def images(*sizes):
    torch.manual_seed(1)
    return [(torch.randn(1, 3, size, 6),) for size in sizes]


def arguments(name):
    if name == "int8":
        shapes = (({2: torch.export.Dim("height", min=4, max=9)},),)
        given = {"samples": images(7, 5), "dynamic_shapes": shapes, "quantizer": quick_quantizer()}
        return {"model": rounded_model(), "inputs": images(7)[0], **given}
    if name == "healthy":
        model = Composed(lambda m, x: (x.tanh() * 2, (x > 0).sum().item(), 3, None))
        return {"model": model, "inputs": (torch.linspace(-1, 2, 24).reshape(6, 4),)}
    case = "portable_delay_line_second_run" if name == "state" else "xnn_addmm_scales"
    return {"model": CASES / f"{case}.py"}


TARGETS = {"fault": "xnnpack", "limited": "xnnpack", "int8": "xnnpack"}
TARGETS |= {"healthy": "portable", "state": "portable"}


@pytest.fixture(scope="module")
def kits(tmp_path_factory):
    root = tmp_path_factory.mktemp("kits")
    for name, target in TARGETS.items():
        modules = ["blocks.[1].proj"] if name == "limited" else []
        numgap.probe(**arguments(name), target=target, modules=modules, out=root / name)
    command = [warm_python(), "-c", DEVICE, *(str(root / name) for name in TARGETS)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=root)
    assert done.returncode == 0, done.stderr
    return root


@pytest.fixture
def copy_of(kits, tmp_path):
    return lambda name: shutil.copytree(kits / name, tmp_path / name)


def manifest(folder):
    return json.loads((folder / "probe.json").read_bytes())


def with_outputs(folder, source):
    shutil.rmtree(folder / "outputs")
    shutil.copytree(source, folder / "outputs")
    return folder


@pytest.mark.parametrize("name", ["fault", "int8", "state"])
def test_the_findings_are_those_of_a_local_run(kits, name):
    recorded = numgap.compare(**arguments(name), recorded=kits / name)
    local = numgap.compare(**arguments(name), target=TARGETS[name])
    assert recorded.findings and recorded.findings == local.findings
    assert (recorded.sites, recorded.snr_db) == (local.sites, local.snr_db)
    assert recorded.faithful and recorded.target == TARGETS[name]


def test_a_few_modules_need_less_memory_and_still_show_their_fault(kits):
    whole, limited = manifest(kits / "fault"), manifest(kits / "limited")
    assert limited["probes"] == ["tanh_1", "addmm"]
    assert limited["added_bytes"] < whole["added_bytes"] / 4
    [finding] = numgap.compare(**arguments("limited"), recorded=kits / "limited").findings
    assert (finding.module, finding.cause) == ("blocks.1.proj", "kernel")


@pytest.mark.skipif(version("executorch") < "1.5", reason="the wheel has no event tracer")
def test_an_etdump_serves_as_well_and_needs_its_whole_buffer(kits, copy_of):
    folder = with_outputs(copy_of("state"), kits / "state" / "dumped")
    dumped = numgap.compare(**arguments("state"), recorded=folder)
    assert dumped.findings == numgap.compare(**arguments("state"), recorded=kits / "state").findings
    # Only the probed program was run.
    assert not dumped.faithful and math.isnan(dumped.probe_snr_db)
    assert "no outputs of plain.pte" in dumped.unchecked[0]
    buffer = folder / "outputs" / "probed.buffer"
    buffer.write_bytes(buffer.read_bytes()[:5000])
    with pytest.raises(numgap.InputError, match="cut short"):
        numgap.compare(**arguments("state"), recorded=folder)


@pytest.mark.parametrize("how", ["afresh", "shuffled", "warmed"])
def test_state_that_the_run_broke_is_not_blamed_on_the_model(kits, copy_of, how):
    folder = with_outputs(copy_of("state"), kits / "state" / how)
    with pytest.raises(numgap.InputError, match=r"keeps state, and sample \d was not run"):
        numgap.compare(**arguments("state"), recorded=folder)


def test_another_builds_outputs_are_refused(kits, copy_of):
    folder = with_outputs(copy_of("limited"), kits / "fault" / "outputs")
    with pytest.raises(numgap.InputError, match="this build's stamp"):
        numgap.compare(**arguments("fault"), recorded=folder)


def test_another_samples_outputs_are_refused(copy_of):
    folder = copy_of("int8")
    for path in (folder / "outputs").glob("probed-0-*"):
        shutil.copyfile(path, path.with_name(path.name.replace("-0-", "-1-", 1)))
    with pytest.raises(numgap.InputError, match="got as sample 1 is not this folder's"):
        numgap.compare(**arguments("int8"), recorded=folder)


def test_another_model_or_other_samples_are_refused(kits):
    with pytest.raises(numgap.InputError, match="with the model's own quantizer"):
        numgap.compare(**arguments("int8") | {"quantizer": None}, recorded=kits / "int8")
    with pytest.raises(numgap.InputError, match="samples are not the 1"):
        numgap.compare(**arguments("fault"), samples=[torch.ones(6, 8)], recorded=kits / "fault")
    with pytest.raises(numgap.InputError, match="was made for xnnpack"):
        numgap.compare(**arguments("fault"), target="portable", recorded=kits / "fault")


def test_damaged_and_missing_files_are_refused(copy_of):
    folder = copy_of("fault")
    path = folder / "outputs" / "probed-0-3.bin"
    for damage, message in [
        (lambda: path.write_bytes(path.read_bytes()[:-4]), "380 bytes, and should have 384"),
        (path.unlink, "There is no .*probed-0-3.bin"),
        (lambda: shutil.rmtree(path.parent), "has no outputs"),
        (lambda: (folder / "probe.json").write_text('{"format": 2}'), "has the format 2"),
        (lambda: (folder / "probe.json").write_text('{"format": 1}'), "cannot be read"),
    ]:
        damage()
        with pytest.raises(numgap.InputError, match=message):
            numgap.compare(**arguments("fault"), recorded=folder)


def test_plain_outputs_that_differ_are_not_faithful(copy_of):
    folder = copy_of("fault")
    (folder / "outputs" / "plain-0-0.bin").write_bytes(torch.ones(6, 4).numpy().tobytes())
    result = numgap.compare(**arguments("fault"), recorded=folder)
    assert not result.faithful and result.probe_snr_db < 10
    assert "blocks.1.proj" in [finding.module for finding in result.findings]


@pytest.mark.parametrize("change", [torch.neg, lambda x: x * math.nan, lambda x: x * 1.001])
def test_the_plain_programs_outputs_decide(copy_of, change):
    folder = copy_of("healthy")
    assert numgap.compare(**arguments("healthy"), recorded=folder).verdict == "match"
    path = folder / "outputs" / "plain-0-0.bin"
    right = torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.float32)
    path.write_bytes(change(right).numpy().tobytes())
    result = numgap.compare(**arguments("healthy"), recorded=folder)
    true_db = 20 * (right.norm() / (change(right) - right).norm()).log10().item()
    assert result.verdict == "fault" and not result.passes()
    assert result.findings[0].site.startswith("plain run")
    assert result.snr_db == pytest.approx(true_db, abs=0.1, nan_ok=True)


def test_a_probed_program_that_alone_is_wrong_does_not_pass(copy_of):
    folder = copy_of("healthy")
    (folder / "outputs" / "probed-0-0.bin").write_bytes(torch.ones(6, 4).numpy().tobytes())
    result = numgap.compare(**arguments("healthy"), recorded=folder)
    assert result.snr_db > 100 and not result.passes() and "different" in result.unchecked[0]


@pytest.mark.parametrize(
    ("files", "content", "verdict"),
    [
        ("plain-*", None, "inconclusive"),
        ("*-0-1.json", None, "inconclusive"),
        ("*-0-1.json", "5", "fault"),
        ("*-0-2.json", None, "match"),
    ],
)
def test_outputs_that_did_not_come_back_are_no_match(copy_of, files, content, verdict):
    folder = copy_of("healthy")
    paths = list((folder / "outputs").glob(files))
    for path in paths:
        path.unlink() if content is None else path.write_text(content)
    result = numgap.compare(**arguments("healthy"), recorded=folder)
    assert paths and (result.verdict, result.passes()) == (verdict, verdict == "match")


def test_the_script_for_executor_runner_is_there_only_where_that_can_work(kits, copy_of):
    fitting = [True, True, False, True, True]
    assert [manifest(kits / name)["fits_runner"] for name in TARGETS] == fitting
    assert [(kits / name / "run.sh").exists() for name in TARGETS] == fitting
    logger = ["sh", "-c", 'echo "$@" >&2', "runner"]
    done = subprocess.run(["sh", "run.sh", *logger], cwd=copy_of("fault"), capture_output=True)
    assert done.stderr.decode().splitlines() == [
        f"--model_path={name}.pte --inputs=inputs/0-0.bin --output_file=outputs/{name}-0"
        for name in ("plain", "probed")
    ]


SERVER = """
# Stands in for executor_runner --server_mode, which is in no wheel.
import json, runpy, sys
from pathlib import Path
flags = dict((*flag[2:].split("="), "")[:2] for flag in sys.argv[1:])
assert "server_mode" in flags
kit = runpy.run_path("run.py")
layouts = json.loads(Path("probe.json").read_bytes())["calls"][0]["inputs"]
program = kit["Runtime"].get().load_program(Path(flags["model_path"]))
method = program.load_method("forward")
for _ in sys.stdin:
    inputs = map(kit["read"], map(Path, flags["inputs"].split(",")), layouts)
    for number, output in enumerate(method.execute(list(inputs))):
        kit["write"](Path(f"{flags['output_file']}-{number}.bin"), output)
"""


def test_the_script_keeps_state_in_server_mode_and_ends_when_the_runner_fails(kits, copy_of):
    folder = copy_of("state")
    shutil.rmtree(folder / "outputs")
    assert subprocess.run(["sh", "run.sh", "false"], cwd=folder, timeout=60).returncode
    subprocess.run(["sh", "run.sh", warm_python(), "-c", SERVER], cwd=folder, check=True)
    served, direct = (
        {path.name: path.read_bytes() for path in (each / "outputs").iterdir()}
        for each in (folder, kits / "state")
    )
    assert served == direct


def test_the_command_prints_json_and_keeps_others_files(kits, tmp_path):
    command = ["probe", str(CASES / "xnn_addmm_scales.py"), "--target", "xnnpack"]
    command += ["--out", str(tmp_path), "--json"]
    document = json.loads(CliRunner().invoke(app, command, catch_exceptions=False).stdout)
    assert document["format"] == 1 and document["probes"] == manifest(kits / "fault")["probes"]
    (tmp_path / "run.py").write_text("mine")
    with pytest.raises(numgap.InputError, match="will not be replaced"):
        CliRunner().invoke(app, command, catch_exceptions=False)


def test_mistakes_are_named_before_a_build(kits, tmp_path):
    with pytest.raises(numgap.InputError, match=r"such as blocks\.1\.proj"):
        numgap.probe(**arguments("fault"), target="xnnpack", modules="block.1.proj", out=tmp_path)
    with pytest.raises(numgap.InputError, match="not for the target fp16"):
        numgap.probe(**arguments("fault"), target="fp16", out=tmp_path)
