"""Joins the other processes that `torchrun` has started."""

from __future__ import annotations

import contextlib
import datetime
import os
from collections.abc import Iterator
from typing import Any

# A rank that finds its build in the cache waits for those that must make it.
_PATIENCE = datetime.timedelta(hours=12)


def is_follower() -> bool:
    return _is_launched() and os.environ.get("RANK", "0") != "0"


@contextlib.contextmanager
def launched_group(*, is_wanted: bool) -> Iterator[Any]:
    if not (is_wanted and _is_launched()):
        yield None
        return
    import torch.distributed

    torch.distributed.init_process_group("gloo", timeout=_PATIENCE)
    try:
        yield torch.distributed.group.WORLD
    finally:
        torch.distributed.destroy_process_group()


def _is_launched() -> bool:
    """A cluster may set RANK for jobs that have nothing to do with each other."""
    return "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"
