"""Traces a forward and a backward pass as one list of operators. Uses torch's private names.

Autograd numbers its nodes as it makes them. That number leads from a backward operator to the
forward one, whose module and line it gets.
"""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._library.custom_ops import _maybe_get_opdef
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from numgap.frontend.backward.differentiable import Differentiable
from numgap.frontend.backward.draws import SharedDraws, dropout_by_mask, is_random
from numgap.frontend.backward.functions import (
    CustomCall,
    has_setup_context,
    intercepted,
    is_users_function,
    last_line_of_backward,
)
from numgap.frontend.backward.step import GradientPass, gradient_of, propagate
from numgap.frontend.eager.tracer import CallPlace, EagerTracer, running_tracer
from numgap.ir.functional_ops import Zeroed, written_by
from numgap.ir.graph import Op, Ref, Role
from numgap.ir.store import is_dense, keep
from numgap.results.source.provenance import Operator, SourceLine

aten = torch.ops.aten

_ALIAS = aten.alias.default
_BLANK = (aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default)


def returned(gradient: Tensor, *needed: Tensor) -> Tensor:
    """What a Function's backward returns. Its further arguments keep their operators alive."""
    return gradient.clone()


class JointTracer(EagerTracer):
    def __init__(
        self,
        place: Callable[[], CallPlace],
        slots: Mapping[str, Tensor],
        backward: GradientPass,
        *,
        keeps_results: bool,
    ) -> None:
        super().__init__(self._located, slots, keeps_results=keeps_results)
        self.gradient_ops: dict[str, str] = {}
        """For a forward operator, the one that holds the whole gradient of its result."""
        self.gradients: dict[str, Tensor] = {}
        """On a second implementation: those gradients, in place of a trace of the backward pass."""
        self.tracked: set[str] = set()
        """The forward operators whose result autograd could give a gradient."""
        self.inside: dict[str, Any] = {}
        """The operators in a Function's forward, each with that Function."""
        self.custom_calls: list[CustomCall] = []
        self.foreign: list[Op] = []
        """The operators from outside torch whose derivative is no Function that was seen."""
        self._backward, self._own_place = backward, place
        self._is_second = backward.draws.part is not None
        self._numbers: list[int] = []
        self._origins: list[Op] = []
        self._calls: dict[int, CustomCall] = {}
        self._functions: list[Any] = []
        self._returning: list[CustomCall] = []
        self._readers: dict[str, Op] = {}
        self._blank: dict[str, Tensor] = {}
        self._is_backward = False
        self._first_number = torch._C._autograd._get_sequence_nr()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with SharedDraws(self._backward.draws), intercepted(self._intercept), self:
            yield

    def run_backward(self, result: Any, number: int, leaves: Sequence[Tensor]) -> list[Tensor]:
        """Returns the gradients of the leaves. Call it while this is running."""
        roots, cotangents = self._backward.roots(result, number)
        with _disable_current_modes():
            for root, cotangent in zip(roots, cotangents, strict=True):
                maker = self.ops[self.name_of(root)]
                op = self._add_drawn("cotangent", cotangent)
                op.operator = _placed(op.operator, maker.operator)
                op.is_backward = True
                self._own(cotangent, op.name)
                self._follow(root, maker)
        self._is_backward = True
        propagate(roots, cotangents)
        return list(map(gradient_of, leaves))

    def add_gradients(self, leaves: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        """Makes the gradients further outputs."""
        for name, leaf, gradient in zip(self._backward.names, leaves, gradients, strict=True):
            op = self.add("gradient", Role.OUTPUT, (gradient,), attribute=name)
            op.function, op.is_backward = self._backward.shift(name), True
            op.forward = self.name_of(leaf) if self.knows(leaf) else ""
            if not self.ops[op.inputs[0]].is_backward:
                owner = name.rpartition(".")[0]
                op.operator = dataclasses.replace(op.operator, module=owner)

    def add(self, label: str, role: Role, args: Any = (), kwargs: Any = None, **rest: Any) -> Op:
        op = super().add(label, role, args, kwargs, **rest)
        if role is Role.CONSTANT and self._returning and not op.attribute:
            # A custom backward has made it outside PyTorch, from the gradient that it got.
            op.is_backward = op.value.is_floating_point() and op.value.numel() > 1
        if role is Role.CALL:
            op.is_backward = self._is_backward
            origin = self._origin() if self._is_backward else None
            op.forward = origin.name if origin else ""
            if self._is_backward and not (origin or op.operator.source) and op.inputs:
                # It stores a gradient in `.grad`.
                maker = self.ops[op.inputs[0]]
                op.operator, op.forward = _placed(op.operator, maker.operator), maker.forward
            if self._functions:
                self.inside[op.name] = self._functions[0]
        return op

    def name_of(self, tensor: Tensor) -> str:
        known = self._known.get(tensor)
        base = self._blank.get(known.memory.content) if known else None
        if known and base is not None and base.any():
            # A kernel outside PyTorch has filled it through a pointer.
            op = self.ops[known.memory.content]
            op.role, op.function, op.value = Role.CONSTANT, None, keep(base.detach(), copy=True)
            op.args, op.kwargs, op.inputs = (), {}, ()
            self.fresh.discard(op.name)
            self.results.pop(op.name, None)
            del self._blank[op.name]
        return super().name_of(tensor)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_second and self._is_backward:
            return func(*args, **kwargs)
        is_operator = isinstance(func, torch._ops.OpOverload)
        if is_operator and self._backward.checks_functions and (own := _maybe_get_opdef(func)):
            with self:
                return own._init_fn(*args, **kwargs)
        if func is aten.native_dropout.default and is_random(func, args, kwargs):
            with self:
                return dropout_by_mask(*args, **kwargs)
        number = torch._C._autograd._get_sequence_nr() - 1
        if is_random(func, args, kwargs):
            return self._draw(func, args, kwargs)
        tensors = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        names = [self.name_of(tensor) for tensor in tensors]
        count = len(self.ops)
        result = super().__torch_dispatch__(func, types, args, kwargs)
        op = self._since(count)[0]
        is_tracked = any(tensor.requires_grad for tensor in tensors)
        has_node = self._note_origin(number, op)
        if not (self._is_backward or self._functions):
            op.stops_gradient = is_tracked and _stops_gradient(func, result)
            if has_node and is_operator and func.namespace != "aten":
                self.foreign.append(op)
        for tensor, name in zip(tensors, names, strict=True) if not self._is_backward else ():
            self._follow(tensor, op, name)
        if func is aten.detach.default:
            op.function = _ALIAS
        elif self._is_backward and "backward" in op.operator.op and is_operator:
            op.function = Differentiable(op.function)
        is_blank = isinstance(op.function, Zeroed) or func in _BLANK
        if is_blank and (self._functions or self._returning) and is_dense(result):
            self._blank[op.name] = result.zero_()
        return result

    def _since(self, count: int) -> list[Op]:
        return list(itertools.islice(reversed(self.ops.values()), len(self.ops) - count))[::-1]

    def _draw(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Random numbers are constants of the graph, so every replay has the same ones."""
        written = written_by(func, args, kwargs)
        for tensor in written:
            self.name_of(tensor)
            self._keep_first_content(tensor)
        result = func(*args, **kwargs)
        for tensor in written:
            self._write(tensor, self._add_drawn("draw", tensor).name)
        if not any(result is tensor for tensor in written):
            self._own(result, self._add_drawn("draw", result).name)
        return result

    def _add_drawn(self, label: str, tensor: Tensor) -> Op:
        value = keep(tensor.detach().cpu(), copy=True)
        return self.add(label, Role.CONSTANT, value=value, attribute="random", is_drawn=True)

    def _note_origin(self, number: int, op: Op) -> bool:
        """Autograd makes a node just before its operator runs. Returns whether this has one."""
        is_new = number >= self._first_number and number > max(self._numbers[-1:], default=-1)
        if is_new:
            self._numbers.append(number)
            self._origins.append(op)
        return is_new

    def _origin(self) -> Op | None:
        """Returns the forward operator whose gradient is being computed."""
        node = torch._C._current_autograd_node()
        if node is None or hasattr(node, "variable"):
            return None
        index = bisect.bisect_right(self._numbers, node._sequence_nr())
        return self._origins[index - 1] if index else None

    def _located(self) -> CallPlace:
        module, lines = self._own_place()
        if not self._is_backward or (origin := self._origin()) is None:
            return module, lines
        made = origin.operator
        # Code of the user's runs in a custom backward, a hook, or a checkpoint's second forward.
        return module or made.module, (*lines, *_lines_of(made))

    def _follow(self, tensor: Tensor, reader: Op, name: str | None = None) -> None:
        """Arranges to see the gradient of a tensor that is about to be read."""
        name = name or self.name_of(tensor)
        if not reader.stops_gradient:
            self._readers.setdefault(name, reader)
        if name in self.tracked or not tensor.requires_grad or self._is_partial_write(name, tensor):
            return
        try:
            node, index = tensor.grad_fn, tensor.output_nr
        except RuntimeError:
            return  # A view that was made without gradients, and whose base has changed since.
        self.tracked.add(name)
        if node is not None:
            node.register_prehook(functools.partial(self._see_gradient, name, index))

    def _is_partial_write(self, name: str, tensor: Tensor) -> bool:
        """Its gradient may arrive through the tensor that it is a view of."""
        schema = getattr(self.ops[name].function, "_schema", None)
        base = tensor._base
        is_part = base is not None and base.numel() != tensor.numel()
        return is_part and schema is not None and schema.is_mutable

    def _see_gradient(self, name: str, index: int, gradients: Any) -> Any:
        if (gradient := gradients[index]) is None or gradient.is_sparse or not self._is_backward:
            return None
        with _disable_current_modes():
            if self._is_second:
                self.gradients[name] = keep(gradient.detach().cpu(), copy=True)
                return None
            # A sum passes one gradient on to both its terms, and each needs a name of its own.
            stem = f"grad({name})"
            op = self.add("aten.alias", Role.CALL, (gradient,), stem=stem, function=_ALIAS)
            own = self._bind(_ALIAS(gradient), op.name, (gradient,))
        reader = self._readers.get(name, self.ops[name])
        op.operator, op.forward = _placed(op.operator, reader.operator), name
        self.gradient_ops[name] = op.name
        return (*gradients[:index], own, *gradients[index + 1 :])

    def _intercept(
        self, method: str, kind: Any, function: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        if running_tracer() is not self or self._functions:
            return function(*args, **kwargs)
        if method == "forward":
            return self._forward(kind, function, args, kwargs)
        is_node = bool(args) and args[0] is torch._C._current_autograd_node()
        call = self._calls.get(args[0]._sequence_nr()) if is_node else None
        if call is None or call in self._returning:
            return function(*args, **kwargs)
        return self._custom_backward(call, function, args)

    def _forward(self, kind: Any, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        number, given = (
            torch._C._autograd._get_sequence_nr() - 1,
            args[not has_setup_context(kind) :],
        )
        with _disable_current_modes():
            arguments = [Ref(self.name_of(x)) if isinstance(x, Tensor) else x for x in given]
            # It stands for the call, which may run no operator of its own.
            op = self.add(kind.__name__, Role.CALL, function=tuple)
            self.asides.add(op.name)
            for tensor in (x for x in given if isinstance(x, Tensor) and not self._is_backward):
                self._follow(tensor, op)
            call = CustomCall(kind, op.operator, arguments, torch.get_rng_state())
        has_node, count = self._note_origin(number, op), len(self.ops)
        versions = {id(x): x._version for x in given if isinstance(x, Tensor)}
        self._functions.append(kind)
        try:
            result = function(*args, **kwargs)
            # Autograd would make a view of an input that comes back, but outside this scope.
            result = pytree.tree_map_only(
                lambda x: versions.get(id(x)) == getattr(x, "_version", -1),
                lambda x: x.view_as(x),
                result,
            )
            with _disable_current_modes():
                call.outputs = self._names(result if isinstance(result, tuple) else [result])
                self._settle_blanks()
        finally:
            self._functions.pop()
        call.forward = [each.name for each in self._since(count)]
        if has_node and is_users_function(kind) and not self._is_second:
            self._calls[number] = call
        return result

    def _custom_backward(self, call: CustomCall, function: Callable[..., Any], args: Any) -> Any:
        context, *incoming = args
        is_boxed = getattr(call.kind, "boxed_grads_call", False)
        with _disable_current_modes():
            call.incoming = self._names(incoming[0] if is_boxed else incoming)
        count = len(self.ops)
        self._returning.append(call)
        try:
            result = function(*args)
        finally:
            self._returning.pop()
        results = list(result) if isinstance(result, tuple) else [result]
        with _disable_current_modes():
            self._settle_blanks()
        call.backward = [each.name for each in self._since(count)]
        if not self._backward.checks_functions or len(results) < len(call.arguments):
            return result
        self.custom_calls.append(call)
        needs = zip(call.arguments, context.needs_input_grad, strict=False)
        wanted = {at: ref.name for at, (ref, is_needed) in enumerate(needs) if is_needed}
        for name in dict.fromkeys(wanted.values()):
            # A tensor that is given twice has one derivative.
            first, *others = (at for at in wanted if wanted[at] == name)
            parts = [results[at] for at in (first, *others) if results[at] is not None]
            if all(self._fits(part, name) for part in parts):
                results = [None if at in others else each for at, each in enumerate(results)]
                results[first] = self._mark_result(call, first, parts)
        return tuple(results)

    def _fits(self, gradient: Any, name: str) -> bool:
        """Whether autograd takes this as the tensor's gradient. Else it raises its own error."""
        if not isinstance(gradient, Tensor):
            return False
        sizes = zip(reversed(self.shapes[name]), reversed(gradient.shape), strict=False)
        return gradient.dim() >= len(self.shapes[name]) and all(a in (1, b) for a, b in sizes)

    def _mark_result(self, call: CustomCall, position: int, parts: list[Tensor]) -> Tensor:
        """None becomes zeros, so that the operators which should get a gradient are traced."""
        name = call.arguments[position].name
        shape, dtype = self.shapes[name], self.dtypes[name]
        fitted = [part.to_dense().sum_to_size(shape).to(dtype) for part in parts]
        gradient = functools.reduce(torch.add, fitted) if parts else torch.zeros(shape, dtype=dtype)
        call.returned_none |= set() if parts else {position}
        given = (ref.name for ref in call.arguments if isinstance(ref, Ref))
        needed = map(Ref, filter(None, [*given, *call.outputs, *call.incoming]))
        with _disable_current_modes():
            label = f"{call.name}.backward"
            op = self.add(label, Role.CALL, (gradient, *needed), function=returned)
            gradient = self._bind(gradient.clone(), op.name, ())
            maker = self.ops[self.name_of(parts[0])] if parts else op
        own = maker.operator.source if maker.name in call.backward else None
        lines = filter(None, [own, last_line_of_backward(call.kind), *_lines_of(call.place)])
        first, *callers = dict.fromkeys(lines)
        op.operator = dataclasses.replace(op.operator, source=first, callers=tuple(callers))
        call.results[position] = op.name
        return gradient

    def _names(self, values: Sequence[Any]) -> list[str | None]:
        return [self.name_of(x) if isinstance(x, Tensor) else None for x in values]

    def _settle_blanks(self) -> None:
        for tensor in list(self._blank.values()):
            self.name_of(tensor)
        self._blank.clear()


def _stops_gradient(func: Any, result: Any) -> bool:
    """Autograd also detaches the results that it saves, but no forward operator reads those."""
    if not pytree.tree_any_only(Tensor, Tensor.is_floating_point, result):
        return False
    return func is aten.detach.default or not torch.is_grad_enabled()


def _lines_of(operator: Operator) -> tuple[SourceLine, ...]:
    return (operator.source, *operator.callers) if operator.source else ()


def _placed(operator: Operator, like: Operator) -> Operator:
    return dataclasses.replace(like, name=operator.name, op=operator.op, function=operator.function)
