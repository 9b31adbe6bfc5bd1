"""Puts the script together: the draft, the target's runner and the comparison."""

from __future__ import annotations

import re
import sys
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from numgap.reproducer.codegen import runners
from numgap.reproducer.codegen.source_extraction import (
    CannotExtract,
    ExtractedSource,
    own_quantizer,
    require_no_arguments,
)
from numgap.reproducer.draft import wrapped
from numgap.reproducer.minify.trial import Showing, is_in_quantizer
from numgap.reproducer.setup import CUSTOM, Fault
from numgap.results.reproducer import VALUES
from numgap.results.source.inherited_places import is_quantizer_op
from numgap.targets.base import StockCode
from numgap.targets.closed import ClosedTarget

FAILED = "FAIL: the results differ"
_IMPORTS = {
    r"\bF\.": "import torch.nn.functional as F",
    r"\bDim\.": "from torch.export import Dim",
    r"\bPath\(": "from pathlib import Path",
    r"\bload_file\(": "from safetensors.torch import load_file",
    r"\btempfile\.": "import tempfile",
    r"\btree_leaves\(": "from torch.utils._pytree import tree_leaves",
    r"\btree_map_only\(": "from torch.utils._pytree import tree_map_only",
    r"\btorch\.ops\.(torchao|quantized_decomposed)\.": "import torchao.quantization.pt2e",
}
_KEPT = f"""\
def kept(name):
    return load_file(Path(__file__).with_name("{VALUES}"))[name]"""
_RUN_EAGER = '''\
def copies(outputs):
    """A runtime may reuse the memory of its outputs in the next call."""
    outputs = outputs if isinstance(outputs, (list, tuple)) else [outputs]
    return [torch.as_tensor(output).to("cpu", copy=True) for output in outputs]


def run_eager(model, calls):
    return [copies(model(*inputs)) for inputs in calls]'''
_REPORT = """\
def differ(label, expected, actual):
    if expected.shape != actual.shape:
        print(f"{label}: the shapes differ")
        print(f"  expected: {list(expected.shape)}")
        print(f"  actual:   {list(actual.shape)}")
        return True
    expected, actual = expected.double().flatten(), actual.double().flatten()
    wrong = ~torch.isclose(actual, expected, rtol=RTOL, atol=ATOL, equal_nan=True)
    print(f"{label}: {int(wrong.sum())} of {len(wrong)} values differ")
    shown = (wrong if wrong.any() else ~wrong).nonzero().flatten()[:5]
    print("  expected:", *(f"{value:13.7g}" for value in expected[shown]))
    print("  actual:  ", *(f"{value:13.7g}" for value in actual[shown]))
    return bool(wrong.any())"""
_MAIN = f"""\
@torch.no_grad()
def main():
{{prepare}}    expected = run_eager(*{{expected}})
    actual = run_target(*{{actual}})
    verdicts = [
        differ(f"call {{{{call}}}}, output {{{{index}}}}", *pair)
        for call, outputs in enumerate(zip(expected, actual, strict=True))
        for index, pair in enumerate(zip(*outputs, strict=True))
    ]
    print("{FAILED}" if any(verdicts) else "OK: the results agree")
    return int(any(verdicts))"""
_BUILD_QUANTIZED = """\
def build_quantized():
    return quantize(*build()), build()[1]"""
_ENTRY = """\
if __name__ == "__main__":
    try:
        sys.exit(main())
    except Exception:
        traceback.print_exc()
        sys.exit(2)"""
_GUARD = """\
try:
{body}
except Exception:
    traceback.print_exc()
    sys.exit(2)"""


class NoScript(Exception):
    """Says why no stand-alone script can show the fault."""


@dataclass(frozen=True)
class Script:
    text: str
    carried: list[str]
    title: str
    """What is compared with what."""


class ScriptWriter:
    def __init__(self, fault: Fault) -> None:
        self._spec, self._target, self._options = fault.spec, fault.target, fault.options
        self._finding, self._stock = fault.finding, runners.stock_name(fault.target)
        self._code = runners.stock_code(fault.target) or StockCode("the runtime")

    def script(self, showing: Showing) -> Script:
        draft, setup, tolerance = showing.draft, showing.setup, showing.tolerance
        extracted = ExtractedSource()
        against_quantized = bool(setup.scheme) and not is_in_quantizer(self._finding)
        quantized = "build_quantized()" if setup.scheme else "build()"
        parts = [
            *[_KEPT] * bool(draft.stored),
            draft.module(),
            draft.build(),
            *filter(None, [self._code.preparation]),
            *self._exporting(showing),
            *self._quantizing(showing, extracted),
            _RUN_EAGER,
            *self._running(showing, extracted),
            _REPORT,
            _MAIN.format(
                prepare="    prepare()\n" * bool(self._code.preparation),
                expected=quantized if against_quantized else "build()",
                actual=quantized,
            ),
            _ENTRY,
        ]
        own = "\n\n\n".join(parts)
        defined = {*re.findall(r"^(?:def|class) (\w+)", own, re.MULTILINE), "RTOL", "ATOL"}
        if clash := defined.intersection(extracted.names):
            raise NoScript(
                f"The fault needs your own code, whose name `{min(clash)}` the script uses too. "
                "Rename it."
            )
        reference = "the quantized model in PyTorch" if against_quantized else "eager PyTorch"
        topic = ", ".join(dict.fromkeys(draft.operators))
        topic = "Python code frozen at export" if self._finding.stage == "exported" else topic
        title = f"{topic}: {self._code.title} disagrees with {reference}"
        imports = {line for sign, line in _IMPORTS.items() if re.search(sign, own)}
        why = f"Rounding takes up {tolerance.noise:.1%} of this ({tolerance.basis})."
        head = [
            _docstring(title, is_run=not (showing.simulated and self._stock == "coreml")),
            _import_block({"import torch", "from torch import nn", *imports}, extracted),
            "\n".join(textwrap.wrap(why, 88, initial_indent="# ", subsequent_indent="# "))
            + f"\nRTOL, ATOL = {tolerance.rtol!r}, {tolerance.atol!r}",
        ]
        text = "\n\n\n".join(["\n\n".join(head), *extracted.parted()[1], own])
        return Script(f"{text}\n", extracted.names, title)

    def _exporting(self, showing: Showing) -> Iterator[str]:
        if not self._target.exports:
            return
        shapes = showing.draft.dynamic_shapes
        options = ", dynamic_shapes=shapes" * bool(shapes) + ", strict=True" * self._options.strict
        lines = [f"shapes = {shapes}"] * bool(shapes)
        lines.append(f"return torch.export.export(model, calls[0]{options})")
        yield "\n".join(["def export(model, calls):", *(wrapped(line, 1) for line in lines)])

    def _quantizing(self, showing: Showing, extracted: ExtractedSource) -> Iterator[str]:
        scheme, name = showing.setup.scheme, "quantizer"
        if scheme is None:
            return
        if scheme == "int4" and self._stock == "xnnpack":
            yield from (runners.QUANTIZE_INT4, _BUILD_QUANTIZED)
            return
        if scheme == CUSTOM:
            name = self._extract("quantizer", extracted)
        elif text := self._code.quantizers.get(scheme):
            yield text
        else:
            raise NoScript(f"The fault needs --quantize {scheme}, which no script can do alone.")
        has_state = showing.draft.has_state
        yield runners.QUANTIZE.format(
            quantizer=name,
            remember=runners.REMEMBER * has_state,
            restore=runners.RESTORE * has_state,
            options=", fold_quantize=False" * (not getattr(self._target, "folds_weights", True)),
        )
        yield _BUILD_QUANTIZED

    def _running(self, showing: Showing, extracted: ExtractedSource) -> Iterator[str]:
        name, settings = self._stock, self._options.settings
        if name is None:
            if not isinstance(self._target, ClosedTarget):
                raise NoScript(
                    f"The target {self._target.name} is not a ClosedTarget, so it cannot run "
                    "without numgap. Run the module below on it by hand."
                )
            yield runners.CLOSED.format(kind=self._extract("target", extracted))
        elif not self._target.exports:
            yield runners.module_runner(
                name, self._code.title, autocast=settings.autocast, device=settings.device
            )
        elif name == "onnxruntime":
            yield runners.ONNXRUNTIME
        else:
            draft, setup, lowering = showing.draft, showing.setup, runners.STOCK_LOWERING
            if setup.own_lowering:
                lowering = runners.OWN_LOWERING.format(lower=self._extract("lower()", extracted))
            elif name == "coreml":
                units = settings.compute_units
                yield runners.coreml_lowering(draft, setup, self._finding.stage, units)
            else:
                yield self._code.lowering
            is_quantized = bool(setup.scheme) or any(map(is_quantizer_op, draft.operators))
            yield runners.EXECUTORCH.format(
                kernels=runners.QUANTIZED_KERNELS * is_quantized,
                lowering=lowering,
                refusal=runners.MACOS_ONLY * (name == "coreml"),
            )

    def _extract(self, what: str, extracted: ExtractedSource) -> str:
        spec = self._spec
        try:
            if what == "target":
                require_no_arguments(self._target)
                return extracted.add(type(self._target), spec)
            return extracted.add(spec.lower if what == "lower()" else own_quantizer(spec), spec)
        except CannotExtract as error:
            raise NoScript(
                f"The fault shows only with your own {what}, which cannot be copied into a "
                f"stand-alone script: {error}."
            ) from error


def _docstring(title: str, *, is_run: bool) -> str:
    paragraphs = [
        f"{title}.",
        "Exit status: 1 the results differ, 0 they agree, 2 the script could not run.",
        *["NOT RUN to its end: the fault was seen only in a simulation."] * (not is_run),
    ]
    return '"""' + "\n\n".join(textwrap.fill(text, 85) for text in paragraphs) + '\n"""'


def _import_block(imports: set[str], extracted: ExtractedSource) -> str:
    """Returns the imports, guarded so that an error in them or in the user's code does not exit
    with 1.
    """
    lines = {"import sys", "import traceback", *imports, *extracted.imports}
    standard = {
        line for line in lines if _module_of(line).partition(".")[0] in sys.stdlib_module_names
    }
    body = "\n\n".join([_sorted_imports(lines - standard), *extracted.parted()[0]])
    return f"{_sorted_imports(standard)}\n\n{_GUARD.format(body=textwrap.indent(body, '    '))}"


def _module_of(line: str) -> str:
    return line.split()[1]


def _sorted_imports(lines: set[str]) -> str:
    plain = sorted((line for line in lines if line.startswith("import ")), key=str.lower)
    plain = [f"{line}  # noqa: F401" if line.endswith(".pt2e") else line for line in plain]
    members: dict[str, list[str]] = defaultdict(list)
    for line in lines:
        if line.startswith("from "):
            members[_module_of(line)].append(line.partition(" import ")[2])
    named = []
    for module in sorted(members, key=str.lower):
        names = sorted(members[module], key=lambda n: (not n.isupper(), n[0].islower(), n.lower()))
        line = f"from {module} import {', '.join(names)}"
        listed = "".join(f"    {name},\n" for name in names)
        named.append(line if len(line) <= 84 else f"from {module} import (\n{listed})")
    return "\n".join([*plain, *named])
