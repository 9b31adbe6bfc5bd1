"""The Core ML delegate's blob, against ExecuTorch's own writer and coremltools' own reader."""

import contextlib
import functools
import json
import tempfile
from pathlib import Path

import coremltools as ct
import numpy as np
import pytest
from coremltools.converters.mil import Builder as mb
from executorch.backends.apple.coreml import executorchcoreml
from executorch.backends.apple.coreml.compiler import CoreMLBackend
from hypothesis import given, settings
from hypothesis import strategies as st

from numgap.formats.coreml.blob import CoreMLBlob
from numgap.formats.coreml.mil import Literal
from numgap.formats.flatbuffers.schema import FormatError

METADATA = json.dumps({"identifier": "x", "inputNames": [], "outputNames": []}).encode()
WEIGHT = np.arange(-12, 12, dtype=np.float32).reshape(6, 4)
NAMES = st.text("abc.{}", min_size=3, max_size=6)


@functools.cache
def model():
    @mb.program(input_specs=[mb.TensorSpec((3, 4))])
    def program(x):
        return mb.softmax(x=mb.linear(x=x, weight=WEIGHT), axis=-2)

    return ct.convert(program, skip_model_load=True)


@functools.cache
def real_blob():
    return CoreMLBackend.preprocess_model(model(), CoreMLBackend.MODEL_TYPE.MODEL).processed_bytes


def flattened(files):
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            path = Path(folder, "lowered_module", name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        return executorchcoreml.flatten_directory_contents(f"{folder}/lowered_module")


def literals(function):
    items = (item for op in function.operations for own in op.inputs.values() for item in own)
    return [item.array() for item in items if isinstance(item, Literal)]


@given(st.dictionaries(st.tuples(NAMES, NAMES), st.binary(min_size=1, max_size=40), max_size=5))
def test_files_come_back_as_executorch_flattened_them(contents):
    files = {"/".join(path): data for path, data in contents.items()} | {"metadata.json": METADATA}
    assert CoreMLBlob(flattened(files)).files == files


def test_the_program_is_the_one_that_coremltools_wrote():
    function, own = CoreMLBlob(real_blob()).function(), model()._mil_program.functions["main"]
    assert [(op.kind, op.outputs[0].name, op.outputs[0].shape) for op in function.operations] == [
        (op.op_type, op.outputs[0].name, op.outputs[0].shape) for op in own.operations
    ]
    values = [np.asarray(op.outputs[0].val).tolist() for op in own.find_ops(op_type="const")]
    assert [array.tolist() for array in literals(function)] == values
    assert WEIGHT.tolist() in values and -2 in values


@settings(max_examples=400)
@given(st.lists(st.tuples(st.floats(0, 1), st.integers(0, 255)), max_size=6), st.booleans())
def test_a_damaged_blob_is_read_or_refused(changes, is_cut):
    data = bytearray(real_blob())
    for place, byte in changes:
        data[int(place * (len(data) - 1))] = byte
    data = data[changes[0][1] :] if is_cut and changes else data
    with contextlib.suppress(FormatError):
        literals(CoreMLBlob(bytes(data)).function())


def test_a_name_cannot_lead_out_of_the_package():
    data = flattened({"metadata.json": METADATA, "zz/file": b"content"})
    with pytest.raises(FormatError, match="damaged"):
        CoreMLBlob(data.replace(b'"zz"', b'".."'))


def test_a_precompiled_model_is_called_so():
    data = flattened({"metadata.json": METADATA, "model.mlmodelc/model.mil": b"program"})
    with pytest.raises(FormatError, match="precompiled"):
        CoreMLBlob(data).function()
