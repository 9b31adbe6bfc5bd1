"""Hypotheses in which a buffer holds another call's values."""

from __future__ import annotations

from numgap.analysis.explain.explanation import Explanation
from numgap.analysis.explain.hypotheses.simulation import FaultSimulator, Guesses
from numgap.ir import traits
from numgap.ir.graph import Op, Role


def stale_state(site: FaultSimulator) -> Guesses:
    graph, actual = site.measurement.graph, site.actual
    written = {op.attribute: actual[op.name] for op in graph.with_role(Role.STATE_WRITE)}
    end = site.subgraph.end
    for op in graph.with_role(Role.STATE_READ):
        if end.role is Role.STATE_WRITE and end.attribute == op.attribute:
            text = f"{_stored(end)} does not get what is written, and keeps its old values."
            yield Explanation("state", text), actual[op.name].clone
        if op.name in site.subgraph.inputs and op.name not in site.measurement.observed:
            text = f"The buffer {op.attribute} starts each call with its first content again."
            yield Explanation("state", text), site.guess(inputs={op.name: op.value})
        readers = {op.name} | {
            user.name for user in graph.users[op.name] if traits.only_rearranges(user)
        }
        inputs = {
            name: written[op.attribute].reshape(actual[name].shape)
            for name in readers.intersection(site.subgraph.inputs)
            if actual[name].numel() == written[op.attribute].numel()
        }
        if inputs and op.attribute != end.attribute:
            text = f"The buffer {op.attribute} is read after this call has overwritten it."
            yield Explanation("state", text), site.guess(inputs=inputs)


def explain_by_state(site: FaultSimulator) -> Explanation | None:
    """Explains a fault that no hypothesis reproduces by where and when it shows."""
    end = site.subgraph.end
    if end.role is Role.STATE_READ and site.call == 0:
        text = f"The buffer {end.attribute} does not start with the model's values."
        return Explanation("state", text)
    if end.role is Role.STATE_READ:
        return Explanation("state", f"The buffer {end.attribute} changes between two calls.")
    near = (end, *site.measurement.graph.users[end.name])
    writes = [op for op in near if op.role is Role.STATE_WRITE]
    if writes and all(map(traits.is_exact, site.subgraph.ops)):
        return Explanation("state", f"{_stored(writes[0])} does not get what is written.")
    if write := _unseen_write(site):
        if not site.call:
            text = (
                f"It is wrong from the first sample on, and reads the buffer {write.attribute}, "
                "which the back end keeps to itself. That may not start with the model's values."
            )
            return Explanation("state", text, culprit=write)
        text = (
            f"The result is right at first and wrong on sample {site.call}, so the buffer "
            f"{write.attribute}, which was not observed, may not hold what is written here."
        )
        return Explanation("state", text, culprit=write)
    return None


def _unseen_write(site: FaultSimulator) -> Op | None:
    graph, observed = site.measurement.graph, site.measurement.observed
    unseen = (graph.ops[name] for name in site.subgraph.inputs if name not in observed)
    kernel = site.measurement.kernel(site.subgraph.end.name)
    is_suspect = site.call or (kernel and kernel.opaque)
    read = {op.attribute for op in unseen if op.role is Role.STATE_READ and is_suspect}
    return next((op for op in graph.with_role(Role.STATE_WRITE) if op.attribute in read), None)


def _stored(write: Op) -> str:
    is_input = write.attribute.startswith("input ")
    return f"The {write.attribute}" if is_input else f"The buffer {write.attribute}"
