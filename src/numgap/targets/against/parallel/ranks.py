"""Exchanges tensors among the ranks, so that none waits for one that has failed."""

from __future__ import annotations

import contextlib
import datetime
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import safetensors.torch
import torch
import torch.distributed
from torch import Tensor

from numgap.errors import NumgapError, TargetError, summarize
from numgap.ir.store import keep

_PATIENCE = datetime.timedelta(hours=12)
# The others may be inside one of the model's own collectives, and then never come.
_AFTER_FAILURE = datetime.timedelta(seconds=10)
_MESSAGE_BYTES = 2048
_NO_TAG = 2**30


class RankGroup:
    """A gloo group of numgap's own, whose messages cannot mix with the model's."""

    def __init__(self, group: Any) -> None:
        members = torch.distributed.get_process_group_ranks(group)
        is_part = len(members) < torch.distributed.get_world_size()
        self._group: Any = torch.distributed.new_group(
            members, _PATIENCE, "gloo", use_local_synchronization=is_part
        )
        self.rank, self.count = members.index(torch.distributed.get_rank()), len(members)
        self._has_failed = False

    def close(self) -> None:
        # After a failure, a message may still be waiting for the others.
        if torch.distributed.is_initialized() and not self._has_failed:
            torch.distributed.destroy_process_group(self._group)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """All ranks leave it at once. If one fails inside, the others get its message."""
        try:
            yield
        except Exception as error:
            if not self._has_failed:
                self._has_failed = True
                text = str(error) if isinstance(error, NumgapError) else summarize(error)
                try:
                    self._messages(text or "no message", _AFTER_FAILURE)
                except RuntimeError:
                    _release_others()
            raise
        for rank, text in enumerate(self._messages("", _PATIENCE)):
            if text:
                self._has_failed = True
                raise TargetError(f"Rank {rank} failed: {text}", "run")

    def gathered(self, tensors: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
        """Returns each rank's tensors."""
        own = {name: tensor.cpu().contiguous().clone() for name, tensor in tensors.items()}
        sent = torch.frombuffer(bytearray(safetensors.torch.save(own)), dtype=torch.uint8)
        sizes = [int(size) for size in self._all(torch.tensor([len(sent)]), _PATIENCE)]
        padded = self._all(torch.nn.functional.pad(sent, (0, max(sizes) - len(sent))), _PATIENCE)
        loaded = (
            safetensors.torch.load(data[:size].numpy().tobytes())
            for data, size in zip(padded, sizes, strict=True)
        )
        return [{name: keep(tensor) for name, tensor in each.items()} for each in loaded]

    def _messages(self, text: str, timeout: datetime.timedelta) -> list[str]:
        data = bytearray(text.encode()[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES, b"\0"))
        parts = self._all(torch.frombuffer(data, dtype=torch.uint8), timeout)
        return [part.numpy().tobytes().rstrip(b"\0").decode(errors="replace") for part in parts]

    def _all(self, tensor: Tensor, timeout: datetime.timedelta) -> Sequence[Tensor]:
        parts = [torch.empty_like(tensor) for _ in range(self.count)]
        options = torch._C._distributed_c10d.AllgatherOptions()
        options.timeout = timeout
        try:
            self._group.allgather([parts], [tensor], options).wait()
        except RuntimeError as error:
            if self._has_failed:
                raise
            self._has_failed = True
            raise TargetError(
                f"Another rank has stopped ({summarize(error)}). Look for its own message.", "run"
            ) from error
        return parts


def _release_others() -> None:
    """Ends the collectives in which other ranks wait for this one, even if this process lives on.

    gloo closes all of a group's connections when a wait times out. After a collective that one
    rank has missed, the group is of no further use anyway.
    """
    for group in list(torch.distributed.distributed_c10d._world.pg_map):
        if group.size() > 1 and "gloo" in torch.distributed.get_backend(group):
            with contextlib.suppress(RuntimeError):
                waiting = group.recv([torch.zeros(1)], (group.rank() + 1) % group.size(), _NO_TAG)
                waiting.wait(datetime.timedelta(milliseconds=10))
