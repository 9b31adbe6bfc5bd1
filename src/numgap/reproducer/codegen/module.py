"""Writes a fragment as a module. No name in it comes from the user's model."""

from __future__ import annotations

import builtins
import functools
import itertools
import keyword
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from numgap.ir.graph import Ref
from numgap.reproducer.codegen.operators import Form, choose_form, shown
from numgap.reproducer.codegen.tensors import fill, laid_out, number, zeros
from numgap.reproducer.draft import Draft, dynamic_shapes
from numgap.reproducer.minify.fragment import Cut, Fragment, Slot
from numgap.reproducer.minify.listing import ListedOp, aten, rebind
from numgap.reproducer.minify.recording import OpRecording
from numgap.results.reproducer import Kept

_VAGUE = ("self", "input", "tensor", "tensors", "mat1", "mat2", "other", "src", "source")
_BIASED = ("aten.addmm", "aten.addmv", "aten.addbmm", "aten.baddbmm")
_TEMPORARIES = ("y", "z", "u", "v", "w")


class ModuleWriter:
    def __init__(self, recording: OpRecording, *, is_exported: bool) -> None:
        self._recording, self._is_exported = recording, is_exported
        self._forms: dict[tuple[str, Any], Form] = {}

    def draft(self, cut: Cut) -> Draft:
        fragment = Fragment(self._recording, cut)
        names = _slot_names(fragment.slots)
        kept: list[Kept] = []
        stored: dict[str, Tensor] = {}
        layouts: list[bool] = []

        def fillings(source: str, slot: Slot) -> Iterator[str]:
            count = 0
            for call, value in enumerate(slot.values):
                if not isinstance(value, Tensor):
                    count += 1
                    yield number(value)
                    continue
                key = f"{names[source]}_call{call}" if len(slot.values) > 1 else names[source]
                filling = fill(value, cut.styles.get(source, cut.style), key)
                # Other first values than zeros would test whether a runtime loads them.
                if slot.kind == "state" and (cut.zero_state or not value.any()):
                    filling = filling._replace(code=zeros(value), kept=0, stored=None)
                count += filling.kept
                stored.update({} if filling.stored is None else {key: filling.stored})
                code = laid_out(filling.code, value, any_strides=not self._is_exported)
                layouts.append(cut.strides and code != filling.code)
                yield code if cut.strides else filling.code
            if count:
                is_stored = any(key.partition("_call")[0] == names[source] for key in stored)
                kept.append(Kept(names[source], slot.kind, count, is_stored))

        codes = {source: list(fillings(source, slot)) for source, slot in fragment.slots.items()}
        kept += [Kept(number(value), "number", 1, False) for value in fragment.own_numbers.values()]
        inputs = {name: slot for name, slot in fragment.slots.items() if slot.kind == "input"}
        held = {name: slot for name, slot in fragment.slots.items() if name not in inputs}
        shapes = [[getattr(v, "shape", ()) for v in slot.values] for slot in inputs.values()]
        dims = [slot.dynamic_dims for slot in inputs.values()]
        needs = {
            "the memory layout": any(layouts),
            "dynamic shapes": any(dims),
            "earlier calls": fragment.call_count > 1,
        }
        return Draft(
            attributes=[_declaration(names[n], slot, codes[n][0]) for n, slot in held.items()],
            parameters=[names[name] for name in inputs],
            body=self._body(fragment, {n: f"{'self.' * (n in held)}{names[n]}" for n in names}),
            calls=[[codes[name][call] for name in inputs] for call in range(fragment.call_count)],
            operators=[step.label for step in fragment.operators],
            dynamic_shapes=dynamic_shapes(shapes, dims) if self._is_exported else None,
            has_state=bool(fragment.state),
            kept=kept,
            stored=stored,
            needs=[need for need, is_needed in needs.items() if is_needed],
        )

    def _body(self, fragment: Fragment, names: dict[str, str]) -> list[str]:
        steps = list(fragment.steps.values())
        reads = Counter([*(source for s in steps for source in s.inputs), *fragment.outputs])
        lines = []
        for index, step in enumerate(steps):
            code = self._form(step)(step, functools.partial(shown, names=names))
            is_last = step is steps[-1] and fragment.outputs == [step.name]
            is_view = (
                step.aliases and code.startswith(f"{names[step.inputs[0]]}") and not step.writes
            )
            if step.writes:
                lines.append(code)
                names[step.name] = names[step.inputs[0]]
            elif (
                is_last or step.function is aten.sym_size.int or (is_view and reads[step.name] == 1)
            ):
                names[step.name] = code
            else:
                later = {n for each in steps[index + 1 :] for n in each.inputs}
                live = [
                    names[n] for n in (*later, *fragment.outputs, *fragment.slots) if n in names
                ]
                names[step.name] = _free_name(set(re.findall(r"\w+", " ".join(live))))
                lines.append(f"{names[step.name]} = {code}")
        return [*lines, f"return {', '.join(names[name] for name in fragment.outputs)}"]

    def _form(self, step: ListedOp) -> Form:
        key = (step.name, step.function)
        if key not in self._forms:
            recording = self._recording
            # The model's own step, whose inputs were recorded, tells which form is right.
            if (own := recording.listing.steps.get(step.name)) is None:
                own, values = step, dict.fromkeys(step.inputs, torch.zeros(1))
            else:
                values = {n: recording.given(recording.faulty, own.name, n) for n in own.inputs}
            twin = ListedOp(own.name, step.function, own.args, own.kwargs, own.operator)
            self._forms[key] = choose_form(twin, values)
        return self._forms[key]


def _declaration(name: str, slot: Slot, code: str) -> str:
    if slot.kind == "parameter" and slot.values[0].is_floating_point():
        return f"self.{name} = nn.Parameter({code})"
    return f'self.register_buffer("{name}", {code})'


def _slot_names(slots: dict[str, Slot]) -> dict[str, str]:
    """Names each slot after the argument that it is, such as `weight`."""
    stems = {source: _stem(source, slot) for source, slot in slots.items()}
    counts, numbers = Counter(stems.values()), Counter[str]()
    names = {}
    for source, stem in stems.items():
        numbers[stem] += 1
        names[source] = f"{stem}_{numbers[stem]}" if counts[stem] > 1 else stem
    return names


def _stem(source: str, slot: Slot) -> str:
    if slot.kind == "state":
        return "state"
    if not isinstance(slot.values[0], Tensor):
        return "n"
    named = {} if slot.reader.function is rebind else slot.reader.named()
    stem = next((name for name, value in named.items() if value == Ref(source)), "self")
    if stem == "self" and slot.reader.label in _BIASED:
        return "bias"
    is_taken = keyword.iskeyword(stem) or hasattr(builtins, stem) or hasattr(torch.nn.Module, stem)
    if stem in _VAGUE or is_taken:
        return {"input": "x", "parameter": "weight"}.get(slot.kind, "constant")
    return stem


def _free_name(taken: set[str]) -> str:
    numbered = (f"y{number}" for number in itertools.count(2))
    return next(name for name in itertools.chain(_TEMPORARIES, numbered) if name not in taken)
