"""The hooks on one module. Each takes the eager way, or the compiled one while it is traced."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.eval_frame import skip_code
from torch.nn.utils import parametrize
from torch.utils.hooks import RemovableHandle

from numgap.results.training.rows import role_of
from numgap.training.inspection import inspect
from numgap.training.nan.records import ModuleCall
from numgap.training.plan import LayerPlan
from numgap.training.taps import compiled
from numgap.training.taps.autograd_graph import is_in_backward
from numgap.training.taps.eager import Arguments, EagerTaps
from numgap.training.taps.values import floats_in, with_floats
from numgap.training.vocabulary import FORWARD, numbered

_GUARDED = ("activation", "output", "gradient", "dgrad")


class ModuleTap:
    def __init__(self, plan: LayerPlan, eager: EagerTaps) -> None:
        self.plan, self._eager = plan, eager
        self._is_copy = False
        self._key = compiled.key_for(self)
        layer, roles = plan.layer, set(plan.inspectors)
        # A GEMM's tensors are in memory anyway. Guarding other modules would undo their fusion.
        if eager.guard.is_on and (layer.has_gemms or not layer.name):
            roles.update(_GUARDED if layer.has_gemms else ["output"])
        # A fused norm's input is not that of its GEMM.
        roles -= (
            {"activation", "dgrad"} if "layer_norm_weight" in layer.module._parameters else set()
        )
        self._traced = tuple(sorted(roles))
        self._handles: list[RemovableHandle] = []
        self._hooked_weights: dict[int, tuple[Tensor, RemovableHandle]] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the model, such as a moving average, is not watched."""
        return {"_is_copy": True, "_traced": ()}

    def attach(self) -> None:
        module = self.plan.layer.module
        self._handles += [
            module.register_forward_pre_hook(self.first, prepend=True, with_kwargs=True),
            module.register_forward_pre_hook(self.before, with_kwargs=True),
            module.register_forward_hook(self.after, with_kwargs=True, always_call=True),
        ]
        # Dynamo in torch 2.11 reads an OrderedDict in the order of insertion, whatever was moved.
        for key in list(module._forward_pre_hooks):
            module._forward_pre_hooks[key] = module._forward_pre_hooks.pop(key)
        if parametrize.is_parametrized(module, "weight"):
            computing = module.get_submodule("parametrizations.weight")
            self._handles.append(computing.register_forward_hook(self.parametrized))

    def detach(self) -> None:
        for handle in [*self._handles, *(handle for _, handle in self._hooked_weights.values())]:
            handle.remove()
        self._handles.clear()
        self._hooked_weights.clear()

    def first(self, _: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        if not torch.compiler.is_compiling():
            if self._is_copy:
                return None
            if self._eager.before_next_pass and torch.is_grad_enabled():
                self._eager.before_next_pass()
            if self.plan.is_tapped:
                self._eager.begin(self.plan, (args, kwargs))
            elif self.plan.is_inner:
                self._eager.begin_inner(self.plan)
        elif self._traces("dgrad"):
            return self._with_gradients((args, kwargs), "dgrad")
        return None

    def before(
        self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], weight: Any = None
    ) -> None:
        if not torch.compiler.is_compiling():
            if not self._is_copy and self.plan.is_tapped:
                self._eager.ready(self.plan, (args, kwargs), weight)
            return
        if self._traces("activation"):
            self._show((args, kwargs), "activation")
        if self._traces("weight") or self._traces("wgrad"):
            # As it runs, the operator finds the weights itself.
            compiled.show(self._key, self._key, "weight", "")

    def after(self, _: object, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        if not torch.compiler.is_compiling():
            if not self._is_copy and self.plan.is_tapped:
                self._eager.end(self.plan, (args, kwargs), output)
            elif not self._is_copy and self.plan.is_inner:
                self._eager.end_inner(self.plan, output)
            return None
        if self._traces("output"):
            self._show(output, "output")
        return self._with_gradients(output, "gradient") if self._traces("gradient") else None

    def parametrized(self, _: object, args: object, weight: Tensor) -> Tensor | None:
        if not torch.compiler.is_compiling():
            if not self._is_copy and self.plan.is_tapped:
                self._eager.computed_weight(self.plan, weight)
            return None
        if self._traces("weight"):
            self._show(weight, "weight")
        return self._with_gradients(weight, "wgrad") if self._traces("wgrad") else None

    def receive(self, name: str, tensor: Tensor, share: Any, place: str) -> None:
        """Takes a tensor from a compiled graph, as it runs."""
        plan, guard, role = self.plan, self._eager.guard, role_of(name)
        if self._eager.before_next_pass and role in FORWARD:
            self._eager.before_next_pass()
        if plan.run.is_paused or not (plan.due or guard.is_on):
            return
        is_repeat = role in FORWARD and is_in_backward()
        if not tensor.is_floating_point():
            self._receive_weights(is_repeat)
        elif not is_repeat:
            pending = inspect(plan, name, tensor, share)
            if role in _GUARDED and guard.is_on:
                call = ModuleCall.compiled(plan.layer, self._eager.current_call, place)
                if name == "output":
                    guard.note_parameters(call)
                guard.note(call, name, tensor, pending)

    def _receive_weights(self, is_repeat: bool) -> None:
        for name, weight in self.plan.layer.weights().items():
            if not is_repeat:
                inspect(self.plan, name, weight)
            is_new = (
                weight.requires_grad and weight.is_leaf and id(weight) not in self._hooked_weights
            )
            if is_new and "wgrad" in self.plan.due:
                hook = functools.partial(self._receive_wgrad, name.replace("weight", "wgrad", 1))
                self._hooked_weights[id(weight)] = weight, weight.register_hook(hook)
        self._eager.compiled_weights.add(self.plan)

    def _receive_wgrad(self, name: str, gradient: Tensor) -> None:
        # An eager call has a hook of its own.
        if self.plan in self._eager.compiled_weights:
            inspect(self.plan, name, gradient)

    def _traces(self, role: str) -> bool:
        is_left_out = role not in FORWARD and compiled.has_compiled_autograd()
        return role in self._traced and not is_left_out and not compiled.is_exporting()

    def _show(self, value: Any, role: str) -> None:
        place = compiled.traced_place()
        for index, tensor in enumerate(floats_in(value)):
            compiled.show(tensor, self._key, numbered(role, index), place)

    def _with_gradients(self, value: Any, role: str) -> Any:
        place = compiled.traced_place()
        return with_floats(
            value, lambda x, n: compiled.showing_gradient(x, self._key, numbered(role, n), place)
        )


# Dynamo may inline a hook, but must not compile one by itself: a call's hooks go the same way.
for _hook in (ModuleTap.first, ModuleTap.before, ModuleTap.after, ModuleTap.parametrized):
    skip_code(_hook.__code__)
