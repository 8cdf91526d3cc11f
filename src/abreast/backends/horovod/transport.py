"""Collectives through Horovod, which must have been initialised."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

import horovod.torch as hvd
import torch
from horovod.common.exceptions import HorovodInternalError
from torch import Tensor

from abreast.comm.transport import TICK, Alone, Lost, Transport, as_bytes
from abreast.errors import SetupError

SUMMABLE = (torch.float32, torch.float64, torch.int32, torch.int64)
# Horovod refuses to register the same ranks twice.
_process_sets: dict[tuple[int, ...], Any] = {}


class HorovodTransport(Transport):
    name = "horovod"

    def __init__(self, members: Sequence[int] | None = None, path: str = "abreast") -> None:
        self.members = list(range(hvd.size()) if members is None else members)
        super().__init__(self.members.index(hvd.rank()), len(self.members))
        self.whole = self.size == hvd.size()
        self.process_set = hvd.global_process_set if self.whole else _process_sets[tuple(self.members)]
        # Horovod pairs calls by name. Its own names count a process's calls, which differ once there are groups.
        self.path, self.splits = path, 0
        self.moves_gpu_memory = hvd.cuda_built() or hvd.rocm_built()

    def all_gather(self, flat: Tensor) -> Tensor:
        rows = self._call(hvd.allgather_async, as_bytes(self._reachable(flat)))
        return rows.view(flat.dtype).view(self.size, -1)

    def all_reduce(self, flat: Tensor, op: str) -> Tensor:
        if op == "sum" and flat.dtype in SUMMABLE:
            return self._call(hvd.allreduce_async, self._reachable(flat), op=hvd.Sum)
        if op == "sum" and flat.dtype in (torch.float16, torch.bfloat16):
            return self.all_reduce(flat.float(), op).to(flat.dtype)
        return super().all_reduce(flat, op)  # Horovod's own min and max lose NaN

    def broadcast(self, flat: Tensor, src: int) -> Tensor:
        sent = as_bytes(self._reachable(flat))
        return self._call(hvd.broadcast_async, sent, root_rank=self.members[src]).view(flat.dtype)

    def all_to_all(self, flat: Tensor) -> Tensor:
        rows, _ = self._call(hvd.alltoall_async, as_bytes(self._reachable(flat)))
        return rows.view(flat.dtype).view(self.size, -1)

    def sum_in_place(self, flats: Sequence[Tensor], digest: int) -> None:
        if not all(flat.dtype in SUMMABLE and self._reachable(flat) is flat for flat in flats):
            return super().sum_in_place(flats, digest)
        self.expect(digest)
        # As a group they are always fused the same way. Otherwise timing would decide the order of the additions.
        self._call(hvd.grouped_allreduce_async_, list(flats), op=hvd.Sum)

    def split(self, groups: list[list[int]]) -> Transport:
        teams = [tuple(self.members[rank] for rank in group) for group in groups]
        for team in teams:
            if 1 < len(team) < hvd.size() and team not in _process_sets:
                self._register(team)
        self.splits += 1
        mine = next(team for team in teams if hvd.rank() in team)
        return HorovodTransport(mine, f"{self.path}/{self.splits}") if len(mine) > 1 else Alone()

    def _register(self, team: tuple[int, ...]) -> None:
        if not self.whole:
            raise SetupError(
                f"Horovod cannot split a group again: every process must join in making the group of ranks "
                f"{list(team)}. Make the same split of the whole world first."
            )
        try:
            _process_sets[team] = hvd.add_process_set(list(team))
        except ValueError as error:
            raise SetupError(
                f"Horovod could not make a group of ranks {list(team)}: {error} "
                "If your script calls hvd.init() itself, pass it process_sets='dynamic'."
            ) from error

    def _reachable(self, flat: Tensor) -> Tensor:
        return flat if flat.is_cuda and self.moves_gpu_memory else flat.cpu()

    def _call(self, start: Any, tensor: Any, **options: Any) -> Any:
        try:
            handle = start(tensor, name=f"{self.path}/{start.__name__}", process_set=self.process_set, **options)
            # Horovod's own wait spins, and never gives up.
            began = ticked = time.monotonic()
            while not hvd.poll(handle):
                now = time.monotonic()
                if now - ticked > TICK:
                    self.tick()
                    ticked = now
                time.sleep(min((now - began) / 10, 0.005))
            return hvd.synchronize(handle)
        except (HorovodInternalError, ValueError) as error:
            raise Lost(f"Horovod says: {error}") from error
