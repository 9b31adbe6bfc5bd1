"""The child process: loads one `.tflite` model and feeds it the samples in order."""

from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from numgap.targets.child import Announce, serve
from numgap.targets.tensor_file import write_values


def _handle(request: dict[str, Any], announce: Announce) -> Any:
    announce("load", None)
    interpreter, calls = Interpreter(request["model"]), []
    shapes = None
    with Path(request["results"]).open("wb") as file:
        for number, source in enumerate(request["samples"]):
            with np.load(source) as stored:
                feeds = {index: stored[f"arr_{n}"] for n, index in enumerate(request["inputs"])}
            # Allocating resets the model's variables.
            if shapes != (shapes := [array.shape for array in feeds.values()]):
                for index, array in feeds.items():
                    interpreter.resize_tensor_input(index, array.shape)
                interpreter.allocate_tensors()
            announce("run", number)
            for index, array in feeds.items():
                interpreter.set_tensor(index, array)
            interpreter.invoke()
            outputs = map(np.asarray, map(interpreter.get_tensor, request["outputs"]))
            calls.append(write_values(file, outputs))
    return calls


if __name__ == "__main__":
    serve(_handle)
