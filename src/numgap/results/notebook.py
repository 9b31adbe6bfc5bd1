"""Lets a result display itself in a notebook."""

from collections.abc import Callable
from typing import Any, ClassVar


class Displayed:
    render: ClassVar[Callable[[Any], str]]
    """Set by the package's root, since results must not import the code that draws them."""

    def _repr_html_(self) -> str:
        return Displayed.render(self)
