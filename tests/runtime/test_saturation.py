"""OpenVINO's int8 convolutions, held to the instructions of a processor without VNNI."""

import json
import os
import platform
from importlib.util import find_spec

import pytest
from support import run_numgap

MODEL = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.grouped = nn.Conv2d(8, 6, 3, groups=2)
        self.even = nn.Conv2d(8, 4, (2, 4), padding="same")
        self.deep = nn.Conv3d(4, 4, (2, 3, 3), (1, 2, 1), (0, 1, 1))

    def forward(self, image, volume):
        return self.grouped(image), self.even(image), self.deep(volume)

def build():
    torch.manual_seed(0)
    return Net().eval(), (torch.randn(2, 8, 9, 10), torch.randn(1, 4, 4, 6, 5))
"""


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="x86 alone saturates")
@pytest.mark.skipif(not find_spec("nncf"), reason="needs the extra openvino")
def test_saturation_is_named_in_any_convolution(tmp_path):
    (tmp_path / "model.py").write_text(MODEL)
    # OpenVINO reads this once and for good, both where it builds and where it runs.
    limited = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    options = ("--target", "openvino", "--quantize", "int8", "--json")
    done = run_numgap("compare", tmp_path / "model.py", *options, cold=True, env=limited)
    faults = [finding for finding in json.loads(done.stdout)["findings"] if finding["fault"]]
    named = {fault["module"]: "saturate" in fault["explanation"] for fault in faults}
    assert named == {"grouped": True, "even": True, "deep": True}
