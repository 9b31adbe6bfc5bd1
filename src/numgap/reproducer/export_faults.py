"""Drafts for faults of export, which lie in Python code that no graph holds.

What the frozen code computes plays no part, so one multiplication stands in for it.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping

import torch

from numgap.frontend.eager.python_state import changed_attributes
from numgap.frontend.export.exporter import input_names, input_values
from numgap.frontend.export.guards import Violation
from numgap.loading.model_spec import ModelSpec
from numgap.pipeline.export.check import ExportCheck, Sample
from numgap.reproducer.codegen.tensors import Unwritable
from numgap.reproducer.draft import Draft, dynamic_shapes
from numgap.results.comparison import Finding

_SIGNS = {
    "Eq": "==", "Ne": "!=", "Mod": "%", "PythonMod": "%", "FloorDiv": "//", "CleanDiv": "//",
    "IntTrueDiv": "/", "FloatTrueDiv": "/",
}  # fmt: skip
_FUNCTIONS = {"Max": "max", "Min": "min", "Abs": "abs", "ToFloat": "float", "TruncToInt": "int"}
_WIDTH = 4
STAND_IN = "What the frozen code computes plays no part, so `x * 2` stands in for it."
NO_RUNTIME_BUG = (
    "Export stores a Python attribute as a constant, so no runtime can mend this. Keep the "
    "state in a registered buffer."
)
SWAPPED = (
    "With the sizes in your order the runtime refuses the call, so the script exports with the "
    "sample's sizes and calls with the example's."
)


def export_drafts(
    spec: ModelSpec, check: ExportCheck, finding: Finding
) -> Iterator[tuple[Draft, list[str]]]:
    """Yields each draft, with what to tell the user about it."""
    sample = check.samples[int(finding.evidence["first_sample"])]
    guards = sorted(sample.broken, key=lambda guard: guard.source is None)
    if finding.cause == "frozen_branch" and guards:
        for guard in guards:
            try:
                condition, sizes = _condition(check, guard, sample)
            except (Unwritable, SyntaxError):
                continue
            yield _branch(condition, sizes), [STAND_IN]
            yield _branch(condition, [pair[::-1] for pair in sizes]), [STAND_IN, SWAPPED]
    elif finding.cause == "state":
        body = ["y = x * self.factor", "self.factor += 1", "return y"]
        yield _with_attribute("self.factor = 2", body), [STAND_IN, NO_RUNTIME_BUG]
    elif finding.cause == "frozen_branch" and _changes_attributes(spec, check, sample):
        body = ["if self.started:", "    return x", "self.started = True", "return x * 2"]
        yield _with_attribute("self.started = False", body), [STAND_IN, NO_RUNTIME_BUG]


def _changes_attributes(spec: ModelSpec, check: ExportCheck, sample: Sample) -> bool:
    assert isinstance(spec.model, torch.nn.Module)
    history = [each.inputs for each in check.samples[: sample.number + 1]]
    return sample.number > 0 and bool(changed_attributes(spec.model, history))


def _with_attribute(attribute: str, body: list[str]) -> Draft:
    calls = [[f"torch.randn({_WIDTH})"]] * 2
    return Draft([attribute], ["x"], body, calls, ["aten.mul"], needs=["earlier calls"])


def _branch(condition: str, sizes: list[tuple[int, int]]) -> Draft:
    """`x` has a dimension for each size in the condition: its length in two calls."""
    shapes = [[*lengths, _WIDTH] for lengths in zip(*sizes, strict=True)]
    return Draft(
        attributes=[],
        parameters=["x"],
        body=[f"if {condition}:", "    return x * 2", "return x"],
        calls=[[f"torch.randn({', '.join(map(str, shape))})"] for shape in shapes],
        operators=["aten.mul"],
        dynamic_shapes=dynamic_shapes([shapes], [range(len(sizes))]),
        needs=["dynamic shapes"],
    )


def _condition(
    check: ExportCheck, guard: Violation, sample: Sample
) -> tuple[str, list[tuple[int, int]]]:
    """Returns the guard as Python about `x`, and each of its sizes in the example and in the
    sample.
    """
    exported = check.programs.exported
    names = input_names(exported)
    known: dict[str, tuple[int, int]] = {}
    given = zip(names, input_values(exported), check.example.flat, sample.flat, strict=True)
    for name, assumed, first, later in given:
        if isinstance(assumed, torch.Tensor):
            pairs = enumerate(zip(first.shape, later.shape, strict=True))
            known |= {f"{name}.shape[{dim}]": pair for dim, pair in pairs}
        elif isinstance(assumed, torch.SymInt):
            known[name] = (first, later)
    translator = _Translator(known)
    condition = ast.unparse(translator.visit(ast.parse(guard.condition, mode="eval")))
    return condition, [known[label] for label in translator.used]


class _Translator(ast.NodeTransformer):
    """From SymPy's notation."""

    def __init__(self, known: Mapping[str, object]) -> None:
        self._known = known
        self.used: list[str] = []

    def visit_Call(self, node: ast.Call) -> ast.AST:
        name = ast.unparse(node.func)
        words = [f"({ast.unparse(self.visit(argument))})" for argument in node.args]
        if name in _SIGNS:
            return ast.parse(f" {_SIGNS[name]} ".join(words), mode="eval").body
        if name in _FUNCTIONS:
            return ast.parse(f"{_FUNCTIONS[name]}({', '.join(words)})", mode="eval").body
        raise Unwritable(f"the function {name}")

    def visit_Subscript(self, node: ast.expr) -> ast.AST:
        if (label := ast.unparse(node)) not in self._known:
            raise Unwritable(label)
        self.used += [] if label in self.used else [label]
        return ast.parse(f"x.shape[{self.used.index(label)}]", mode="eval").body

    visit_Name = visit_Subscript
