"""What each of two ranks runs for test_parallel.py. It writes its results into a folder."""

import copy
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import numgap
from numgap.targets.against.parallel import ranks

LABELS = torch.tensor([0, 1, 2, 3, 0, 1])


def summed(tensor):
    tensor = tensor.clone()
    dist.all_reduce(tensor)
    return tensor


def unsynchronized(model):
    model = DistributedDataParallel(model)
    model.require_backward_grad_sync = False
    return model


def doubled(model):
    model[5].weight.register_hook(summed)
    return DistributedDataParallel(model)


def sharded(model):
    fully_shard(model[2], mesh=MESH)
    return fully_shard(model, mesh=MESH)


def tensor_parallel(model):
    return parallelize_module(model, MESH, {"2": ColwiseParallel(), "5": RowwiseParallel()})


def by_hand(model, reduces_forward=True):
    """The gradient of the first sharded layer's input is never reduced."""
    for layer, name, dim in (
        (model[2], "weight", 0),
        (model[2], "bias", 0),
        (model[5], "weight", 1),
    ):
        shard = getattr(layer, name).detach().chunk(2, dim)[dist.get_rank()]
        setattr(layer, name, nn.Parameter(shard.clone()))
    if reduces_forward:
        model[5].register_forward_hook(lambda _, x, y: y + (summed(y) - y).detach())
    return model


def failing(model):
    if dist.get_rank() == 1:
        model[0].weight.register_hook(lambda gradient: 1 / 0)
    return DistributedDataParallel(model)


def run(name, wrap, norm=nn.LayerNorm, **options):
    torch.manual_seed(0)
    first = nn.Linear(8, 8), norm(8), nn.Linear(8, 16), nn.GELU(), nn.Dropout(0.2)
    model = nn.Sequential(*first, nn.Linear(16, 4, bias=False), nn.Tanh())
    folder, inputs = Path(sys.argv[1], name), torch.randn(6, 8)
    other = wrap(copy.deepcopy(model))
    try:
        text = numgap.compare(model, inputs, against=other, backward=True, **options).to_json()
    except numgap.TargetError as error:
        text = str(error)
    folder.with_suffix(f".{dist.get_rank()}").write_text(text)


dist.init_process_group("gloo")
MESH = init_device_mesh("cpu", (2,))
run("ddp", DistributedDataParallel, loss=lambda y: nn.functional.cross_entropy(y, LABELS))
run("fsdp", sharded)
run("tp", tensor_parallel)
run("unsynchronized", unsynchronized)
run("doubled", doubled)
run("by hand", by_hand)
run("no reduction", lambda model: by_hand(model, False), group=dist.group.WORLD)
run("batch norm", DistributedDataParallel, nn.BatchNorm1d)
ranks._AFTER_FAILURE /= 10
run("failing", failing)
# The rank that failed lives on, so only numgap can have released the other.
store = dist.distributed_c10d._get_default_store()
store.set(f"done {dist.get_rank()}", "")
store.wait(["done 0", "done 1"])
