"""What all results share: their JSON text, their screen, and their display in a notebook."""

from collections.abc import Callable
from typing import Any, ClassVar


class Document:
    def to_json(self) -> str:
        # The command line imports results at every start, and should not wait for cattrs.
        from numgap.results import strict_json

        return strict_json.dumps(self)


class Printed:
    _screen: ClassVar[Callable[[Any], str]]
    """The package's root sets it, since results must not import the code that draws them."""

    def __str__(self) -> str:
        return Printed._screen(self)


class Displayed(Printed):
    _render: ClassVar[Callable[[Any], str]]

    def _repr_html_(self) -> str:
        return Displayed._render(self)
