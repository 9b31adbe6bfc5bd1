"""The search: grow a cut around the finding until it shows the fault, then take things away."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from numgap.reproducer.codegen.module import ModuleWriter
from numgap.reproducer.codegen.tensors import RANDOM_STYLES, Style, Unwritable
from numgap.reproducer.minify.fragment import Cut, Fragment
from numgap.reproducer.minify.locating import Location
from numgap.reproducer.minify.trial import DraftTrials, Showing
from numgap.reproducer.setup import CUSTOM, Setup
from numgap.targets.base import Target

MOST_TRIES = 80
_RINGS = (0, 1, 2, 4, 8, 16, 64)
_FEW_OPERATORS = 5
_SMALL_SIZE, _SMALL_TENSOR, _SIZES_TRIED_ALONE = 4, 1024, 4


class Minifier:
    def __init__(
        self, location: Location, trials: DraftTrials, target: Target, setup: Setup
    ) -> None:
        self._location, self._trials, self._target = location, trials, target
        self._recording, self._setup = location.recording, setup
        self._writer = ModuleWriter(location.recording, is_exported=target.exports)
        self._cut = Cut(location.seed)
        self._found: list[Showing] = []
        self.obstacle = ""
        """What kept a cut from being written, if anything did."""

    def run(self) -> list[Showing]:
        """Returns each draft that showed the fault, the smallest last."""
        if self._grow():
            self._simplify_setup()
            self._randomize_all()
            self._remove_operators()
            self._attempt(replace(self._cut, history=False))
            self._attempt(replace(self._cut, strides=False))
            self._attempt(replace(self._cut, in_place=False))
            self._shrink_sizes()
            self._randomize_each()
            self._compute_kept_inputs()
            self._drop_later_calls()
        return self._found

    def _attempt(self, cut: Cut, setup: Setup | None = None) -> bool:
        """Goes on from `cut` if it shows the fault, and returns whether it does."""
        setup = setup or self._setup
        if self._trials.count >= MOST_TRIES or cut.members.isdisjoint(self._location.seed):
            return False
        try:
            draft = self._writer.draft(cut)
        except Unwritable as error:
            self.obstacle = str(error)
            return False
        if (showing := self._trials.shows(draft, setup)) is None:
            return False
        self._cut, self._setup = cut, setup
        self._found = [*(each for each in self._found if each is not showing), showing]
        return True

    def _grow(self) -> bool:
        # The user's quantizer may pick layers by names that a cut does not have.
        others = [s for s in self._setup.plainer(self._target) if s.scheme not in (None, CUSTOM)]
        for ring, members in enumerate(self._rings()):
            own = Cut(members, style="own", history=True)
            # A runtime may fail to load a buffer's first values too, which would hide this fault.
            zeroed = (replace(cut, zero_state=True) for cut in (Cut(members), own))
            if any(map(self._attempt, (Cut(members), own, *zeroed))):
                return True
            if self._setup.scheme == CUSTOM and any(self._attempt(own, s) for s in others):
                return True
            # The model's own values may show the fault too faintly, and larger rings cost more.
            if ring == 1 and self._provoke():
                return True
        return self._provoke()

    def _provoke(self) -> bool:
        return any(self._attempt(Cut(self._location.seed, style=s)) for s in RANDOM_STYLES)

    def _rings(self) -> Iterator[frozenset[str]]:
        members, yielded = self._location.seed, frozenset[str]()
        for distance in range(_RINGS[-1] + 1):
            if distance in _RINGS and members != yielded:
                yield (yielded := members)
            members |= self._recording.neighbours(members) - self._location.avoided

    def _simplify_setup(self) -> None:
        any(self._attempt(self._cut, setup) for setup in self._setup.plainer(self._target))

    def _randomize_all(self) -> None:
        if self._cut.style == "own":
            any(self._attempt(replace(self._cut, style=s, styles={})) for s in RANDOM_STYLES)

    def _remove_operators(self) -> None:
        """Removes operators in ever smaller batches, and then one by one until none can go."""
        batch = len(self._cut.members) // 2
        while batch > 2:
            order = self._farthest_first()
            for start in range(0, len(order), batch):
                self._attempt_without(set(order[start : start + batch]))
            batch = min(batch, len(self._cut.members)) // 2
        before = None
        while before != self._cut:
            before = self._cut
            for name in self._farthest_first():
                if name in self._cut.members and not self._attempt_without({name}):
                    self._attempt_bypassing(name)

    def _farthest_first(self) -> list[str]:
        members, order = self._cut.members, self._recording.operators
        reached = members & self._location.seed
        layers = [reached]
        while ring := (self._recording.neighbours(reached) & members):
            layers.append(frozenset(ring))
            reached |= ring
        layers.append(members - reached)
        return [name for layer in reversed(layers) for name in order if name in layer]

    def _attempt_without(self, names: set[str]) -> bool:
        members = self._cut.members - names
        if members == self._cut.members:
            return False
        reached = members & self._location.seed
        while ring := self._recording.neighbours(reached | self._cut.bypassed) & members - reached:
            reached |= ring
        cut = replace(self._cut, members=reached)
        # What the operators made is now an input, and may need to be just that.
        own = replace(cut, style="own")
        is_large = len(self._cut.members) > _FEW_OPERATORS
        return self._attempt(cut) or (is_large and cut != own and self._attempt(own))

    def _attempt_bypassing(self, name: str) -> None:
        step, cut = self._recording.listing.steps[name], self._cut
        readers = set(self._recording.users[name]) & cut.members
        source = step.inputs[0] if step.inputs else None
        # Without a step or a changing buffer before it, this is the same as removing it.
        is_between = source in cut.members or source in self._recording.written
        if readers and is_between and not step.writes:
            self._attempt(
                replace(cut, members=cut.members - {name}, bypassed=cut.bypassed | {name})
            )

    def _shrink_sizes(self) -> None:
        """Makes the tensors smaller.

        Sizes that were equal stay equal, and the others keep their order.
        """
        slots = Fragment(self._recording, self._cut).slots.values()
        tensors = [value for slot in slots for value in slot.values if hasattr(value, "shape")]
        sizes = sorted({size for tensor in tensors for size in tensor.shape if size > _SMALL_SIZE})
        taken = {size for tensor in tensors for size in tensor.shape} - set(sizes)
        small = [
            size for size in range(_SMALL_SIZE, _SMALL_SIZE + len(sizes) + 2) if size not in taken
        ]
        smaller = {old: new for old, new in zip(sizes, small, strict=False) if new < old}
        # Small tensors of random numbers are not worth a build.
        is_worth = self._found[-1].draft.stored or any(t.numel() > _SMALL_TENSOR for t in tensors)
        if not smaller or not is_worth or self._attempt(replace(self._cut, sizes=smaller)):
            return
        for old in sorted(smaller, reverse=True)[:_SIZES_TRIED_ALONE]:
            # Vectorized kernels take another path on a few elements.
            for new in (smaller[old], *[smaller[old] * 8] * (old > smaller[old] * 16)):
                if self._attempt(replace(self._cut, sizes={**self._cut.sizes, old: new})):
                    break

    def _own_slots(self) -> list[str]:
        """Returns the slots with the user's values: the inputs first, as the most private, then by
        size.
        """
        cut = self._cut
        slots = Fragment(self._recording, cut).slots
        own = [n for n, slot in slots.items() if hasattr(slot.values[0], "shape")]
        own = [name for name in own if cut.styles.get(name, cut.style) == "own"]
        return sorted(own, key=lambda n: (slots[n].kind != "input", -slots[n].values[0].numel()))

    def _randomize_each(self) -> None:
        self._randomize_all()
        for name in (*self._own_slots(), *Fragment(self._recording, self._cut).own_numbers):
            cuts = (replace(self._cut, styles={**self._cut.styles, name: s}) for s in RANDOM_STYLES)
            any(map(self._attempt, cuts))

    def _compute_kept_inputs(self) -> None:
        """Tries to compute each input that has to be kept from the operators before it."""
        recording, cut = self._recording, self._cut
        kept = self._own_slots()
        styles: dict[str, Style] = {name: "own" for name in kept if recording.is_constant(name)}
        sources = [name for name in kept if not recording.is_constant(name)]
        members = cut.members
        while makers := {name for name in sources if name in recording.operators}:
            members |= makers
            if len(members) > _FEW_OPERATORS or makers & self._location.avoided:
                return
            grown = replace(cut, members=members, style="normal", styles={**cut.styles, **styles})
            if self._attempt(grown):
                return
            sources = [name for maker in makers for name in recording.listing.steps[maker].inputs]

    def _drop_later_calls(self) -> None:
        last = self._found[-1]
        if last.first_call + 1 < len(last.draft.calls):
            self._attempt(replace(self._cut, most_calls=last.first_call + 1))
