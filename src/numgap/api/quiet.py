"""Keeps other libraries' warnings and logs out of a call from Python."""

import contextlib
import logging
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")


@contextlib.contextmanager
def quiet(verbose: bool = False) -> Iterator[None]:
    if verbose:
        yield
        return
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)


def quietly(run: Callable[..., T], /, *, verbose: bool, **arguments: Any) -> T:
    """Calls `run` with all arguments of a public function but `verbose`."""
    with quiet(verbose):
        return run(**arguments)
