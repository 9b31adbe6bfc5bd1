"""The trials on two gloo ranks. `torchrun` runs it, with the result's path and the seeds."""

import copy
import json
import sys
from pathlib import Path
from random import Random

import torch
import torch.distributed as dist
from networks import network
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from trials import outcome

import numgap


def _summed(tensor):
    tensor = tensor.clone()
    dist.all_reduce(tensor)
    return tensor


class Reduce(torch.autograd.Function):
    """Sums over the ranks in the forward pass, in the backward pass, in both or in neither."""

    @staticmethod
    def forward(ctx, x, in_forward, in_backward):
        ctx.in_backward = in_backward
        return _summed(x) if in_forward else x.clone()

    @staticmethod
    def backward(ctx, grad):
        return _summed(grad) if ctx.in_backward else grad, None, None


class ShardedMlp(nn.Module):
    """Tensor parallelism by hand."""

    def __init__(self, whole, slip):
        super().__init__()
        self.up, self.activation, self.down, self.slip = (
            whole.up,
            whole.activation,
            whole.down,
            slip,
        )
        for layer, name, dim in (
            (self.up, "weight", 0),
            (self.up, "bias", 0),
            (self.down, "weight", 1),
        ):
            shard = getattr(layer, name).detach().chunk(2, dim)[dist.get_rank()]
            setattr(layer, name, nn.Parameter(shard.clone()))

    def forward(self, x):
        x = Reduce.apply(x, False, self.slip != "missing")
        return Reduce.apply(self.down(self.activation(self.up(x))), True, self.slip == "doubled")


def by_hand(model, mesh, at, slip):
    for index, block in enumerate(model.blocks):
        block.mlp = ShardedMlp(block.mlp, slip if index == at else None)
    return model, f"blocks.{at}.mlp.up" if slip == "missing" else f"blocks.{at}.mlp.down"


def tensor_parallel(model, mesh, at, slip):
    def as_whole(gradient):
        return DTensor.from_local(gradient.to_local(), mesh, [Replicate()], run_check=False)

    def plant(module, given):
        if slip == "doubled":
            return Reduce.apply(given[0], False, True)
        x = DTensor.from_local(given[0], mesh, [Replicate()], run_check=False)
        if x.requires_grad:
            x.register_hook(as_whole)
        return x

    if slip:
        model.blocks[at].mlp.up.register_forward_pre_hook(plant)
    for block in model.blocks:
        parallelize_module(block.mlp, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return model, f"blocks.{at}.mlp.up"


def data_parallel(model, mesh, at, slip):
    name = f"blocks.{at}.mlp.up"
    if slip == "missing":
        ignore = DistributedDataParallel._set_params_and_buffers_to_ignore_for_model
        ignore(model, [f"{name}.weight"])
    if slip == "doubled":
        model.get_submodule(name).weight.register_hook(_summed)
    return DistributedDataParallel(model), name


def fully_sharded(model, mesh, at, slip):
    layer = model.blocks[at].mlp.down
    ignored = {layer.weight} if slip == "missing" else None
    if slip == "doubled":
        fully_shard(layer, mesh=mesh).set_gradient_divide_factor(1.0)
        layer.set_force_sum_reduction_for_comms(True)
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, ignored_params=ignored)
    return model, f"blocks.{at}.mlp.down"


WAYS = (data_parallel, fully_sharded, tensor_parallel, by_hand)


def trial(seed, mesh, is_right):
    random = Random(seed)
    way, slip = WAYS[seed % 4], None if is_right else ("missing", "doubled")[seed // 4 % 2]
    model, tokens, loss = network(random, random.choices(("none", "attention", "recurrent"), k=3))
    other, is_half = copy.deepcopy(model), is_right and seed // 4 % 2
    other, module = way(other.bfloat16() if is_half else other, mesh, random.randrange(3), slip)
    return outcome(
        f"right, two ranks{', bf16' * is_half}" if is_right else "two gloo ranks",
        f"{way.__name__}: {slip}",
        None if is_right else module,
        lambda: numgap.compare(model, tokens, against=other, backward=True, loss=loss),
    )


def main():
    path, first, faults, rights = Path(sys.argv[1]), *map(int, sys.argv[2:])
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2,))
    outcomes = [trial(first + n, mesh, n >= faults) for n in range(faults + rights)]
    if dist.get_rank() == 0:
        path.write_text(json.dumps(outcomes))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
