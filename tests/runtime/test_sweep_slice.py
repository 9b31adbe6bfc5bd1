"""Every twelfth entry of the sweep gives the result that is pinned for it."""

import json

import pytest
from pinning import assert_pinned
from support import ROOT

import numgap


@pytest.mark.parametrize("name", ["xnnpack", "xnnpack-int8", "onnxruntime", "fp16"])
def test_a_slice_of_the_sweep(name, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks" / "sweep")
    from catalogue import GROUPS
    from entries import Batch
    from refused import REFUSED
    from setups import SETUPS

    setup, refused = SETUPS[name], REFUSED.get(name, "").split()
    taken = [e for group in GROUPS for e in GROUPS[group] if setup.takes(group, e)]
    model = Batch([e for e in taken if e.name not in refused][::12], setup.styles, seed=0)
    samples = model.samples()
    result = numgap.compare(
        model, samples[0], samples=samples, target=setup.target, quantize=setup.quantize
    )
    assert_pinned("sweep", name, json.loads(result.to_json()))
