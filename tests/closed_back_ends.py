"""Closed back ends for the tests: each stores a graph, and shows only its outputs."""

import torch

from numgap.targets import ClosedTarget

aten = torch.ops.aten


class Stored(ClosedTarget):
    name = "stored"

    def compile(self, exported, folder):
        self.optimize(exported.graph)
        exported.graph_module.recompile()
        torch.export.save(exported, folder / "program.pt2")

    def execute(self, folder, samples):
        exported = torch.export.load(folder / "program.pt2")
        module, nesting = exported.module(), exported.call_spec.in_spec
        calls = (nesting.unflatten(sample) for sample in samples)
        return [self.call(module, args, kwargs) for args, kwargs in calls]

    def optimize(self, graph):
        pass

    def call(self, module, args, kwargs):
        return module(*args, **kwargs)


def fuse_badly(graph):
    """Fuses tanh(x) * k, and gets it wrong: unless something else reads the tanh."""
    for product in graph.find_nodes(op="call_function", target=aten.mul.Tensor):
        first, factor = product.args
        if first.target is aten.tanh.default and len(first.users) == 1:
            product.args = (first.args[0], factor)
            graph.erase_node(first)


class Fusing(Stored):
    name = "fusing"
    builds = 0

    def optimize(self, graph):
        self.builds += 1
        fuse_badly(graph)


class Rewriting(Stored):
    """Has `function` in place of each call of `operator`."""

    def __init__(self, operator, function):
        self.operator, self.function = operator, function

    def call(self, module, args, kwargs):
        for node in module.graph.find_nodes(op="call_function", target=self.operator):
            node.target = self.function
        module.recompile()
        return module(*args, **kwargs)


class Narrow(Stored):
    """Works in bfloat16, and does not say so."""

    name = "narrow"

    def call(self, module, args, kwargs):
        outputs = module.bfloat16()(*(x.bfloat16() for x in args))
        return torch.utils._pytree.tree_map(torch.Tensor.float, outputs)
