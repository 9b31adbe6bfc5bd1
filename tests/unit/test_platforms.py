"""What differs on GPUs, Windows and macOS, each with a stand-in for the platform."""

import contextlib
import os
import subprocess
import sys
import tomllib
import types
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement
from support import ROOT
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import numgap
from numgap.ir.store import TensorStore
from numgap.storage import mapping
from numgap.targets.eager import half_run, placing
from numgap.targets.registry import find_target
from numgap.targets.tensor_file import map_values, write_values
from numgap.training.ranks import Ranks


class InTf32(TorchDispatchMode):
    """Rounds a convolution's float32 operands as cuDNN does by default."""

    def __torch_dispatch__(self, function, kinds, args=(), kwargs=None):
        if "conv" in str(function) and args[0].dtype is torch.float32:
            rounded = ((x.view(torch.int32) + 0x1000 & ~0x1FFF).view(x.dtype) for x in args[:2])
            args = (*rounded, *args[2:])
        return function(*args, **kwargs or {})


def test_a_convolution_in_tf32_is_allowed_that_format_on_a_gpu(monkeypatch):
    running = half_run.HalfRun._running

    def in_tf32(self):
        with InTf32(), running(self):
            yield

    on_gpu = lambda device, op: placing.operands_on(torch.device("cuda"), op)  # noqa: E731
    monkeypatch.setattr(half_run.HalfRun, "_running", contextlib.contextmanager(in_tf32))
    monkeypatch.setattr(half_run, "operands_on", on_gpu)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 4)).eval()
    result = numgap.compare(model, torch.randn(2, 3, 8, 8), target="eager")
    assert (result.verdict, result.findings[0].module) == ("precision", "0")
    assert "TF32" in result.findings[0].explanation


def test_a_cached_decoder_follows_its_device():
    from transformers import LlamaConfig, LlamaForCausalLM

    from numgap.loading.hub.decoding import _with_cache

    sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 16}
    model = LlamaForCausalLM(
        LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    ).eval()
    text = torch.randint(16, (1, 6))
    with torch.no_grad():
        decoder = _with_cache(model, text, 4, model(text).logits).to("meta")
        decoder.model.forward = lambda **_: 1 / 0
        with pytest.raises(ZeroDivisionError):
            decoder(text.to("meta"), torch.zeros((), dtype=torch.long, device="meta"))
    assert [(each.device.type, each.keys.device.type) for each in decoder.static_cache.layers] == [
        ("meta",) * 2
    ]


def test_ranks_gather_on_the_models_gpu_and_not_on_the_current_one():
    weights = [types.SimpleNamespace(device=torch.device(name)) for name in ("cpu", "cuda:3")]
    model = types.SimpleNamespace(parameters=lambda: weights)
    assert Ranks(False, models=[model])._accelerator() == torch.device("cuda:3")


@pytest.fixture
def as_on_windows(monkeypatch):
    unlink = os.unlink

    def refusing(path, **options):
        if str(path) in Path("/proc/self/maps").read_text():
            raise PermissionError(path)
        unlink(path, **options)

    monkeypatch.setattr(os, "unlink", refusing)
    monkeypatch.setattr(mapping, "_REMOVES_MAPPED_FILES", False)


@pytest.mark.skipif(sys.platform != "linux", reason="the stand-in reads /proc")
def test_no_file_is_removed_while_it_is_mapped_where_that_is_refused(as_on_windows, tmp_path):
    tensor, path = torch.randn(40, 40), tmp_path / "outputs.bin"
    with path.open("wb") as file:
        calls = [write_values(file, [tensor])]
    assert torch.equal(map_values(path, calls)[0][0], tensor) and not path.exists()
    with TensorStore(budget=0).active() as store:
        assert torch.equal(store.keep(tensor), tensor) and store.in_memory == 0


CONSOLE = """
import io, os, sys
from numgap.cli.streams import diverted

class Console(io.TextIOWrapper):
    # Windows's console stream fails once its descriptor is something else.
    def write(self, text):
        assert os.path.samestat(os.fstat(1), before)
        return super().write(text)

before, sys.stdout = os.fstat(1), Console(sys.stdout.detach())
with diverted(verbose=True):
    print("from the model")
print("from numgap")
"""


def test_a_model_may_print_while_the_console_is_diverted():
    done = subprocess.run([sys.executable, "-c", CONSOLE], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("from numgap\n", "from the model\n")


def test_a_crash_of_a_library_says_where_it_was():
    code = "import os\nfrom numgap.cli.streams import diverted\nwith diverted(False): os.abort()"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "Aborted" in done.stderr and "line 3" in done.stderr


def test_a_model_that_core_ml_cannot_load_is_an_error(monkeypatch):
    from numgap.targets.coreml.device import runner

    failed = types.SimpleNamespace(_framework_error=RuntimeError("Error compiling model"))
    monkeypatch.setattr(runner.coremltools.models, "MLModel", lambda *_, **__: failed)
    with pytest.raises(RuntimeError, match="compiling"):
        runner._load({"package": "a.mlpackage", "compute_units": "ALL", "function": None})


def test_a_runtime_that_the_platform_lacks_is_named(monkeypatch, tmp_path):
    (tmp_path / "coremltools").mkdir()
    (tmp_path / "coremltools" / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "coremltools", raising=False)
    with pytest.raises(numgap.InputError, match="no native libraries"):
        find_target("coreml")
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(numgap.InputError, match="only on Linux"):
        find_target("openvino")


@pytest.mark.parametrize(
    ("system", "machine", "python", "extras"),
    [
        ("linux", "x86_64", "3.13", {"coreml", "openvino"}),
        ("linux", "x86_64", "3.14", {"openvino"}),
        ("linux", "aarch64", "3.12", {"openvino"}),
        ("darwin", "arm64", "3.12", {"coreml"}),
        ("win32", "AMD64", "3.12", set()),
    ],
)
def test_the_extra_all_leaves_out_what_a_platform_lacks(system, machine, python, extras):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = list(map(Requirement, project["optional-dependencies"]["all"]))
    platform = {"sys_platform": system, "platform_machine": machine, "python_version": python}
    chosen = (each for each in wanted if each.marker and each.marker.evaluate(platform))
    assert {extra for each in chosen for extra in each.extras} == extras
    [torch_versions] = (each.specifier for each in wanted if each.name == "torch")
    assert list(torch_versions.filter(f"2.{n}.0" for n in range(11, 18))) == ["2.13.0", "2.15.0"]
