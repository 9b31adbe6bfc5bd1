"""Says why a node was left out, as far as that is known once its partitioner is gone."""

from numgap.results.delegation import Refusal

ASKED_AFTERWARDS = (
    "The reasons are those of XNNPACK's default partitioner, asked afterwards. Give the model to "
    "hear them from the partitioner that ran."
)
ACCEPTED: tuple[Refusal, str] = (
    "unknown",
    "XNNPACK's default partitioner accepts it, so an option or a neighbour kept it out.",
)


def without_partitioner(has_delegates: bool) -> tuple[Refusal, str]:
    if has_delegates:
        return "unknown", "A finished program does not tell why its partitioner left it out."
    return "configuration", "The program has no delegate."
