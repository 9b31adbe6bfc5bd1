"""The trials that need one process: custom Functions, compiled backward passes and right models."""

import contextlib
import copy
import time
from random import Random

import torch
from functions import GENERAL, SLIPS
from networks import network
from torch._inductor import config

import numgap

LAYERS = ("attention", "convolution", "recurrent", "none")
aten = torch.ops.aten


def outcome(group, label, module, compare):
    """`module` has the planted fault, or is None. Its backward must be the first finding."""
    start, result = time.perf_counter(), compare()
    first = result.findings[0] if result.findings else None
    faults = [finding for finding in result.findings if finding.fault]
    is_found = bool(faults) and first.fault and first.direction == "backward"
    return {
        "group": group,
        "label": label,
        "planted": module,
        "verdict": result.verdict,
        "is_first": is_found and first.module == module,
        "faults": [f"{finding.module}: {finding.explanation}" for finding in faults],
        "unchecked": result.unchecked,
        "seconds": time.perf_counter() - start,
    }


def custom_fault(seed):
    """The same Function is in two of the three blocks, and slips in one."""
    random = Random(seed)
    kind = list(SLIPS)[seed % len(SLIPS)]
    kinds = [kind, kind, random.choice([*SLIPS, *LAYERS])]
    random.shuffle(kinds)
    model, tokens, loss = network(random, kinds)
    at = random.choice([at for at, each in enumerate(kinds) if each == kind])
    layer = model.blocks[at].inner
    layer.slip = random.choice(random.choice((SLIPS[kind], GENERAL)))
    layer.factor = random.choice((0.5, 0.9, 0.99, 1.01, 2.0))
    return outcome(
        "custom Functions",
        f"{kind}: {layer.slip}",
        f"blocks.{at}.inner",
        lambda: numgap.compare(model, tokens, target="eager", backward=True, loss=loss),
    )


def _flawed(tensor, flaw):
    """Adds its operators to a graph that is being traced."""
    if flaw == "rounded":
        return (tensor / tensor.abs().amax() * 15).round() * tensor.abs().amax() / 15
    if flaw == "rolled":
        return tensor.roll(1, -1)
    if flaw == "clipped":
        return tensor.minimum(tensor.amax() / 2)
    return tensor * {"zero": 0.0, "halved": 0.5, "1% off": 1.01}[flaw]


@contextlib.contextmanager
def miscompiled(module, operator, nth, flaw):
    """Inductor then gets one backward operator of a module wrong, in every build."""

    def plant(graph):
        def is_wanted(node):
            stack = node.meta.get("fwd_nn_module_stack") or {}
            is_own = any(path.replace("']", "").endswith(module) for path, _ in stack.values())
            is_backward = node.meta.get("partitioner_tag") == "is_backward"
            return is_own and is_backward and node.target is operator

        node = list(filter(is_wanted, graph.nodes))[nth]
        users, value = list(node.users), node.meta["val"]
        with value.fake_mode:
            flawed = torch.fx.experimental.proxy_tensor.make_fx(
                lambda t: _flawed(t, flaw), torch._inductor.decomposition.select_decomp_table()
            )(value)
        [given] = flawed.graph.find_nodes(op="placeholder")
        with graph.inserting_before(node.next):
            result = graph.graph_copy(flawed.graph, {given: node})
        for user in users:
            user.replace_input_with(node, result)

    with config.patch(joint_custom_pre_pass=plant):
        yield


def compiled_fault(seed):
    random = Random(seed)
    model, tokens, loss = network(random, ["none", "none"], is_varied=False)
    layer, operator, nth = random.choice(
        [
            ("mlp.up", aten.mm.default, 0),
            ("mlp.up", aten.mm.default, 1),
            ("mlp.up", aten.sum.dim_IntList, 0),
            ("mlp.down", aten.mm.default, 0),
            ("mlp.down", aten.mm.default, 1),
            ("mlp.activation", aten.mul.Tensor, -1),
            ("norm", aten.sum.dim_IntList, 0),
            ("norm", aten.sum.dim_IntList, -1),
        ]
    )
    module = f"blocks.{random.randrange(2)}.{layer}"
    flaw = random.choice(("rounded", "rolled", "clipped", "zero", "halved", "1% off"))
    flaw = "halved" if flaw == "rolled" and (layer, nth) == ("norm", 0) else flaw

    def compare():
        with miscompiled(module, operator, nth, flaw):
            return numgap.compare(model, tokens, target="inductor", backward=True, loss=loss)

    return outcome("compiled backward", f"{operator} {nth}: {flaw}", module, compare)


def right_model(seed, how):
    random = Random(seed)
    is_compiled = how.startswith("inductor")
    kinds = random.choices([*SLIPS, *LAYERS * 3], k=3)
    kinds = [LAYERS[seed % 2], "RmsNorm"] if is_compiled else kinds
    model, tokens, loss = network(random, kinds, is_varied=not is_compiled)
    target, _, autocast = how.partition(" --")
    options = {"target": target, "autocast": bool(autocast)}
    if target == "against bf16":
        options = {"against": copy.deepcopy(model).bfloat16()}
    return outcome(
        f"right, {how}",
        ", ".join(kinds),
        None,
        lambda: numgap.compare(model, tokens, backward=True, loss=loss, **options),
    )
