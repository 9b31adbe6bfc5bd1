"""The upstream faults that the sweep is known to meet."""

FAULTS: dict[str, dict[str, str]] = {}


def reproducer_of(setup: str, entry: str) -> str | None:
    return None
