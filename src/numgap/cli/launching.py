"""What the command does when `torchrun` has started it on several ranks."""

from __future__ import annotations

import contextlib
import datetime
import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

# A rank that finds its build in the cache waits for those that must make it.
_PATIENCE = datetime.timedelta(hours=12)


def is_launched() -> bool:
    """A cluster may set RANK for jobs that have nothing to do with each other."""
    return "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"


def is_follower() -> bool:
    return is_launched() and os.environ.get("RANK", "0") != "0"


@contextlib.contextmanager
def launched_group(*, is_wanted: bool) -> Iterator[Any]:
    """Starts the default group. A model file that starts it too then gets this one."""
    if not (is_wanted and is_launched()):
        yield None
        return
    import torch.distributed

    has_gpus = torch.cuda.is_available() and torch.distributed.is_nccl_available()
    backend = "cpu:gloo,cuda:nccl" if has_gpus else "gloo"
    torch.distributed.init_process_group(backend, timeout=_PATIENCE)
    with mock.patch.object(torch.distributed, "init_process_group", lambda *_, **__: None):
        yield torch.distributed.group.WORLD
    # Not after a failure: the others may be in a collective, which ends with this process.
    torch.distributed.destroy_process_group()


def wait_for_report(group: Any) -> None:
    """`torchrun` ends all ranks once one exits with 1, so none may before the first has printed."""
    if group is not None:
        import torch.distributed

        torch.distributed.all_reduce(torch.zeros(1), group=group)
