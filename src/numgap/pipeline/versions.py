"""The releases that a result was made with."""

import platform
from importlib import metadata

from numgap.version import __version__


def versions_with(*packages: str) -> dict[str, str]:
    own = {"numgap": __version__, "python": platform.python_version()}
    return own | {name: metadata.version(name) for name in ("torch", *packages)}
