"""The child process: decodes texts with llama.cpp, plainly and with a callback on every node."""

import contextlib
import ctypes
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import llama_cpp
import numpy as np
import psutil

from numgap.targets.child import Announce, serve
from numgap.targets.tensor_file import write_values

_library: Any = llama_cpp.llama_cpp._lib
_DTYPES = {"f32": np.float32, "f16": np.float16, "i32": np.int32}
_ERRORS = 3


class _Tensor(ctypes.Structure):
    """The start of `ggml_tensor`, which has no accessors for its shape and its sources."""

    _fields_ = (
        ("type", ctypes.c_int),
        ("buffer", ctypes.c_void_p),
        ("ne", ctypes.c_int64 * 4),
        ("nb", ctypes.c_size_t * 4),
        ("op", ctypes.c_int),
        ("op_params", ctypes.c_float * 16),
        ("flags", ctypes.c_int32),
        ("src", ctypes.c_void_p * 10),
        ("view_src", ctypes.c_void_p),
        ("view_offs", ctypes.c_size_t),
        ("data", ctypes.c_void_p),
        ("name", ctypes.c_char * 64),
    )


def _function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.CFUNCTYPE(result, *arguments)((name, _library))


_name_of = _function("ggml_get_name", ctypes.c_void_p, ctypes.c_void_p)
_operator_of = _function("ggml_op_desc", ctypes.c_char_p, ctypes.c_void_p)
_type_name = _function("ggml_type_name", ctypes.c_char_p, ctypes.c_int)
_bytes_of = _function("ggml_nbytes", ctypes.c_size_t, ctypes.c_void_p)


class _NodeRecorder:
    """Describes each node as it is computed, and writes its result to the file."""

    def __init__(self, file: BinaryIO) -> None:
        self.nodes: list[dict[str, Any]] = []
        self.tensors: list[Any] = []
        self.error: BaseException | None = None
        self._file = file
        self._numbers: dict[int, int] = {}
        self._writers: dict[int, int] = {}
        """For each cache, the node that last wrote to it."""
        self.callback = llama_cpp.ggml_backend_sched_eval_callback(self._called)

    def _called(self, address: int, is_asking: bool, _: object) -> bool:
        # An exception cannot pass through llama.cpp.
        try:
            if not is_asking and self.error is None:
                self._record(address)
        except BaseException as error:
            self.error = error
        return True

    def _record(self, address: int) -> None:
        if _name_of(address) != address + _Tensor.name.offset:
            raise RuntimeError(
                "this llama.cpp lays out its tensors in a way that numgap does not know"
            )
        tensor, operator = _Tensor.from_address(address), _operator_of(address).decode()
        sources = [self._number(source) for source in tensor.src if source]
        is_cache = bool(tensor.view_src) and self._is_leaf(tensor.view_src)
        if operator in ("CPY", "SET_ROWS") and is_cache:
            self._writers[tensor.view_src] = len(self.nodes)
        numbers = [value for value in tensor.op_params if 1e-12 < abs(value) < 1e12]
        self._add(
            address,
            None if is_cache else self._read(address),
            op=operator,
            inputs=sources,
            numbers=numbers,
        )

    def _is_leaf(self, address: int) -> bool:
        return address not in self._numbers or not self.nodes[self._numbers[address]]["op"]

    def _number(self, address: int) -> int:
        if address in self._writers:
            return self._writers[address]
        if address not in self._numbers:
            self._add(address, None, op="", inputs=[], numbers=[])
        return self._numbers[address]

    def _add(self, address: int, array: Any, **known: Any) -> None:
        tensor = _Tensor.from_address(address)
        self._numbers[address] = len(self.nodes)
        name, kind = tensor.name.decode(errors="replace"), _type_name(tensor.type).decode()
        self.nodes.append({"name": name, "type": kind, **known})
        self.tensors += write_values(self._file, [array])

    def _read(self, address: int) -> Any:
        tensor = _Tensor.from_address(address)
        dtype = _DTYPES.get(_type_name(tensor.type).decode())
        if dtype is None or not tensor.data or 0 in tensor.ne:
            return None
        memory = (ctypes.c_char * _bytes_of(address)).from_address(tensor.data)
        return np.ndarray(tensor.ne[::-1], dtype, memory, strides=tensor.nb[::-1])


@llama_cpp.llama_log_callback
def _log(level: int, text: bytes, _: object) -> None:
    if level >= _ERRORS:
        os.write(2, text)


def _handle(request: dict[str, Any], announce: Announce) -> Any:
    announce("load", None)
    options = llama_cpp.llama_model_default_params()
    # The callback reads the results from the processor's memory.
    options.n_gpu_layers = 0
    model = llama_cpp.llama_model_load_from_file(os.fsencode(request["model"]), options)
    if not model:
        raise RuntimeError("llama.cpp cannot load the file")
    calls = []
    try:
        with Path(request["results"]).open("wb") as file:
            for index, tokens in enumerate(request["texts"]):
                announce("run", index)
                recorder = _NodeRecorder(file)
                logits = [_decode(model, tokens, each) for each in (None, recorder.callback)]
                if recorder.error is not None:
                    raise recorder.error
                calls.append([*write_values(file, logits), *recorder.tensors, recorder.nodes])
    finally:
        llama_cpp.llama_model_free(model)
    return calls


def _decode(model: Any, tokens: list[int], callback: Any) -> Any:
    """Returns the logits of every position, from a new context with llama.cpp's own defaults."""
    size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
    if not all(0 <= token < size for token in tokens):
        raise ValueError(f"the text has tokens beyond the file's vocabulary of {size}")
    with _context(model, len(tokens), callback) as (context, batch):
        for place, token in enumerate(tokens):
            batch.token[place], batch.pos[place], batch.logits[place] = token, place, True
            batch.n_seq_id[place], batch.seq_id[place][0] = 1, 0
        batch.n_tokens = len(tokens)
        if status := llama_cpp.llama_decode(context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        logits = llama_cpp.llama_get_logits(context)
        return np.ctypeslib.as_array(logits, (1, len(tokens), size)).copy()


@contextlib.contextmanager
def _context(model: Any, length: int, callback: Any) -> Iterator[tuple[Any, Any]]:
    options = llama_cpp.llama_context_default_params()
    options.n_ctx = options.n_batch = options.n_ubatch = max(length, 64)
    threads = int(os.environ.get("OMP_NUM_THREADS") or psutil.cpu_count(logical=False) or 1)
    options.n_threads = options.n_threads_batch = threads
    if callback is not None:
        options.cb_eval = callback
    if not (context := llama_cpp.llama_init_from_model(model, options)):
        raise RuntimeError("llama.cpp cannot make a context for the model")
    batch = llama_cpp.llama_batch_init(length, 0, 1)
    try:
        yield context, batch
    finally:
        llama_cpp.llama_batch_free(batch)
        llama_cpp.llama_free(context)


if __name__ == "__main__":
    llama_cpp.llama_log_set(_log, ctypes.c_void_p())
    llama_cpp.llama_backend_init()
    serve(_handle)
