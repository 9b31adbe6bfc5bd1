"""Plants faults in built `.tflite` files, which numgap then gets through `against`."""

import contextlib
import copy
import io
import random
import re
import tempfile
from pathlib import Path

import flatbuffers
import litert_torch
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from ai_edge_quantizer import quantizer, recipe
from planted import FAULTS_IN_A_MODEL, SMALLEST, Fault, size_of
from torch import nn

import numgap

SCHEMES = ["float32", "int8", "int8-dynamic"]
_RECIPES = {"int8": recipe.static_wi8_ai8, "int8-dynamic": recipe.dynamic_wi8_afp32}
Op, Activation = schema.BuiltinOperator, schema.ActivationFunctionType
_PRODUCTS = (Op.CONV_2D, Op.DEPTHWISE_CONV_2D, Op.FULLY_CONNECTED)
_SWAPS = {Op.HARD_SWISH: Op.RELU, Op.GELU: Op.HARD_SWISH, Op.LEAKY_RELU: Op.RELU}
_SWAPS |= {Op.TANH: Op.LOGISTIC, Op.LOGISTIC: Op.TANH, Op.AVERAGE_POOL_2D: Op.MAX_POOL_2D}
_SWAPS |= {Op.MAX_POOL_2D: Op.AVERAGE_POOL_2D}
_DTYPES = {schema.TensorType.FLOAT32: "float32", schema.TensorType.INT8: "int8"}
_DTYPES |= {schema.TensorType.INT32: "int32"}


class Edits:
    """Each kind of fault changes one operator, and returns whether it applies to it."""

    def __init__(self, data, number, random):
        self.model, self.random = schema.ModelT.InitFromPackedBuf(data, 0), random
        self.graph = self.model.subgraphs[0]
        self.op = self.graph.operators[number]
        self.code = self.model.operatorCodes[self.op.opcodeIndex].builtinCode

    def signs(self):
        if (weights := self._own(1)) is None:
            return False
        rows = np.moveaxis(weights, -1, 0) if self.code == Op.DEPTHWISE_CONV_2D else weights
        rows[self.random.sample(range(len(rows)), max(1, len(rows) // 4))] *= -1
        return True

    def scale(self):
        if (weights := self._own(1)) is None:
            return False
        if weights.dtype == "float32":
            weights *= 1 + 10 ** self.random.uniform(-4, 0)
        else:
            rounding = self.graph.tensors[self.op.inputs[1]].quantization
            rounding.scale = rounding.scale * self.random.uniform(0.3, 0.8)
        return True

    def bias(self):
        if (bias := self._own(2)) is None:
            return False
        bias[:] = np.roll(bias, 1) * 4
        return True

    def activation(self):
        fused = getattr(self.op.builtinOptions, "fusedActivationFunction", None)
        if fused is not None:
            self.op.builtinOptions.fusedActivationFunction = (
                Activation.NONE if fused else Activation.RELU
            )
        return fused is not None

    def operator(self):
        if self.code not in _SWAPS:
            return False
        code = schema.OperatorCodeT()
        code.builtinCode, code.deprecatedBuiltinCode = (
            _SWAPS[self.code],
            min(_SWAPS[self.code], 127),
        )
        self.op.opcodeIndex = len(self.model.operatorCodes)
        self.model.operatorCodes.append(code)
        if self.code in (Op.GELU, Op.LEAKY_RELU):
            self.op.builtinOptions, self.op.builtinOptionsType = None, 0
        return True

    def attribute(self):
        name = {Op.SOFTMAX: "beta", Op.LEAKY_RELU: "alpha"}.get(self.code)
        if name:
            value = getattr(self.op.builtinOptions, name)
            setattr(self.op.builtinOptions, name, value * self.random.uniform(1.5, 3))
        return name is not None

    def _own(self, position):
        """Returns a product's stored operand, as a copy that no other operator shares."""
        if (
            self.code not in _PRODUCTS
            or len(self.op.inputs) <= position
            or self.op.inputs[position] < 0
        ):
            return None
        tensor = copy.deepcopy(self.graph.tensors[self.op.inputs[position]])
        if (data := self.model.buffers[tensor.buffer].data) is None:
            return None
        buffer, tensor.buffer = schema.BufferT(), len(self.model.buffers)
        buffer.data, self.op.inputs = np.array(data), np.array(self.op.inputs)
        self.op.inputs[position] = len(self.graph.tensors)
        self.graph.tensors.append(tensor)
        self.model.buffers.append(buffer)
        return buffer.data.view(_DTYPES[tensor.type]).reshape(tensor.shape)

    def _packed(self):
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())


KINDS = [name for name in vars(Edits) if not name.startswith("_")]


def trials(model, samples, scheme, seed):
    choices = random.Random(seed)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.tflite")
        data = _built(model, samples, scheme, path)

        def compared(content):
            path.write_bytes(content)
            return numgap.compare(model, samples[0], samples=samples, against=path)

        yield None, compared(data)
        paths, done = _paths(model), {data}
        while len(done) <= FAULTS_IN_A_MODEL:
            fault, content = _planted(data, samples[0], scheme, choices)
            if content not in done:
                done.add(content)
                modules = frozenset(paths[name] for name in fault.modules)
                yield fault._replace(modules=modules), compared(content)


def _paths(model):
    """The converter's names leave out lists of modules, which are never called."""
    lists = {path for path, module in model.named_modules() if isinstance(module, nn.ModuleList)}

    def shortened(parts):
        return ".".join(x for n, x in enumerate(parts) if ".".join(parts[: n + 1]) not in lists)

    paths = (path for path, _ in model.named_modules() if path not in lists)
    return {shortened(path.split(".")): path for path in paths}


def _built(model, samples, scheme, path):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        litert_torch.convert(model, samples[0], enable_x64=True).export(str(path))
        data = path.read_bytes()
        if scheme in _RECIPES:
            tool = quantizer.Quantizer(str(path), _RECIPES[scheme]())
            feeds = {"serving_default": [{"args_0": x.numpy()} for (x,) in samples]}
            data = tool.quantize(
                tool.calibrate(feeds) if tool.need_calibration else None
            ).quantized_model
    # Large buffers lie behind the FlatBuffer, where a copy of it would lose them.
    stored = schema.ModelT.InitFromPackedBuf(bytes(data), 0)
    for buffer in (each for each in stored.buffers if each.offset > 1):
        buffer.data = np.frombuffer(data, "uint8", buffer.size, buffer.offset)
        buffer.offset = buffer.size = 0
    builder = flatbuffers.Builder()
    builder.Finish(stored.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def _planted(data, sample, scheme, choices):
    """Kinds are equally likely where they apply. A fault must also change an output."""
    count = len(Edits(data, 0, choices).graph.operators)
    right, outputs = _run(data, sample), _run(data, sample, as_shipped=True)
    while True:
        kind = choices.choice(KINDS)
        for number in choices.sample(range(count), count):
            edits = Edits(data, number, choices)
            result = edits.graph.tensors[index := edits.op.outputs[0]]
            if not (modules := _modules_of(result)) or not getattr(edits, kind)():
                continue
            try:
                wrong = _run(content := edits._packed(), sample)
                changed = _run(content, sample, as_shipped=True)
            except RuntimeError:
                continue
            is_rounded = result.type == schema.TensorType.INT8
            rounds_input = scheme == "int8-dynamic" and edits.code in _PRODUCTS
            floor = {"step": 1} if is_rounded else {"relative": 0.01 if rounds_input else 2**-22}
            size = size_of(right.get_tensor(index), wrong.get_tensor(index), **floor)
            ends = edits.graph.outputs
            is_seen = any((outputs.get_tensor(n) != changed.get_tensor(n)).any() for n in ends)
            if size >= SMALLEST and is_seen:
                return Fault(kind, modules, size), content


def _run(data, sample, *, as_shipped=False):
    resolver = (
        OpResolverType.AUTO if as_shipped else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    )
    interpreter = Interpreter(
        model_content=data,
        experimental_op_resolver_type=resolver,
        experimental_preserve_all_tensors=not as_shipped,
    )
    interpreter.allocate_tensors()
    [given], array = interpreter.get_input_details(), sample[0].numpy()
    scale, point = given["quantization"]
    array = (array / scale + point).round().clip(-128, 127) if scale else array
    interpreter.set_tensor(given["index"], array.astype(given["dtype"]))
    interpreter.invoke()
    return interpreter


def _modules_of(tensor):
    """The converter names a result by every module that went into its operator."""
    names = [name for name in tensor.name.decode().split(";") if "/" in name]
    return frozenset(".".join(re.findall(r"/[\w.]+\.[A-Za-z0-9]+_(\w+)", name)) for name in names)
