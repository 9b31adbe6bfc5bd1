"""Walks any graph that is given by a function from a node to its neighbours."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

N = TypeVar("N")


def reachable(start: Iterable[N], neighbours: Callable[[N], Iterable[N]]) -> Iterator[N]:
    """Yield `start` and each node that it leads to once, nearest first. The walk is lazy."""
    queue = list(dict.fromkeys(start))
    seen = set(queue)
    for node in queue:
        yield node
        for neighbour in neighbours(node):
            if neighbour not in seen:
                seen.add(neighbour)
                queue.append(neighbour)
