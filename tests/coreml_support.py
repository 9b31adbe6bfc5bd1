"""Shared by the tests of Core ML."""

import tempfile
from pathlib import Path

import coremltools as ct
from executorch.backends.apple.coreml.compiler import CoreMLBackend
from executorch.backends.apple.coreml.partition import CoreMLPartitioner
from executorch.exir import to_edge_transform_and_lower

from numgap.formats.coreml.blob import MODEL
from numgap.formats.coreml.mil import read_function


def partitioner(version=None, precision="FLOAT16", weights=None, **options):
    specs = CoreMLBackend.generate_compile_specs(
        minimum_deployment_target=version and ct.target[version],
        compute_precision=ct.precision[precision],
        op_linear_quantizer_config=weights,
    )
    return CoreMLPartitioner(compile_specs=specs, **options)


def lowering(*args, **options):
    return lambda exported: to_edge_transform_and_lower(
        exported, partitioner=[partitioner(*args, **options)]
    )


def function_in(package):
    weights = {path.name: path.read_bytes() for path in package.rglob("*.bin")}
    return read_function((package / MODEL).read_bytes(), weights)


def converted(program):
    """A program of the MIL builder as numgap reads it from its package. Nothing is folded."""
    from coremltools.converters.mil.backend.mil.load import MILProtoExporter

    with tempfile.TemporaryDirectory() as folder:
        model = ct.proto.Model_pb2.Model()
        version = int(program.functions["main"].opset_version)
        model.mlProgram.CopyFrom(MILProtoExporter(program, folder, version).export())
        weights = {path.name: path.read_bytes() for path in Path(folder).iterdir()}
    return read_function(model.SerializeToString(), weights)
