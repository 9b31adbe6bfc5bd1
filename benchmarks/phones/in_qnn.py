"""Plants faults in the lowering for Qualcomm: the back end gets another graph than the model's."""

import contextlib
import random
from unittest import mock

import torch
from networks import Cumsum
from planted import FAULTS_IN_A_MODEL, SMALLEST, Fault, size_of

import numgap
from numgap.frontend.export.exporter import copy_program
from numgap.targets.qnn.target import QnnTarget

SCHEMES = ["float16", "int8", "16a8w"]
aten = torch.ops.aten
_PRODUCTS = (aten.linear.default, aten.conv2d.default)
_SWAPS = {aten.relu: aten.hardswish, aten.gelu: aten.relu, aten.hardswish: aten.relu}
_SWAPS |= {aten.tanh: aten.relu, aten.sigmoid: aten.hardsigmoid}
_SWAPS = {old.default: new.default for old, new in _SWAPS.items()} | {
    aten.add.Tensor: aten.sub.Tensor
}
# What the HTP's float16 and its 16-bit tables lose, as a part of the result.
_RELATIVE = 2**-10


class Edits:
    """Each kind of fault changes one node, and returns whether it applies to it."""

    def __init__(self, exported, name, seed):
        self.exported, self.random = exported, random.Random(seed)
        self.node = next(node for node in exported.graph.nodes if node.name == name)

    def signs(self):
        if (weights := self._stored(1)) is None:
            return False
        weights[self.random.sample(range(len(weights)), max(1, len(weights) // 4))] *= -1
        return True

    def scale(self):
        if (weights := self._stored(1)) is None:
            return False
        weights.copy_(weights * self.random.uniform(0.3, 0.95))
        return True

    def bias(self):
        if (bias := self._stored(2)) is None:
            return False
        bias.copy_(bias.roll(1) * 4)
        return True

    def operator(self):
        if self.node.target not in _SWAPS or self.node.kwargs:
            return False
        self.node.target = _SWAPS[self.node.target]
        return True

    def attribute(self):
        node = self.node
        if node.target is aten.softmax.int:
            node.update_arg(1, 1 if node.args[1] == -1 else -1)
        elif node.target is aten.layer_norm.default:
            node.args = (*node.args[:4], self.random.uniform(0.1, 1))
        elif node.target is aten.hardtanh.default:
            node.update_arg(2, node.args[2] / 2)
        else:
            return False
        return True

    def _stored(self, position):
        """Returns a product's weight or bias, unless another operator reads it too."""
        source = (
            self.node.args[position]
            if self.node.target in _PRODUCTS and len(self.node.args) > position
            else None
        )
        while source is not None and source.op != "placeholder" and len(source.users) == 1:
            source = source.args[0]
        signature = self.exported.graph_signature
        names = {**signature.inputs_to_parameters, **signature.inputs_to_buffers}
        if source is None or source.name not in names or len(source.users) > 1:
            return None
        return self.exported.state_dict[names[source.name]].data


KINDS = [name for name in vars(Edits) if not name.startswith("_")]


class Planting(QnnTarget):
    edit = None

    def _lower(self, exported, **options):
        if self.edit is None:
            self.exported = copy_program(exported)
        else:
            _edited(exported, *self.edit)
        return super()._lower(exported, **options)


def trials(model, samples, scheme, seed):
    choices, quantize = random.Random(seed), None if scheme == "float16" else scheme
    # These have real faults on the HTP: see docs/upstream-faults.md.
    for name, layer in list(model.named_modules()):
        if isinstance(layer, torch.nn.AvgPool2d):
            model.set_submodule(name, torch.nn.MaxPool2d(layer.kernel_size))
        elif quantize and isinstance(layer, Cumsum):
            model.set_submodule(name, torch.nn.Identity())
        elif quantize and isinstance(layer, torch.nn.Linear) and ".block." in name:
            layer.bias = None
    # The runtime's process stays, since its imports take longer than a comparison.
    with Planting() as target, mock.patch.object(Planting, "__exit__", lambda *_: None):

        def compared():
            options = {"samples": samples, "quantize": quantize, "cache": False}
            return numgap.compare(model, samples[0], target=target, **options)

        yield None, (healthy := compared())
        left, done = FAULTS_IN_A_MODEL, set()
        while left:
            fault, target.edit = _chosen(target.exported, samples[0], choices)
            if target.edit[:2] in done:
                continue
            done.add(target.edit[:2])
            # The back end may refuse the changed graph.
            with contextlib.suppress(numgap.TargetError):
                # A fault must change an output, and the back end drops some quantized clamps.
                if (result := compared()).outputs != healthy.outputs:
                    yield fault, result
                    left -= 1


def _edited(exported, kind, name, seed):
    has_changed = getattr(Edits(exported, name, seed), kind)()
    exported.graph_module.recompile()
    return has_changed


def _chosen(exported, sample, choices):
    """Kinds are equally likely where they apply."""
    nodes = [node for node in exported.graph.nodes if "aten." in str(node.target)]
    while True:
        kind = choices.choice(KINDS)
        for node in choices.sample(nodes, len(nodes)):
            edit = kind, node.name, choices.random()
            if not _edited(changed := copy_program(exported), *edit):
                continue
            # The fault must show in the tensor that the kernel writes, after what it fuses.
            end, fused = node, [node]
            while len(end.users) == 1 and _follows(user := next(iter(end.users)), end):
                fused.append(end := user)
            step = end.args[1] if "dequantize" in str(end.target) else 0
            results = (_result(each, end.name, sample) for each in (exported, changed))
            if (size := size_of(*results, step=step, relative=_RELATIVE)) >= SMALLEST:
                stacks = (
                    each.meta.get("nn_module_stack")
                    for each in fused
                    if "aten." in str(each.target)
                )
                return Fault(
                    kind, frozenset([*stack.values()][-1][0] for stack in stacks if stack), size
                ), edit


def _follows(node, source):
    name = str(node.target)
    is_folded = node.target is aten.relu.default or "batch_norm" in name
    return "quantize" in name or "getitem" in name or (is_folded and source.target in _PRODUCTS)


@torch.no_grad()
def _result(exported, name, sample):
    module = exported.module(check_guards=False)
    interpreter = torch.fx.Interpreter(module, garbage_collect_values=False)
    interpreter.run(*sample)
    return next(value for node, value in interpreter.env.items() if node.name == name)
