"""Collects operators by name."""

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


class OpTable(dict[str, Callable[..., Any]]):
    def add(self, function: F) -> F:
        self[function.__name__] = function
        return function
