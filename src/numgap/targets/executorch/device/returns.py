"""Checks that the outputs in a probe folder are that folder's, and makes a trace of them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from numgap.errors import InputError
from numgap.formats.executorch.raw_tensors import tensor_from
from numgap.ir.store import keep
from numgap.ir.trace import Trace
from numgap.matching.result import RawCall
from numgap.numerics.levels import MATCH_DB
from numgap.targets.executorch.device import raw
from numgap.targets.executorch.device.manifest import (
    OUTPUTS,
    PackedSample,
    ProbeManifest,
    RawLayout,
)
from numgap.targets.executorch.device.recording import DeviceOutputs, find_recording
from numgap.targets.executorch.device.stamping import witnesses
from numgap.targets.executorch.probing.instrument import Probe
from numgap.targets.probe_check import check_probes
from numgap.targets.rebuilding import name_extra_outputs


class Returns:
    def __init__(self, folder: Path, manifest: ProbeManifest) -> None:
        self._folder, self._manifest = folder, manifest
        probed = find_recording(folder / OUTPUTS, "probed")
        if probed is None:
            raise InputError(
                f"{folder / OUTPUTS} has no outputs of probed.pte. Run run.py or run.sh on the "
                f"device, and copy its {OUTPUTS} folder there."
            )
        self._probed, self._plain = probed, find_recording(folder / OUTPUTS, "plain")
        self._next = 0

    def trace(self, samples: Sequence[Sequence[Any]], computed: Sequence[bool]) -> Trace:
        """Samples that are given in several parts go on where the last part ended.

        `computed` tells for each of the model's outputs that it is no constant of the program.
        """
        manifest, numbers = self._manifest, self._numbers_of(samples)
        own = range(manifest.own_outputs - len(computed), manifest.own_outputs)

        def probed_call(number: int) -> RawCall[Probe]:
            self._check_witnesses(number)
            probes = list(manifest.plan.probes.values())
            indices = range(own.start, manifest.first_witness)
            return RawCall.split([self._value(self._probed, number, i) for i in indices], probes)

        trace = manifest.plan.trace(map(probed_call, numbers), Probe.as_reference)
        name_extra_outputs(trace, manifest.exposed)
        trace.notes.append("The target's tensors were recorded elsewhere, from probed.pte.")
        trace.unmatched += manifest.unmatched
        trace.unchecked += [
            f"Output {output} is a number, which the device did not record. Use run.py "
            "or an ETDump, or return it as a tensor."
            for output, index in enumerate(own)
            if computed[output] and any(self._lacks_number(number, index) for number in numbers)
        ]
        if (plain := self._plain) is None:
            trace.faithful, trace.probe_snr_db = False, math.nan
            trace.unchecked.append(
                "There are no outputs of plain.pte, the program that ships. Run it too."
            )
        elif not check_probes(trace, [[self._value(plain, n, i) for i in own] for n in numbers]):
            # Within float32 rounding, as when threads add in another order, the sites hold.
            (trace.notes if trace.probe_snr_db >= MATCH_DB else trace.unchecked).append(
                "The two programs gave different outputs. The output's figures are those of "
                "plain.pte, and the sites' those of probed.pte. Either the probes change them, or "
                "the device does not repeat itself, or plain.pte's files are another run's."
            )
        return trace

    def _numbers_of(self, samples: Sequence[Sequence[Any]]) -> range:
        calls = self._manifest.calls
        for start in (self._next, 0, *(() if self._manifest.has_state else range(len(calls)))):
            packed = calls[start : start + len(samples)]
            if len(packed) == len(samples) and all(map(_is_same, samples, packed)):
                self._next = start + len(samples)
                return range(start, self._next)
        raise InputError(
            f"The samples are not the {len(calls)} that {self._folder} was made with. Give the "
            "same data as to numgap probe, and seed any random inputs."
        )

    def _check_witnesses(self, number: int) -> None:
        manifest, probed = self._manifest, self._probed
        digests = _tensor_digests(manifest.calls[number])
        at = witnesses(manifest.first_witness, len(digests), manifest.has_state)

        def seen(indices: range) -> list[str]:
            return [raw.digest(probed.read(number, index)) for index in indices]

        if probed.read(number, at.stamp).hex() != manifest.stamp:
            raise InputError(
                f"{probed.place(number, at.stamp)} does not hold this build's stamp, so the "
                "outputs are another build's or damaged. Run this folder's probed.pte again."
            )
        if seen(at.inputs) != digests:
            raise InputError(
                f"What the device got as sample {number} is not this folder's, or its copy of "
                f"that is damaged. Feed it the files inputs/{number}-*.bin, and run it again."
            )
        if at.was_called is None:
            return
        was_called = any(probed.read(number, at.was_called))
        earlier = _tensor_digests(manifest.calls[number - 1])
        if was_called != (number > 0) or (was_called and seen(at.earlier_inputs) != earlier):
            place = f"right after sample {number - 1}" if number else "first"
            raise InputError(
                f"The model keeps state, and sample {number} was not run {place}. Load the "
                "program once and feed it each sample once, in order, as run.py does."
            )

    def _layout(self, number: int, index: int) -> RawLayout:
        return self._manifest.layouts[self._manifest.calls[number].outputs][index]

    def _lacks_number(self, number: int, index: int) -> bool:
        is_number = self._layout(number, index).dtype is None
        return is_number and (self._plain or self._probed).number(number, index) is None

    def _value(self, recording: DeviceOutputs, number: int, index: int) -> Any:
        layout = self._layout(number, index)
        if layout.dtype is None:
            recorded = None if layout.value is None else recording.number(number, index)
            return layout.value if recorded is None else recorded
        data = recording.read(number, index)
        if len(data) != raw.size_of(layout):
            raise InputError(
                f"{recording.place(number, index)} has {len(data):,} bytes, and should have "
                f"{raw.size_of(layout):,} for {layout.dtype}{list(layout.shape)}. It is cut short "
                "or another build's. Copy it again."
            )
        return keep(tensor_from(data, layout.dtype, layout.shape, layout.dim_order))


def _tensor_digests(call: PackedSample) -> list[str]:
    return [d for d, layout in zip(call.digests, call.inputs, strict=True) if layout.dtype]


def _is_same(sample: Sequence[Any], packed: PackedSample) -> bool:
    return len(sample) == len(packed.inputs) and all(
        _fits(value, layout) and raw.digest(raw.to_bytes(value, layout.dim_order)) == digest
        for value, layout, digest in zip(sample, packed.inputs, packed.digests, strict=True)
    )


def _fits(value: Any, layout: RawLayout) -> bool:
    if isinstance(value, Tensor):
        return (raw.dtype_name(value), value.shape) == (layout.dtype, layout.shape)
    return layout.dtype is None
