"""The processes that pool their statistics, and the one way in which they talk."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from numgap.errors import InputError

# Room for an idle step's loss and learning rates.
_SHORT = 632


class Ranks:
    def __init__(
        self,
        group: Any = None,
        tp_group: Any = None,
        pools_weights: bool = True,
        models: Sequence[nn.Module] = (),
    ) -> None:
        """`group` is a process group, None for all ranks, or False for this rank alone."""
        self._models = models
        is_joined = dist.is_available() and dist.is_initialized()
        self.rank = dist.get_rank() if is_joined else 0
        self.is_one_of_many = is_joined and dist.get_world_size() > 1
        self.group, self.tp_group = group or None, tp_group
        self.pools_weights = pools_weights
        self.members = [self.rank]
        if is_joined and group is not False:
            self.members = _members(group or dist.group.WORLD, "group")
        peers = _members(tp_group, "tp_group") if tp_group is not None else [self.rank]
        self.tp_size, self.first_peer = len(peers), min(peers)
        self.holds_peers = set(peers) <= set(self.members)
        """Whether the group has all tensor-parallel peers of this rank."""
        is_apart = self.holds_peers or group is False or not pools_weights
        self.outside_peers = None if is_apart else Ranks(tp_group, models=models)
        """Where the other shards of a weight have to be fetched from."""

    @property
    def is_leader(self) -> bool:
        return self.rank == self.members[0]

    def gathered(self, message: Any) -> list[Any]:
        """Returns each member's message, in two collectives, or in one if all of them are short.

        Messages travel as JSON, whatever they hold, so no rank needs to know the others' layers.
        """
        if len(self.members) == 1:
            return [message]
        data = json.dumps(message).encode()
        heads = self._all_gather(len(data).to_bytes(8) + data[:_SHORT].ljust(_SHORT))
        sizes = [int.from_bytes(head[:8]) for head in heads]
        texts = [head[8:] for head in heads]
        if max(sizes) > _SHORT:
            texts = self._all_gather(data.ljust(max(sizes)))
        return [json.loads(text) for text in texts]

    def _all_gather(self, data: bytes) -> list[bytes]:
        on_cpu = "cpu:" in dist.get_backend_config(self.group)
        mine = torch.frombuffer(bytearray(data), dtype=torch.uint8)
        mine = mine.to("cpu" if on_cpu else self._accelerator())
        parts = [torch.empty_like(mine) for _ in self.members]
        dist.all_gather(parts, mine, group=self.group)
        return [row.tobytes() for row in torch.stack(parts).cpu().numpy()]

    def _accelerator(self) -> torch.device | None:
        """Without `set_device`, the current device is the first one on every rank."""
        devices = (parameter.device for model in self._models for parameter in model.parameters())
        own = (device for device in devices if device.type not in ("cpu", "meta"))
        return next(own, None) or torch.accelerator.current_accelerator()


def _members(group: Any, option: str) -> list[int]:
    if not isinstance(group, dist.ProcessGroup):
        raise InputError(
            f"`{option}` is of type {type(group).__name__}. Give a process group that this rank "
            "belongs to, such as `mesh.get_group('dp')`."
        )
    return dist.get_process_group_ranks(group)
