"""The command `repro`."""


def repro() -> None:
    """Shrink a fault to a script that the runtime's maintainers can run."""
