"""What a target ships, how large that is and how long a call takes."""

import shutil
from types import SimpleNamespace

import pytest
import torch
from closed_back_ends import Stored
from torch import nn

from numgap.ir.inputs import Inputs
from numgap.loading.model_spec import ModelSpec
from numgap.pipeline.options import Options
from numgap.pipeline.run import examine
from numgap.targets import stopwatch
from numgap.targets.registry import find_target


def layers():
    return nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4)).eval()


def shipped(target, model, x, tmp_path, **functions):
    """The names and the folder of the copied files, and the latency."""
    build, copy = tmp_path / "build", tmp_path / "copy"
    build.mkdir()
    with target:
        spec = ModelSpec("model", model, Inputs((x,), {}), **functions)
        job = examine(spec, target, Options(), build).job
        files, latency = target.artefact(job.folder), target.latency(job, [x])
    for name, path in files.items():
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy / name)
    shutil.rmtree(build)
    assert set(target.ships_as) <= set(files)
    return sorted(files), copy, latency


def test_an_executorch_program_ships_with_its_file_of_weights(tmp_path):
    from executorch.exir import ExecutorchBackendConfig, to_edge
    from executorch.extension.pybindings.portable_lib import _load_for_executorch

    def lower(exported):
        return to_edge(exported).to_executorch(ExecutorchBackendConfig(external_constants=True))

    model, x = layers(), torch.randn(2, 32)
    names, copy, latency = shipped(find_target("portable"), model, x, tmp_path, lower=lower)
    [weights] = set(names) - {"model.pte"}
    program = _load_for_executorch(str(copy / "model.pte"), str(copy / weights))
    torch.testing.assert_close(program.forward([x])[0], model(x))
    assert latency > 0


def test_the_copied_onnx_files_load(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, x = layers(), torch.randn(2, 32)
    names, copy, latency = shipped(find_target("onnxruntime"), model, x, tmp_path)
    assert names == ["model.onnx", "model.onnx.data"]
    session = onnxruntime.InferenceSession(copy / "model.onnx")
    [output] = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    torch.testing.assert_close(torch.tensor(output), model(x))
    assert latency > 0


class SlowToLoad(Stored):
    """It moves a clock of its own."""

    now = 0.0

    def compile(self, exported, folder):
        super().compile(exported, folder)
        (folder / "tables").mkdir()
        (folder / "tables" / "first.txt").write_text("1")

    def execute(self, folder, samples):
        (folder / "log.txt").write_text("ran")
        self.now += 0.1
        return super().execute(folder, samples)

    def call(self, module, args, kwargs):
        self.now += 0.005
        return module(*args, **kwargs)


def test_a_closed_target_ships_what_it_compiled_and_loading_is_not_timed(tmp_path, monkeypatch):
    target = SlowToLoad()
    clock = SimpleNamespace(monotonic=lambda: target.now, perf_counter=lambda: target.now)
    monkeypatch.setattr(stopwatch, "time", clock)
    names, _, latency = shipped(target, layers(), torch.randn(2, 32), tmp_path)
    assert names == ["program.pt2", "tables/first.txt"]
    assert latency == pytest.approx(0.005)


def test_a_simulation_has_no_latency(tmp_path):
    target = Stored()
    target.simulated = True
    assert shipped(target, layers(), torch.randn(2, 32), tmp_path)[2] is None


def test_a_half_model_holds_two_bytes_a_weight_and_tied_ones_count_once():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).eval()
    model[1].weight = model[0].weight
    target = find_target("fp16")
    job = examine(
        ModelSpec("model", model, Inputs((torch.randn(2, 8),), {})), target, Options()
    ).job
    assert target.size(job) == 2 * (64 + 8 + 8)
    assert target.latency(job, []) > 0
