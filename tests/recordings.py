"""Real programs with their records, and what the real runtime logged. Each is built once."""

import copy
import functools
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from support import Composed
from torch import nn

from numgap.compat.executorch import Inspector

FOLDER = tempfile.TemporaryDirectory(prefix="numgap-tests-")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.second = nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8)

    def forward(self, x):
        hidden = self.first(x).relu()
        hidden = self.norm(hidden + x)
        return self.second(hidden).sigmoid()


class Net(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.conv, self.blocks = nn.Conv2d(2, 2, 3, padding=1), nn.Sequential(Block(), Block())
        self.eval()

    def forward(self, x):
        x = self.conv(x).relu()
        x = x.flatten(1, 2).cumsum(1)
        return self.blocks(x)


def image(seed=0):
    return torch.randn(1, 2, 8, 8, generator=torch.Generator().manual_seed(seed))


@dataclass(frozen=True)
class Files:
    etdump: Path
    etrecord: Path
    buffer: Path
    pte: Path
    program: Any

    def arguments(self, **changes):
        given = {"etdump_path": self.etdump, "etrecord": self.etrecord}
        given |= {"debug_buffer_path": self.buffer if self.buffer.exists() else None} | changes
        return {name: str(v) if isinstance(v, Path) else v for name, v in given.items()}

    def ours(self, **changes):
        return Inspector(**self.arguments(**changes))

    def stock(self, **changes):
        from executorch.devtools import Inspector as StockInspector

        return StockInspector(**self.arguments(**changes))

    def run_again(self, *runs, tensors=True, methods=None):
        """A new dump of the same program."""
        from executorch.runtime import Runtime

        folder = Path(tempfile.mkdtemp(dir=FOLDER.name))
        etdump, buffer = folder / "run.etdump", folder / "run.bin"
        program = Runtime.get().load_program(
            self.pte, enable_etdump=True, debug_buffer_size=2**20 * tensors
        )
        names = methods or ["forward"] * len(runs)
        loaded = {name: program.load_method(name) for name in dict.fromkeys(names)}
        for name, inputs in zip(names, runs, strict=True):
            loaded[name].execute(inputs)
        program.write_etdump_result_to_file(str(etdump), str(buffer))
        return Files(etdump, self.etrecord, buffer, self.pte, self.program)


def xnnpack(**options):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    return [XnnpackPartitioner(**options)]


def quantized(exported, inputs, scheme="int8"):
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    from numgap.targets.registry import find_target

    prepared = prepare_pt2e(exported.module(), find_target("xnnpack").quantizer(scheme))
    prepared(*inputs)
    return torch.export.export(convert_pt2e(prepared), inputs)


def build(exported, inputs, partitioner=None, *, after_partitioning=False, config=None, **options):
    """The program and its record, not yet run."""
    import executorch.kernels.quantized  # noqa: F401
    from executorch.devtools import generate_etrecord
    from executorch.exir import to_edge_transform_and_lower

    folder = Path(tempfile.mkdtemp(dir=FOLDER.name))
    etrecord, pte = folder / "model.etrecord", folder / "model.pte"
    with torch.no_grad():
        edge = to_edge_transform_and_lower(
            exported, partitioner=partitioner, generate_etrecord=not after_partitioning, **options
        )
        edge_copy = copy.deepcopy(edge) if after_partitioning else None
        program = edge.to_executorch(config)
    if after_partitioning:
        generate_etrecord(etrecord, edge_copy, program)
    else:
        program.get_etrecord().update_representative_inputs(inputs)
        program.get_etrecord().save(etrecord)
    pte.write_bytes(program.buffer)
    return Files(folder / "none", etrecord, folder / "none", pte, program)


def record(model, *inputs, partitioner=None, runs=None, dynamic_shapes=None, **options):
    exported = torch.export.export(model, inputs, dynamic_shapes=dynamic_shapes)
    return build(exported, inputs, partitioner, **options).run_again(*runs or [inputs])


@functools.cache
def net(kind, seed=0):
    """Three runs of `Net` on one image. `kind` is portable, xnnpack or quantized."""
    inputs = (image(),)
    exported = torch.export.export(Net(seed), inputs)
    exported = quantized(exported, inputs) if kind == "quantized" else exported
    return build(exported, inputs, None if kind == "portable" else xnnpack()).run_again(
        *[inputs] * 3
    )


@functools.cache
def attention():
    """Operators that are decomposed across several instructions, under one debug handle."""
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    model = Composed(
        lambda m, x: m.lstm(m.layer(x))[0], layer=layer, lstm=nn.LSTM(8, 4, batch_first=True)
    )
    return record(model, torch.randn(2, 3, 8), partitioner=xnnpack())


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        y = torch.cond(x.sum() > 0, lambda x: self.linear(x).sin(), lambda x: x.cos(), (x,))
        return y.tanh()


@functools.cache
def branching():
    x = torch.ones(3, 4)
    return record(Branching().eval(), x, runs=[(x,), (-x,), (x,)])
