"""The faults. Each is an edit of the artefact, with a twin in eager PyTorch that gives its size."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy
import torch
from artefact import Unplantable, poke
from layers import rounded
from networks import Average, Cumsum, Delay, Scale, Swap
from torch import nn

SMALLEST = 10
"""In noise floors."""
_WEIGHTED = nn.Linear | nn.Conv2d
_KERNELS = ("FullyConnected", "Conv2d")
_CAUSES = {
    "axis": {"kernel", "layout"},
    "stale state": {"state"},
}


@dataclass
class Fault:
    kind: str
    detail: str
    modules: set[str]
    """Any of them is the right answer. There are several where layers share the wrong tensor."""
    size: float
    plant: Callable

    is_fused: bool
    """Its kernel may stand for several layers."""

    @property
    def causes(self):
        return _CAUSES.get(self.kind, {"kernel"}) | ({"fusion"} if self.is_fused else set())


def _each(found):
    if not found:
        raise Unplantable
    return found


def _changed(module, **attributes):
    twin = copy.deepcopy(module)
    vars(twin).update(attributes)
    return twin


class Function(nn.Module):
    def __init__(self, function, inner=None):
        super().__init__()
        self.function, self.inner = function, inner

    def forward(self, x):
        return self.function(self.inner, x)


class Planter:
    """Each public method is a kind of fault for one layer, and raises where it does not apply."""

    def __init__(self, model, layer, artefact, random):
        self.model, self.layer, self.artefact, self.random = model, layer, artefact, random
        self.module, self.path = layer.module, layer.path

    def weight(self):
        self._needs(_WEIGHTED | nn.LayerNorm)
        if self._is_quantized():
            return self._negated_channels()
        patterns = ["all", "channel"] + ["bias"] * (self.module.bias is not None)
        pattern = self.random.choice(patterns + ["element"] * isinstance(self.module, nn.Linear))
        name = "bias" if pattern == "bias" else "weight"
        tensor = getattr(self.module, name)
        row, column = (self.random.randrange(n) for n in (len(tensor), tensor[0].numel()))
        index = {"channel": row, "element": (row, column)}.get(pattern, ...)

        def edit(weights, amount):
            if pattern in ("bias", "element"):
                weights[index] += amount
            else:
                weights[index] *= 1 + amount

        def twin(amount):
            module = copy.deepcopy(self.module)
            edit(getattr(module, name).detach().numpy(), amount)
            return module

        def plant(artefact, amount):
            places = artefact.stored(tensor)
            if not places and name == "weight":
                places = [node.rows() for node in artefact.nodes_of(self.path, *_KERNELS)[:1]]
            for place in _each(places):
                edit(place, amount)

        return self._sized("weight", pattern, twin, plant, self._sharing(tensor))

    def scale(self):
        if isinstance(self.module, Scale) and self.layer.scheme != "int8":
            return self._constant_factor()
        self._needs(_WEIGHTED)
        if not self._is_quantized():
            raise Unplantable
        if self.layer.scheme == "int8" and self.random.random() < 0.4:
            return self._range("scale")
        channel = self.random.choice([..., self.random.randrange(len(self.module.weight))])

        def twin(amount):
            module = copy.deepcopy(self.module)
            module.weight.data[channel] *= 1 + amount
            return module

        def plant(artefact, amount):
            node = _each(artefact.nodes_of(self.path, *_KERNELS))[0]
            given = node.value("filter_id")[1]
            node.constant(given["scale_buffer_idx"], numpy.float32)[channel] *= 1 + amount

        detail = "all weights" if channel is ... else "one channel's weights"
        return self._sized("scale", detail, twin, plant, self._sharing(self.module.weight))

    def zero_point(self):
        self._needs(_WEIGHTED)
        if self.layer.scheme != "int8":
            raise Unplantable
        return self._range("zero point")

    def attribute(self):
        if isinstance(self.module, nn.LeakyReLU):
            return self._number("negative_slope", "leaky_relu", 1, ("LeakyReLU", "negative_slope"))
        if isinstance(self.module, nn.Hardtanh):
            return self._number("max_val", "hardtanh", 2, ("XNN", "output_max"))
        if isinstance(self.module, nn.LayerNorm):
            return self._number("eps", "native_layer_norm", 4)
        if isinstance(self.module, nn.GELU):
            twin = _changed(self.module, approximate="tanh")
            return self._fixed("attribute", "approximate", twin, self._becoming("XNNApproxGelu"))
        self._needs(nn.Conv2d)
        rows, columns = self.module.padding
        if not rows:
            raise Unplantable
        shifted = (columns, columns, rows + 1, rows - 1)
        bare = _changed(self.module, padding=(0, 0))

        def plant(artefact):
            for node in _each(artefact.nodes_of(self.path, "Conv2d")):
                poke(node.fields, "padding_top", rows + 1)
                poke(node.fields, "padding_bottom", rows - 1)

        twin = Function(lambda conv, x: conv(nn.functional.pad(x, shifted)), bare)
        return self._fixed("attribute", "padding", twin, plant)

    def axis(self):
        self._needs(Swap | Cumsum | nn.Softmax)
        rank = self.layer.inputs[0].dim()
        if isinstance(self.module, Swap):
            return self._fixed("axis", "transpose", nn.Identity(), self._keep_order)
        dim = self.random.choice([d for d in range(1, rank) if d != self.module.dim % rank] or [0])
        operator = "cumsum" if isinstance(self.module, Cumsum) else "_softmax"

        def plant(artefact):
            for call in _each(artefact.calls_of(self.path, operator)):
                poke(artefact.argument(call, 1), "int_val", dim)

        return self._fixed("axis", operator.strip("_"), _changed(self.module, dim=dim), plant)

    def dropped_activation(self):
        self._needs(nn.ReLU | nn.Hardtanh | nn.GELU | nn.Tanh | nn.Sigmoid | nn.Hardswish)
        name = type(self.module).__name__.lower()

        def plant(artefact):
            if calls := artefact.calls_of(self.path, name):
                for call in calls:
                    artefact.pass_on(call)
            elif isinstance(self.module, nn.ReLU | nn.Hardtanh):
                for node in _each(self._bounded(artefact)):
                    poke(node.entry["output_min_max"], "output_min", -math.inf)
                    poke(node.entry["output_min_max"], "output_max", math.inf)
            else:
                self._becoming("XNNCopy")(artefact)

        return self._fixed("dropped activation", name, nn.Identity(), plant)

    def stale_state(self):
        self._needs(Average | Delay)
        twin = Function(lambda memory, x: copy.deepcopy(memory)(x), self.module)
        detail = type(self.module).__name__.lower()
        return self._fixed("stale state", detail, twin, lambda a: a.skip_writes(self.path))

    def _negated_channels(self):
        count = len(self.module.weight)
        channels = self.random.sample(range(count), self.random.randint(1, max(count // 4, 1)))
        twin = copy.deepcopy(self.module)
        twin.weight.data[channels] *= -1

        def plant(artefact):
            _each(artefact.nodes_of(self.path, *_KERNELS))[0].rows()[channels] *= -1

        return self._fixed("weight", "signs", twin, plant, self._sharing(self.module.weight))

    def _constant_factor(self):
        factor = self.module.factor

        def plant(artefact, amount):
            calls = artefact.calls_of(self.path, "mul")
            places = artefact.stored(torch.tensor([factor], dtype=torch.float32))
            places += artefact.stored(torch.tensor([factor], dtype=torch.float64))
            for place in _each(places if calls or artefact.nodes_of(self.path, "Mul") else []):
                place *= 1 + amount

        def twin(amount):
            return Scale(float(numpy.float32(factor) * numpy.float32(1 + amount)))

        return self._sized("scale", "a factor", twin, plant)

    def _range(self, kind):
        """The layer's result is written, and read, with another range than it was given."""
        node = _each(self.artefact.nodes_of(self.path, *_KERNELS))[0]
        if (given := node.value("output_id")[1]) is None:
            raise Unplantable
        scale, zero_point = given["scale"], given["zero_point"]
        if kind == "scale":
            field, scale = "scale", scale * self.random.uniform(0.2, 0.6)
        else:
            field, zero_point = "zero_point", self.random.choice([-100, -60, 60, 100])

        def plant(artefact):
            own = _each(artefact.nodes_of(self.path, *_KERNELS))[0].value("output_id")[1]
            poke(_each(own), field, scale if kind == "scale" else zero_point)

        wrong = rounded(self.layer.run(), scale, zero_point)
        sharing = {owner for near in (node, *node.readers()) for owner in near.owners[:1]}
        return self._fixed(kind, "a result's range", wrong, plant, sharing | set(node.owners))

    def _number(self, name, operator, position, delegated=None):
        value = getattr(self.module, name)

        def plant(artefact, amount):
            calls = artefact.calls_of(self.path, operator)
            for call in calls:
                poke(artefact.argument(call, position), "double_val", value + amount)
            if not calls:
                kind, field = _each(delegated)
                is_bound = field == "output_max"
                nodes = self._bounded(artefact) if is_bound else artefact.nodes_of(self.path, kind)
                for node in _each(nodes):
                    table = node.entry["output_min_max"] if is_bound else node.fields
                    poke(table, field, value + amount)

        def twin(amount):
            return _changed(self.module, **{name: float(numpy.float32(value + amount))})

        return self._sized("attribute", name, twin, plant)

    def _keep_order(self, artefact):
        for call in (calls := artefact.calls_of(self.path, "permute_copy")):
            for position, item in enumerate(artefact.argument(call, 1)["items"]):
                if artefact.value(item)["int_val"] != position:
                    poke(artefact.value(item), "int_val", position)
        for node in _each(calls or artefact.nodes_of(self.path, "Transpose")) * (not calls):
            for position in range(len(node.fields["perm"])):
                poke(node.fields, "perm", position, position)

    def _bounded(self, artefact):
        return [n for n in artefact.nodes_of(self.path, "XNN") if n.entry["output_min_max"]]

    def _becoming(self, kind):
        def plant(artefact):
            own = type(self.module).__name__.capitalize()
            for node in _each(artefact.nodes_of(self.path, own)):
                node.become(kind)

        return plant

    def _needs(self, kinds):
        if not isinstance(self.module, kinds):
            raise Unplantable

    def _is_quantized(self):
        nodes = self.artefact.nodes_of(self.path, *_KERNELS)
        return bool(nodes) and nodes[0].value("filter_id")[1] is not None

    def _sharing(self, tensor):
        """A delegate's weights also hold the batch norm that was folded into them."""
        is_delegated = self.artefact.nodes_of(self.path, *_KERNELS)
        folded = [m for m in self.layer.followers if is_delegated and isinstance(m, nn.BatchNorm2d)]
        return {
            path
            for path, module in self.model.named_modules()
            if module in folded or any(own is tensor for own in module.parameters(False))
        }

    def _sized(self, kind, detail, twin, plant, sharing=()):
        """Sizes are spread evenly over the decades from the smallest to the largest amount's."""
        largest = self.layer.size_of(twin(1.0))
        if largest <= SMALLEST:
            raise Unplantable
        wanted = SMALLEST * (largest / SMALLEST) ** self.random.random()
        amount = wanted / largest
        for _ in range(3):
            amount *= min(wanted / (self.layer.size_of(twin(amount)) or wanted / 4), 4)
        return self._fixed(kind, detail, twin(amount), lambda a: plant(a, amount), sharing)

    def _fixed(self, kind, detail, twin, plant, sharing=()):
        if not (size := self.layer.size_of(twin)) >= SMALLEST:
            raise Unplantable
        nodes = self.artefact.nodes_of(self.path, "XNN")
        is_fused = any(len(set(node.owners)) > 1 for node in nodes) or len(sharing) > 1
        return Fault(kind, detail, {self.path, *sharing}, size, plant, is_fused)


KINDS = tuple(name for name in vars(Planter) if not name.startswith("_"))
