"""One model: its healthy builds, and faults planted in one of them. Yields plain records."""

import copy
import random
import runpy
import time
from pathlib import Path

import networks
import peers
import torch
from artefact import Artefact, Unplantable
from faults import KINDS, Planter
from layers import layers_of

import numgap

ROOT = Path(__file__).parents[2]
PRETRAINED = {
    "minilm": ("tests/cases/minilm_int8.py", "xnnpack", "none"),
    "resnet18": ("benchmarks/models/resnet18.py", "xnnpack", "none"),
    "resnet18-int8": ("benchmarks/models/resnet18.py", "xnnpack", "int8"),
}
_PLANTED = [
    ("xnnpack", "none"),
    ("xnnpack", "int8"),
    ("portable", "none"),
    ("xnnpack", "int8-dynamic"),
]
_OTHERS = [("coreml", "none"), ("onnxruntime", "none"), ("fp16", "none"), ("bf16", "none")]
# These builds have real faults: see docs/upstream-faults.md.
_UNHEALTHY = {
    ("stateful", "xnnpack", "int8"),
    ("stateful", "onnxruntime", "none"),
    ("shared", "xnnpack", "int8"),
    ("branching", "xnnpack", "int8-dynamic"),
}
_HEALTHY_BUILDS, _ATTEMPTS = 5, 60


def generated(seed, with_peers):
    family = networks.FAMILIES[seed % len(networks.FAMILIES)]
    model, samples = networks.generate(family, seed)
    builds = [b for b in dict.fromkeys(_PLANTED + _OTHERS) if (family, *b) not in _UNHEALTHY]
    choices = [build for build in _PLANTED if build in builds]
    planted = choices[seed // len(networks.FAMILIES) % len(choices)]
    trial = Trial(f"{family} {seed}", model, samples, random.Random(seed))
    yield from trial.plant(*planted, with_peers)
    builds.remove(planted)
    for target, scheme in trial.random.sample(builds, _HEALTHY_BUILDS - 1):
        yield trial.record(target, scheme, [], trial.compare(target, scheme))


def pretrained(name, seed, with_peers):
    path, target, scheme = PRETRAINED[name]
    model, inputs = runpy.run_path(str(ROOT / path))["build"]()
    trial = Trial(f"{name} {seed}", model, [inputs], random.Random(f"{name} {seed}"))
    yield from trial.plant(target, scheme, with_peers)


def _timed(function, *arguments):
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start


class Trial:
    def __init__(self, name, model, samples, random):
        self.name, self.model, self.samples, self.random = name, model, samples, random

    @torch.no_grad()
    def plant(self, target, scheme, with_peers):
        """No fault, then one, two and three at once. Each tool's one build serves all four."""
        self._built, self._data, self._lowering = None, None, 0.0
        self._target = target
        healthy = self.compare(target, scheme, self._lower)
        tools = self._peers(target, scheme) if with_peers else []
        yield self.record(target, scheme, [], healthy, tools)
        self._layers = layers_of(self.model, self.samples, scheme)
        self._outputs = peers.run(self._built.buffer, self.samples)
        for count in (1, 2, 3):
            faults = self._choose(count)
            self._data = _planted(self._built, faults)
            result, seconds = self.compare(target, scheme, self._lower)
            yield self.record(target, scheme, faults, (result, seconds + self._lowering), tools)

    def compare(self, target, scheme, lower=None):
        options = {"quantize": scheme, "samples": self.samples, "lower": lower, "cache": False}
        model, inputs = copy.deepcopy(self.model), self.samples[0]
        return _timed(lambda: numgap.compare(model, inputs, target=target, **options))

    def record(self, target, scheme, faults, compared, tools=()):
        result, seconds = compared
        answers = [
            {"modules": [f.module], "cause": f.cause, "text": f.explanation}
            for f in result.findings
            if f.fault
        ]
        own = {"answers": answers, "seconds": seconds, "alarm": result.verdict == "fault"}
        return {
            "model": self.name,
            "target": target if scheme == "none" else f"{target} {scheme}",
            "faults": [
                {"kind": f.kind, "detail": f.detail, "size": f.size}
                | {"modules": sorted(f.modules), "causes": sorted(f.causes)}
                for f in faults
            ],
            "tools": {"numgap": own} | {name: _ask(*tool, faults) for name, *tool in tools},
        }

    def _lower(self, exported):
        """numgap gets the changed bytes as the result of the lowering, before it reads anything."""
        if self._built is None:
            self._built, self._lowering = _timed(
                lambda: peers.lower(exported, self._target).to_executorch()
            )
        built = copy.copy(self._built)
        built.write_to_file = lambda file: file.write(self._data or self._built.buffer)
        return built

    def _peers(self, target, scheme):
        exported, exporting = _timed(peers.export, self.model, self.samples, scheme)
        tools = []
        for kind in (peers.StockInspector, peers.Tap):
            try:
                tool, seconds = _timed(kind, copy.deepcopy(exported), self.samples, target)
            except Exception as error:
                tool, seconds = error, 0.0
            tools.append((kind.name, tool, exporting + seconds))
        return tools

    def _choose(self, count):
        """Kinds are equally likely where they apply. A fault must change an output's bits."""
        chosen, reference = [], Artefact(self._built)
        for _ in range(count * _ATTEMPTS):
            kind = self.random.choice(KINDS)
            for layer in self.random.sample(self._layers, len(self._layers)):
                try:
                    fault = getattr(Planter(self.model, layer, reference, self.random), kind)()
                    is_apart = all(self._are_apart(fault, other) for other in chosen)
                    if is_apart and self._has_effect(fault):
                        chosen.append(fault)
                        break
                except Unplantable:
                    continue
            if len(chosen) == count:
                break
        return chosen

    def _are_apart(self, *faults):
        """Two faults in one fused kernel are one fault."""
        paths = {id(module): path for path, module in self.model.named_modules()}
        first, second = (
            fault.modules.union(
                paths[id(follower)]
                for layer in self._layers
                if layer.path in fault.modules
                for follower in layer.followers
            )
            for fault in faults
        )
        return first.isdisjoint(second)

    def _has_effect(self, fault):
        try:
            calls = peers.run(_planted(self._built, [fault]), self.samples)
        except RuntimeError:
            return False
        pairs = zip(sum(calls, []), sum(self._outputs, []), strict=True)  # noqa: RUF017
        return not all(torch.equal(*pair) for pair in pairs)


def _planted(program, faults):
    artefact = Artefact(program)
    for fault in faults:
        fault.plant(artefact)
    return artefact.finish()


def _ask(tool, building, faults):
    """A tool that fails, or whose build has no place for a fault, is not scored on that trial."""
    try:
        if isinstance(tool, Exception):
            raise tool
        rows, seconds = _timed(tool.rows, _planted(tool.program, faults))
    except Exception as error:
        return {"failure": f"{type(error).__name__}: {error}"[:200]}
    answers = [{"modules": sorted(map(str, r.modules)), "drop_db": r.drop_db} for r in rows[:12]]
    return {"answers": answers, "seconds": building + seconds}
