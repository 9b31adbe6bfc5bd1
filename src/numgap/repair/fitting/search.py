"""Fits a quantized model step by step, and keeps each step that helps in the simulation."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from numgap.ir import traits
from numgap.pipeline.capture import Capture
from numgap.pipeline.export.check import outputs_of
from numgap.pipeline.progress import with_progress
from numgap.repair.bar import Quality
from numgap.repair.fitting.biases import bias_shifts
from numgap.repair.fitting.calibration import Calibration
from numgap.repair.fitting.channels import ChannelGroup, find_groups
from numgap.repair.fitting.fit import Fit
from numgap.repair.fitting.layers import WeightedLayer, find_layers
from numgap.repair.fitting.ranges import RangeChoice
from numgap.repair.fitting.scales import ScaleChoice, weight_loss
from numgap.repair.fitting.sensitivity import Sensitivity
from numgap.repair.fitting.statistics import Grams, Statistics
from numgap.repair.fitting.tensors import find_ranges, find_rounded
from numgap.repair.fitting.weights import fit_weight, wide_format
from numgap.repair.quality import closeness, quality_of
from numgap.results.recipe import Action, Change

# A change must save this part of the loss that is left in the end, and this part of its own.
_WORTHWHILE, _NOTICEABLE = 0.002, 0.1
_CAUTIONS = (1000.0, 10.0, 1.0, 0.3)
_SMALLEST_GAIN_DB = 0.1
_MEASURING = "Measuring the tensors"


class FitSearch:
    """It draws random numbers from torch. Losses are estimates, in the units of `sensitivity`."""

    def __init__(
        self,
        run: Capture,
        calibration: Calibration,
        *,
        by_kl: bool,
        announce: Callable[[str], None] = lambda step: None,
    ) -> None:
        self._announce = announce
        self._run, self._calibration, self._by_kl = run, calibration, by_kl
        self._graph = graph = run.program.graph
        self._layers = find_layers(graph)
        [values] = graph.run([calibration.learning[0][0].flat])
        self._groups = find_groups(run.program, self._layers, values)
        self._tensors = find_rounded(run, self._groups)
        self._ranges = find_ranges(run, self._tensors)
        results = [layer.op.name for layer in self._layers]
        self._sensitivity = Sensitivity(graph, self._tensors, results, by_kl)
        self._calls = sum(map(len, calibration.learning))
        self._statistics = Statistics(self._tensors, self._layers, self._calls)
        self._reasons: dict[tuple[object, Action], str] = {}
        self._tensor_losses: dict[str, float] = {}
        self.evaluations = 0
        self.steps: list[tuple[Fit, Quality]] = []
        """The unchanged model, and each fit that was better than the one before."""
        self.losses: dict[WeightedLayer, float] = {}
        """What each layer's weight still costs, as a part of the whole loss."""

    @property
    def fit(self) -> Fit:
        return self.steps[-1][0]

    def run(self, room: float) -> None:
        """`room` is the bytes that multiplications may add. Below 0, nothing gets scales."""
        # One pass serves narrow weights, which all need feedback.
        narrow = Grams([layer for layer in self._layers if layer.format.bits < 8])
        calls = self._sensitivity.calls(self._calibration.learning)
        for rounded, results in with_progress(calls, self._calls, _MEASURING, self._announce):
            self._statistics.add(rounded, results)
            narrow.add(rounded)
        self.evaluations += 2
        self.steps.append((Fit(), self.simulate(Fit())))
        self._choices = {g: ScaleChoice(g, self._tensors, self._statistics) for g in self._groups}
        read = {layer for group in self._groups for layer in group.readers}
        others = (weight_loss(e, self._statistics, None) for e in self._layers if e not in read)
        self._least = _WORTHWHILE * (sum(c.after for c in self._choices.values()) + sum(others))
        scaled = Fit({group: self._choices[group].scales for group in self._worth_scaling(room)})
        if not self._try_rounding(scaled, narrow) and scaled.scales:
            self._try_rounding(Fit(), narrow)
        if self._ranges:
            self._try_biases()

    def changes(self, fit: Fit) -> list[Change]:
        return list(fit.changes(self._reasons))

    def simulate(self, fit: Fit) -> Quality:
        self.evaluations += 1
        rounding, runs = fit.simulated(self._tensors), self._calibration.trying
        results = [call for run in runs for call in outputs_of(self._graph, run, rounding)]
        samples = [sample for run in runs for sample in run]
        return quality_of(self._run, samples, results, at_every_position=True)

    def widened(self, layers: Iterable[WeightedLayer]) -> Fit:
        """The best fit, with int8 weights in these layers."""
        fit, wide = self.fit, {}
        for layer in layers:
            wide[layer] = fit_weight(layer, fit, self._statistics, None, wide_format(layer)).rounded
            self._reasons[layer, "widen_weights"] = (
                f"Its weight made {self.losses[layer]:.1%} of the loss that was left (estimated)."
            )
        return replace(
            fit,
            weights={**fit.weights, **wide},
            with_feedback=fit.with_feedback - wide.keys(),
            widened=frozenset(wide),
        )

    def largest_loss(self, fit: Fit) -> str | None:
        """Says how the loss that a fit leaves divides, and where its largest part is."""
        ops = self._graph.ops
        weights = {e.op: loss for e, loss in self.losses.items() if e not in fit.widened}
        losses = {("weight", op): loss for op, loss in weights.items()}
        losses |= {("result", ops[name]): loss for name, loss in self._tensor_losses.items()}
        if not (whole := sum(losses.values())) > 0:
            return None
        (tensor, op), loss = max(losses.items(), key=lambda item: item[1])
        place = f"{traits.short_name(op)} in {op.operator.module or 'the root'}"
        return (
            f"Weights make {sum(weights.values()) / whole:.0%} of the loss that is left, and "
            f"activations the rest. The {tensor} of the {place} makes most, {loss / whole:.0%} "
            "(estimated)."
        )

    def _worth_scaling(self, room: float) -> Iterator[ChannelGroup]:
        for group, choice in sorted(self._choices.items(), key=lambda c: c[1].after - c[1].before):
            if self._pays(choice.before, choice.after) and group.added_bytes <= room:
                room -= group.added_bytes
                self._explain(group, "migrate_scales", choice.before, choice.after)
                yield group

    def _try_rounding(self, fit: Fit, narrow: Grams) -> bool:
        """Fits the ranges and the weights under a fit's scales. Returns whether that helped."""
        losses = {e: weight_loss(e, self._statistics, *fit.scales_of(e)) for e in self._layers}
        wide = (layer for layer in self._layers if layer.format.bits >= 8)
        costly = Grams([e for e in wide if losses[e] > self._least / 2])
        ranges = RangeChoice(self._ranges, fit, self._statistics)
        if self._ranges or costly:
            calls = self._sensitivity.calls(self._calibration.learning)
            for rounded, _ in with_progress(calls, self._calls, _MEASURING, self._announce):
                ranges.add(rounded)
                costly.add(rounded)
            self.evaluations += 2
        fit = self._with_weights(fit, (narrow, costly), losses)
        is_better, tensor_losses = False, {}
        for caution in _CAUTIONS if self._ranges else _CAUTIONS[:1]:
            ranged, own = self._with_ranges(fit, ranges, caution)
            if self._try(ranged):
                is_better, tensor_losses = True, own
        for group, choice in self._choices.items():
            tensor_losses |= choice.dynamic_losses(is_applied=group in fit.scales)
        whole = (sum(tensor_losses.values()) + sum(losses.values())) or 1
        self.losses = {layer: loss / whole for layer, loss in losses.items()}
        self._tensor_losses = {name: loss / whole for name, loss in tensor_losses.items()}
        return is_better

    def _with_ranges(
        self, fit: Fit, choice: RangeChoice, caution: float
    ) -> tuple[Fit, dict[str, float]]:
        """Also returns what each range then costs, by its first tensor."""
        ranges, losses, sums = {}, {}, self._statistics.channels
        for shared, ends, after in choice.best(caution):
            before = sum(sums[t.name].loss for t in shared.tensors if t.name in sums)
            is_scaled = any(tensor.group in fit.scales for tensor in shared.tensors)
            if is_scaled or self._pays(before, after):
                ranges[shared] = ends
                self._explain(shared, "fit_ranges", before, after)
            losses[shared.tensors[0].name] = after if shared in ranges else before
        return replace(fit, ranges=ranges), losses

    def _with_weights(
        self, fit: Fit, grams: Iterable[Grams], losses: dict[WeightedLayer, float]
    ) -> Fit:
        """It updates the `losses` of the layers that get feedback."""
        weights, fed_back = {}, set()
        layers = self._layers
        for layer in with_progress(layers, len(layers), "Fitting weights", self._announce):
            gram = next((each.of(layer) for each in grams if layer in each), None)
            # A stock observer's smallest scale may be too coarse for a rescaled weight.
            if gram is not None or any(scales is not None for scales in fit.scales_of(layer)):
                weights[layer], loss = fit_weight(layer, fit, self._statistics, gram)
                if loss is not None:
                    self._explain(layer, "fit_weights", losses[layer], loss)
                    losses[layer] = loss
                    fed_back.add(layer)
        return replace(fit, weights=weights, with_feedback=frozenset(fed_back))

    def _try_biases(self) -> None:
        rounding, rows = self.fit.simulated(self._tensors), self._statistics.rows
        # A new bias would be an operand that the quantizer has not seen.
        layers = [layer for layer in self._layers if layer.bias is not None and layer in rows]
        shifts = bias_shifts(self._graph, layers, self._calibration.learning, rounding)
        self.evaluations += 2
        useful = {e: s for e, s in shifts.items() if rows[e] @ s.square() > self._least / 10}
        for layer in useful:
            self._reasons[layer, "correct_bias"] = "Rounding moves the mean of its result."
        if useful:
            self._try(replace(self.fit, shifts=useful))

    def _try(self, fit: Fit) -> bool:
        if fit.ranges or fit.weights or fit.shifts:
            before, after = self.steps[-1][1], self.simulate(fit)
            if closeness(after, self._by_kl) > closeness(before, self._by_kl) + _SMALLEST_GAIN_DB:
                self.steps.append((fit, after))
        return self.fit is fit

    def _pays(self, before: float, after: float) -> bool:
        return before - after > max(self._least, _NOTICEABLE * before)

    def _explain(self, owner: object, action: Action, before: float, after: float) -> None:
        if before > after > 0:
            gain = 10 * math.log10(before / after)
            self._reasons[owner, action] = f"The loss here falls by {gain:.1f} dB (estimated)."
