"""Shard and seed torch's DataPipes, which leave both to their loader."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any

from loaderd.batch.seeding import Stage, seed_at
from loaderd.protocol.requests import Request
from loaderd.system.ranks import Ranks


@dataclass
class PipeSettings:
    """How a DataPipe is divided and shuffled.

    Args:
        pipe: The last DataPipe of the graph.
        ranks: This rank and the world size, or None to take torch.distributed's, as DataLoader does.
        has_own_seed: The loader has drawn its seed, so another rank's may differ.
    """

    pipe: Any
    ranks: Ranks | None
    has_own_seed: bool

    def join_process_group(self) -> None:
        """Take the ranks from torch.distributed, unless they are known. Call it in the trainer, before a pass."""
        group = sys.modules["torch"].distributed
        if self.ranks is None and group.is_available() and group.is_initialized():
            self.ranks = group.get_rank(), group.get_world_size()

    def shard(self, worker: int, workers: int) -> None:
        """Give each `sharding_filter` this worker's share of this rank's."""
        from torch.utils.data.graph_settings import apply_sharding

        rank, world_size = self.ranks or (0, 1)
        apply_sharding(self.pipe, workers * world_size, worker * world_size + rank)

    def seed(self, request: Request) -> None:
        """Seed the shuffles for the request's epoch, alike in all workers and ranks, or their shares would overlap."""
        import torch
        from torch.utils.data.graph_settings import apply_random_seed

        if self.has_own_seed and self.ranks and self.ranks[1] > 1:
            request = request._replace(order=request.order._replace(seed=0))
        apply_random_seed(self.pipe, torch.Generator().manual_seed(seed_at(request, Stage.DATAPIPE, 0)))

    def has_sharding_filter(self) -> bool:
        from torch.utils.data.graph import traverse_dps
        from torch.utils.data.graph_settings import get_all_graph_pipes

        return any(hasattr(pipe, "apply_sharding") for pipe in get_all_graph_pipes(traverse_dps(self.pipe)))
