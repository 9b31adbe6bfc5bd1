"""Run by torchrun. Each scenario's result goes to a file, for test_distributed.py to judge."""

import contextlib
import dataclasses
import json
import math
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode
from watching import TENSORS, Net, logging, loss_of, section, watch

import numgap
import numgap.compat.transformer_engine as debug_api

LAYERS = {"layer_classes": ["Linear", "GELU"]}
# Compiling is slow. A second block matters only where each is compiled alone and they share code.
COMPILED_DEPTHS = {"ddp": 1, "fsdp": 2, "tp": 1}


def new_model(depth=2):
    torch.manual_seed(0)
    return Net(depth=depth)


def batches_of(rank):
    """Of other sizes and means, so that merging has work to do."""
    generator = torch.Generator().manual_seed(rank)
    return [torch.randn(3 + rank + n, 32, generator=generator) + 3 * rank for n in range(2)]


def parallel(mode, model):
    mesh = init_device_mesh("cpu", (2,))
    if mode == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    if mode == "fsdp":
        for part in (*model.blocks, model.head, model):
            fully_shard(part, mesh=mesh)
        return model
    plan = {"blocks.*.fc1": ColwiseParallel(), "blocks.*.fc2": RowwiseParallel()}
    return parallelize_module(model, mesh, plan)


def passes(mode, model):
    model.zero_grad()
    losses = []
    for batch in batches_of(0 if mode == "tp" else dist.get_rank()):
        losses.append(loss_of(model(batch)))
        losses[-1].backward()
    grads = [
        p.grad.to_local() if hasattr(p.grad, "to_local") else p.grad for p in model.parameters()
    ]
    return [tensor.detach().clone() for tensor in (*losses, *grads)]


def as_data(rows):
    return [dataclasses.astuple(row) for row in rows]


KEPT = {}


class Keep(numgap.Feature):
    def inspect(self, tensor, context):
        KEPT.setdefault((context.layer, context.tensor), []).append(tensor.clone())


def statistics(mode, folder):
    model, config = parallel(mode, new_model()), logging(layers=LAYERS)
    config["main"]["Keep"] = {"enabled": True, "tensors": TENSORS}
    plain = passes(mode, model)
    KEPT.clear()
    with watch(model, config, log_dir=folder, sinks="text") as watcher:
        watched = passes(mode, model)
        rows = watcher.step()
    torch.save(KEPT, folder / f"seen{dist.get_rank()}.pt")
    return {"rows": as_data(rows), "is_identical": all(map(torch.equal, plain, watched))}


def compiled(mode, folder):
    torch.compiler.reset()
    model = new_model(COMPILED_DEPTHS[mode])
    if mode == "fsdp":
        for block in model.blocks:
            block.compile(backend="aot_eager")
    model = parallel(mode, model)
    model = model if mode == "fsdp" else torch.compile(model, backend="aot_eager")
    with watch(model, logging(layers=LAYERS)) as watcher:
        passes(mode, model)
        return {"rows": as_data(watcher.step())}


def simulated(mode, folder):
    config = section(DisableQuantizationLayer={}, layers={"layer_types": ["head"]})
    model = parallel(mode, new_model())
    plain = passes(mode, model)
    with watch(model, config, recipe="int8"):
        found = passes(mode, model)
    return [float((a - b).norm() / b.norm()) for a, b in zip(found, plain, strict=True)]


def equal_shards(folder):
    layer = parallelize_module(nn.Linear(4, 6), init_device_mesh("cpu", (2,)), ColwiseParallel())
    with watch(layer, logging(["gradient"], ["l1_norm"])) as watcher:
        layer(torch.ones(5, 4)).sum().backward()
        return watcher.step()[0].value


class Collectives(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += "c10d" in func.namespace
        return func(*args, **(kwargs or {}))


def collectives(folder):
    counts = {}
    for depth, first_nan in [(1, True), (6, True), (6, False)]:
        model = new_model(depth)
        with watch(model, logging(freq=2), first_nan=first_nan) as watcher:
            for _ in range(2):
                with Collectives() as mode:
                    passes("ddp", model)
                    watcher.step()
                counts.setdefault(f"{depth} {first_nan}", []).append(mode.count)
    return counts


def skipped(folder):
    """Rank 0 runs no block, and in the second step rank 1 runs nothing."""
    model, rank, steps = new_model(), dist.get_rank(), []
    with watch(model, logging(["activation"], ["mean"])) as watcher:
        for step in range(2):
            x = torch.full((2, 32), 1.0 + rank)
            if not (step and rank):
                model.blocks[1].fc1(x) if rank else None
                model.stem(x)
            steps.append(as_data(watcher.step()))
    return steps


def stages(folder):
    """Each rank has layers that the other lacks."""
    name = ["early", "late"][dist.get_rank()]
    model = nn.ModuleDict({name: nn.Linear(2, 2)})
    config = logging(["activation"], ["max"], {"exact_layer_names": ["late"]})
    with watch(model, config) as watcher:
        model[name](torch.ones(1, 2))
        return as_data(watcher.step())


def alone(folder):
    model = new_model(0)
    with watch(model, logging(["activation"], ["max"]), log_dir=folder, group=False) as watcher:
        for _ in range(1 + dist.get_rank()):
            model.stem(torch.full((1, 32), float(dist.get_rank())))
            rows = watcher.step()
    return as_data(rows)


class Positive(numgap.Feature):
    pooling = {"count": "sum"}  # noqa: RUF012

    def inspect(self, tensor, context):
        return {"fraction": (tensor > 0).double().mean(), "count": (tensor > 0).sum()}


def custom(mode, folder):
    model = parallel(mode, new_model())
    with watch(model, section(LAYERS, Positive={"tensors": ["output", "weight"]})) as watcher:
        passes(mode, model)
        return as_data(watcher.step())


def first_nan(mode, folder):
    """Only rank 1 overflows, and only its shard of the weight is bad."""
    inner = new_model()
    model, weight = parallel(mode, inner), inner.blocks[1].fc1.weight
    with watch(model, log_dir=folder) as watcher:
        for step in range(3):
            if step == 1 and dist.get_rank() == 1:
                local = weight.data.to_local() if hasattr(weight, "to_local") else weight.data
                local.fill_(3e38 if mode == "ddp" else math.nan)
            passes(mode, model)
            watcher.step()
    report = watcher.first_nan
    return [report.step, report.layer, report.origin, report.rank]


def refused(folder):
    folder.mkdir(exist_ok=True)
    (folder / "stats.jsonl").write_text("my own notes\n")
    with contextlib.suppress(numgap.InputError):
        watch(new_model(), log_dir=folder)
        return False
    return True


def weights_apart(folder):
    debug_api.initialize(logging(["weight"], ["max"]), log_dir=folder)
    layer = parallelize_module(nn.Linear(4, 6), init_device_mesh("cpu", (2,)), ColwiseParallel())
    layer.weight.data.to_local().fill_(dist.get_rank())
    debug_api.infer_and_assign_layer_names(layer)
    debug_api.set_weight_tensor_tp_group_reduce(False)
    layer(torch.ones(1, 4))
    debug_api.step()
    debug_api.end_debug()


def experts(folder):
    layer = nn.Linear(2, 2)
    nn.init.constant_(layer.weight, dist.get_rank())
    with watch(layer, logging(["weight"], ["max"])) as watcher:
        layer(torch.ones(1, 2))
        return as_data(watcher.step())


def data_parallel_group(folder):
    """Each rank is a group of its own, and holds half of the weight."""
    group, _ = dist.new_subgroups(1)
    layer = parallelize_module(nn.Linear(4, 6), init_device_mesh("cpu", (2,)), ColwiseParallel())
    layer.weight.data.to_local().fill_(1 + dist.get_rank())
    with watch(layer, logging(["activation", "weight"], ["l1_norm"]), group=group) as watcher:
        layer(torch.ones(1, 4))
        return as_data(watcher.step())


def resumed(folder):
    model = new_model(0)
    for _ in range(2):
        with watch(model, log_dir=folder) as watcher:
            model(torch.ones(1, 32))
            watcher.step()
    return watcher.current_step


def optimized(mode, folder, fault=None):
    """The two ranks share a batch, except under tensor parallelism. `single` takes all of it."""
    inner, rank = new_model(), dist.get_rank()
    model = inner if mode in ("single", "by hand") else parallel(mode, inner)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    options = (
        {"group": False, "log_dir": folder / str(rank)} if mode == "single" else {"log_dir": folder}
    )
    with watch(model, **options) as watcher:
        for step in range(3):
            x = torch.randn(8, 32, generator=torch.Generator().manual_seed(step))
            is_bad = step == 1 and fault
            optimizer.zero_grad()
            with model.no_sync() if is_bad == "no_sync" else contextlib.nullcontext():
                output = model(x if mode in ("single", "tp") else x.chunk(2)[rank])
                loss = output.square().mean()
                ((loss * 0).sqrt() if is_bad == "nan" and rank else loss).backward()
            for name, parameter in model.named_parameters() if mode == "by hand" else ():
                if not (is_bad and name == "head.weight"):
                    dist.all_reduce(parameter.grad.div_(2))
            if is_bad == "one rank" and rank:
                inner.blocks[1].norm.weight.grad.zero_()
            optimizer.step()
            watcher.step()
    report = watcher.first_nan
    return [[e.kind, e.step, e.layer, e.tensor] for e in watcher.events], report and [
        report.op,
        report.rank,
    ]


def pass_alone(mode, folder):
    """Rank 0 runs a pass of its own after the first update, while the other waits for it."""
    model = parallel("ddp", new_model(0))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with watch(model, log_dir=folder) as watcher:
        for step in range(3):
            optimizer.zero_grad()
            loss_of(model(torch.full((1, 32), float(step)))).backward()
            optimizer.step()
            if dist.get_rank() == step == 0:
                model.module(torch.ones(1, 32))
            dist.barrier()
            watcher.step() if mode == "calls" else None
    return watcher.current_step


def faulty(mode, fault, folder):
    return optimized(mode, folder, fault)


def main(folder):
    dist.init_process_group(timeout=timedelta(seconds=60))
    modes = ["ddp", "fsdp", "tp"]
    scenarios = [
        (f, m) for f in (statistics, compiled, simulated, custom, first_nan) for m in modes
    ]
    scenarios += [
        (f,)
        for f in (
            equal_shards,
            collectives,
            skipped,
            stages,
            alone,
            refused,
            resumed,
            weights_apart,
        )
    ]
    scenarios += [(experts,), (data_parallel_group,)]
    scenarios += [(pass_alone, "calls"), (pass_alone, "follows")]
    scenarios += [(optimized, mode) for mode in (*modes, "single", "by hand")]
    faults = [("ddp", "no_sync"), ("by hand", "skip"), ("tp", "one rank"), ("ddp", "nan")]
    scenarios += [(faulty, *pair) for pair in faults]
    results = {}
    for function, *arguments in scenarios:
        name = "-".join([function.__name__, *arguments])
        try:
            results[name] = function(*arguments, folder / name)
        except Exception:
            results[name] = {"error": traceback.format_exc()}
        dist.barrier()
    (folder / f"rank{dist.get_rank()}.json").write_text(json.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
